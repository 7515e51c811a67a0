//! Ops that normalise rows. The planner fuses each into one kernel.

use torch_macros::tensor_ops;
use torch_shaders::{DType, ReduceOp};

use crate::autograd::is_grad_enabled;
use crate::shape::{Int, Shape, ShapeEdits, product};
use crate::tensor::{Operand, Temp, misuse};
use torch_plan::ReduceShape;
use torch_plan::prims;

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
        let dims = self.trailing_dims(weight.arg().describe().0);
        (self.standardised(dims, true, eps) * weight + bias).to_dtype(self.dtype())
    }

    /// Divides the last dimensions, those that `weight` has, by their root mean square, then scales
    /// them by `weight`.
    pub fn rms_norm(self, weight: impl Operand<'s>, eps: f64) -> Self {
        let dims = self.trailing_dims(weight.arg().describe().0);
        (self.standardised(dims, false, eps) * weight).to_dtype(self.dtype())
    }

    /// Brings each channel, dimension 1, to mean 0 and variance 1 with the statistics given, then
    /// scales and shifts it. All four have the shape `[channels]`.
    pub fn batch_norm(
        self,
        mean: impl Operand<'s>,
        variance: impl Operand<'s>,
        weight: impl Operand<'s>,
        bias: impl Operand<'s>,
        eps: f64,
    ) -> Self {
        let (mean, variance) = (self.per_channel(mean), self.per_channel(variance));
        let (weight, bias) = (self.per_channel(weight), self.per_channel(bias));
        let normal = (self.widened() - mean) / (variance.expand(self.shape()) + eps).sqrt();
        // Its steps' own rules would each keep a value of the full size. This one keeps only the input.
        (normal * weight + bias).to_dtype(self.dtype()).with_backward(
            [self, mean, variance, weight, bias],
            move |grad, [x, mean, variance, weight, _], _| {
                let mut others = x.all_dims();
                others.remove(1);
                let [(grads, dims), (xs, _), (means, _)] =
                    [grad, x, mean].map(|it| it.as_rows(others));
                let total = |terms| Temp::sum_dim(terms, dims, false).reshape(mean.shape());
                let inverse = (variance + eps).rsqrt();
                let of_bias = total(grads.widened());
                let of_weight = total(grads.widened() * (xs.widened() - means)) * inverse;
                let scale = weight * inverse;
                let of_variance = of_weight * scale * inverse * -0.5;
                [grad.widened() * scale, -of_bias * scale, of_variance, of_weight, of_bias]
            },
        )
    }

    /// Splits the channels, dimension 1, into `groups`, brings each group of each sample to mean 0
    /// and variance 1, then scales and shifts each channel.
    pub fn group_norm(
        self,
        groups: usize,
        weight: impl Operand<'s>,
        bias: impl Operand<'s>,
        eps: f64,
    ) -> Self {
        let (weight, bias) = (self.per_channel(weight), self.per_channel(bias));
        if groups == 0 || !self.size(1).is_multiple_of(groups) {
            misuse!(
                "the channels of the shape {} cannot be split into {groups} groups",
                self.shape()
            );
        }
        let x = self.widened().flatten(1, -1);
        let normal =
            x.reshape([x.size(0), groups, x.size(1) / groups]).standardised([2].into(), true, eps);
        (normal.reshape(self.shape()) * weight + bias).to_dtype(self.dtype())
    }

    /// Divides by the length along `dim`, or by `eps` if that is more.
    pub fn normalize(self, dim: impl Int, eps: f64) -> Self {
        let x = self.widened();
        (x / x.norm_dim(2.0, dim.get(), true).clamp_min(eps)).to_dtype(self.dtype())
    }

    /// Divides the last dimensions, `dims`, by their root mean square, as `F32`. With `centred`, their
    /// mean is taken off first.
    fn standardised(self, dims: Shape, centred: bool, eps: f64) -> Self {
        let (shape, dtype) = self.describe();
        let (outer, cols) = shape.split_at(dims[0]);
        let [outer, cols] = [outer, cols].map(|sizes| product(sizes.iter().copied()));
        let rows = ReduceShape { outer: outer as u32, cols: cols as u32, inner: 1 };
        if dtype.is_floating_point()
            && (1..=i32::MAX as usize).contains(&shape.numel())
            && !(self.requires_grad() && is_grad_enabled())
        {
            let prim = prims::Standardise::new(rows, centred, eps as f32);
            return self.scope().record(prim, DType::F32, shape, &[self]);
        }
        let x = self.widened();
        let x = if centred { x - x.mean_dim(dims, true) } else { x };
        x * (x.square().mean_dim(dims, true) + eps).rsqrt()
    }

    /// A vector with a value for each channel, shaped to broadcast against this.
    fn per_channel(self, values: impl Operand<'s>) -> Self {
        let (values, mut shape) = (self.scope().lift(values), self.shape());
        if shape.get(1).is_none_or(|&channels| values.shape() != [channels]) {
            misuse!(
                "the shape {} does not have a value for each channel of {shape}",
                values.shape()
            );
        }
        shape.fill(1);
        shape[1] = values.numel();
        values.widened().reshape(shape)
    }

    /// A NaN stays one whatever is taken from it, and reaches its whole row through the sum.
    fn below_max(self, dim: impl Int) -> Self {
        let x = self.widened();
        if x.numel() == 0 { x } else { x - x.detach().reduce(ReduceOp::Peak, dim.get(), true) }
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
