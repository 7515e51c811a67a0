//! Ops that change an image's size, in the last two dimensions.

use torch_macros::tensor_ops;
use torch_shaders::DType;

use super::Pair;
use crate::shape::Shape;
use crate::tensor::{Temp, misuse};

#[tensor_ops]
impl<'s> Temp<'s> {
    /// Resizes to `size` by repeating or dropping: PyTorch's `interpolate(mode="nearest")`.
    pub fn upsample_nearest2d(self, size: impl Pair) -> Self {
        let mut image = self;
        for (dim, to) in [-2, -1].into_iter().zip(size.both()) {
            let from = self.size(dim);
            let source = (self.scope().arange(to) * (from as f32 / to as f32)).to_dtype(DType::I32);
            image = image.index_select(dim, source.clamp_max(from.saturating_sub(1)));
        }
        image
    }

    /// Resizes to `size` by blending neighbours: PyTorch's `interpolate(mode="bilinear")`.
    /// With `align_corners`, the centres of the corner pixels stay in place, and not the corners.
    pub fn upsample_bilinear2d(self, size: impl Pair, align_corners: bool) -> Self {
        let mut image = self.widened();
        for (dim, to) in [-2, -1].into_iter().zip(size.both()) {
            let (from, at) = (self.size(dim), self.scope().arange(to));
            let last = from.saturating_sub(1);
            let source = match align_corners {
                true => at * (last as f64 / to.saturating_sub(1).max(1) as f64),
                false => ((at + 0.5) * (from as f64 / to as f64) - 0.5).clamp_min(0),
            };
            let low = source.to_dtype(DType::I32).clamp_max(last);
            let weight = if dim == -2 { (source - low).unsqueeze(1) } else { source - low };
            let next = image.index_select(dim, (low + 1).clamp_max(last));
            image = image.index_select(dim, low).blend(next, weight);
        }
        image.to_dtype(self.dtype())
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
