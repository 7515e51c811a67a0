//! Ops that normalise rows. Each is a composition that the planner fuses into one kernel.

use torch_macros::tensor_ops;

use crate::shape::{Int, Shape};
use crate::tensor::{Operand, Temp, misuse};

#[tensor_ops]
impl<'s> Temp<'s> {
    /// `exp(x) / sum(exp(x))` along `dim`, without overflow.
    pub fn softmax(self, dim: impl Int) -> Self {
        let weights = self.below_max(dim).exp();
        (weights * weights.sum_dim(dim.get(), true).reciprocal()).to_dtype(self.dtype())
    }

    /// The logarithm of [`softmax`](Self::softmax), without underflow.
    pub fn log_softmax(self, dim: impl Int) -> Self {
        let shifted = self.below_max(dim);
        (shifted - shifted.exp().sum_dim(dim.get(), true).log()).to_dtype(self.dtype())
    }

    /// Brings the last dimensions, those that `weight` has, to mean 0 and variance 1, then scales
    /// them by `weight` and adds `bias`.
    pub fn layer_norm(self, weight: impl Operand<'s>, bias: impl Operand<'s>, eps: f64) -> Self {
        let (x, dims) = (self.widened(), self.trailing_dims(weight.arg().describe().0));
        let centred = x - x.mean_dim(dims, true);
        let normal = centred * (centred.square().mean_dim(dims, true) + eps).rsqrt();
        (normal * weight + bias).to_dtype(self.dtype())
    }

    /// Divides the last dimensions, those that `weight` has, by their root mean square, then scales
    /// them by `weight`.
    pub fn rms_norm(self, weight: impl Operand<'s>, eps: f64) -> Self {
        let (x, dims) = (self.widened(), self.trailing_dims(weight.arg().describe().0));
        (x * (x.square().mean_dim(dims, true) + eps).rsqrt() * weight).to_dtype(self.dtype())
    }

    fn below_max(self, dim: impl Int) -> Self {
        let x = self.widened();
        if x.numel() == 0 { x } else { x - x.max_dim(dim.get(), true) }
    }

    fn trailing_dims(self, mut trailing: Shape) -> Shape {
        if trailing.is_empty() || !self.shape().ends_with(&trailing) {
            misuse!("the shape {} does not end with the weight's, {trailing}", self.shape());
        }
        let first = self.dim() - trailing.len();
        trailing.iter_mut().zip(first..).for_each(|(size, dim)| *size = dim);
        trailing
    }
}
