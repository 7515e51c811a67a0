//! Decides whether a device uses matrix units of a kind that the library was never timed on.

use std::time::Duration;

use torch_plan::{FastPath, FastPaths};
use torch_shaders::DType;

use super::attempt;
use super::families::FAMILIES;
use crate::device::Device;
use crate::error::Result;
use crate::ops::{Attention, Conv};
use crate::tensor::Tensor;
use crate::util::Instant;

/// How often each piece of work is timed. The quickest time counts, by when the GPU has raised its clock.
const ROUNDS: usize = 6;

pub(crate) fn are_right_and_quicker(device: &Device) -> Result<bool> {
    let with = device.sibling_on_matrix_units();
    if !are_right(&with)? {
        return Ok(false);
    }
    let (with, without) = (times(&with)?, times(&device.sibling(FastPath::MatrixUnits.into()))?);
    log::debug!(target: "torch::tuning", "matrix units take {with:?}, and threads {without:?}");
    Ok(is_quicker(with, without))
}

/// Whether every family of kernels for halves gives the right values.
fn are_right(device: &Device) -> Result<bool> {
    for family in FAMILIES.iter().filter(|family| family.name.ends_with("f16")) {
        let (fault, refused) = pollster::block_on(attempt(device, family, FastPaths::NONE))?;
        if fault.is_some() || refused != FastPaths::NONE {
            let fault = fault.unwrap_or_else(|| "the driver refused a kernel".to_owned());
            log::warn!(target: "torch", "torch-scope: matrix units stay off: {}: {fault}", family.name);
            return Ok(false);
        }
    }
    Ok(true)
}

/// The time of a product, of a convolution and of attention, each at a size that games meet.
fn times(device: &Device) -> Result<[Duration; 3]> {
    let side = if device.is_software() { 16 } else { 128 };
    let halves = |shape: &[usize]| device.with(|| crate::randn(shape).to_dtype(DType::F16));
    let matrix = halves(&[8 * side, 8 * side]);
    let (image, filter) = (halves(&[1, side, side, side]), halves(&[side, side, 3, 3]));
    let heads = halves(&[side / 8, 8 * side, 64]);
    let time = |work: &dyn Fn() -> Tensor| -> Result<Duration> {
        let once = || {
            let start = Instant::now();
            let _results = [work(), work(), work(), work()];
            device.run_pending()?;
            device.executor().synchronize().map(|()| start.elapsed())
        };
        (0..ROUNDS).try_fold(Duration::MAX, |least, _| Ok(least.min(once()?)))
    };
    Ok([
        time(&|| matrix.matmul(&matrix))?,
        time(&|| image.conv2d(&filter, Conv::default().padding(1)))?,
        time(&|| heads.scaled_dot_product_attention(&heads, &heads, Attention::default()))?,
    ])
}

/// The path is one switch, so no kind of work may lose by it, and together they must gain more than the times vary.
fn is_quicker(with: [Duration; 3], without: [Duration; 3]) -> bool {
    let ratios = std::array::from_fn::<_, 3, _>(|at| with[at].div_duration_f32(without[at]));
    ratios.iter().all(|&ratio| ratio < 1.05) && ratios.iter().product::<f32>().cbrt() < 0.9
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::DeviceOptions;

    #[test]
    fn no_work_may_lose_and_all_together_must_gain() {
        let verdict = |with: [u64; 3]| {
            is_quicker(with.map(Duration::from_micros), [Duration::from_micros(100); 3])
        };
        assert!(verdict([50, 80, 102]));
        assert!(!verdict([20, 20, 120]));
        assert!(!verdict([97, 95, 99]));
    }

    /// Which verdict it is depends on what else has the GPU.
    #[test]
    fn tuning_decides_once_and_a_file_keeps_the_verdict() {
        let options = DeviceOptions::default().portable(false).fusion(true);
        let unproven = || {
            let device = Device::with_options(options.clone().force_matrix_units(true)).unwrap();
            device.executor().set_unproven(FastPath::MatrixUnits.into());
            device
        };
        let (device, file) = (unproven(), tempfile::NamedTempFile::new().unwrap());
        assert!(!device.has_matrix_units());
        device.tune(|| ()).unwrap();
        assert!(are_right(&device.sibling_on_matrix_units()).unwrap());

        device.save_tuning(file.path()).unwrap();
        let saved = std::fs::read_to_string(file.path()).unwrap();
        let verdict =
            if device.has_matrix_units() { "matrix-units on" } else { "matrix-units off" };
        assert!(saved.contains(verdict), "{saved}");
        std::fs::write(file.path(), saved.replace(verdict, "matrix-units on")).unwrap();
        let later = unproven();
        assert_eq!(later.load_tuning(file.path()).unwrap(), 0);
        assert!(later.has_matrix_units());
    }

    impl Device {
        fn has_matrix_units(&self) -> bool {
            self.fast_paths().contains(&FastPath::MatrixUnits)
        }
    }
}
