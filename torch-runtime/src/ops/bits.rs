//! Logic, and ops on the bits of integers.

use torch_macros::tensor_ops;
use torch_plan::prims;
use torch_shaders::{DType, MapOp};

use super::elementwise::Typing::{Bits, Integers};
use super::stack;
use crate::tensor::{Operand, Temp, misuse};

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

    /// The same bits as another dtype of numbers, with no gradient: PyTorch's `view(dtype)`. Two halves make one of the others,
    /// the first in the low bits, so the last dimension then halves or doubles.
    ///
    /// A driver may change the bits of a float that is subnormal or NaN, so keep packed data in integers.
    ///
    /// ```
    /// let bits = torch::tensor(&[1.0f32, -2.0], [2]).view_dtype(torch::DType::U32);
    /// assert_eq!(bits.to_vec::<u32>(), [0x3f80_0000, 0xc000_0000]);
    /// ```
    pub fn view_dtype(self, dtype: DType) -> Self {
        let (own, shape) = (self.detach(), self.shape());
        match (self.dtype(), dtype) {
            (from, to) if from == to => own,
            (DType::Bool, _) | (_, DType::Bool) => {
                misuse!("it takes and gives numbers, not bool; convert with `to_dtype`")
            }
            (DType::F16, _) | (_, DType::F16) if shape.is_empty() => {
                misuse!("a single number has no dimension to hold two halves")
            }
            (DType::F16, _) if self.size(-1) % 2 == 1 => {
                misuse!("halves are taken in pairs, and the shape {shape} ends in an odd size")
            }
            (DType::F16, _) => {
                let pairs = own.unflatten(-1, [self.size(-1) / 2, 2]);
                let [low, high] =
                    [0, 1].map(|at| pairs.select(-1, at).recast(MapOp::HalfBits, DType::U32));
                (low | (high << 16)).view_dtype(dtype)
            }
            (_, DType::F16) => {
                let words = own.view_dtype(DType::U32);
                stack(&[words, words >> 16], -1).recast(MapOp::HalfOfBits, dtype).flatten(-2, -1)
            }
            _ => own.recast(MapOp::Bitcast, dtype),
        }
    }

    fn recast(self, op: MapOp, dtype: DType) -> Self {
        self.scope().record(prims::Map(op), dtype, self.shape(), &[self])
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
