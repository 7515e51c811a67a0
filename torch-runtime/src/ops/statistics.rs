//! Reductions that are composed of others.

use torch_macros::tensor_ops;

use super::axis;
use crate::shape::{Int, Ints};
use crate::tensor::Temp;

/// A running sum is made within blocks of this length, and then over the blocks' totals.
const BLOCK: usize = 16;

#[tensor_ops]
impl<'s> Temp<'s> {
    /// The unbiased variance of all elements.
    pub fn var(self) -> Self {
        self.var_dim(self.all_dims(), true, false)
    }

    /// The variance over one dimension or several. If `unbiased`, it divides by one less than the count.
    pub fn var_dim(self, dims: impl Ints, unbiased: bool, keepdim: bool) -> Self {
        let (x, dims) = (self.widened(), &dims.list()[..]);
        let squares = (x - x.mean_dim(dims, true)).square().sum_dim(dims, keepdim);
        (squares / (x.numel() / squares.numel().max(1)).saturating_sub(unbiased.into()))
            .to_dtype(self.dtype())
    }

    /// The root of [`var`](Self::var).
    pub fn std(self) -> Self {
        self.std_dim(self.all_dims(), true, false)
    }

    /// The root of [`var_dim`](Self::var_dim).
    pub fn std_dim(self, dims: impl Ints, unbiased: bool, keepdim: bool) -> Self {
        self.widened().var_dim(dims, unbiased, keepdim).root(2.0).to_dtype(self.dtype())
    }

    /// The Euclidean length of all elements.
    pub fn norm(self) -> Self {
        self.norm_dim(2.0, self.all_dims(), false)
    }

    /// The `p`-norm over one dimension or several. `p` may be 0 or infinite.
    pub fn norm_dim(self, p: f64, dims: impl Ints, keepdim: bool) -> Self {
        let x = self.widened();
        let norm = match p {
            f64::INFINITY => x.abs().max_dim(dims, keepdim),
            f64::NEG_INFINITY => x.abs().min_dim(dims, keepdim),
            0.0 => x.ne(0).sum_dim(dims, keepdim),
            1.0 => x.abs().sum_dim(dims, keepdim),
            2.0 => x.square().sum_dim(dims, keepdim).root(p),
            _ => x.abs().pow(p).sum_dim(dims, keepdim).root(p),
        };
        norm.to_dtype(self.dtype())
    }

    /// `log(sum(exp(x)))` over one dimension or several, without overflow.
    pub fn logsumexp(self, dims: impl Ints, keepdim: bool) -> Self {
        let (x, dims) = (self.widened(), &dims.list()[..]);
        let max =
            if x.numel() == 0 { x.sum_dim(dims, true) } else { x.detach().max_dim(dims, true) };
        let shift = max.masked_fill(max.isinf(), 0);
        let sum = (x - shift).exp().sum_dim(dims, keepdim);
        (sum.log() + shift.reshape(sum.shape())).to_dtype(self.dtype())
    }

    /// The running sum along `dim`. Truth values are counted, as `I32`.
    pub fn cumsum(self, dim: impl Int) -> Self {
        let shape = self.at_least_1d().shape();
        let (axis, dtype) = (axis(dim, shape), self.counted().dtype());
        let size = |sizes: &[usize]| crate::shape::product(sizes.iter().copied());
        let lines =
            self.detach().reshape([size(&shape[..axis]), shape[axis], size(&shape[axis + 1..])]);
        let sums = lines.to_dtype(dtype.accumulator()).running_sum();
        let dim = dim.get();
        sums.reshape(self.shape()).to_dtype(dtype).with_backward([self], move |grad, _, _| {
            [grad.at_least_1d().flip(dim).cumsum(dim).flip(dim).reshape(grad.shape())]
        })
    }

    /// Along the middle of three dimensions.
    fn running_sum(self) -> Self {
        let (outer, len, inner) = (self.size(0), self.size(1), self.size(2));
        if len <= BLOCK {
            let all = self.unsqueeze(1).expand([outer, len, len, inner]);
            return all.masked_fill(all.positions(2).gt(all.positions(1)), 0).sum_dim(2, false);
        }
        let blocks = len.div_ceil(BLOCK);
        let padded = self.pad(&[0, 0, 0, blocks * BLOCK - len], 0).reshape([
            outer.saturating_mul(blocks),
            BLOCK,
            inner,
        ]);
        let within = padded.running_sum().reshape([outer, blocks, BLOCK, inner]);
        // An index of -1 reads as 0.
        let before =
            within.select(2, -1).running_sum().index_select(1, self.scope().arange(blocks) - 1);
        (within + before.unsqueeze(2)).flatten(1, 2).narrow(1, 0, len)
    }

    /// The `p`th root, whose gradient at 0 is 0, as PyTorch's norms have it.
    fn root(self, p: f64) -> Self {
        let nonzero = self.masked_fill(self.eq(0), 1);
        if p == 2.0 { nonzero.sqrt() } else { nonzero.pow(p.recip()) }.masked_fill(self.eq(0), 0)
    }
}
