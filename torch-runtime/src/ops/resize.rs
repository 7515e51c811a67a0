//! Ops that change an image's size, in the last two dimensions.

use torch_macros::tensor_ops;

use super::{Interpolation, Pair};
use crate::shape::Shape;
use crate::tensor::{Temp, misuse};

#[tensor_ops]
impl<'s> Temp<'s> {
    /// Resizes to `size` by repeating or dropping: PyTorch's `interpolate(mode="nearest")`.
    pub fn upsample_nearest2d(self, size: impl Pair) -> Self {
        self.interpolate(size.both(), Interpolation::nearest())
    }

    /// Resizes to `size` by blending neighbours: PyTorch's `interpolate(mode="bilinear")`.
    /// With `align_corners`, the centres of the corner pixels stay in place, and not the corners.
    pub fn upsample_bilinear2d(self, size: impl Pair, align_corners: bool) -> Self {
        self.interpolate(size.both(), Interpolation::linear().align_corners(align_corners))
    }

    /// Turns `[…, channels * factor², height, width]` into `[…, channels, height * factor, width * factor]`.
    pub fn pixel_shuffle(self, factor: usize) -> Self {
        let ([batch, channels, height, width], area) =
            (self.as_images(), factor.saturating_mul(factor));
        if factor == 0 || channels % area != 0 {
            misuse!(
                "the channels of the shape {} are not a multiple of {factor} squared",
                self.shape()
            );
        }
        let pixels = self
            .reshape([batch, channels / area, factor, factor, height, width])
            .permute([0, 1, 4, 2, 5, 3]);
        pixels.reshape(self.with_image([channels / area, height * factor, width * factor]))
    }

    /// The inverse of [`pixel_shuffle`](Self::pixel_shuffle).
    pub fn pixel_unshuffle(self, factor: usize) -> Self {
        let [batch, channels, height, width] = self.as_images();
        if factor == 0 || height % factor != 0 || width % factor != 0 {
            misuse!(
                "the height and width of the shape {} are not multiples of {factor}",
                self.shape()
            );
        }
        let pixels = self
            .reshape([batch, channels, height / factor, factor, width / factor, factor])
            .permute([0, 1, 3, 5, 2, 4]);
        pixels.reshape(self.with_image([
            channels * factor * factor,
            height / factor,
            width / factor,
        ]))
    }

    /// [`lerp`](Self::lerp) as a weighted sum, in which an infinite pixel stays infinite.
    pub(super) fn blend(self, other: Self, weight: Self) -> Self {
        self * (1 - weight.expand(self.shape())) + other * weight
    }

    /// The shape with all its leading dimensions as one.
    fn as_images(self) -> [usize; 4] {
        match self.shape()[..] {
            [ref batch @ .., channels, height, width] => {
                [Shape::from(batch).numel(), channels, height, width]
            }
            _ => misuse!("the shape {} does not end with channels, height and width", self.shape()),
        }
    }

    fn with_image(self, image: [usize; 3]) -> Shape {
        let mut shape = self.shape();
        shape[self.dim() - 3..].copy_from_slice(&image);
        shape
    }
}
