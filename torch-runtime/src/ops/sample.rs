//! Reads images between their pixels.

use torch_macros::tensor_ops;
use torch_shaders::DType;

use super::interpolate::keys;
use crate::tensor::{Operand, Temp, misuse};

/// What [`Temp::grid_sample`] finds outside the image.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum GridPadding {
    /// Zeros.
    Zeros,
    /// The nearest pixel of the edge.
    Border,
    /// The image, mirrored at each edge.
    Reflection,
}

/// How [`Temp::grid_sample_with`] finds the values between pixels.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum GridMode {
    /// A blend of the two nearest pixels along each axis.
    Bilinear,
    /// The nearest pixel, or of two the even one.
    Nearest,
    /// Keys's cubic through four pixels along each axis. It is for images only, and can overshoot.
    Bicubic,
}

/// A pixel along one axis, as its offset in the image, and its weight if it has neighbours to blend with.
type Tap<'s> = (Temp<'s>, Option<Temp<'s>>);

#[tensor_ops]
impl<'s> Temp<'s> {
    /// Reads `[batch, channels, height, width]` at the points of `grid`, blending the four nearest
    /// pixels. `grid` is `[batch, rows, columns, 2]`, with x before y, and the result is
    /// `[batch, channels, rows, columns]`. A volume has a depth before its height, and its grid is
    /// `[batch, layers, rows, columns, 3]`.
    ///
    /// -1 and 1 are the image's edges or, with `align_corners`, the centres of its edges' pixels.
    pub fn grid_sample(
        self,
        grid: impl Operand<'s>,
        padding: GridPadding,
        align_corners: bool,
    ) -> Self {
        self.grid_sample_with(grid, GridMode::Bilinear, padding, align_corners)
    }

    /// [`grid_sample`](Self::grid_sample) in any mode.
    pub fn grid_sample_with(
        self,
        grid: impl Operand<'s>,
        mode: GridMode,
        padding: GridPadding,
        align_corners: bool,
    ) -> Self {
        let grid = self.scope().lift(grid);
        let (image, points, rank) = (self.shape(), grid.shape(), self.dim());
        let fits = matches!(rank, 4 | 5) && points.len() == rank;
        if !fits || (points[0], points[rank - 1]) != (image[0], rank - 2) || image[2..].contains(&0)
        {
            misuse!(
                "it takes [batch, channels, height, width] with pixels, and a grid of \
                 [batch, rows, columns, 2], or both with a third axis, not {image} and {points}"
            );
        }
        if mode == GridMode::Bicubic && rank == 5 {
            misuse!("bicubic sampling takes images, not volumes of the shape {image}");
        }
        let mut shape = image;
        shape[2..].copy_from_slice(&points[1..rank - 1]);
        let (pixels, grid) = (self.widened().flatten(2, -1), grid.widened());

        // Any sum with this offset is negative, and so reads as 0.
        let outside = -(pixels.size(2) as i64);
        let (mut axes, mut stride) = (Vec::new(), 1);
        for (axis, &size) in image[2..].iter().rev().enumerate() {
            // Every op has the result's shape, so that they are fused.
            let at = grid.select(-1, axis).flatten(1, -1).unsqueeze(1);
            let mut taps = at.expand([shape[0], shape[1], at.size(2)]).taps(
                size,
                mode,
                padding,
                align_corners,
            );
            for (tap, (index, _)) in taps.iter_mut().enumerate() {
                // On the last pixel, a blend's second one is outside. Its weight is 0, which must not meet an infinity.
                let may_be_outside =
                    padding == GridPadding::Zeros || (mode == GridMode::Bilinear && tap == 1);
                *index = match may_be_outside {
                    true => {
                        index.to_dtype(DType::U32).lt(size).where_cond(*index * stride, outside)
                    }
                    false => index.clamp_max(size - 1) * stride,
                };
            }
            axes.push(taps);
            stride *= size;
        }
        let sampled = pixels.sampled(&axes, None).to_dtype(self.dtype()).reshape(shape);
        if mode == GridMode::Nearest { sampled.beside_empty(grid) } else { sampled }
    }

    /// The weighted sum over the taps of these axes, from `offset` on.
    fn sampled(self, axes: &[Vec<Tap<'s>>], offset: Option<Self>) -> Self {
        let Some((taps, others)) = axes.split_last() else {
            return self.gather_or_zero(2, offset.expect("an image has axes"));
        };
        let term = |&(own, weight): &Tap<'s>| {
            // Two offsets from outside are kept from overflowing with a third.
            let offset = offset.map_or(own, |offset| match others.len() {
                0 => offset + own,
                _ => (offset + own).clamp_min(-(self.size(2) as i64)),
            });
            let pixel = self.sampled(others, Some(offset));
            weight.map_or(pixel, |weight| pixel * weight)
        };
        taps[1..].iter().map(term).fold(term(&taps[0]), |sum, term| sum + term)
    }

    /// The pixels that these coordinates read along an axis of `size`.
    fn taps(
        self,
        size: usize,
        mode: GridMode,
        padding: GridPadding,
        align_corners: bool,
    ) -> Vec<Tap<'s>> {
        if mode == GridMode::Bicubic {
            return self.cubic_taps(size, padding, align_corners);
        }
        let at = self.in_pixels(size, padding, align_corners);
        if mode == GridMode::Nearest {
            return vec![(at.detach().round().to_dtype(DType::I32), None)];
        }
        let low = at.detach().floor();
        let (index, share) = (low.to_dtype(DType::I32), at - low);
        vec![(index, Some(1 - share)), (index + 1, Some(share))]
    }

    /// Here the padding applies to each pixel, and not to the point.
    fn cubic_taps(self, size: usize, padding: GridPadding, align_corners: bool) -> Vec<Tap<'s>> {
        let last = (size - 1) as f64;
        let (edge, span) = if align_corners { (0.0, last) } else { (-0.5, size as f64) };
        let at = (self + 1.0) * (span / 2.0) + edge;
        let tap = |offset: f64| {
            let pixel = at.detach().floor() + offset;
            let source = match padding {
                GridPadding::Zeros => pixel.clamp(-1.0, last + 1.0),
                GridPadding::Reflection if span > 0.0 => {
                    -((pixel - edge) % (2.0 * span) - span).abs() + (span + edge)
                }
                _ => pixel.clamp(0.0, last),
            };
            (source.to_dtype(DType::I32), Some(keys((at - pixel).abs(), -0.75)))
        };
        [-1.0, 0.0, 1.0, 2.0].map(tap).into()
    }

    /// A grid's coordinates along an axis of `size` pixels, where 0 is the centre of the first.
    fn in_pixels(self, size: usize, padding: GridPadding, align_corners: bool) -> Self {
        let last = (size - 1) as f64;
        let (edge, span) = if align_corners { (0.0, last) } else { (-0.5, size as f64) };
        let unit = match padding {
            // A triangle wave, which is the identity from -1 to 1.
            GridPadding::Reflection => ((self - 1.0) % 4.0 - 2.0).abs() - 1.0,
            _ => self,
        };
        let at = (unit + 1.0) * (span / 2.0) + edge;
        match padding {
            GridPadding::Zeros => at.clamp(-2.0, last + 2.0),
            // As in PyTorch, a point on the edge has no gradient.
            _ => at.le(0.0).where_cond(0.0, at.ge(last).where_cond(last, at)),
        }
    }
}
