//! Resizes the window many times while scopes run in `Update`, then loses the GPU and goes on.
//!
//! Under the layer in `tests/suite/drivers`, the driver also finds the window out of date with no warning, and loses the
//! GPU itself. Otherwise the device is destroyed.

use std::path::Path;
use std::time::{Duration, Instant};

use bevy::prelude::*;
use bevy::window::{Window, WindowResized};
use torch::prelude::*;
use torch_bevy::TorchDevice;

use crate::{Pond, SIDE, ZOOM};

const RESIZES: u32 = 300;
const OUTDATINGS: u32 = 50;
/// The steps that the water must take on the second device.
const STEPS: u32 = 100;

#[derive(Default)]
struct Progress {
    resizes: u32,
    outdatings: u32,
    /// The first device, and a tensor on it.
    lost: Option<(torch::Device, Tensor)>,
}

pub(crate) fn add(app: &mut App) {
    app.add_systems(Update, (keep_submitting.map(crate::unless_lost), endure));
}

/// Submits for as long as a game's `Update` might, so that some fall in the time of a resize.
fn keep_submitting() -> torch::Result<()> {
    let start = Instant::now();
    while start.elapsed() < Duration::from_millis(100) {
        try_scope!({ escape!(torch::ones([64]).exp()) })?;
    }
    Ok(())
}

fn endure(
    mut progress: Local<Progress>,
    mut window: Single<&mut Window>,
    mut resized: MessageReader<WindowResized>,
    device: Res<TorchDevice>,
    pond: Res<Pond>,
    mut exit: MessageWriter<AppExit>,
) -> Result {
    if progress.resizes < RESIZES {
        progress.resizes += u32::from(resized.read().count() > 0);
        let side = SIDE * ZOOM - 1 - progress.resizes % 64;
        window.resolution.set_physical_resolution(side, side);
        return Ok(());
    }
    let fault = |name| Some(Path::new(&std::env::var_os("TORCH_SCOPE_FAULTS")?).join(name));
    if let Some(outdate) = fault("outdate").filter(|_| progress.outdatings < OUTDATINGS) {
        // The file goes once the window has been configured.
        if !outdate.exists() {
            std::fs::write(outdate, "")?;
            progress.outdatings += 1;
        }
        return Ok(());
    }
    match &progress.lost {
        None => {
            progress.lost = Some(((**device).clone(), pond.height.clone()));
            match fault("lose") {
                Some(lose) => std::fs::write(lose, "")?,
                None => device.wgpu_device().destroy(),
            }
        }
        Some((lost, old)) if *lost != **device && pond.steps >= STEPS => {
            let Err(error @ torch::Error::Device { .. }) = old.try_to_vec::<f32>() else {
                return Err("a tensor of the lost device did not give `Error::Device`".into());
            };
            if !pond.height.try_to_vec::<f32>()?.iter().any(|height| height.abs() > 0.02) {
                return Err("the water is still on the new device".into());
            }
            info!("it survived {RESIZES} resizes and a loss, and an old tensor says: {error}");
            exit.write(AppExit::Success);
        }
        Some(_) => {}
    }
    Ok(())
}
