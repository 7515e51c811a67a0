//! Ops that go by position. On the GPU an index out of range reads as 0, and writes nothing.

use torch::{DType, ScatterReduce};

use super::{Constant, Kind, Operand, Source, Value};
use crate::ElementType::{self, I64, U32};
use crate::element::Number;

impl<'b> Value<'b> {
    /// These indices among `size` positions, with the negative ones counted from the end.
    pub(crate) fn counted_from_start(self, size: usize) -> Self {
        let index = self.integers().cast(I64);
        let outside = |at: &i64| !(-(size as i64)..size as i64).contains(at);
        match index.host().and_then(|array| array.ints().into_iter().find(outside)) {
            Some(at) => self.fail(format!("the index {at} is outside a size of {size}")),
            None => index.lt(0).choose(index + size, index),
        }
    }

    /// These indices among `size` positions, none of which may be negative.
    pub(crate) fn within(self, size: usize) -> Self {
        let index = self.integers().cast(I64);
        match index
            .host()
            .and_then(|array| array.ints().into_iter().find(|at| !(0..size as i64).contains(at)))
        {
            Some(at) => self.fail(format!("the index {at} is outside a size of {size}")),
            None => index,
        }
    }

    /// Checks `index` for [`Self::gather`] or [`Self::scatter`].
    fn fitted_index(self, axis: usize, index: Self) -> Self {
        let (own, shape) = (self.shape(), index.shape());
        let is_within =
            (0..own.len().min(shape.len())).all(|at| at == axis || shape[at] <= own[at]);
        match own.len() == shape.len() && is_within && (self.size(axis) > 0 || shape.numel() == 0) {
            true => index.integers(),
            false => self.fail(format!(
                "indices of the shape {shape} do not fit axis {axis} of the shape {own}"
            )),
        }
    }

    /// For each index, the element at that position of `axis` and at the same position of the others.
    pub(crate) fn gather(self, axis: usize, index: Self) -> Self {
        let (operands, result) =
            ([self, self.fitted_index(axis, index)], (self.ty(), &index.shape()[..]));
        let folded = self.builder.fold(result, &operands, |x, mut at| {
            at[axis] = usize::try_from(x[1].get(&at).int()).unwrap_or(usize::MAX);
            if at[axis] < x[0].shape[axis] { x[0].get(&at) } else { Number::Int(0) }
        });
        folded.unwrap_or_else(|| {
            self.builder.step(Kind::Pick, result, &operands, move |_, x| x[0].gather(axis, x[1]))
        })
    }

    /// The positions of `axis` that `index` names, with its dimensions in that one's place.
    pub(crate) fn take(self, axis: usize, index: Self) -> Self {
        let (sizes, count) = (self.shape_with(axis, &index.shape()), index.numel());
        if let Some(rows) = (axis == 0).then(|| self.take_small_rows(index)).flatten() {
            return rows.reshape(&sizes);
        }
        let picked = match index.host().map(|array| array.ints()).as_deref() {
            Some(&[at]) if (0..self.size(axis) as i64).contains(&at) => {
                self.narrow(axis, at as usize, 1)
            }
            _ => self.gather(
                axis,
                index.along(axis, self.rank()).expand(&self.shape_with(axis, &[count])),
            ),
        };
        picked.reshape(&sizes)
    }

    /// Takes rows of a packed or quantised table without unpacking the others.
    fn take_small_rows(self, index: Self) -> Option<Self> {
        let ([rows, width], count) = (self.sizes().ok()?, index.numel());
        if let Some((weight, false, _)) = self.quantized() {
            let operands = [index.integers().flatten()];
            return Some(self.builder.step(
                Kind::Other,
                (self.ty(), &[count, width]),
                &operands,
                move |_, x| x[0].embedding_blocks(&weight),
            ));
        }
        let words = self
            .operand_of(Kind::Unpack)
            .filter(|_| width % (32 / self.ty().bits() as usize) == 0)?;
        let picked = words.reshape(&[rows, words.numel() / rows]).take(0, index);
        Some(picked.unpack(Kind::Other, self.ty(), &[count, width]))
    }

