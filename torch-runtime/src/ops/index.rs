//! Ops that go by position. An index out of range is a fault, except in the forms that are named for
//! what they do instead.

use torch_macros::tensor_ops;
use torch_shaders::DType;

use self::OutOfRange::{Faults, Passes};
use super::weight::{WeightArg, WeightOperand};
use super::{axis, fitted};
use crate::scope::with_stack;
use crate::shape::ShapeEdits;
use crate::shape::{Int, shapes};
use crate::tensor::operand::Arg;
use crate::tensor::{Operand, Temp, misuse};
use torch_plan::Layout;
use torch_plan::prims;
use torch_plan::prims::Writing;

/// Up to this many pairs of a position and an index, `scatter_add` sums in a fixed order. Past it, it
/// uses atomics, whose order varies.
const ORDERED_SUM_WORK: usize = 1 << 27;
/// Up to this many pairs, or with this few positions or indices, trying each pair beats sorting the indices.
const ALL_PAIRS_WORK: usize = 1 << 22;
const FEW: usize = 32;

/// What an index out of range does. Either way it reads as 0 and writes nothing.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum OutOfRange {
    Faults,
    Passes,
}

impl OutOfRange {
    /// That of a primitive that was recorded.
    pub(crate) fn of(picks: prims::Gather) -> Self {
        if picks.is_checked { Faults } else { Passes }
    }
}

#[tensor_ops]
impl<'s> Temp<'s> {
    /// For each element of `index`, the element of `self` at that position of `dim` and at the same
    /// position of every other dimension.
    ///
    /// Here and in every op that takes indices, one that is out of range or negative raises a
    /// [fault](crate::Fault). To take the nearest position instead, [`clamp`](Self::clamp) them.
    pub fn gather(self, dim: impl Int, index: impl Operand<'s>) -> Self {
        self.gathered(dim, index.arg(), Faults)
    }

    /// Like [`gather`](Self::gather), where an index out of range gives 0.
    pub fn gather_or_zero(self, dim: impl Int, index: impl Operand<'s>) -> Self {
        self.gathered(dim, index.arg(), Passes)
    }

    pub(crate) fn gathered(self, dim: impl Int, index: Arg, outside: OutOfRange) -> Self {
        let scope = self.scope().innermost(&[index]);
        let (table, index) = (scope.bring(self.into()).in_memory(), scope.bring(index));
        let axis = table.indexed_axis(dim, index);
        let (picks, region) = table.picks(axis, index, outside);
        scope.record(picks, table.dtype(), index.shape(), &[table.relayout(region), index])
    }

    /// What a kernel needs to pick from `axis` by `index`.
    fn picks(self, axis: usize, index: Self, outside: OutOfRange) -> (prims::Gather, Layout) {
        let (region, picked) = self.layout().indexed(axis, index.shape());
        (prims::Gather { dim: axis as u8, axis: picked, is_checked: outside == Faults }, region)
    }

    /// These indices into a dimension of `size`, checked before they are broadcast.
    fn checked_once(self, size: usize, outside: OutOfRange) -> Self {
        match outside {
            Faults => self.unrepeated(None).checked_below(size).expand(self.shape()),
            Passes => self,
        }
    }

    /// One position of each axis along which these are broadcast, but for the one to `keep`.
    fn unrepeated(self, keep: Option<usize>) -> Self {
        let strides = self.layout().strides;
        let repeated = (0..self.dim()).filter(|&axis| Some(axis) != keep && strides[axis] == 0);
        repeated.fold(self, |once, axis| once.narrow(axis, 0, once.size(axis).min(1)))
    }

    /// A copy with each element of `source` put where [`gather`](Self::gather) would take it from.
    /// `source` may be a number. Where an index repeats, any one of its values may win.
    pub fn scatter(self, dim: impl Int, index: impl Operand<'s>, source: impl Operand<'s>) -> Self {
        self.scattered(Writing::Scatter, dim, index.arg(), source.arg(), Faults)
    }

    /// Like [`scatter`](Self::scatter), where an index out of range writes nothing.
    pub fn scatter_or_skip(
        self,
        dim: impl Int,
        index: impl Operand<'s>,
        source: impl Operand<'s>,
    ) -> Self {
        self.scattered(Writing::Scatter, dim, index.arg(), source.arg(), Passes)
    }

