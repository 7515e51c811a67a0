//! Elementwise ops of two or three operands, which broadcast against each other.

use torch_macros::tensor_ops;
use torch_plan::prims::Reason;
use torch_shaders::{DType, MapOp};

use super::elementwise::Typing::{Any, Floats, Numbers, Predicate};
use crate::tensor::operand::Arg;
use crate::tensor::{Operand, Temp, misuse};

#[tensor_ops]
impl<'s> Temp<'s> {
    /// `self + other`.
    pub fn add(self, other: impl Operand<'s>) -> Self {
        self.binary(MapOp::Add, Any, other.arg())
    }

    /// `self - other`.
    pub fn sub(self, other: impl Operand<'s>) -> Self {
        self.binary(MapOp::Sub, Numbers, other.arg())
    }

    /// `self * other`.
    pub fn mul(self, other: impl Operand<'s>) -> Self {
        self.binary(MapOp::Mul, Any, other.arg())
    }

    /// `self / other`. Integers give `F32`.
    pub fn div(self, other: impl Operand<'s>) -> Self {
        self.binary(MapOp::Div, Floats, other.arg())
    }

    /// `self` to the power `exponent`.
    pub fn pow(self, exponent: impl Operand<'s>) -> Self {
        self.binary(MapOp::Pow, Numbers, exponent.arg())
    }

    /// The larger of each pair, or NaN if either is.
    pub fn maximum(self, other: impl Operand<'s>) -> Self {
        self.binary(MapOp::Maximum, Any, other.arg())
    }

    /// The smaller of each pair, or NaN if either is.
    pub fn minimum(self, other: impl Operand<'s>) -> Self {
        self.binary(MapOp::Minimum, Any, other.arg())
    }

    /// Each element, limited to the range from `min` to `max`, or NaN if any of the three is.
    pub fn clamp(self, min: impl Operand<'s>, max: impl Operand<'s>) -> Self {
        self.clamp_min(min).clamp_max(max)
    }

    /// `self == other`, for each pair.
    pub fn eq(self, other: impl Operand<'s>) -> Self {
        self.binary(MapOp::Eq, Predicate, other.arg())
    }

    /// `self != other`, for each pair.
    pub fn ne(self, other: impl Operand<'s>) -> Self {
        self.binary(MapOp::Ne, Predicate, other.arg())
    }

    /// `self < other`, for each pair.
    pub fn lt(self, other: impl Operand<'s>) -> Self {
        self.binary(MapOp::Lt, Predicate, other.arg())
    }

    /// `self <= other`, for each pair.
    pub fn le(self, other: impl Operand<'s>) -> Self {
        self.binary(MapOp::Le, Predicate, other.arg())
    }

    /// `self > other`, for each pair.
    pub fn gt(self, other: impl Operand<'s>) -> Self {
        self.scope().map(MapOp::Lt, Predicate, &[other.arg(), Arg::Temp(self)])
    }

    /// `self >= other`, for each pair.
    pub fn ge(self, other: impl Operand<'s>) -> Self {
        self.scope().map(MapOp::Le, Predicate, &[other.arg(), Arg::Temp(self)])
    }

    /// `a` where `self` is true, and `b` elsewhere: PyTorch's `where`.
    pub fn where_cond(self, a: impl Operand<'s>, b: impl Operand<'s>) -> Self {
        if self.dtype() != DType::Bool {
            misuse!("the condition must be bool, not {}", self.dtype());
        }
        self.scope().map(MapOp::Where, Any, &[Arg::Temp(self), a.arg(), b.arg()])
    }

    /// `value` where `mask` is true, and `self` elsewhere.
    pub fn masked_fill(self, mask: impl Operand<'s>, value: impl Operand<'s>) -> Self {
        let value = match value.arg() {
            Arg::Number(number) => self.scope().constant(number, self.dtype(), [].into()),
            _ => self.scope().lift(value).to_dtype(self.dtype()),
        };
        self.scope().lift(mask).where_cond(value, self)
    }

    /// Each element, raised to `min` if it is less.
    pub fn clamp_min(self, min: impl Operand<'s>) -> Self {
        self.binary(MapOp::ClampMin, Any, min.arg())
    }

    /// Each element, lowered to `max` if it is more.
    pub fn clamp_max(self, max: impl Operand<'s>) -> Self {
        self.binary(MapOp::ClampMax, Any, max.arg())
    }

    /// The remainder with the sign of `self`, as Rust's `%` on numbers gives it.
    pub fn fmod(self, other: impl Operand<'s>) -> Self {
        self.divided(MapOp::Fmod, other.arg())
    }

    /// `self % other`: the remainder with the sign of `other`, as in Python.
    pub fn remainder(self, other: impl Operand<'s>) -> Self {
        self.divided(MapOp::Remainder, other.arg())
    }

    /// `self / other`, rounded down. Integers stay integers. Here and in the remainders, dividing one
    /// by 0 raises a [fault](crate::Fault).
    pub fn floor_divide(self, other: impl Operand<'s>) -> Self {
        self.divided(MapOp::FloorDivide, other.arg())
    }

    fn divided(self, op: MapOp, divisor: Arg) -> Self {
        let result = self.binary(op, Numbers, divisor);
        if result.dtype().is_floating_point()
            || matches!(divisor, Arg::Number(it) if it.as_f64() != 0.0)
        {
            return result;
        }
        let scope = result.scope();
        let is_zero = scope.bring(divisor).broadcast_to(result.shape()).eq(false);
        result.checked(
            is_zero,
            scope.bring(self.into()),
            Reason::Other("an integer was divided by zero"),
        )
    }

    /// The angle of the point with `self` as its y and `x` as its x.
    pub fn atan2(self, x: impl Operand<'s>) -> Self {
        self.binary(MapOp::Atan2, Floats, x.arg())
    }

    /// `self + weight * (end - self)`, which is exact at both ends.
    pub fn lerp(self, end: impl Operand<'s>, weight: impl Operand<'s>) -> Self {
        self.scope().map(MapOp::Lerp, Numbers, &[Arg::Temp(self), end.arg(), weight.arg()])
    }
}
