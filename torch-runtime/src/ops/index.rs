//! Ops that go by position. The GPU cannot raise an error, so an index out of range reads
//! as 0 and writes nothing.

use torch_macros::tensor_ops;
use torch_shaders::DType;

use super::axis;
use crate::scope::with_stack;
use crate::shape::Int;
use crate::shape::ShapeEdits;
use crate::tensor::operand::Arg;
use crate::tensor::{Operand, Temp, misuse};
use torch_plan::prims;
use torch_plan::prims::Writing;

/// Up to this many pairs of a position and an index, `scatter_add` sums in a fixed order. Past it, it
/// uses atomics, whose order varies.
const ORDERED_SUM_WORK: usize = 1 << 27;
/// Up to this many pairs, or with this few positions or indices, trying each pair beats sorting the indices.
const ALL_PAIRS_WORK: usize = 1 << 22;
const FEW: usize = 32;

#[tensor_ops]
impl<'s> Temp<'s> {
    /// For each element of `index`, the element of `self` at that position of `dim` and at the same
    /// position of every other dimension.
    pub fn gather(self, dim: impl Int, index: impl Operand<'s>) -> Self {
        let scope = self.scope().innermost(&[index.arg()]);
        let (table, index) = (scope.bring(self.into()).in_memory(), scope.bring(index.arg()));
        let axis = table.indexed_axis(dim, index);
        let (region, picked) = table.layout().indexed(axis, index.shape());
        scope.record(
            prims::Gather { dim: axis as u8, axis: picked },
            table.dtype(),
            index.shape(),
            &[table.relayout(region), index],
        )
    }

    /// A copy with each element of `source` put where [`gather`](Self::gather) would take it from.
    /// `source` may be a number. Where an index repeats, any one of its values may win.
    pub fn scatter(self, dim: impl Int, index: impl Operand<'s>, source: impl Operand<'s>) -> Self {
        self.scattered(Writing::Scatter, dim, index.arg(), source.arg())
    }

    /// Like [`scatter`](Self::scatter), adding to what is there.
    pub fn scatter_add(
        self,
        dim: impl Int,
        index: impl Operand<'s>,
        source: impl Operand<'s>,
    ) -> Self {
        self.scattered(Writing::ScatterAdd, dim, index.arg(), source.arg())
    }

    fn scattered(self, writing: Writing, dim: impl Int, index: Arg, source: Arg) -> Self {
        let scope = self.scope().innermost(&[index, source]);
        let (target, index, mut source) =
            (scope.bring(self.into()), scope.bring(index), scope.bring_as(source, self.dtype()));
        // Only words can be added to atomically.
        let target = match writing {
            Writing::ScatterAdd if self.dtype().is_floating_point() => target.widened(),
            _ => target.counted(),
        };
        let (axis, shape) = (target.indexed_axis(dim, index), index.shape());
        if source.dim() > 0
            && (source.dim() != shape.len()
                || shape.iter().zip(source.shape().iter()).any(|(needed, given)| needed > given))
        {
            misuse!(
                "a source of the shape {} does not cover indices of the shape {shape}",
                source.shape()
            );
        }
        for axis in 0..source.dim() {
            source = source.narrow(axis, 0, shape[axis]);
        }
        let source = source.to_dtype(target.dtype()).expand(shape);

        let covers_others =
            (0..shape.len()).all(|other| other == axis || shape[other] == target.size(other));
        let pairs = target.numel().saturating_mul(shape[axis]);
        let is_ordered = writing == Writing::ScatterAdd
            && covers_others
            && (shape[axis] == 1 || pairs <= ORDERED_SUM_WORK)
            && shape.len() < crate::MAX_RANK;
        let result = if index.numel() == 0 {
            target.beside_empty(source)
        } else if is_ordered && pairs > ALL_PAIRS_WORK && shape[axis].min(target.size(axis)) > FEW {
            target.added_in_order(axis, index, source)
        } else if is_ordered {
            // Each position looks through all the indices for its own.
            let mut all = target.shape();
            all.insert(axis + 1, shape[axis]);
            let (index, source) = (index.unsqueeze(axis).expand(all), source.unsqueeze(axis));
            let own =
                index.to_dtype(DType::I32).eq(index.positions(axis)).where_cond(source, false);
            target
                + if shape[axis] == 1 {
                    own.squeeze(axis + 1)
                } else {
                    own.sum_dim(axis + 1, false)
                }
        } else {
            target.written_at(writing, axis, index, source)
        };
        result.to_dtype(self.dtype())
    }

