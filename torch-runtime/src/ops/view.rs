//! Ops that only change how elements are addressed. Kernels read through them, so in a scope they
//! cost nothing.

use torch_macros::tensor_ops;
use torch_shaders::MapOp;

use super::{axes, axis, fitted, start_of};
use crate::shape::ShapeEdits;
use crate::shape::{Int, Ints, position, product, shapes};
use crate::tensor::{Temp, misuse};
use torch_plan::Layout;
use torch_plan::prims;

#[tensor_ops]
impl<'s> Temp<'s> {
    /// The same elements in the same order under a new shape. One size may be -1, for the rest.
    pub fn reshape(self, sizes: impl Ints) -> Self {
        let layout = self.layout();
        let shape = fitted(shapes::reshape(&layout.shape, &sizes.list()));
        match layout.reshape(shape) {
            Some(layout) => self.relayout(layout),
            None => self.contiguous().relayout(Layout::contiguous(shape)),
        }
    }

    /// The same as [`reshape`](Self::reshape).
    pub fn view(self, sizes: impl Ints) -> Self {
        self.reshape(sizes)
    }

    /// Merges the dimensions from `start` to `end`, both included.
    pub fn flatten(self, start: impl Int, end: impl Int) -> Self {
        let mut shape = self.at_least_1d().shape();
        let (start, end) = (axis(start, shape), axis(end, shape));
        if start > end {
            misuse!("dimension {start} of the shape {shape} comes after dimension {end}");
        }
        shape[end] = product(shape[start..=end].iter().copied());
        (start..end).for_each(|_| shape.remove(start));
        self.reshape(shape)
    }

    /// Splits `dim` into dimensions of these sizes. One may be -1, for the rest.
    pub fn unflatten(self, dim: impl Int, sizes: impl Ints) -> Self {
        let (axis, mut all) = (axis(dim, self.shape()), crate::shape::list(self.shape()));
        let (size, mut sizes) = (all.remove(axis), sizes.list());
        // The rest is that of this dimension alone, which can be told even if another is 0.
        let others = sizes
            .iter()
            .filter(|&&size| size != -1)
            .fold(1, |all: i64, &it| all.saturating_mul(it));
        if let Some(rest) = sizes.iter_mut().find(|size| **size == -1).filter(|_| others > 0) {
            *rest = size / others;
        }
        all.insert_many(axis, sizes);
        self.reshape(&all[..])
    }

    /// The same values, laid out in order. Ops never need it; it can speed up one that reads a
    /// strided view many times.
    pub fn contiguous(self) -> Self {
        match self.is_whole() {
            true => self,
            false => {
                self.scope().record(prims::Map(MapOp::Cast), self.dtype(), self.shape(), &[self])
            }
        }
    }

    /// Swaps two dimensions.
    pub fn transpose(self, a: impl Int, b: impl Int) -> Self {
        let layout = self.layout();
        self.relayout(layout.transpose(axis(a, layout.shape), axis(b, layout.shape)))
    }

    /// The transpose of a matrix. A vector or a number is its own.
    pub fn t(self) -> Self {
        match self.dim() {
            0 | 1 => self,
            2 => self.transpose(0, 1),
            _ => {
                misuse!("the shape {} has more than two dimensions; use `transpose`", self.shape())
            }
        }
    }

    /// Puts the dimensions in the order of `dims`.
    pub fn permute(self, dims: impl Ints) -> Self {
        let layout = self.layout();
        let order = axes(dims, layout.shape);
        fitted(shapes::permute(&layout.shape, &order));
        self.relayout(layout.permute(&order))
    }

    /// Adds a dimension of size 1 at `dim`.
    pub fn unsqueeze(self, dim: impl Int) -> Self {
        let layout = self.layout();
        match position(dim, layout.shape.len() + 1) {
            Some(axis) => self.relayout(layout.insert(axis, 1)),
            None => {
                misuse!("the shape {} has no place for a dimension {}", layout.shape, dim.get())
            }
        }
    }

    /// Drops the dimension `dim` if its size is 1.
    pub fn squeeze(self, dim: impl Int) -> Self {
        let layout = self.at_least_1d().layout();
        let axis = axis(dim, layout.shape);
        if layout.shape[axis] == 1 { self.relayout(layout.remove(axis)) } else { self }
    }

    /// Repeats dimensions of size 1, and adds leading ones, to reach `sizes`. -1 keeps a size.
    pub fn expand(self, sizes: impl Ints) -> Self {
        let layout = self.layout();
        match fitted(shapes::expand(&layout.shape, &sizes.list())) {
            shape if shape == layout.shape => self,
            shape => self.relayout(layout.expand(shape).expect("the rule has checked it")),
        }
    }

    /// `len` positions of `dim`, from `start` on. A `start` that changes builds no new plan.
    pub fn narrow(self, dim: impl Int, start: impl Int, len: usize) -> Self {
        let layout = self.layout();
        let axis = axis(dim, layout.shape);
        self.relayout(layout.narrow(axis, start_of(start, len, axis, layout.shape), len))
    }

    /// Every `step`th position of `dim`, from the first on.
    pub fn step_by(self, dim: impl Int, step: usize) -> Self {
        if step == 0 {
            misuse!("the step must be at least 1");
        }
        self.relayout(self.layout().step(axis(dim, self.shape()), step))
    }

    /// Reverses one dimension or several.
    pub fn flip(self, dims: impl Ints) -> Self {
        self.relayout(axes(dims, self.shape()).into_iter().fold(self.layout(), Layout::flip))
    }

    /// One position of `dim`, without that dimension.
    pub fn select(self, dim: impl Int, index: impl Int) -> Self {
        let layout = self.layout();
        let axis = axis(dim, layout.shape);
        self.relayout(layout.narrow(axis, start_of(index, 1, axis, layout.shape), 1).remove(axis))
    }

    /// Cuts `dim` into pieces of `size` positions. The last may be shorter.
    pub fn split(self, size: usize, dim: impl Int) -> Vec<Self> {
        let layout = self.layout();
        let axis = axis(dim, layout.shape);
        let total = layout.shape[axis];
        if size == 0 && total > 0 {
            misuse!(
                "dimension {axis} of the shape {} cannot be cut into pieces of 0",
                layout.shape
            );
        }
        let starts = (0..total.max(1)).step_by(size.max(1));
        starts
            .map(|start| self.relayout(layout.narrow(axis, start, size.min(total - start))))
            .collect()
    }

    /// Cuts `dim` into at most `chunks` pieces of equal size. The last may be shorter.
    pub fn chunk(self, chunks: usize, dim: impl Int) -> Vec<Self> {
        if chunks == 0 {
            misuse!("the number of chunks must be at least 1");
        }
        self.split(self.size(dim).div_ceil(chunks), dim)
    }

    /// Each position of `dim`, without that dimension.
    pub fn unbind(self, dim: impl Int) -> Vec<Self> {
        (0..self.size(dim)).map(|index| self.select(dim, index)).collect()
    }

    /// PyTorch lets dimension 0 or -1 name a number's only element.
    pub(super) fn at_least_1d(self) -> Self {
        if self.dim() == 0 { self.unsqueeze(0) } else { self }
    }
}
