//! Ops that go by position. An index out of range is an error: at once if it is known, or else a fault on the GPU.

use torch::__private::shapes;
use torch::{DType, ScatterReduce, Temp};

use super::{Constant, Kind, Operand, Source, Value};
use crate::ElementType::{self, I64, U32};

impl<'b> Value<'b> {
    /// Itself as `int64`, unless the host can see that an index is outside `least..size`.
    fn known_within(self, least: i64, size: usize) -> Self {
        let index = self.integers().cast(I64);
        let is_outside = |at: &i64| !(least..size as i64).contains(at);
        match index
            .before_expanding()
            .host()
            .and_then(|array| array.ints().into_iter().find(is_outside))
        {
            Some(at) => self.fail(format!("the index {at} is outside a size of {size}")),
            None => index,
        }
    }

    fn before_expanding(self) -> Self {
        self.operand_of(Kind::Expand).unwrap_or(self)
    }

    /// Whether the host has checked these indices. What uses them then raises no fault, so it can be done once for all runs.
    fn are_known(self) -> bool {
        self.integers().cast(I64).before_expanding().is_on_host()
    }

    /// These indices among `size` positions, with the negative ones counted from the end. One that is out of range
    /// on the GPU stays as it is, for its user to report.
    pub(crate) fn counted_from_start(self, size: usize) -> Self {
        let (index, size) = (self.known_within(-(size as i64), size), size as i64);
        match index.is_on_host() {
            true => index.lt(0).choose(index + size, index),
            false => index.then(Kind::Other, &index.shape(), move |x| {
                (x.lt(0) & x.ge(-size)).where_cond(x + size, x)
            }),
        }
    }

    /// These indices, checked to be among `size` positions, for a use that would not notice.
    pub(crate) fn within(self, size: usize) -> Self {
        let index = self.known_within(0, size);
        if index.is_on_host() {
            return index;
        }
        index.then(Kind::Other, &index.shape(), move |x| {
            x.fault_where(x.lt(0) | x.gt(size as i64 - 1), x, "an index is out of range")
        })
    }

    /// Checks `index` for [`Self::gather`] or [`Self::scatter`].
    fn fitted_index(self, axis: usize, index: Self) -> Self {
        match shapes::gather(&self.shape(), &index.shape(), axis) {
            Ok(()) => index.known_within(0, self.size(axis)),
            Err(cause) => self.fail(cause),
        }
    }

    /// For each index, the element at that position of `axis` and at the same position of the others.
    pub(crate) fn gather(self, axis: usize, index: Self) -> Self {
        let (operands, result) =
            ([self, self.fitted_index(axis, index)], (self.ty(), &index.shape()[..]));
        let folded = self.builder.fold(result, &operands, |x, mut at| {
            at[axis] = x[1].get(&at).int() as usize;
            x[0].get(&at)
        });
        let is_safe = index.are_known();
        folded.unwrap_or_else(|| {
            self.builder.step(Kind::Pick, result, &operands, move |_, x| match is_safe {
                true => x[0].gather_or_zero(axis, x[1]),
                false => x[0].gather(axis, x[1]),
            })
        })
    }

