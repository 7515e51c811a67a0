//! Products of vectors. They are elementwise work and sums, and so fuse with what is around them.

use torch_macros::tensor_ops;
use torch_shaders::DType;

use super::{axis, fitted, stack};
use crate::shape::{Int, shapes};
use crate::tensor::operand::promote;
use crate::tensor::{Operand, Temp, misuse};

#[tensor_ops]
impl<'s> Temp<'s> {
    /// The dot product of two vectors of one length. For batches of them, use [`vecdot`](Self::vecdot).
    pub fn dot(self, other: impl Operand<'s>) -> Self {
        let other = self.scope().lift(other);
        if self.dim() != 1 || self.shape() != other.shape() {
            misuse!(
                "it takes two vectors of one length, not the shapes {} and {}; for batches, use `vecdot`",
                self.shape(),
                other.shape()
            );
        }
        self.vecdot(other, 0)
    }

    /// The dot products of the vectors along `dim`, once both operands are broadcast.
    pub fn vecdot(self, other: impl Operand<'s>, dim: impl Int) -> Self {
        let ([a, b], dtype) = self.as_factors(self.scope().lift(other));
        a.checked_mul(b).sum_dim(dim.get(), false).to_dtype(dtype)
    }

    /// The cross products of the vectors along `dim`, which has size 3 in both operands. The other dimensions broadcast.
    ///
    /// ```
    /// let (x, y) = (torch::tensor(&[1, 0, 0], [3]), torch::tensor(&[0, 1, 0], [3]));
    /// assert_eq!(x.cross(&y, -1).to_vec::<i32>(), [0, 0, 1]);
    /// ```
    pub fn cross(self, other: impl Operand<'s>, dim: impl Int) -> Self {
        let other = self.scope().lift(other);
        let shape = fitted(shapes::broadcast(&self.shape(), &other.shape()));
        let from_end = shape.len() - axis(dim, shape);
        if [self, other].iter().any(|it| it.dim() < from_end || it.size(it.dim() - from_end) != 3) {
            misuse!(
                "dimension {} must have size 3 in both of the shapes {} and {}",
                dim.get(),
                self.shape(),
                other.shape()
            );
        }
        let (factors, dtype) = self.as_factors(other);
        let [a, b] = factors.map(|it| [0, 1, 2].map(|at| it.expand(shape).select(dim, at)));
        let components = [(1, 2), (2, 0), (0, 1)].map(|(i, j)| a[i] * b[j] - a[j] * b[i]);
        stack(&components, dim).to_dtype(dtype)
    }

    /// Both operands in the dtype that products of them are summed in, and the dtype of the result.
    fn as_factors(self, other: Self) -> ([Self; 2], DType) {
        let dtype = promote(&[self.into(), other.into()]);
        if dtype == DType::Bool {
            misuse!("it takes numbers, not bool; convert with `to_dtype`");
        }
        ([self.to_dtype(dtype.accumulator()), other.to_dtype(dtype.accumulator())], dtype)
    }
}
