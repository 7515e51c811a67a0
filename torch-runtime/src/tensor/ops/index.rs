//! Ops that pick elements by index. The GPU cannot raise an error, so an index out of range gives 0.

use torch_macros::tensor_ops;
use torch_shaders::DType;

use super::axis;
use crate::scope::Prim;
use crate::tensor::{Operand, Temp, misuse};

#[tensor_ops]
impl<'s> Temp<'s> {
    /// For each element of `index`, the element of `self` at that position of `dim` and at the same
    /// position of every other dimension.
    pub fn gather(self, dim: impl crate::Int, index: impl Operand<'s>) -> Self {
        let scope = self.scope().innermost(&[index.arg()]);
        let (table, index) = (scope.bring(self.into()).in_memory(), scope.bring(index.arg()));
        let (mut layout, shape) = (table.layout(), index.shape());
        let axis = axis(dim, layout.shape);
        if !matches!(index.dtype(), DType::I32 | DType::U32) {
            misuse!("indices must be i32 or u32, not {}", index.dtype());
        }
        if shape.len() != layout.shape.len()
            || (0..shape.len()).any(|other| other != axis && shape[other] > layout.shape[other])
        {
            misuse!(
                "indices of the shape {shape} do not fit the shape {} outside dimension {axis}",
                layout.shape
            );
        }
        if layout.shape[axis] == 0 && shape.numel() > 0 {
            misuse!("dimension {axis} of the shape {} has nothing to pick", layout.shape);
        }
        let prim = Prim::Gather { size: layout.shape[axis] as u32, stride: layout.strides[axis] };
        (layout.shape, layout.strides[axis]) = (shape, 0);
        scope.record(prim, table.dtype(), shape, &[table.relayout(layout), index])
    }

    /// The positions of `dim` that the vector `index` names, in its order.
    pub fn index_select(self, dim: impl crate::Int, index: impl Operand<'s>) -> Self {
        let index = self.scope().lift(index);
        if index.dim() > 1 {
            misuse!("the indices must be a vector, not of the shape {}", index.shape());
        }
        let (mut shape, mut line) = (self.shape(), self.shape());
        let axis = axis(dim, shape);
        line.fill(1);
        (shape[axis], line[axis]) = (index.numel(), index.numel());
        self.in_memory().gather(axis, index.reshape(line).expand(shape))
    }

    /// For each index in `self`, that row of the matrix `weight`.
    pub fn embedding(self, weight: impl Operand<'s>) -> Self {
        let weight = self.scope().lift(weight);
        let [_, width] = weight.shape()[..] else {
            misuse!("the weight must be a matrix, not of the shape {}", weight.shape())
        };
        let mut shape = self.shape();
        shape.push(width);
        weight.index_select(0, self.reshape([self.numel()])).reshape(shape)
    }
}