    /// The positions of `axis` that `index` names, with its dimensions in that one's place.
    pub(crate) fn take(self, axis: usize, index: Self) -> Self {
        let (sizes, count) = (self.shape_with(axis, &index.shape()), index.numel());
        let index = index.known_within(0, self.size(axis));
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

    /// Like [`Self::take`], with zeros for the positions before the first and after the last.
    pub(crate) fn take_or_zero(self, axis: usize, index: Self) -> Self {
        let (operands, sizes) = ([self, index.flatten()], self.shape_with(axis, &[index.numel()]));
        let picked = match self.numel() {
            0 => self.builder.full(self.ty(), &sizes, 0),
            _ => self.builder.step(Kind::Pick, (self.ty(), &sizes), &operands, move |_, x| {
                x[0].index_select_or_zero(axis, x[1])
            }),
        };
        picked.unflatten(axis, &index.shape())
    }

    /// The positions at which this vector of truth values is true. There are `count`.
    pub(crate) fn true_positions(self, count: usize) -> Self {
        let length = self.of_type(ElementType::Bool).numel();
        self.builder.step(Kind::Other, (I64, &[count]), &[self], move |scope, x| {
            let places = x[0].where_cond(x[0].cumsum(0) - 1, -1);
            scope.full([count], 0).scatter_or_skip(0, places, scope.arange(length))
        })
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
                move |_, x| x[0].embedding(&weight),
            ));
        }
        let words = self
            .operand_of(Kind::Unpack)
            .filter(|_| width % (32 / self.ty().bits() as usize) == 0)?;
        // Each word is picked once for each of its codes, so that the lookup and the unpacking are one kernel.
        let (ty, per_word) = (self.ty(), 32 / self.ty().bits() as usize);
        let words =
            words.reshape(&[rows, width / per_word, 1]).expand(&[rows, width / per_word, per_word]);
        let picked = [words.take(0, index.flatten())];
        Some(
            self.builder
                .step(Kind::Other, (ty, &picked[0].shape()), &picked, move |_, x| fields(x[0], ty)),
        )
    }

    /// The quantised matrix that it is, whether it is its transpose, and a bound on its values.
    pub(super) fn quantized(self) -> Option<(torch::Quantized, bool, f64)> {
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
    pub(super) fn unpack(self, ty: ElementType, sizes: &[usize]) -> Self {
        let (words, per_word) = (self.numel(), 32 / ty.bits() as usize);
        let (sizes, count) = (sizes.to_vec(), sizes.iter().product());
        self.builder.step(Kind::Unpack, (ty, &sizes.clone()), &[self.of_type(U32)], move |_, x| {
            let codes = fields(x[0].reshape([words, 1]).expand([words, per_word]), ty);
            codes.reshape(-1).narrow(0, 0, count).reshape(&sizes)
        })
    }

    /// Splits each of these bytes into integers of the type `ty`, the lowest first, as one vector.
    pub(crate) fn split_bytes(self, ty: ElementType) -> Self {
        let (bytes, per_byte) = (self.of_type(ElementType::U8), 8 / ty.bits() as usize);
        if let Some(words) = bytes.operand_of(Kind::Unpack) {
            return words.unpack(ty, &[bytes.numel() * per_byte]);
        }
        let shifts = self.builder.iota(per_byte) * ty.bits() as usize;
        (bytes.flatten().unsqueeze(1).cast(I64) >> shifts).cast(ty).flatten()
    }

    /// Splits each of these bytes into two integers of 4 bits, the higher first, as one vector.
    pub(crate) fn split_bytes_from_the_top(self) -> Self {
        let (bytes, count) = (self.of_type(ElementType::U8), 2 * self.numel());
        let Some(words) = bytes.operand_of(Kind::Unpack) else {
            return bytes
                .split_bytes(ElementType::U4)
                .reshape(&[self.numel(), 2])
                .flip(1)
                .flatten();
        };
        // To turn the codes round once they are unpacked would store them all, at 32 bits each.
        let swapped = words.then(Kind::Other, &words.shape(), |words| {
            (words & 0x0f0f_0f0f) << 4 | (words >> 4) & 0x0f0f_0f0f
        });
        swapped.unpack(ElementType::U4, &[count])
    }

    /// A copy with each of `values` put where [`Self::gather`] would take it from.
    pub(crate) fn scatter(self, axis: usize, index: Self, values: Self) -> Self {
        self.scattered(axis, index, values, None)
    }

    /// Like [`Self::scatter`], combining each of `values` with what is there.
    pub(crate) fn scatter_reduce(
        self,
        axis: usize,
        index: Self,
        values: Self,
        how: ScatterReduce,
    ) -> Self {
        self.scattered(axis, index, values, Some(how))
    }

    fn scattered(self, axis: usize, index: Self, values: Self, how: Option<ScatterReduce>) -> Self {
        let operands = [
            self,
            self.fitted_index(axis, index),
            values.of_type(self.ty()).expand(&index.shape()),
        ];
        if index.numel() == 0 {
            return self;
        }
        let is_safe = index.are_known();
        let kind = if how.is_some() { Kind::Other } else { Kind::Move };
        self.builder.step(kind, (self.ty(), &self.shape()), &operands, move |_, x| match how {
            Some(how) => x[0].scatter_reduce(axis, x[1], x[2], how, true),
            None if is_safe => x[0].scatter_or_skip(axis, x[1], x[2]),
            None => x[0].scatter(axis, x[1], x[2]),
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

/// `words` repeats each word along its last dimension. This gives the integer of the type `ty` at each place in it.
fn fields(words: Temp<'_>, ty: ElementType) -> Temp<'_> {
    let bits = ty.bits() as usize;
    let starts = words.scope().arange(words.size(-1)).expand(words.shape()) * bits;
    match ty.is_signed() {
        true => words.to_dtype(DType::I32) << (-starts + (32 - bits)) >> (32 - bits),
        false => words.to_dtype(DType::I32) >> starts & ((1 << bits) - 1),
    }
}
