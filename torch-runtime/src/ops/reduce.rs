//! Ops that combine many elements into one.

use torch_macros::tensor_ops;
use torch_shaders::{DType, ReduceOp};

use super::{axes, axis};
use crate::shape::ShapeEdits;
use crate::shape::{Int, Ints, Shape, product};
use crate::tensor::operand::Scalar;
use crate::tensor::{Temp, misuse};
use torch_plan::ReduceShape;
use torch_plan::prims;

#[tensor_ops]
impl<'s> Temp<'s> {
    /// The sum of all elements. Truth values are counted, as `I32`. A sum or a product of integers
    /// that does not fit in 32 bits raises a [fault](crate::Fault).
    pub fn sum(self) -> Self {
        self.sum_dim(self.all_dims(), false)
    }

    /// The sum over one dimension or several. With `keepdim` they stay, with size 1.
    pub fn sum_dim(self, dims: impl Ints, keepdim: bool) -> Self {
        self.combined(ReduceOp::Sum, dims, keepdim)
    }

    /// Like [`sum_dim`](Self::sum_dim), where integers wrap around, as for a checksum.
    pub fn wrapping_sum_dim(self, dims: impl Ints, keepdim: bool) -> Self {
        self.counted().reduce(ReduceOp::Sum, dims, keepdim)
    }

    /// The product of all elements.
    pub fn prod(self) -> Self {
        self.prod_dim(self.all_dims(), false)
    }

    /// The product over one dimension or several.
    pub fn prod_dim(self, dims: impl Ints, keepdim: bool) -> Self {
        self.combined(ReduceOp::Prod, dims, keepdim)
    }

    /// Like [`prod_dim`](Self::prod_dim), where integers wrap around.
    pub fn wrapping_prod_dim(self, dims: impl Ints, keepdim: bool) -> Self {
        self.counted().reduce(ReduceOp::Prod, dims, keepdim)
    }

    /// A sum or a product, with a fault where integers overflow.
    fn combined(self, op: ReduceOp, dims: impl Ints, keepdim: bool) -> Self {
        if !matches!(self.dtype(), DType::I32 | DType::U32) {
            return self.counted().reduce(op, dims, keepdim);
        }
        // Both reductions read the same rows, so that they are one kernel.
        let axes = self.sorted_axes(dims);
        let (rows, now) = self.as_rows(axes);
        let estimate = || rows.to_dtype(DType::F32).reduce(op, now, false);
        let result = rows.reduce(op, now, false).unless_wrapped_from(estimate);
        result.reshape(reduced_shape(self.shape(), axes, keepdim))
    }

    /// Whether any element is nonzero.
    pub fn any(self) -> Self {
        self.any_dim(self.all_dims(), false)
    }

    /// Whether any is nonzero over one dimension or several.
    pub fn any_dim(self, dims: impl Ints, keepdim: bool) -> Self {
        self.ne(false).sum_dim(dims, keepdim).gt(0)
    }

    /// Whether every element is nonzero.
    pub fn all(self) -> Self {
        self.all_dim(self.all_dims(), false)
    }

    /// Whether all are nonzero over one dimension or several.
    pub fn all_dim(self, dims: impl Ints, keepdim: bool) -> Self {
        self.logical_not().sum_dim(dims, keepdim).eq(0)
    }

    /// The mean of all elements.
    pub fn mean(self) -> Self {
        self.mean_dim(self.all_dims(), false)
    }

    /// The mean over one dimension or several. With `keepdim` they stay, with size 1.
    pub fn mean_dim(self, dims: impl Ints, keepdim: bool) -> Self {
        let sum = self.widened().sum_dim(dims, keepdim);
        (sum / (self.numel() / sum.numel().max(1))).to_dtype(self.dtype())
    }

    /// The largest element, or NaN if there is one.
    pub fn max(self) -> Self {
        self.max_dim(self.all_dims(), false)
    }

    /// The largest over one dimension or several: PyTorch's `amax`.
    pub fn max_dim(self, dims: impl Ints, keepdim: bool) -> Self {
        self.reduce(ReduceOp::Max, dims, keepdim)
    }

    /// The smallest element, or NaN if there is one.
    pub fn min(self) -> Self {
        self.min_dim(self.all_dims(), false)
    }

    /// The smallest over one dimension or several: PyTorch's `amin`.
    pub fn min_dim(self, dims: impl Ints, keepdim: bool) -> Self {
        self.reduce(ReduceOp::Min, dims, keepdim)
    }

