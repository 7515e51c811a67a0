//! Ops that run along a dimension, each result building on the one before.

use torch_macros::tensor_ops;
use torch_plan::{ReduceShape, prims};
use torch_shaders::DType;

use super::axis;
use crate::shape::{Int, product};
use crate::tensor::{Operand, Temp, misuse};

#[tensor_ops]
impl<'s> Temp<'s> {
    /// The running sum along `dim`. Truth values are counted, as `I32`. A sum of integers that does
    /// not fit in 32 bits raises a [fault](crate::Fault).
    pub fn cumsum(self, dim: impl Int) -> Self {
        let sums = self.wrapping_cumsum(dim);
        match self.dtype() {
            DType::Bool => sums,
            // The first sum to wrap is far from the one before plus its own term.
            _ => sums.unless_wrapped_from(|| (sums - self).to_dtype(DType::F32) + self),
        }
    }

    /// Like [`cumsum`](Self::cumsum), where integers wrap around.
    pub fn wrapping_cumsum(self, dim: impl Int) -> Self {
        let axis = axis(dim, self.at_least_1d().shape());
        let sums = self.counted().at_least_1d().scanned(None, axis).reshape(self.shape());
        sums.with_backward([self], move |grad, _, _| {
            [grad.at_least_1d().flip(axis).cumsum(axis).flip(axis).reshape(grad.shape())]
        })
    }

    /// The running product along `dim`. It stays 0 from a zero on, even beside an infinity or a NaN. Truth values give `I32`.
    /// A product of integers that does not fit in 32 bits raises a [fault](crate::Fault).
    pub fn cumprod(self, dim: impl Int) -> Self {
        let factors = self.counted().at_least_1d();
        let axis = axis(dim, factors.shape());
        // A linear scan whose only term is the first factor.
        let terms = factors.positions(axis).eq(0).where_cond(factors, 0);
        if factors.dtype().is_floating_point() {
            return terms.linear_scan(factors, axis, false).reshape(self.shape());
        }
        let products = terms.scanned(Some(factors), axis);
        let estimate = || products.shifted(1, axis).to_dtype(DType::F32) * factors + terms;
        products.unless_wrapped_from(estimate).reshape(self.shape())
    }

    /// `y[t] = factor[t] * y[t - 1] + self[t]` along `dim`, from 0. With `reverse` it goes from the end, and
    /// takes `y[t + 1]`. `factor` broadcasts to our shape, and where it is 0 the line starts anew, even after
    /// an infinity or a NaN. PyTorch has no such op.
    ///
    /// ```
    /// // Discounted returns. An episode ends with the second step.
    /// let rewards = torch::tensor(&[1.0f32, 2.0, 4.0, 8.0], [4]);
    /// let discounts = torch::tensor(&[0.5f32, 0.0, 0.5, 0.5], [4]);
    /// assert_eq!(rewards.linear_scan(&discounts, 0, true).to_vec::<f32>(), [2.0, 2.0, 8.0, 8.0]);
    /// ```
    pub fn linear_scan(self, factor: impl Operand<'s>, dim: impl Int, reverse: bool) -> Self {
        let scope = self.scope().innermost(&[factor.arg()]);
        let (terms, factors) = (scope.bring(self.into()).widened(), scope.bring(factor.arg()));
        let axis = axis(dim, terms.shape());
        if factors.layout().expand(terms.shape()).is_none() {
            misuse!(
                "factors of the shape {} do not fit the shape {}",
                factors.shape(),
                self.shape()
            );
        }
        let factors = factors.to_dtype(terms.dtype()).in_memory().expand(terms.shape());
        let turned = |lines: Self| if reverse { lines.flip(axis) } else { lines };
        let results = turned(turned(terms).scanned(Some(turned(factors)), axis));
        let results =
            results.with_backward([terms, factors], move |grad, [_, factors], results| {
                let onward = if reverse { -1 } else { 1 };
                let own = grad.linear_scan(factors.shifted(-onward, axis), axis, !reverse);
                [own, own * results.shifted(onward, axis)]
            });
        results.to_dtype(self.dtype())
    }

    /// With no gradient. Factors have our shape, dtype and scope.
    pub(super) fn scanned(self, factors: Option<Self>, axis: usize) -> Self {
        let shape = self.shape();
        if shape.numel() == 0 {
            return self.detach();
        }
        let [outer, cols, inner] = [0..axis, axis..axis + 1, axis + 1..shape.len()]
            .map(|axes| product(shape[axes].iter().copied()) as u32);
        let operands = [self, factors.unwrap_or(self)].map(|it| it.detach().in_memory());
        let operands = &operands[..1 + usize::from(factors.is_some())];
        let scan = prims::Scan(ReduceShape { outer, cols, inner });
        self.scope().record(scan, self.dtype(), shape, operands)
    }

    /// Moves each position of `axis` on by `shift`. Zeros come in at the other end.
    pub(super) fn shifted(self, shift: i32, axis: usize) -> Self {
        self.gather_or_zero(axis, self.positions(axis) - shift)
    }
}
