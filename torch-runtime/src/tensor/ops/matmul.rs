//! Matrix products.

use torch_macros::tensor_ops;

use crate::scope::Prim;
use crate::shape::Shape;
use crate::tensor::{Operand, Temp, misuse};

#[tensor_ops]
impl<'s> Temp<'s> {
    /// The matrix product of the last two dimensions. The others broadcast, and a vector stands for
    /// one row on the left or one column on the right. Transposed operands are read as they lie.
    pub fn matmul(self, other: impl Operand<'s>) -> Self {
        let scope = self.scope().innermost(&[other.arg()]);
        let (a, b) = (scope.bring(self.into()), scope.bring(other.arg()));
        if a.dtype() != b.dtype() || !a.dtype().is_floating_point() {
            misuse!("it takes two tensors of one float dtype, not {} and {}", a.dtype(), b.dtype());
        }
        let left = if a.dim() == 1 { a.unsqueeze(0) } else { a };
        let right = if b.dim() == 1 { b.unsqueeze(1) } else { b };
        let batch = match (&left.shape()[..], &right.shape()[..]) {
            ([a @ .., _, k], [b @ .., other_k, _]) if k == other_k => {
                Shape::from(a).broadcast(&b.into())
            }
            _ => None,
        };
        let Some(batch) = batch else {
            misuse!("the shapes {} and {} cannot be multiplied", a.shape(), b.shape())
        };

        let mut shape = batch;
        for (operand, size) in [(a, left.size(-2)), (b, right.size(-1))] {
            if operand.dim() > 1 {
                shape.push(size);
            }
        }
        left.in_memory().batched_product(right.in_memory(), batch).reshape(shape)
    }

    /// `self · weightᵀ`, for a `weight` of the shape `[out, in]`. A bias added to it joins its kernel.
    pub fn linear(self, weight: impl Operand<'s>) -> Self {
        self.matmul(self.scope().lift(weight).t())
    }

    /// The outer product of two vectors.
    pub fn outer(self, other: impl Operand<'s>) -> Self {
        let other = self.scope().lift(other);
        if (self.dim(), other.dim()) != (1, 1) {
            misuse!("it takes two vectors, not the shapes {} and {}", self.shape(), other.shape());
        }
        self.unsqueeze(1) * other
    }

    /// The product's elements in order, under whatever shape suits the kernels.
    fn batched_product(self, other: Self, batch: Shape) -> Self {
        let (m, k, n) = (self.size(-2), self.size(-1), other.size(-1));
        let matrices = |rows, cols| {
            let mut shape = batch;
            shape.push(rows);
            shape.push(cols);
            shape
        };
        if k == 0 {
            return self.scope().record(Prim::Const(0), self.dtype(), matrices(m, n), &[]);
        }
        // One right matrix for the whole batch makes it one tall product.
        let tall = Shape::from([batch.numel().saturating_mul(m), k]);
        let one_right = other.numel() == k.saturating_mul(n) && !batch.is_empty();
        if let Some(layout) = self.layout().reshape(tall).filter(|_| one_right) {
            return self.relayout(layout).batched_product(other.reshape([k, n]), Shape::default());
        }
        let (a, b) = (self.expand(matrices(m, k)), other.expand(matrices(k, n)));
        // The matrix-vector kernel wants the vector on the left.
        match n == 1 {
            true => self.scope().record(
                Prim::PLAIN_MATMUL,
                self.dtype(),
                matrices(n, m),
                &[b.transpose(-1, -2), a.transpose(-1, -2)],
            ),
            false => self.scope().record(Prim::PLAIN_MATMUL, self.dtype(), matrices(m, n), &[a, b]),
        }
    }
}