    /// The position of the largest along `dim`, as `I32`: the first of equals, or the first NaN.
    pub fn argmax(self, dim: impl Int, keepdim: bool) -> Self {
        self.position_of(ReduceOp::Max, dim, keepdim)
    }

    /// The position of the smallest along `dim`, as `I32`: the first of equals, or the first NaN.
    pub fn argmin(self, dim: impl Int, keepdim: bool) -> Self {
        self.position_of(ReduceOp::Min, dim, keepdim)
    }

    /// Truth values as `I32`, and anything else as it is.
    pub(super) fn counted(self) -> Self {
        if self.dtype() == DType::Bool { self.to_dtype(DType::I32) } else { self }
    }

    fn position_of(self, op: ReduceOp, dim: impl Int, keepdim: bool) -> Self {
        let is_best = self.eq(self.detach().reduce(op, dim.get(), true)) | self.isnan();
        is_best.where_cond(self.positions(dim), i32::MAX).reduce(ReduceOp::Min, dim.get(), keepdim)
    }

    /// Each element's position along `dim`, as `I32`.
    pub(super) fn positions(self, dim: impl Int) -> Self {
        let shape = self.at_least_1d().shape();
        let axis = axis(dim, shape);
        let mut line = shape;
        line.fill(1);
        line[axis] = shape[axis];
        self.scope().iota(line).expand(shape).reshape(self.shape()).to_dtype(DType::I32)
    }

    /// The values as `F32`, in which composed ops do their steps so as to round only once.
    pub(crate) fn widened(self) -> Self {
        match self.dtype() {
            DType::F32 => self,
            DType::F16 => self.to_dtype(DType::F32),
            dtype => misuse!("it takes floats, not {dtype}; convert with `to_dtype`"),
        }
    }

    pub(super) fn all_dims(self) -> Shape {
        let mut dims = self.shape();
        dims.iter_mut().enumerate().for_each(|(dim, size)| *size = dim);
        dims
    }

    /// A single number takes 0 or -1 for a dimension, and has no axis.
    pub(super) fn sorted_axes(self, dims: impl Ints) -> Shape {
        let shape = self.shape();
        let mut sorted = axes(dims, if shape.is_empty() { [1].into() } else { shape });
        sorted.sort_unstable();
        if shape.is_empty() { shape } else { sorted[..].into() }
    }

    /// The view that a reduction over the sorted `axes` reads, and where they are in it: at the end, unless they
    /// were neighbours. Pointwise work on that view joins the reduction's kernel.
    pub(super) fn as_rows(self, mut axes: Shape) -> (Self, Shape) {
        if axes.windows(2).all(|pair| pair[0] + 1 == pair[1]) {
            return (self, axes);
        }
        let kept = (0..self.dim()).filter(|axis| !axes.contains(axis));
        let order: smallvec::SmallVec<[usize; 8]> = kept.chain(axes.iter().copied()).collect();
        let first = self.dim() - axes.len();
        axes.iter_mut().zip(first..).for_each(|(axis, now)| *axis = now);
        (self.relayout(self.layout().permute(&order)), axes)
    }

    pub(super) fn reduce(self, op: ReduceOp, dims: impl Ints, keepdim: bool) -> Self {
        let (shape, dtype) = self.describe();
        let reduced = self.sorted_axes(dims);
        let Some(&last) = reduced.last() else { return self };

        let result = reduced_shape(shape, reduced, keepdim);
        let cols = product(reduced.iter().map(|&axis| shape[axis]));
        if cols == 0 {
            if matches!(op, ReduceOp::Max | ReduceOp::Min) {
                misuse!(
                    "the shape {shape} has no elements to choose from in dimensions {:?}",
                    &reduced[..]
                );
            }
            let identity = prims::Constant::of(Scalar::Bool(op == ReduceOp::Prod).bits(dtype));
            return self.scope().record(identity, dtype, result, &[self]);
        }

        let (operand, now) = self.as_rows(reduced);
        let inner = if now == reduced { product(shape[last + 1..].iter().copied()) } else { 1 };
        let rows = ReduceShape {
            outer: (result.numel() / inner.max(1)) as u32,
            cols: cols as u32,
            inner: inner as u32,
        };
        self.scope().record(prims::Reduce { op, shape: rows }, dtype, result, &[operand])
    }
}

/// What a reduction over the sorted `axes` leaves of `shape`.
pub(super) fn reduced_shape(mut shape: Shape, axes: Shape, keepdim: bool) -> Shape {
    for &axis in axes.iter().rev() {
        if keepdim { shape[axis] = 1 } else { shape.remove(axis) }
    }
    shape
}