    /// The quantised matrix that it is, whether it is its transpose, and a bound on its values.
    pub(super) fn quantized(self) -> Option<(torch::BlockWeight, bool, f64)> {
        if let Some(source) =
            self.operand_of(Kind::Transpose).filter(|it| it.operand_of(Kind::Transpose).is_none())
        {
            return source
                .quantized()
                .map(|(weight, transposed, largest)| (weight, !transposed, largest));
        }
        self.slot(|slot| match &slot.source {
            Source::Constant(constant) => match &**constant {
                Constant::Weight {
                    operand: Operand::Quantized { weight, transposed },
                    magnitude,
                    ..
                } => Some((weight.clone(), *transposed, magnitude.largest)),
                _ => None,
            },
            _ => None,
        })
    }

    /// The integers of the type `ty` that these 32-bit words hold, the first in the lowest bits.
    pub(super) fn unpack(self, kind: Kind, ty: ElementType, sizes: &[usize]) -> Self {
        let (words, bits, per_word) = (self.numel(), ty.bits() as usize, 32 / ty.bits() as usize);
        let (sizes, count) = (sizes.to_vec(), sizes.iter().product());
        self.builder.step(kind, (ty, &sizes.clone()), &[self.of_type(U32)], move |scope, x| {
            let words = x[0].reshape([words, 1]).expand([words, per_word]);
            let fields = scope.arange(per_word).expand(words.shape()) * bits;
            let codes = match ty.is_signed() {
                true => words.to_dtype(DType::I32) << (-fields + (32 - bits)) >> (32 - bits),
                false => words.to_dtype(DType::I32) >> fields & ((1 << bits) - 1),
            };
            codes.reshape(-1).narrow(0, 0, count).reshape(&sizes)
        })
    }

    /// Splits each of these bytes into integers of the type `ty`, the lowest first, as one vector.
    pub(crate) fn split_bytes(self, ty: ElementType) -> Self {
        let (bytes, per_byte) = (self.of_type(ElementType::U8), 8 / ty.bits() as usize);
        if let Some(words) = bytes.operand_of(Kind::Unpack) {
            return words.unpack(Kind::Unpack, ty, &[bytes.numel() * per_byte]);
        }
        let shifts = self.builder.iota(per_byte) * ty.bits() as usize;
        (bytes.flatten().unsqueeze(1).cast(I64) >> shifts).cast(ty).flatten()
    }

    /// A copy with each of `values` put where [`Self::gather`] would take it from, or if `add`, added there.
    pub(crate) fn scatter(self, axis: usize, index: Self, values: Self, add: bool) -> Self {
        let operands = [
            self,
            self.fitted_index(axis, index),
            values.of_type(self.ty()).expand(&index.shape()),
        ];
        if index.numel() == 0 {
            return self;
        }
        let kind = if add { Kind::Other } else { Kind::Move };
        self.builder.step(kind, (self.ty(), &self.shape()), &operands, move |_, x| match add {
            true => x[0].scatter_add(axis, x[1], x[2]),
            false => x[0].scatter(axis, x[1], x[2]),
        })
    }

    /// Like [`Self::scatter`], combining each of `values` with what is there.
    pub(crate) fn scatter_reduce(
        self,
        axis: usize,
        index: Self,
        values: Self,
        how: ScatterReduce,
    ) -> Self {
        let operands = [
            self,
            self.fitted_index(axis, index),
            values.of_type(self.ty()).expand(&index.shape()),
        ];
        if index.numel() == 0 {
            return self;
        }
        let result = (self.ty(), &self.shape()[..]);
        self.builder.step(Kind::Other, result, &operands, move |_, x| {
            x[0].scatter_reduce(axis, x[1], x[2], how, true)
        })
    }

    /// The positions of the `count` largest along `axis`, or smallest, in order.
    pub(crate) fn top_positions(self, axis: usize, count: usize, largest: bool) -> Self {
        if count > self.size(axis) {
            return self.fail(format!(
                "axis {axis} of the shape {} has no {count} elements",
                self.shape()
            ));
        }
        let result = (I64, &self.shape_with(axis, &[count])[..]);
        self.builder
            .step(Kind::Other, result, &[self], move |_, x| x[0].topk(count, axis, largest).1)
    }
}
