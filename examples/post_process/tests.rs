//! The screen against an `f64` filter of the same frame's scene, through resizes.

use super::*;
use crate::ink::{LUMA, SHARPNESS, THRESHOLD};

/// `[height, width, 4]`, as the texture holds it.
fn pixels(engine: &Engine, texture: &wgpu::Texture) -> Vec<f64> {
    let raw = TextureOptions::new(ImageLayout::Hwc, ColorSpace::Raw);
    let image = engine.torch.with(|| Tensor::from_texture(texture, raw)).unwrap();
    image.to_vec::<f32>().into_iter().map(f64::from).collect()
}

/// The pixel at `x` and `y` of the inked scene, and how much of its colour the ink leaves.
fn inked(scene: &[f64], [width, height]: [i32; 2], x: i32, y: i32) -> ([f64; 3], f64) {
    let color = |x: i32, y: i32| {
        let at = 4 * (y.clamp(0, height - 1) * width + x.clamp(0, width - 1)) as usize;
        [0, 1, 2].map(|channel| 1.055 * scene[at + channel].powf(1.0 / 2.4) - 0.055)
    };
    let luma = |x, y| color(x, y).iter().zip(LUMA).map(|(c, w)| c * f64::from(w)).sum::<f64>();
    let blurred = |f: &dyn Fn(i32) -> f64| (f(-1) + 2.0 * f(0) + f(1)) / 4.0;
    let slope = |x: i32, y: i32| {
        let across = blurred(&|d| luma(x + 1, y + d) - luma(x - 1, y + d));
        let down = blurred(&|d| luma(x + d, y + 1) - luma(x + d, y - 1));
        (across.abs() + down.abs()) / 2.0
    };
    let edge = blurred(&|dy| blurred(&|dx| slope(x + dx, y + dy)));
    let paper = 1.0 / (1.0 + (f64::from(SHARPNESS) * (edge - f64::from(THRESHOLD))).exp());
    (color(x, y).map(|channel| channel * paper), paper)
}

#[test]
fn each_frame_shows_its_own_scene_inked_through_resizes() {
    let mut engine = Engine::headless().unwrap();
    let mut game = PostProcess::new(&engine);
    let mut held = Vec::new();
    for size in [[64, 48], [101, 67], [1, 1], [37, 90], [64, 48]] {
        // The first frame after a resize, and one of a scene that has moved on.
        for frames in [1, 3] {
            game.frame += 20;
            let submits = engine.torch.counters().submits;
            let screen = screen::play_headless(&mut engine, &mut game, size, frames).unwrap();
            assert_eq!(engine.torch.counters().submits, submits);
            held.push(engine.torch.memory_stats().active_bytes);

            let [scene, shown] = [&game.scene, &screen].map(|texture| pixels(&engine, texture));
            let (size, mut dark) = (size.map(|side| side as i32), 0);
            for (at, shown) in (0..).zip(shown.chunks(4)).step_by(3) {
                let (expected, paper) = inked(&scene, size, at % size[0], at / size[0]);
                let close = |(a, b): (&f64, &f64)| (a - b).abs() < 0.6 / 255.0;
                assert!(shown.iter().zip(&expected).all(close), "{shown:?} is not {expected:?}");
                dark += 3 * i32::from(paper < 0.5);
            }
            let share = 100 * dark / (size[0] * size[1]);
            assert!(size == [1, 1] || (5..70).contains(&share), "{share}% of {size:?} is ink");
        }
    }
    assert!(held.iter().all(|&bytes| bytes == held[0]), "{held:?}");
}
