//! Ops that find the bin which a value falls in, and count what each bin holds.

use torch_macros::tensor_ops;
use torch_plan::prims::Writing;
use torch_shaders::DType;

use super::OutOfRange;
use crate::tensor::operand::promote;
use crate::tensor::{Number, Operand, Temp, misuse};

#[tensor_ops]
impl<'s> Temp<'s> {
    /// For each of `values`, the position at which it would be inserted to keep our last dimension in rising order, as `I32`.
    /// That is before any equals, or with `right` after them. NaN is the largest, as in [`sort`](Self::sort).
    ///
    /// A single sequence takes values of any shape. A batch of them takes values that differ from it only in the last dimension.
    ///
    /// ```
    /// let (times, now) = (torch::tensor(&[0.0f32, 1.0, 4.0], [3]), torch::tensor(&[1.0f32, 2.5], [2]));
    /// assert_eq!(times.searchsorted(&now, false).to_vec::<i32>(), [1, 2]);
    /// assert_eq!(times.searchsorted(&now, true).to_vec::<i32>(), [2, 2]);
    /// ```
    pub fn searchsorted(self, values: impl Operand<'s>, right: bool) -> Self {
        let dtype = promote(&[self.into(), values.arg()]);
        let scope = self.scope().innermost(&[values.arg()]);
        let values = scope.bring_as(values.arg(), dtype).detach();
        let (own, shape) = (self.shape(), values.shape());
        let lines = match (&own[..], &shape[..]) {
            ([_], _) => values.reshape([values.numel()]),
            ([batch @ .., _], [theirs @ .., _]) if batch == theirs => values,
            _ => misuse!("values of the shape {shape} do not fit sequences of the shape {own}"),
        };
        let (sorted, len) = (scope.bring(self.into()).detach().in_memory(), self.size(-1));
        // A binary search, which finds the number of elements that a value passes from its highest bit down.
        let mut passed = scope.full(lines.shape(), 0);
        let (is_nan, is_float) = (lines.isnan(), dtype.is_floating_point());
        for bit in (0..usize::BITS - len.leading_zeros()).rev() {
            let last = passed + ((1usize << bit) - 1);
            let element = sorted.gather_or_zero(-1, last).to_dtype(dtype);
            let passes = match (right, is_float) {
                (true, true) => element.le(lines) | is_nan,
                (true, false) => element.le(lines),
                (false, true) => !element.ge(lines) & !element.isnan(),
                (false, false) => element.lt(lines),
            };
            passed = (passes & last.lt(len)).where_cond(last + 1, passed);
        }
        passed.reshape(shape)
    }

    /// How often each integer below `bins` occurs in this vector, as `I32`. Any other raises a [fault](crate::Fault).
    ///
    /// PyTorch takes the number of bins from the largest element, which would have to be read. For its `weights`, use
    /// `torch::zeros([bins]).scatter_add(0, indices, weights)`.
    pub fn bincount(self, bins: usize) -> Self {
        self.expect_indices();
        if self.dim() != 1 {
            misuse!("it takes a vector, not the shape {}", self.shape());
        }
        if bins == 0 && self.numel() > 0 {
            misuse!("there must be a bin to count in");
        }
        self.tallied(bins, OutOfRange::Faults)
    }

    /// How many elements lie in each of `bins` equal parts of the range from `min` to `max`, in our dtype. The last bin includes
    /// `max`. Elements outside the range, and NaN, are left out.
    ///
    /// If `min` equals `max`, the range is that of the elements. One that is not finite then raises a [fault](crate::Fault).
    ///
    /// ```
    /// let luminance = torch::tensor(&[0.1f32, 0.2, 0.6, 1.0, 7.0], [5]);
    /// assert_eq!(luminance.histc(4, 0.0, 1.0).to_vec::<f32>(), [2.0, 0.0, 1.0, 1.0]);
    /// ```
    pub fn histc(self, bins: usize, min: impl Number, max: impl Number) -> Self {
        let (x, scope) = (self.detach().widened().reshape([self.numel()]), self.scope());
        let [min, max] = [min.scalar(), max.scalar()].map(|bound| bound.as_f64() as f32);
        if bins == 0 {
            misuse!("there must be a bin to count in");
        }
        if min > max || !(max - min).is_finite() {
            misuse!("the range from {min} to {max} is reversed, or not finite");
        }
        let (low, high) = if min < max || x.numel() == 0 {
            (scope.scalar(min), scope.scalar(max))
        } else {
            let (least, most) = (x.min(), x.max());
            let (width, is_flat) = (most - least, least.eq(most));
            let reason = "the range of the elements is not finite; its width is";
            (
                (least - is_flat.to_dtype(DType::F32)).fault_where(
                    !width.isfinite(),
                    width,
                    reason,
                ),
                most + is_flat,
            )
        };
        let place = (x - low) * bins / (high - low);
        let bin = place.to_dtype(DType::I32).clamp(0, bins - 1);
        let bin = (x.ge(low) & x.le(high)).where_cond(bin, -1);
        bin.tallied(bins, OutOfRange::Passes).to_dtype(self.dtype())
    }

    /// Counts a vector of indices. Integers add up to the same in any order, so atomics do it.
    fn tallied(self, bins: usize, outside: OutOfRange) -> Self {
        let zeros = self.scope().full([bins], 0);
        if self.numel() == 0 {
            return zeros;
        }
        zeros.written_at(Writing::ScatterAdd, 0, self, self.scope().full(self.shape(), 1), outside)
    }
}