    /// Sorts the indices, sums each run of equal ones, and adds each sum once.
    fn added_in_order(self, axis: usize, index: Self, source: Self) -> Self {
        // Indices that many lines share, as an embedding's do, are sorted once.
        let (shape, strides) = (index.shape(), index.layout().strides);
        let shared = (0..shape.len()).filter(|&other| other != axis && strides[other] == 0);
        let lines = shared.fold(index, |lines, other| lines.narrow(other, 0, 1));
        let (sorted, order) = lines.to_dtype(DType::I32).sort(axis, false);
        let goes_on = sorted.eq(sorted.shifted(1, axis)).to_dtype(self.dtype());
        let is_last =
            sorted.ne(sorted.shifted(-1, axis)) | sorted.positions(axis).eq(shape[axis] - 1);
        let terms = source.detach().gather(axis, order.expand(shape));
        let sums = terms.scanned(Some(goes_on.expand(shape)), axis);
        let once = is_last.where_cond(sorted, -1).expand(shape);
        let result = self.detach().written_at(Writing::ScatterAdd, axis, once, sums);
        result.with_backward([self, source, index], move |grad, [.., index], _| {
            [grad, grad.gather(axis, index), index]
        })
    }

    /// `source` has our dtype, and the shape of `index`.
    fn written_at(self, writing: Writing, axis: usize, index: Self, source: Self) -> Self {
        let memory = Self::new(with_stack(|stack| stack.claim(self.handle, true)));
        let (region, picked) = memory.layout().indexed(axis, index.shape());
        self.scope().record(
            prims::Write { writing, picks: prims::Gather { dim: axis as u8, axis: picked } },
            self.dtype(),
            self.shape(),
            &[memory.relayout(region), source, index],
        )
    }

    /// `dim` as an axis, once `index` is known to fit.
    fn indexed_axis(self, dim: impl Int, index: Self) -> usize {
        let (own, shape) = (self.shape(), index.shape());
        let axis = axis(dim, own);
        index.expect_indices();
        if shape.len() != own.len()
            || (0..shape.len()).any(|other| other != axis && shape[other] > own[other])
        {
            misuse!(
                "indices of the shape {shape} do not fit the shape {own} outside dimension {axis}"
            );
        }
        if own[axis] == 0 && shape.numel() > 0 {
            misuse!("dimension {axis} of the shape {own} has nothing to pick");
        }
        axis
    }

    pub(super) fn expect_indices(self) {
        if !matches!(self.dtype(), DType::I32 | DType::U32) {
            misuse!("indices must be i32 or u32, not {}", self.dtype());
        }
    }

    /// For each index, `classes` values of `I32`: 1 at that position, and 0 elsewhere.
    pub fn one_hot(self, classes: usize) -> Self {
        self.expect_indices();
        let mut shape = self.shape();
        shape.push(classes);
        let index = self.unsqueeze(-1).expand(shape).to_dtype(DType::I32);
        index.eq(index.positions(-1)).to_dtype(DType::I32)
    }

    /// Zeroes what lies above a diagonal of the last two dimensions. 0 is the main one.
    pub fn tril(self, diagonal: i32) -> Self {
        self.masked_fill((self.positions(-1) - self.positions(-2)).gt(diagonal), 0)
    }

    /// Zeroes what lies below a diagonal of the last two dimensions. 0 is the main one.
    pub fn triu(self, diagonal: i32) -> Self {
        self.masked_fill((self.positions(-1) - self.positions(-2)).lt(diagonal), 0)
    }

    /// Moves each position of `dim` on by `shift`, and those past the end to the start.
    pub fn roll(self, shift: impl Int, dim: impl Int) -> Self {
        let size = self.size(dim);
        let back = size - shift.get().rem_euclid(size.max(1) as i64) as usize;
        // Positions in the result's own shape are fused with the gather, and with what follows it.
        let source = self.positions(dim) + (back as i64 - size as i64);
        let rolled = self.detach().gather(dim, source.lt(0).where_cond(source + size, source));
        let dim = dim.get();
        rolled.with_backward([self], move |grad, _, _| [grad.roll(back, dim)])
    }

    /// The positions of `dim` that the vector `index` names, in its order.
    pub fn index_select(self, dim: impl Int, index: impl Operand<'s>) -> Self {
        self.in_memory().gather(dim, self.indices_along(dim, self.scope().lift(index)))
    }

    /// A copy with the positions of `source` along `dim` put at those that the vector `index` names.
    ///
    /// `cache.assign(lift!(cache).index_copy(0, rows, new))` writes only those rows, in place.
    pub fn index_copy(
        self,
        dim: impl Int,
        index: impl Operand<'s>,
        source: impl Operand<'s>,
    ) -> Self {
        let (index, source) =
            (self.indices_along(dim, self.scope().lift(index)), self.scope().lift(source));
        if source.shape() != index.shape() {
            misuse!("the source must have the shape {}, not {}", index.shape(), source.shape());
        }
        self.scatter(dim, index, source)
    }

    /// The vector `index` along `dim`, repeated over all our other dimensions.
    fn indices_along(self, dim: impl Int, index: Self) -> Self {
        if index.dim() > 1 {
            misuse!("the indices must be a vector, not of the shape {}", index.shape());
        }
        let (mut shape, mut line) = (self.shape(), self.shape());
        let axis = axis(dim, shape);
        line.fill(1);
        (shape[axis], line[axis]) = (index.numel(), index.numel());
        index.reshape(line).expand(shape)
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
