//! Ops that put elements in order, or draw them.

use torch_macros::tensor_ops;
use torch_shaders::{DType, MapOp};

use super::axis;
use crate::shape::Int;
use crate::tensor::{Temp, misuse};
use torch_plan::prims;

/// Up to this many comparisons, and this length, each element is compared with all the others in one
/// kernel. Past either, a sorting network takes fewer comparisons and more dispatches.
const ALL_PAIRS_WORK: usize = 1 << 28;
const ALL_PAIRS_LEN: usize = 4096;
/// From this length on, `topk` puts only a part of each row in order.
const GROUPED_LEN: usize = 3072;

#[tensor_ops]
impl<'s> Temp<'s> {
    /// The elements along `dim` in order, and their positions as `I32`. Equals keep their order, and
    /// NaN is the largest.
    pub fn sort(self, dim: impl Int, descending: bool) -> (Self, Self) {
        let order = self.argsort(dim, descending);
        (self.at_least_1d().gather(dim, order.at_least_1d()).reshape(self.shape()), order)
    }

    /// The positions that [`sort`](Self::sort) gives.
    pub fn argsort(self, dim: impl Int, descending: bool) -> Self {
        let lines = self.at_least_1d().transpose(axis(dim, self.at_least_1d().shape()), -1);
        let order = lines.sort_keys(descending).order();
        order.reshape(lines.shape()).transpose(dim, -1).reshape(self.shape())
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
            let lines = self.transpose(dim, -1);
            let mut shape = lines.shape();
            shape[lines.dim() - 1] = k;
            lines.sort_keys(largest).first_in_order(k).reshape(shape).transpose(dim, -1)
        };
        (self.gather(dim, order), order)
    }

    /// Draws `samples` positions of the last dimension, as `I32`, with these elements as weights.
    /// The GPU cannot check them: they must be finite, not negative, and not all zero.
    pub fn multinomial(self, samples: usize, replacement: bool) -> Self {
        let (weights, mut shape) = (self.detach().widened(), self.shape());
        let choices = self.size(-1);
        if choices == 0 || (samples > choices && !replacement) {
            misuse!("{samples} samples cannot be drawn from the shape {shape}");
        }
        if !replacement || samples == 1 {
            // Each choice waits an exponential time at its own rate, and the first to come win.
            // Logarithms keep the least weight ahead of one that is zero.
            let uniform = (self.scope().random_bits(shape) + 0.5) / 2f64.powi(32);
            let wait = -(-uniform.clamp_max(1f32.next_down())).log1p();
            return (weights.log() - wait.log()).topk(samples, -1, true).1;
        }
        // The weights become integers that add up to about 2³¹. A running sum of floats is rounded
        // unevenly, and so could rise across a weight of zero.
        let weights = weights / weights.max_dim(-1, true);
        let shares = weights / weights.sum_dim(-1, true) * 2f64.powi(31);
        let totals = shares.round().to_dtype(DType::U32).cumsum(-1);
        shape[self.dim() - 1] = samples;
        let bits = self.scope().random_bits(shape);
        let operands = [bits, bits, totals.narrow(-1, -1, 1).expand(shape)];
        let draws =
            self.scope().record(prims::Map(MapOp::FractionOf), DType::U32, shape, &operands);
        // A binary search, for the number of totals that a draw has passed.
        let mut passed = self.scope().full(shape, 0);
        for bit in (0..=choices.ilog2()).rev() {
            let further = passed + (1usize << bit);
            passed = (further.lt(choices) & totals.gather(-1, further - 1).le(draws))
                .where_cond(further, passed);
        }
        passed
    }

    /// A matrix of `U32`, with a row for each line, whose rising order is the one that is wanted.
    fn sort_keys(self, descending: bool) -> Self {
        let keys =
            self.scope().record(prims::Map(MapOp::SortKey), DType::U32, self.shape(), &[self]);
        let len = self.size(-1);
        if descending { !keys } else { keys }.reshape([self.numel() / len.max(1), len])
    }

    fn order(self) -> Self {
        let len = self.size(1);
        match len <= ALL_PAIRS_LEN && self.numel().saturating_mul(len) <= ALL_PAIRS_WORK {
            true => self.order_by_rank(),
            false => self.order_by_network(),
        }
    }

    /// The positions of the `k` least keys of each row, in order.
    ///
    /// A long row is cut into groups. The `k` least keys lie in the `k` groups whose own least come first,
    /// so only those are looked at further.
    fn first_in_order(self, k: usize) -> Self {
        let (rows, len) = (self.size(0), self.size(1));
        // This leaves as many groups as there are keys in the chosen ones.
        let group = (len / k.max(1)).isqrt();
        if len < GROUPED_LEN || group < 3 || k == 0 {
            return self.order().narrow(1, 0, k);
        }
        let keys_at = |at: Self| at.lt(len).where_cond(self.gather(1, at), u32::MAX);
        let count = len.div_ceil(group);
        let all = self.scope().arange(count * group).expand([rows, count * group]);
        let chosen = keys_at(all).unflatten(1, [count, group]).min_dim(2, false).first_in_order(k);
        // In the order of their positions, so that the first of equals still wins.
        let chosen = chosen.gather(1, chosen.to_dtype(DType::U32).order());
        let at = (chosen.unsqueeze(2) * group + self.scope().arange(group)).flatten(1, 2);
        at.gather(1, keys_at(at).first_in_order(k))
    }

    /// Whether each (key, position) of `a` sorts before that of `b`.
    fn precedes(a: (Self, Self), b: (Self, Self)) -> Self {
        a.0.lt(b.0) | (a.0.eq(b.0) & a.1.lt(b.1))
    }

    fn order_by_rank(self) -> Self {
        let all = [self.size(0), self.size(1), self.size(1)];
        let (own, other) = (self.unsqueeze(2).expand(all), self.unsqueeze(1).expand(all));
        let ranks =
            Self::precedes((other, own.positions(2)), (own, own.positions(1))).sum_dim(2, false);
        ranks.zeros_like().scatter(1, ranks, self.positions(1))
    }

    /// Batcher's bitonic network. Every step is the same kernel with other arguments.
    fn order_by_network(self) -> Self {
        let (len, padded) = (self.size(1), self.size(1).next_power_of_two());
        let mut keys = self.pad(&[0, padded - len], u32::MAX);
        let mut order = keys.positions(1);
        for run in (1..=padded.ilog2()).map(|bits| 1usize << bits) {
            for distance in (0..run.ilog2()).rev().map(|bits| 1usize << bits) {
                let at = keys.positions(1);
                let partner = (keys.gather(1, at ^ distance), order.gather(1, at ^ distance));
                let wants_first = (at & distance).eq(0).eq((at & run).eq(0));
                let swaps = Self::precedes(partner, (keys, order)).eq(wants_first);
                (keys, order) =
                    (swaps.where_cond(partner.0, keys), swaps.where_cond(partner.1, order));
            }
        }
        order.narrow(1, 0, len)
    }
}
