//! Pooling over the last dimensions.

use torch_macros::tensor_ops;
use torch_plan::Prim;
use torch_plan::prims::{Constant, Pool, Pooling};
use torch_shaders::DType;

use super::window::narrowed;
use super::{Pair, Window, fitted};
use crate::shape::shapes;
use crate::tensor::{Temp, misuse};

/// Larger windows must have under 2³¹ elements in all, so that no kernel runs for seconds.
const MAX_TAPS: usize = 64;

#[tensor_ops]
impl<'s> Temp<'s> {
    /// The largest in each window of the last two dimensions.
    pub fn max_pool2d(self, window: Window) -> Self {
        self.pooled(Pooling::Max, window).to_dtype(self.dtype())
    }

    /// The mean of each window of the last two dimensions.
    pub fn avg_pool2d(self, window: Window) -> Self {
        let sums = self.pooled(Pooling::Sum, window);
        let means = match self.tap_counts(window) {
            Some(counts) => sums / counts,
            None => sums / window.size[0].saturating_mul(window.size[1]),
        };
        means.to_dtype(self.dtype())
    }

    /// The largest in each window of the last dimension. Give each of `window`'s options one number.
    pub fn max_pool1d(self, window: Window) -> Self {
        self.unsqueeze(-2).max_pool2d(window.widths_only()).squeeze(-2)
    }

    /// The mean of each window of the last dimension. Give each of `window`'s options one number.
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
        let [first, end] = if size.saturating_add(1).saturating_mul(count) <= i32::MAX as usize {
            let at = grid.positions(0);
            [at * size, (at + 1) * size + (count - 1)].map(|it| it.floor_divide(count))
        } else {
            // Those products would pass 32 bits.
            let (size, count) = (size as u64, count as u64);
            [0, size + count - 1].map(|ahead| {
                let edges: Vec<_> =
                    (0..count).map(|at| ((at * size + ahead) / count) as i32).collect();
                self.scope().tensor(&edges, [edges.len(), 1]).expand(grid.shape())
            })
        };
        let at = first + grid.positions(1);
        // An index of -1 reads as 0.
        let taps = self.index_select_or_zero(axis, at.lt(end).where_cond(at, -1).flatten(0, 1));
        let lengths = (end - first).select(1, 0);
        let lengths = lengths.along(axis, self.dim());
        taps.unflatten(axis, [count, longest]).sum_dim(axis + 1, false) / lengths
    }

    /// The largest of each window, or its sum as `F32`.
    fn pooled(self, pooling: Pooling, window: Window) -> Self {
        if !self.dtype().is_floating_point() {
            misuse!("it takes floats, not {}; convert with `to_dtype`", self.dtype());
        }
        for axis in 0..2 {
            fitted(shapes::pooling(window.slide(axis), &window));
        }
        let to = window.counts(self.shape());
        window.expect_short_sides(self.shape());
        let [size, stride, padding, dilation, to] =
            [window.size, window.stride, window.padding, window.dilation, to].map(narrowed);
        self.through_windows(Pool { pooling, size, stride, padding, dilation, to })
    }

    /// The same for options that are known to fit.
    fn through_windows(self, pool: Pool) -> Self {
        let is_sum = pool.pooling == Pooling::Sum;
        let (dtype, mut shape) = (if is_sum { DType::F32 } else { self.dtype() }, self.shape());
        shape[self.dim() - 2..].copy_from_slice(&pool.to.map(|size| size as usize));
        if self.numel() == 0 {
            let padding = if is_sum { 0.0 } else { f32::NEG_INFINITY };
            return self.scope().record(Constant::of(padding.to_bits()), dtype, shape, &[self]);
        }
        if pool.taps() > MAX_TAPS && pool.taps().saturating_mul(shape.numel()) > i32::MAX as usize {
            misuse!(
                "windows of {:?} over the shape {} are past the limit of 2^31 elements in all",
                pool.size,
                self.shape()
            );
        }
        self.planes_through(pool, pool.to, dtype, None)
    }

    /// From the gradient of the result of `pool`, that of its operand.
    pub(crate) fn pooling_gradient(self, pool: Pool, x: Self) -> Self {
        let search = Pool { pooling: Pooling::ArgMax, ..pool };
        let winners = || x.detach().planes_through(search, pool.to, DType::I32, None);
        self.spread(pool, x, (pool.pooling == Pooling::Max).then(winners))
    }

    /// The window that has `pool`'s places on these planes.
    fn window_of(self, pool: Pool) -> Window {
        let [size, stride, padding, dilation, to] =
            [pool.size, pool.stride, pool.padding, pool.dilation, pool.to]
                .map(|pair| pair.map(|it| it as usize));
        let window = Window::new(size).stride(stride).dilation(dilation).uneven_padding(padding, 0);
        let sides = [self.size(-2), self.size(-1)];
        window.uneven_padding(padding, [0, 1].map(|at| window.overhang(at, sides[at], to[at])))
    }

    /// Gives each window's value to all its pixels of `x`, or to its winner.
    fn spread(self, pool: Pool, x: Self, winners: Option<Self>) -> Self {
        let to = narrowed([x.size(-2), x.size(-1)]);
        let prim = Pool { pooling: Pooling::Spread, to, ..pool };
        let spread = self.detach().planes_through(prim, to, x.dtype(), winners);
        match winners {
            None => spread.with_backward([self], move |grad, _, _| [grad.through_windows(pool)]),
            Some(winners) => spread.with_backward([self, winners], move |grad, [_, winners], _| {
                [grad.at_taps(pool, winners), winners]
            }),
        }
    }

    /// The pixel under one tap of each window, or 0 in the padding.
    fn at_taps(self, pool: Pool, taps: Self) -> Self {
        let (window, sides) = (self.window_of(pool), [self.size(-2), self.size(-1)]);
        let within = [taps.floor_divide(window.size[1]), taps.remainder(window.size[1])];
        let [row, col] = [0, 1].map(|axis| {
            taps.positions(taps.dim() - 2 + axis) * window.stride[axis]
                + within[axis] * window.dilation[axis]
                - window.padding[axis]
        });
        let is_inside = row.ge(0) & row.lt(sides[0]) & col.ge(0) & col.lt(sides[1]);
        let at = is_inside.where_cond(row * sides[1] + col, -1).flatten(-2, -1);
        self.flatten(-2, -1).gather_or_zero(-1, at).reshape(taps.shape())
    }

    /// Records a primitive that brings the last two dimensions to the size `to`.
    pub(super) fn planes_through(
        self,
        prim: impl Into<Prim>,
        to: [u32; 2],
        dtype: DType,
        second: Option<Self>,
    ) -> Self {
        let mut shape = self.shape();
        shape[self.dim() - 2..].copy_from_slice(&to.map(|size| size as usize));
        let operands = [self.in_memory(), second.unwrap_or(self)];
        self.scope().record(prim, dtype, shape, &operands[..1 + usize::from(second.is_some())])
    }

    /// What each window's sum is divided by, unless all count every one of their elements.
    fn tap_counts(self, window: Window) -> Option<Self> {
        let (counts, first) = (window.counts(self.shape()), self.dim() - 2);
        let sizes = [self.size(first), self.size(first + 1)];
        let is_whole = |axis: usize| {
            (window.counts_padding || window.slide(axis).both_pads() == 0)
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
