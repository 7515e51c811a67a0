//! Reductions that are composed of others.

use torch_macros::tensor_ops;

use super::reduce::reduced_shape;
use crate::shape::Ints;
use crate::tensor::Temp;

#[tensor_ops]
impl<'s> Temp<'s> {
    /// The unbiased variance of all elements.
    pub fn var(self) -> Self {
        self.var_dim(self.all_dims(), true, false)
    }

    /// The variance over one dimension or several. If `unbiased`, it divides by one less than the count.
    pub fn var_dim(self, dims: impl Ints, unbiased: bool, keepdim: bool) -> Self {
        let axes = self.sorted_axes(dims);
        let (rows, dims) = self.as_rows(axes);
        let x = rows.widened();
        let squares = (x - x.mean_dim(dims, true)).square().sum_dim(dims, false);
        let squares = squares.reshape(reduced_shape(self.shape(), axes, keepdim));
        (squares / (self.numel() / squares.numel().max(1)).saturating_sub(unbiased.into()))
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

    /// The `p`th root, whose gradient at 0 is 0, as PyTorch's norms have it.
    fn root(self, p: f64) -> Self {
        let nonzero = self.masked_fill(self.eq(0), 1);
        if p == 2.0 { nonzero.sqrt() } else { nonzero.pow(p.recip()) }.masked_fill(self.eq(0), 0)
    }
}
