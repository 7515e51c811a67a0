//! Matrix products.

use torch_macros::tensor_ops;

use super::fitted;
use super::weight::{WeightArg, WeightOperand};
use crate::shape::shapes::{self, MatmulSizes};
use crate::shape::{Shape, ShapeEdits};
use crate::tensor::operand::Arg;
use crate::tensor::{Operand, Temp, misuse};
use torch_plan::Layout;
use torch_plan::prims;

/// From this many matrices of up to 4×4 on, such as a skeleton's, their products are elementwise work.
const MANY_SMALL: usize = 1024;

#[tensor_ops]
impl<'s> Temp<'s> {
    /// The matrix product of the last two dimensions. The others broadcast, and a vector stands for
    /// one row on the left or one column on the right. Transposed operands are read as they lie.
    pub fn matmul(self, other: impl Operand<'s>) -> Self {
        self.product(other.arg(), false)
    }

    /// `self · weightᵀ`, for a `weight` of the shape `[out, in]`. A bias added to it joins its kernel.
    ///
    /// A [`Quantized`](crate::Quantized) weight is multiplied in this value's own dtype. It is never unpacked in
    /// memory, except for a gradient.
    pub fn linear(self, weight: impl WeightOperand<'s>) -> Self {
        match weight.weight_arg() {
            WeightArg::Plain(floats) => self.product(floats, true),
            WeightArg::Loaded(floats) => {
                self.to_dtype(floats.dtype()).product(Arg::Tensor(floats), true)
            }
            WeightArg::Quantized(quantized) => quantized.planes().multiply(self),
        }
    }

    /// The outer product of two vectors.
    pub fn outer(self, other: impl Operand<'s>) -> Self {
        let other = self.scope().lift(other);
        if (self.dim(), other.dim()) != (1, 1) {
            misuse!("it takes two vectors, not the shapes {} and {}", self.shape(), other.shape());
        }
        self.unsqueeze(1) * other
    }

    /// The same matrices, copied if their rows or columns do not start at aligned quads.
    fn realigned(self) -> Self {
        let (layout, rank) = (self.layout(), self.dim());
        let turn = |layout: Layout, turned: bool| {
            if turned { layout.transpose(rank - 2, rank - 1) } else { layout }
        };
        let turned = layout.strides[rank - 2] == 1;
        let rows = turn(layout, turned);
        if rows.has_rows_of_quads() || rows.strides[..rank].contains(&0) {
            return self;
        }
        let mut wider = rows.shape;
        wider[rank - 1] = wider[rank - 1].next_multiple_of(64);
        let region = Layout::contiguous(wider).narrow(rank - 1, 0, rows.shape[rank - 1]);
        let piece = std::iter::once((region, self.relayout(rows)));
        let copy = self.scope().assemble(self.dtype(), wider, piece);
        copy.relayout(turn(region, turned))
    }

    /// It works on layouts, and makes only the views that the primitive takes.
    fn product(self, other: Arg, transposed: bool) -> Self {
        let scope = self.scope().innermost(&[other]);
        let (a, b) = (scope.bring(self.into()).in_memory(), scope.bring(other).in_memory());
        let (dtype, mut left, mut right) = (a.dtype(), a.layout(), b.layout());
        if dtype != b.dtype() || !dtype.is_floating_point() {
            misuse!("it takes two tensors of one float dtype, not {dtype} and {}", b.dtype());
        }
        match right.shape.len() {
            2 if transposed => right = right.transpose(0, 1),
            3.. if transposed => misuse!("the weight {} has more than two dimensions", right.shape),
            _ => {}
        }
        let MatmulSizes { mut batch, mut m, k, n, result: shape } =
            fitted(shapes::matmul(&left.shape, &right.shape));
        if left.shape.len() == 1 {
            left = left.insert(0, 1);
        }
        if right.shape.len() == 1 {
            right = right.insert(1, 1);
        }
        if k == 0 || shape.numel() == 0 {
            return scope.record(prims::Constant::ZERO, dtype, shape, &[a, b]);
        }

        // One right matrix for the whole batch makes it one tall product.
        let tall = batch.numel().saturating_mul(m);
        if !batch.is_empty()
            && right.shape.numel() == k.saturating_mul(n)
            && let Some(rows) = left.reshape([tall, k].into())
        {
            let rank = right.shape.len();
            (left, batch, m) = (rows, Shape::default(), tall);
            right = right.only(rank - 2..rank);
        }
        let matrices = |rows, cols| {
            let mut shape = batch;
            shape.push(rows);
            shape.push(cols);
            shape
        };
        if !batch.is_empty() {
            let fits = "the batches broadcast";
            (left, right) = (
                left.expand(matrices(m, k)).expect(fits),
                right.expand(matrices(k, n)).expect(fits),
            );
        }
        if k <= 4 && m.max(n) <= 4 && batch.numel() >= MANY_SMALL {
            let each = matrices(m, n);
            let term = |at: usize| {
                let factor = |of: Self, line: Layout| of.relayout(line).expand(each).widened();
                factor(a, left.narrow(batch.len() + 1, at, 1))
                    * factor(b, right.narrow(batch.len(), at, 1))
            };
            return (1..k).fold(term(0), |sum, at| sum + term(at)).to_dtype(dtype).reshape(shape);
        }
        // The matrix-vector kernel wants the vector on the left.
        let turned = |layout: Layout| layout.transpose(batch.len(), batch.len() + 1);
        let (stored, operands) = match n == 1 {
            true => (matrices(n, m), [b.relayout(turned(right)), a.relayout(turned(left))]),
            false if !prims::Matmul::repays_aligned_rows(m, n, k) => {
                (matrices(m, n), [a.relayout(left), b.relayout(right)])
            }
            false => {
                (matrices(m, n), [a.relayout(left).realigned(), b.relayout(right).realigned()])
            }
        };
        let product = scope.record(prims::Matmul::PLAIN, dtype, stored, &operands);
        if stored == shape { product } else { product.relayout(Layout::contiguous(shape)) }
    }
}
