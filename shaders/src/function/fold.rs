//! Ops whose results need no code, such as a product of two literals or with 1.

use super::Scalar;
use crate::DType::{self, Bool, F16, F32, I32, U32};
use crate::MapOp;

impl Scalar {
    /// The result of `op` on `operands`, if it is a literal or one of them.
    pub fn simplified(op: MapOp, dtype: DType, operands: &[Self]) -> Option<Self> {
        use MapOp::{Add, And, Cast, Div, Mul, Or, Sub, Where, Xor};
        let one = if dtype.is_floating_point() { 1f32.to_bits() } else { 1 };
        let is = |it: Self, bits: u32| it.bits() == Some(bits);
        let same = match (op, operands) {
            (Cast, &[x]) => Some(x),
            (Where, &[condition, a, b]) => condition.bits().map(|it| if it != 0 { a } else { b }),
            (Add | Sub | Or | Xor, &[x, y]) if is(y, 0) => Some(x),
            (Add | Or | Xor, &[x, y]) if is(x, 0) => Some(y),
            (Mul | Div, &[x, y]) if is(y, one) => Some(x),
            (Mul, &[x, y]) if is(x, one) => Some(y),
            (And, &[x, y]) if is(x, 0) || is(y, 0) => Some(Self::literal(dtype, 0)),
            _ => None,
        };
        let needs_no_conversion =
            |it: &Self| it.dtype == dtype || matches!((it.dtype, dtype), (F16, F32) | (Bool, U32));
        if let Some(same) = same.filter(needs_no_conversion) {
            return Some(Self { dtype, ..same });
        }
        let bits: Vec<_> = operands.iter().map(|it| it.bits()).collect::<Option<_>>()?;
        Some(Self::literal(dtype, folded(op, operands[0].dtype, dtype, &bits)?))
    }
}

/// The ops that a host and a GPU agree on.
fn folded(op: MapOp, from: DType, to: DType, bits: &[u32]) -> Option<u32> {
    let number = |bits: u32| match from {
        F32 | F16 => f64::from(f32::from_bits(bits)),
        I32 => f64::from(bits.cast_signed()),
        U32 | Bool => f64::from(bits),
    };
    let (a, b) = (bits[0], bits[bits.len() - 1]);
    let (x, y) = (number(a), number(b));
    let float = |value: f64| (value as f32).to_bits();
    Some(match (op, to) {
        (MapOp::Eq, _) => u32::from(x == y),
        (MapOp::Ne, _) => u32::from(x != y),
        (MapOp::Lt, _) => u32::from(x < y),
        (MapOp::Le, _) => u32::from(x <= y),
        (MapOp::Cast, Bool) => u32::from(x != 0.0),
        (MapOp::Cast, F32) => float(x),
        (MapOp::Cast, I32 | U32) if !from.is_floating_point() => a,
        (MapOp::Neg, F32) => float(-x),
        (MapOp::Add, F32) => float(x + y),
        (MapOp::Sub, F32) => float(x - y),
        (MapOp::Mul, F32) => float(x * y),
        (MapOp::Div, F32) => float(x / y),
        (MapOp::Add, I32 | U32) => a.wrapping_add(b),
        (MapOp::Sub, I32 | U32) => a.wrapping_sub(b),
        (MapOp::Mul, I32 | U32) => a.wrapping_mul(b),
        (MapOp::ShiftLeft, _) => a.checked_shl(b).unwrap_or(0),
        (MapOp::And, _) => a & b,
        (MapOp::Or, _) => a | b,
        (MapOp::Xor, _) => a ^ b,
        _ => return None,
    })
}
