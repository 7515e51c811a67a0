//! Reads images between their pixels.

use torch_macros::tensor_ops;
use torch_shaders::DType;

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

#[tensor_ops]
impl<'s> Temp<'s> {
    /// Reads `[batch, channels, height, width]` at the points of `grid`, blending the four nearest
    /// pixels. `grid` is `[batch, rows, columns, 2]`, with x before y, and the result is
    /// `[batch, channels, rows, columns]`.
    ///
    /// -1 and 1 are the image's edges or, with `align_corners`, the centres of its edges' pixels.
    pub fn grid_sample(
        self,
        grid: impl Operand<'s>,
        padding: GridPadding,
        align_corners: bool,
    ) -> Self {
        let grid = self.scope().lift(grid);
        let (shape, height, width) = match (&self.shape()[..], &grid.shape()[..]) {
            (&[batch, channels, height, width], &[grids, rows, columns, 2])
                if batch == grids && height * width > 0 =>
            {
                ([batch, channels, rows, columns], height, width)
            }
            _ => misuse!(
                "it takes [batch, channels, height, width] with pixels, and a grid of \
                 [batch, rows, columns, 2], not {} and {}",
                self.shape(),
                grid.shape()
            ),
        };
        let (pixels, grid) = (self.widened().flatten(2, 3), grid.widened());
        // Every op has the result's shape, so that they are fused.
        let [(columns, across), (rows, down)] = [(0, width), (1, height)].map(|(axis, size)| {
            let at = grid.select(3, axis).flatten(1, 2).unsqueeze(1);
            let at =
                at.expand([shape[0], shape[1], at.size(2)]).in_pixels(size, padding, align_corners);
            let low = at.detach().floor();
            let index = low.to_dtype(DType::I32);
            let stride = if axis == 0 { 1 } else { width };
            // Any sum with this is negative, and so reads as 0.
            let outside = -((height * width) as i64);
            let offset = |index: Self| match padding {
                GridPadding::Zeros => {
                    index.to_dtype(DType::U32).lt(size).where_cond(index * stride, outside)
                }
                _ => index.clamp_max(size - 1) * stride,
            };
            ([offset(index), offset(index + 1)], at - low)
        });
        let [top, bottom] = rows.map(|row| {
            let [left, right] = columns.map(|column| pixels.gather_or_zero(2, row + column));
            left.blend(right, across)
        });
        top.blend(bottom, down).to_dtype(self.dtype()).reshape(shape)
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
