//! The GPU holds 32 bits of an `int64`. Wherever the other 32 would matter, these raise a fault.

use torch::{DType, Temp};

use super::{Kind, Value};
use crate::ElementType::{self, I32, I64, U32, U64};

const REASON: &str = "an int64 does not fit in the 32 bits that the GPU has";

/// The integers `result`, with a fault where they are far from `estimate`, which is the same work in `F32`. One that
/// has wrapped is off by a multiple of 2³².
pub(super) fn unless_wrapped<'s>(result: Temp<'s>, estimate: Temp<'s>) -> Temp<'s> {
    result.fault_where(!(estimate - result).abs().lt(1 << 30), estimate, REASON)
}

pub(super) fn estimate(integers: Temp<'_>) -> Temp<'_> {
    integers.to_dtype(DType::F32)
}

impl<'b> Value<'b> {
    /// These integers, once `estimate` has done their work again on floats, if their type has 64 bits. Those of a
    /// narrower type wrap as that does.
    pub(crate) fn unless_wrapped(self, estimate: impl FnOnce() -> Self) -> Self {
        if !self.ty().is_narrowed() || self.is_on_host() {
            return self.wrapped();
        }
        let operands = [self, estimate().expand(&self.shape())];
        self.builder.step(Kind::Other, (self.ty(), &self.shape()), &operands, |_, x| {
            unless_wrapped(x[0], x[1])
        })
    }

    /// Itself, with a fault where `ty` holds an element and the GPU's 32 bits of it do not.
    pub(super) fn fitting(self, ty: ElementType) -> Self {
        let (from, [least, most]) = (self.ty(), ty.range().map(|end| end.float()));
        let changes_sign =
            matches!((from, ty), (U32 | U64, I64)) || (from.is_signed() && ty == U64);
        if !ty.is_narrowed() || !(from.is_float() || changes_sign) || self.is_on_host() {
            return self;
        }
        self.then(Kind::Other, &self.shape(), move |x| {
            // What no `int64` holds either is undefined.
            let is_outside = match from.is_float() {
                true => (x.ge(most + 1.0) | x.lt(least.min(-1.0))) & x.abs().lt(2f64.powi(63)),
                false => x.to_dtype(I32.dtype()).lt(0),
            };
            x.fault_where(is_outside, x, REASON)
        })
    }

    /// Itself, unless it is a constant past 32 bits. The ends of `int64` reach the GPU as those of 32 bits, which
    /// serves only to compare with.
    pub(super) fn held_exactly(self) -> Self {
        let [least, most] = self.ty().range().map(|end| end.int());
        let ints =
            self.host().filter(|it| it.ty.is_narrowed()).map(|it| it.ints()).unwrap_or_default();
        match ints.into_iter().find(|int| !(least..=most).contains(int)) {
            Some(int) => self.fail(format!("{REASON}: {int}")),
            None => self,
        }
    }
}
