//! Stops the water, and compares what the window shows with what the tensor says that it should.

use std::path::PathBuf;

use bevy::diagnostic::DiagnosticsStore;
use bevy::prelude::*;
use bevy::render::view::screenshot::{Screenshot, ScreenshotCaptured};
use torch_bevy::TorchDiagnosticsPlugin;

use crate::{Pond, SIDE, Simulation, ZOOM};

const STEPS: u32 = 200;

pub(crate) fn add(app: &mut App, file: PathBuf) {
    let stopped = |pond: Res<Pond>| pond.steps == STEPS;
    let judge = move |shot: On<ScreenshotCaptured>,
                      pond: Res<Pond>,
                      diagnostics: Res<DiagnosticsStore>,
                      mut exit: MessageWriter<AppExit>| {
        let outcome = save(&shot.image, &file)
            .and_then(|()| check_picture(&shot.image, &pond.height.to_vec()))
            .and_then(|()| check_diagnostics(&diagnostics));
        exit.write(outcome.map_or_else(
            |error| {
                error!("the check failed: {error}");
                AppExit::error()
            },
            |()| AppExit::Success,
        ));
    };
    let shoot = |mut commands: Commands, mut taken: Local<bool>| {
        if !std::mem::replace(&mut *taken, true) {
            commands.spawn(Screenshot::primary_window());
        }
    };
    // In the very frame of the last step, so a write that came a frame late would fail.
    app.configure_sets(Update, Simulation.run_if(not(stopped)))
        .add_systems(Update, shoot.after(Simulation).run_if(stopped))
        .add_observer(judge);
}

fn pixels(image: &Image) -> impl Iterator<Item = (u32, u32, [u8; 3])> {
    let pixel = |at: u32| {
        let (x, y) = (at % image.width(), at / image.width());
        let color = image.get_color_at(x, y).expect("a window's format is one of colours");
        (x, y, color.to_srgba().to_u8_array_no_alpha())
    };
    (0..image.width() * image.height()).map(pixel)
}

fn save(image: &Image, file: &PathBuf) -> Result {
    let mut bytes = format!("P6 {} {} 255\n", image.width(), image.height()).into_bytes();
    bytes.extend(pixels(image).flat_map(|(_, _, color)| color));
    Ok(std::fs::write(file, bytes)?)
}

fn check_picture(image: &Image, heights: &[f32]) -> Result {
    let waves = heights.iter().filter(|height| height.abs() > 0.02).count();
    if waves < heights.len() / 10 || image.size() != UVec2::splat(SIDE * ZOOM) {
        return Err(format!("{waves} cells have waves, in a window of {}", image.size()).into());
    }
    let mut worst = 0;
    for (x, y, shown) in pixels(image) {
        let height = heights[(y / ZOOM * SIDE + x / ZOOM) as usize];
        let water =
            vec3(0.0, 0.02, 0.1).lerp(vec3(0.2, 0.7, 1.0), 1.0 / (1.0 + (-8.0 * height).exp()));
        let offset = (uvec2(x, y).as_vec2() + 0.5) / (SIDE * ZOOM) as f32 - 0.5;
        let expected = LinearRgba::from_vec3(water * (1.0 - 1.8 * offset.length_squared()));
        let expected = Srgba::from(expected).to_u8_array_no_alpha();
        worst = (0..3).map(|at| shown[at].abs_diff(expected[at])).fold(worst, u8::max);
        // Colours are rounded to bytes twice on the way.
        if worst > 2 {
            return Err(format!("the pixel at {x}, {y} is {shown:?}, not {expected:?}").into());
        }
    }
    info!("{waves} cells have waves, and each pixel is within {worst} of 255 of its tensor");
    Ok(())
}

fn check_diagnostics(diagnostics: &DiagnosticsStore) -> Result {
    let spans = ["ripple", "vignette"].into_iter().flat_map(|name| {
        [TorchDiagnosticsPlugin::span_cpu(name), TorchDiagnosticsPlugin::span_gpu(name)]
    });
    for path in spans.chain([TorchDiagnosticsPlugin::ACTIVE, TorchDiagnosticsPlugin::PEAK]) {
        if !diagnostics.get_measurement(&path).is_some_and(|it| it.value > 0.0) {
            return Err(format!("nothing was measured for {path}").into());
        }
    }
    Ok(())
}
