//! Ops that put elements in order, or draw them.

use smallvec::SmallVec;
use torch_macros::tensor_ops;
use torch_shaders::{DType, MapOp};

use super::axis;
use super::reduce::reduced_shape;
use crate::scope::{Bound, Handle, with_stack};
use crate::shape::Int;
use crate::tensor::{Temp, misuse};
use torch_plan::prims;

#[tensor_ops]
impl<'s> Temp<'s> {
    /// The elements along `dim` in order, and their positions as `I32`. Equals keep their order, and
    /// NaN is the largest.
    pub fn sort(self, dim: impl Int, descending: bool) -> (Self, Self) {
        let order = self.argsort(dim, descending);
        (self.at_least_1d().gather_or_zero(dim, order.at_least_1d()).reshape(self.shape()), order)
    }

    /// The positions that [`sort`](Self::sort) gives.
    pub fn argsort(self, dim: impl Int, descending: bool) -> Self {
        let lines = self.at_least_1d().transpose(axis(dim, self.at_least_1d().shape()), -1);
        lines.first_in_order(lines.size(-1), descending).transpose(dim, -1).reshape(self.shape())
    }

    /// The `k` largest along `dim`, or smallest, in order, and their positions as `I32`.
    pub fn topk(self, k: usize, dim: impl Int, largest: bool) -> (Self, Self) {
        if k > self.size(dim) {
            misuse!(
                "dimension {} of the shape {} does not have {k} elements",
                dim.get(),
                self.shape()
            );
        }
        let order = if k == 1 && largest {
            self.argmax(dim, true)
        } else {
            self.transpose(dim, -1).first_in_order(k, largest).transpose(dim, -1)
        };
        (self.gather_or_zero(dim, order), order)
    }

    /// The median of all elements: of an even number, the lower of the middle two. It is NaN if there is one, or if there are no
    /// floats at all. Elements that equal it share its gradient.
    pub fn median(self) -> Self {
        if self.numel() == 0 && self.dtype().is_floating_point() {
            return self.mean();
        }
        let (median, _) = self.detach().reshape([self.numel()]).median_dim(0, false);
        median.with_backward([self], |grad, [x], median| {
            let is_median = x.eq(median) | x.isnan();
            [is_median.where_cond(grad.widened() / is_median.sum(), 0)]
        })
    }

    /// The medians along `dim`, as [`median`](Self::median) finds them, and their positions as `I32`.
    pub fn median_dim(self, dim: impl Int, keepdim: bool) -> (Self, Self) {
        let lines = self.at_least_1d();
        let axis = axis(dim, lines.shape());
        let Some(last) = lines.size(axis).checked_sub(1) else {
            misuse!("the shape {} has no elements to choose from in dimension {axis}", self.shape())
        };
        let lower_half = lines.transpose(axis, -1).first_in_order(last / 2 + 1, false);
        let mut position = lower_half.narrow(-1, -1, 1).transpose(axis, -1);
        if self.dtype().is_floating_point() {
            let nans = lines.isnan().where_cond(lines.positions(axis), i32::MAX);
            let first_nan = nans.min_dim(axis, true);
            position = first_nan.eq(i32::MAX).where_cond(position, first_nan);
        }
        let shape = reduced_shape(self.shape(), self.sorted_axes(dim.get()), keepdim);
        (lines.gather_or_zero(axis, position).reshape(shape), position.reshape(shape))
    }

    /// Draws `samples` positions of the last dimension, as `I32`, with these elements as weights.
    /// A weight that is negative or not finite, or a row of zeros, raises a [fault](crate::Fault).
    pub fn multinomial(self, samples: usize, replacement: bool) -> Self {
        let (weights, mut shape) = (self.detach().widened(), self.shape());
        let choices = self.size(-1);
        if choices == 0 || (samples > choices && !replacement) {
            misuse!("{samples} samples cannot be drawn from the shape {shape}");
        }
        let is_wrong = weights.lt(0) | !weights.isfinite();
        let weights = weights.fault_where(is_wrong, weights, "a weight is negative or not finite");
        let all_zero = "the weights of a row add up to";
        if !replacement || samples == 1 {
            // Each choice waits an exponential time at its own rate, and the first to come win.
            // Logarithms keep the least weight ahead of one that is zero.
            let uniform = (self.scope().random_bits(shape) + 0.5) / 2f64.powi(32);
            let wait = -(-uniform.clamp_max(1f32.next_down())).log1p();
            let scores = weights.log() - wait.log();
            let is_empty = scores.max_dim(-1, true).eq(f32::NEG_INFINITY);
            return scores.topk(samples, -1, true).1.fault_where(is_empty, 0, all_zero);
        }
        // The weights become integers that add up to about 2³¹. A running sum of floats is rounded
        // unevenly, and so could rise across a weight of zero.
        let largest = weights.max_dim(-1, true);
        let weights = weights / largest.fault_where(largest.eq(0), 0, all_zero);
        let shares = weights / weights.sum_dim(-1, true) * 2f64.powi(31);
        let totals = shares.round().to_dtype(DType::U32).wrapping_cumsum(-1);
        shape[self.dim() - 1] = samples;
        let bits = self.scope().random_bits(shape);
        let operands = [bits, bits, totals.narrow(-1, -1, 1).expand(shape)];
        let draws =
            self.scope().record(prims::Map(MapOp::FractionOf), DType::U32, shape, &operands);
        // A binary search, for the number of totals that a draw has passed.
        let mut passed = self.scope().full(shape, 0);
        for bit in (0..=choices.ilog2()).rev() {
            let further = passed + (1usize << bit);
            passed = (further.lt(choices) & totals.gather_or_zero(-1, further - 1).le(draws))
                .where_cond(further, passed);
        }
        passed
    }

    /// The positions of the first `count` elements in the order of each line of the last dimension.
    fn first_in_order(self, count: usize, descending: bool) -> Self {
        let (len, mut shape) = (self.size(-1), self.shape());
        shape[self.dim() - 1] = count;
        if shape.numel() == 0 {
            return self.scope().full(shape, 0);
        }
        let (scope, rows) = (self.scope().id, self.numel() / len);
        // What the next pass reads: the elements at first, and then keys and positions.
        let mut given = SmallVec::<[Handle; 2]>::from_slice(&[self.detach().handle]);
        for pass in prims::Sort::passes([rows, len, count].map(|size| size as u32), descending) {
            let new = |dtype| Bound::New(dtype, [rows, pass.pitch as usize].into());
            let results = [new(DType::I32), new(DType::U32)];
            let results = results.into_iter().take(if pass.is_last { 1 } else { 2 });
            let bound: SmallVec<[Bound; 4]> =
                given.iter().map(|&it| Bound::Read(it)).chain(results).collect();
            let made = with_stack(|stack| stack.push_with_results(scope, pass.into(), &bound));
            given = made.into_iter().flatten().rev().collect();
        }
        Self::new(given[0]).narrow(1, 0, count).reshape(shape)
    }
}
