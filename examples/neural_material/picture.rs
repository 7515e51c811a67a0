//! What there is to learn.

use std::path::Path;

use image::{Rgb, Rgb32FImage};
use torch::Tensor;

use crate::engine::Result;

pub(crate) fn open(path: &Path) -> Result<Rgb32FImage> {
    Ok(image::open(path).map_err(|error| format!("{}: {error}", path.display()))?.into_rgb32f())
}

/// A square wall of veined tiles in two colours, with dark joints.
pub(crate) fn tiles(side: u32) -> Rgb32FImage {
    Rgb32FImage::from_fn(side, side, |x, y| {
        let [u, v] = [x, y].map(|at| 4.0 * (at as f32 + 0.5) / side as f32);
        let swirl = |octave: i32| {
            let (scale, phase) = (1.9f32.powi(octave), u.floor() * 2.3 + v.floor() * 5.1);
            (scale * u + 2.0 * (scale * v + phase).sin()).sin() / scale
        };
        let vein = (3.0 * (u + v) + 6.0 * (1..7).map(swirl).sum::<f32>()).sin().abs().sqrt();
        let from_joint = [u, v].map(|at| (at - at.round()).abs());
        let light =
            (from_joint[0].min(from_joint[1]) * 40.0).clamp(0.2, 1.0) * (0.45 + 0.55 * vein);
        let is_pale = (u.floor() + v.floor()) % 2.0 == 0.0;
        Rgb(if is_pale { [0.95, 0.9, 0.8] } else { [0.15, 0.5, 0.45] }.map(|it| it * light))
    })
}

/// `[height, width, 3]`.
pub(crate) fn upload(image: &Rgb32FImage) -> Tensor {
    torch::tensor(image.as_raw(), [image.height() as usize, image.width() as usize, 3])
}
