//! Logic, and ops on the bits of integers.

use torch_macros::tensor_ops;
use torch_shaders::{DType, MapOp};

use super::elementwise::Typing::{Bits, Integers};
use crate::tensor::{Operand, Temp};

#[tensor_ops]
impl<'s> Temp<'s> {
    /// Whether each element is zero or false.
    pub fn logical_not(self) -> Self {
        self.eq(false)
    }

    /// Whether both are nonzero.
    pub fn logical_and(self, other: impl Operand<'s>) -> Self {
        self.to_dtype(DType::Bool).bitwise_and(self.truth_of(other))
    }

    /// Whether either is nonzero.
    pub fn logical_or(self, other: impl Operand<'s>) -> Self {
        self.to_dtype(DType::Bool).bitwise_or(self.truth_of(other))
    }

    /// Whether exactly one is nonzero.
    pub fn logical_xor(self, other: impl Operand<'s>) -> Self {
        self.to_dtype(DType::Bool).bitwise_xor(self.truth_of(other))
    }

    fn truth_of(self, other: impl Operand<'s>) -> Self {
        self.scope().innermost(&[other.arg()]).bring_as(other.arg(), DType::Bool)
    }

    /// `!self`: flips each bit, or each truth value.
    pub fn bitwise_not(self) -> Self {
        self.unary(MapOp::Not, Bits)
    }

    /// `self & other`.
    pub fn bitwise_and(self, other: impl Operand<'s>) -> Self {
        self.binary(MapOp::And, Bits, other.arg())
    }

    /// `self | other`.
    pub fn bitwise_or(self, other: impl Operand<'s>) -> Self {
        self.binary(MapOp::Or, Bits, other.arg())
    }

    /// `self ^ other`.
    pub fn bitwise_xor(self, other: impl Operand<'s>) -> Self {
        self.binary(MapOp::Xor, Bits, other.arg())
    }

    /// `self << other`.
    pub fn bitwise_left_shift(self, other: impl Operand<'s>) -> Self {
        self.binary(MapOp::ShiftLeft, Integers, other.arg())
    }

    /// `self >> other`.
    pub fn bitwise_right_shift(self, other: impl Operand<'s>) -> Self {
        self.binary(MapOp::ShiftRight, Integers, other.arg())
    }
}