    /// Like [`scatter`](Self::scatter), adding to what is there.
    pub fn scatter_add(
        self,
        dim: impl Int,
        index: impl Operand<'s>,
        source: impl Operand<'s>,
    ) -> Self {
        self.scattered(Writing::ScatterAdd, dim, index.arg(), source.arg(), Faults)
    }

    /// Like [`scatter_add`](Self::scatter_add), where an index out of range adds nothing.
    pub fn scatter_add_or_skip(
        self,
        dim: impl Int,
        index: impl Operand<'s>,
        source: impl Operand<'s>,
    ) -> Self {
        self.scattered(Writing::ScatterAdd, dim, index.arg(), source.arg(), Passes)
    }

    pub(crate) fn scattered(
        self,
        writing: Writing,
        dim: impl Int,
        index: Arg,
        source: Arg,
        outside: OutOfRange,
    ) -> Self {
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
            target.added_in_order(axis, index, source, outside)
        } else if is_ordered {
            // Each position looks through all the indices for its own.
            let mut all = target.shape();
            all.insert(axis + 1, shape[axis]);
            // With one index to a line, its check can join the kernel. With more, it would be made for each pair.
            let (size, is_single) = (target.size(axis), shape[axis] == 1);
            let index = if is_single { index } else { index.checked_once(size, outside) };
            let (index, source) = (index.unsqueeze(axis).expand(all), source.unsqueeze(axis));
            let index =
                if is_single && outside == Faults { index.checked_below(size) } else { index };
            let own =
                index.to_dtype(DType::I32).eq(index.positions(axis)).where_cond(source, false);
            target
                + if is_single {
                    own.squeeze(axis + 1)
                } else {
                    own.wrapping_sum_dim(axis + 1, false)
                }
        } else {
            target.written_at(writing, axis, index, source, outside)
        };
        result.to_dtype(self.dtype())
    }

    /// Sorts the indices, sums each run of equal ones, and adds each sum once.
    fn added_in_order(self, axis: usize, index: Self, source: Self, outside: OutOfRange) -> Self {
        // Indices that many lines share, as an embedding's do, are sorted once.
        let (shape, lines) = (index.shape(), index.unrepeated(Some(axis)));
        let (sorted, order) = lines.to_dtype(DType::I32).sort(axis, false);
        let goes_on = sorted.eq(sorted.shifted(1, axis)).to_dtype(self.dtype());
        let is_last =
            sorted.ne(sorted.shifted(-1, axis)) | sorted.positions(axis).eq(shape[axis] - 1);
        let terms = source.detach().gather_or_zero(axis, order.expand(shape));
        let sums = terms.scanned(Some(goes_on.expand(shape)), axis);
        let checked =
            if outside == Faults { sorted.checked_below(self.size(axis)) } else { sorted };
        let once = is_last.where_cond(checked, -1).expand(shape);
        let result = self.detach().written_at(Writing::ScatterAdd, axis, once, sums, Passes);
        result.with_backward([self, source, index], move |grad, [.., index], _| {
            [grad, grad.gathered(axis, index.into(), outside), index]
        })
    }

    /// `source` has our dtype, and the shape of `index`.
    pub(super) fn written_at(
        self,
        writing: Writing,
        axis: usize,
        index: Self,
        source: Self,
        outside: OutOfRange,
    ) -> Self {
        let memory = Self::new(with_stack(|stack| stack.claim(self.handle, true)));
        let (picks, region) = memory.picks(axis, index, outside);
        self.scope().record(
            prims::Write { writing, picks },
            self.dtype(),
            self.shape(),
            &[memory.relayout(region), source, index],
        )
    }

    /// `dim` as an axis, once `index` is known to fit.
    fn indexed_axis(self, dim: impl Int, index: Self) -> usize {
        let axis = axis(dim, self.shape());
        index.expect_indices();
        fitted(shapes::gather(&self.shape(), &index.shape(), axis));
        axis
    }

    pub(super) fn expect_indices(self) {
        if !matches!(self.dtype(), DType::I32 | DType::U32) {
            misuse!("indices must be i32 or u32, not {}", self.dtype());
        }
    }

    /// For each index, `classes` values of `I32`: 1 at that position, and 0 elsewhere.
    pub fn one_hot(self, classes: usize) -> Self {
        if classes == 0 && self.numel() > 0 {
            misuse!("there must be a class to pick");
        }
        self.beside_classes(classes).checked_below(classes).marked()
    }

    /// Like [`one_hot`](Self::one_hot), where an index out of range gives all zeros.
    pub fn one_hot_or_zero(self, classes: usize) -> Self {
        self.beside_classes(classes).marked()
    }

    /// Each index, repeated along a new last dimension.
    fn beside_classes(self, classes: usize) -> Self {
        self.expect_indices();
        let mut shape = self.shape();
        shape.push(classes);
        self.unsqueeze(-1).expand(shape)
    }

    /// 1 where an index is its own position in the last dimension, and 0 elsewhere.
    fn marked(self) -> Self {
        self.to_dtype(DType::I32).eq(self.positions(-1)).to_dtype(DType::I32)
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
        let rolled =
            self.detach().gather_or_zero(dim, source.lt(0).where_cond(source + size, source));
        let dim = dim.get();
        rolled.with_backward([self], move |grad, _, _| [grad.roll(back, dim)])
    }

    /// The positions of `dim` that the vector `index` names, in its order.
    pub fn index_select(self, dim: impl Int, index: impl Operand<'s>) -> Self {
        self.in_memory().gather(dim, self.indices_along(dim, self.scope().lift(index)))
    }

    /// Like [`index_select`](Self::index_select), where an index out of range gives zeros.
    pub fn index_select_or_zero(self, dim: impl Int, index: impl Operand<'s>) -> Self {
        self.in_memory().gather_or_zero(dim, self.indices_along(dim, self.scope().lift(index)))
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
        self.copied(dim, self.scope().lift(index), self.scope().lift(source), Faults)
    }

    /// Like [`index_copy`](Self::index_copy), where an index out of range writes nothing.
    pub fn index_copy_or_skip(
        self,
        dim: impl Int,
        index: impl Operand<'s>,
        source: impl Operand<'s>,
    ) -> Self {
        self.copied(dim, self.scope().lift(index), self.scope().lift(source), Passes)
    }

    fn copied(self, dim: impl Int, index: Self, source: Self, outside: OutOfRange) -> Self {
        let index = self.indices_along(dim, index);
        if source.shape() != index.shape() {
            misuse!("the source must have the shape {}, not {}", index.shape(), source.shape());
        }
        self.scattered(Writing::Scatter, dim, index.into(), source.into(), outside)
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

    /// For each index in `self`, that row of the matrix `weight`. A [`Quantized`](crate::Quantized) weight gives
    /// `F32`, and only the rows that are picked are unpacked.
    pub fn embedding(self, weight: impl WeightOperand<'s>) -> Self {
        self.looked_up(weight.weight_arg(), Faults)
    }

    /// Like [`embedding`](Self::embedding), where an index out of range gives a row of zeros.
    pub fn embedding_or_zero(self, weight: impl WeightOperand<'s>) -> Self {
        self.looked_up(weight.weight_arg(), Passes)
    }

    pub(super) fn looked_up(self, weight: WeightArg, outside: OutOfRange) -> Self {
        match weight {
            WeightArg::Plain(table) => self.rows_of(table, outside),
            WeightArg::Loaded(table) => {
                self.rows_of(Arg::Tensor(table), outside).to_dtype(DType::F32)
            }
            WeightArg::Quantized(quantized) => quantized.planes().look_up(self, outside),
        }
    }

    fn rows_of(self, table: Arg, outside: OutOfRange) -> Self {
        let weight = self.scope().innermost(&[table]).bring(table);
        let [_, width] = weight.shape()[..] else {
            misuse!("the weight must be a matrix, not of the shape {}", weight.shape())
        };
        let mut shape = self.shape();
        shape.push(width);
        let index = weight.indices_along(0, self.reshape([self.numel()]));
        weight.in_memory().gathered(0, index.into(), outside).reshape(shape)
    }
}
