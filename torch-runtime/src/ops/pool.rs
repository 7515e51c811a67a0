//! Pooling over the last dimensions.

use torch_macros::tensor_ops;

use super::{Pair, Window};
use crate::tensor::{Temp, misuse};

#[tensor_ops]
impl<'s> Temp<'s> {
    /// The largest in each window of the last two dimensions.
    pub fn max_pool2d(self, window: Window) -> Self {
        let largest = self.pooling_windows(window, f64::NEG_INFINITY).max_dim([-4, -3], false);
        largest.to_dtype(self.dtype()).with_backward([self], move |grad, [x], _| {
            // The first of equals gets it all.
            let windows = x.pooling_windows(window, f64::NEG_INFINITY);
            let taps = windows.flatten(-4, -3);
            let shares = taps
                .positions(-3)
                .eq(taps.argmax(-3, true))
                .where_cond(grad.widened().unsqueeze(-3), 0);
            [shares.reshape(windows.shape()).fold(window, x.shape())]
        })
    }

    /// The mean of each window of the last two dimensions.
    pub fn avg_pool2d(self, window: Window) -> Self {
        let windows = self.pooling_windows(window, 0.0);
        let shape = windows.shape();
        let means = match self.tap_counts(window) {
            Some(counts) => windows.sum_dim([-4, -3], false) / counts,
            None => windows.mean_dim([-4, -3], false),
        };
        means.to_dtype(self.dtype()).with_backward([self], move |grad, [x], _| {
            let share = match x.tap_counts(window) {
                Some(counts) => grad.widened() / counts,
                None => grad.widened() / (window.size[0] * window.size[1]),
            };
            [share.unsqueeze(-3).unsqueeze(-3).expand(shape).fold(window, x.shape())]
        })
    }

    /// The largest in each window of the last dimension. Of `window`, the widths count.
    pub fn max_pool1d(self, window: Window) -> Self {
        self.unsqueeze(-2).max_pool2d(window.widths_only()).squeeze(-2)
    }

    /// The mean of each window of the last dimension. Of `window`, the widths count.
    pub fn avg_pool1d(self, window: Window) -> Self {
        self.unsqueeze(-2).avg_pool2d(window.widths_only()).squeeze(-2)
    }

    /// Means over the last two dimensions, in windows that bring those to `size`.
    pub fn adaptive_avg_pool2d(self, size: impl Pair) -> Self {
        let ([rows, cols], height, width) = (size.both(), self.size(-2), self.size(-1));
        if [rows, cols, height, width].contains(&0) {
            misuse!("the shape {} cannot be pooled to {:?}", self.shape(), [rows, cols]);
        }
        if [rows, cols] == [1, 1] {
            return self.mean_dim([-2, -1], true);
        }
        let across = self.widened().adaptive_means(self.dim() - 1, cols);
        across.adaptive_means(self.dim() - 2, rows).to_dtype(self.dtype())
    }

    /// The means of `count` windows along `axis`, which overlap unless that divides its size.
    pub(super) fn adaptive_means(self, axis: usize, count: usize) -> Self {
        let size = self.size(axis);
        if size.is_multiple_of(count) {
            return self.unflatten(axis, [count, size / count]).mean_dim(axis + 1, false);
        }
        let longest = size.div_ceil(count) + 1;
        let grid = self.scope().zeros([count, longest]);
        let first = (grid.positions(0) * size).floor_divide(count);
        let end = ((grid.positions(0) + 1) * size + (count - 1)).floor_divide(count);
        let at = first + grid.positions(1);
        // An index of -1 reads as 0.
        let taps = self.index_select(axis, at.lt(end).where_cond(at, -1).flatten(0, 1));
        let lengths = (end - first).select(1, 0);
        let lengths = lengths.along(axis, self.dim());
        taps.unflatten(axis, [count, longest]).sum_dim(axis + 1, false) / lengths
    }

    fn pooling_windows(self, window: Window, fill: f64) -> Self {
        if (0..2).any(|axis| window.both_paddings(axis) > window.reach(axis)) {
            misuse!("the padding of {window:?} is more than half its size");
        }
        self.widened().windows(window, fill)
    }

    /// What each window's sum is divided by, unless all count every one of their elements.
    fn tap_counts(self, window: Window) -> Option<Self> {
        let (counts, first) = (window.counts(self.shape()), self.dim() - 2);
        let sizes = [self.size(first), self.size(first + 1)];
        let is_whole = |axis: usize| {
            (window.counts_padding || window.both_paddings(axis) == 0)
                && window.overhang(axis, sizes[axis], counts[axis]) == 0
        };
        if is_whole(0) && is_whole(1) {
            return None;
        }
        let [rows, cols] = [0, 1].map(|axis| {
            let at = window.taps(self.scope(), axis, counts[axis]);
            let counted = match window.counts_padding {
                true => at.lt(sizes[axis] + window.end_padding[axis]),
                false => at.ge(0) & at.lt(sizes[axis]),
            };
            counted.sum_dim(1, false)
        });
        Some(rows.outer(cols))
    }

    /// A vector, shaped to broadcast along `axis` of `rank` dimensions.
    pub(super) fn along(self, axis: usize, rank: usize) -> Self {
        (axis + 1..rank).fold(self, |vector, _| vector.unsqueeze(-1))
    }
}
