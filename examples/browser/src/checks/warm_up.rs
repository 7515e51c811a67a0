//! Warm-ups go on between a page's frames.

use std::time::Duration;

use torch::{Device, DeviceOptions, Error, KernelFile, LateCompilePolicy, Tensor, WarmUp};

use super::Outcome;

fn totals(x: &Tensor) -> Tensor {
    x.matmul(x.t()).sum()
}

async fn strict_device() -> torch::Result<Device> {
    let device = Device::open(DeviceOptions::default()).await?;
    device.set_late_compile_policy(LateCompilePolicy::Forbid);
    Ok(device)
}

/// Advances once a frame, and gives the number of kernels.
async fn load(device: &Device, mut warm_up: WarmUp<'_>) -> torch::Result<usize> {
    loop {
        let progress = warm_up.advance(Duration::from_millis(2))?;
        if progress.is_finished() {
            return Ok(progress.kernels);
        }
        device.with(|| torch::tensor(&[0], [1])).read::<i32>().await?;
    }
}

async fn play(device: &Device) -> Outcome {
    for rows in 1..=20 {
        let total = device.with(|| totals(&torch::tensor(&vec![1.0f32; 4 * rows], [rows, 4])));
        if total.read::<f32>().await? != [(4 * rows * rows) as f32] {
            return Err(format!("the total of {rows} rows is wrong").into());
        }
    }
    Ok(())
}

pub(super) async fn from_a_range_and_then_from_its_bytes() -> Outcome {
    let (first, second) = (strict_device().await?, strict_device().await?);
    let mut ranged = first.with(|| torch::warm_up(1..=20, |rows| totals(&torch::zeros([rows, 4]))));
    if !matches!(ranged.finish(), Err(Error::WouldBlock { .. })) {
        return Err("`finish` claims to have waited".into());
    }
    let found = load(&first, ranged).await?;
    play(&first).await?;

    let mut saved = second.load_kernels_from_bytes(&first.kernels_to_bytes()?);
    let at_once = saved.advance(Duration::ZERO)?.kernels_done;
    let is_loaded =
        matches!(saved.file(), Some(KernelFile::Loaded { has_driver_cache: false, .. }));
    let loaded = load(&second, saved).await?;
    if !is_loaded || at_once > 0 || found < 2 || loaded != found {
        return Err(
            format!("of {found} kernels {loaded} were loaded, and {at_once} at once").into()
        );
    }
    play(&second).await
}
