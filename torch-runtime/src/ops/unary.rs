//! Elementwise ops of one operand.

use std::f64::consts::{LN_2, LOG2_E, LOG10_E};

use torch_macros::tensor_ops;
use torch_shaders::{DType, MapOp};

use super::elementwise::Typing::{Floats, Numbers, Predicate};
use crate::tensor::{Number, Temp};
use torch_plan::prims;

#[tensor_ops]
impl<'s> Temp<'s> {
    /// Converts each element. Floats become integers by dropping their fraction.
    pub fn to_dtype(self, dtype: DType) -> Self {
        match self.describe() {
            (_, own) if own == dtype => self,
            (shape, _) => self.scope().record(prims::Map(MapOp::Cast), dtype, shape, &[self]),
        }
    }

    /// `-x`.
    pub fn neg(self) -> Self {
        self.unary(MapOp::Neg, Numbers)
    }

    /// `|x|`.
    pub fn abs(self) -> Self {
        self.unary(MapOp::Abs, Numbers)
    }

    /// `x * x`.
    pub fn square(self) -> Self {
        self * self
    }

    /// `1 / x`.
    pub fn reciprocal(self) -> Self {
        1.0 / self
    }

    /// The square root.
    pub fn sqrt(self) -> Self {
        self.unary(MapOp::Sqrt, Floats)
    }

    /// `1 / sqrt(x)`.
    pub fn rsqrt(self) -> Self {
        self.unary(MapOp::Rsqrt, Floats)
    }

    /// `e` to the power `x`.
    pub fn exp(self) -> Self {
        self.unary(MapOp::Exp, Floats)
    }

    /// The natural logarithm.
    pub fn log(self) -> Self {
        self.unary(MapOp::Log, Floats)
    }

    /// The sine.
    pub fn sin(self) -> Self {
        self.unary(MapOp::Sin, Floats)
    }

    /// The cosine.
    pub fn cos(self) -> Self {
        self.unary(MapOp::Cos, Floats)
    }

    /// The hyperbolic tangent.
    pub fn tanh(self) -> Self {
        self.unary(MapOp::Tanh, Floats)
    }

    /// The error function.
    pub fn erf(self) -> Self {
        self.unary(MapOp::Erf, Floats)
    }

    /// Whether each element is NaN.
    pub fn isnan(self) -> Self {
        self.unary(MapOp::IsNan, Predicate)
    }

    /// Whether each element is infinite.
    pub fn isinf(self) -> Self {
        self.detach().to_dtype(DType::F32).abs().eq(f32::INFINITY)
    }

    /// Whether each element is neither infinite nor NaN.
    pub fn isfinite(self) -> Self {
        !(self.isinf() | self.isnan())
    }

    /// NaN becomes `nan`, and the infinities become the largest finite values.
    pub fn nan_to_num(self, nan: f64) -> Self {
        let largest = if self.dtype() == DType::F16 { half::f16::MAX.into() } else { f32::MAX };
        if self.dtype().is_floating_point() {
            self.masked_fill(self.isnan(), nan).clamp(-largest, largest)
        } else {
            self
        }
    }

    /// -1, 0 or 1.
    pub fn sign(self) -> Self {
        self.unary(MapOp::Sign, Numbers)
    }

    /// Rounds down.
    pub fn floor(self) -> Self {
        self.unary(MapOp::Floor, Numbers)
    }

    /// Rounds up.
    pub fn ceil(self) -> Self {
        -(-self).floor()
    }

    /// Rounds to the nearest whole number, and halves to the even one.
    pub fn round(self) -> Self {
        self.unary(MapOp::Round, Numbers)
    }

    /// Rounds toward zero.
    pub fn trunc(self) -> Self {
        self.unary(MapOp::Trunc, Numbers)
    }

    /// `x - trunc(x)`.
    pub fn frac(self) -> Self {
        self - self.trunc()
    }

    /// 2 to the power `x`.
    pub fn exp2(self) -> Self {
        self.in_f32(|x| (x * LN_2).exp())
    }

    /// `exp(x) - 1`, accurate near 0.
    pub fn expm1(self) -> Self {
        self.unary(MapOp::Expm1, Floats)
    }

    /// The logarithm to base 2.
    pub fn log2(self) -> Self {
        self.in_f32(|x| x.log() * LOG2_E)
    }

    /// The logarithm to base 10.
    pub fn log10(self) -> Self {
        self.in_f32(|x| x.log() * LOG10_E)
    }

    /// `log(1 + x)`, accurate near 0.
    pub fn log1p(self) -> Self {
        self.unary(MapOp::Log1p, Floats)
    }

    /// The tangent.
    pub fn tan(self) -> Self {
        self.in_f32(|x| x.sin() / x.cos())
    }

    /// The inverse sine.
    pub fn asin(self) -> Self {
        self.in_f32(|x| x.atan2(((1 - x) * (1 + x)).sqrt()))
    }

    /// The inverse cosine.
    pub fn acos(self) -> Self {
        self.in_f32(|x| ((1 - x) * (1 + x)).sqrt().atan2(x))
    }

    /// The inverse tangent.
    pub fn atan(self) -> Self {
        self.atan2(1)
    }

    /// The hyperbolic sine.
    pub fn sinh(self) -> Self {
        self.in_f32(|x| (x.expm1() - (-x).expm1()) * 0.5)
    }

    /// The hyperbolic cosine.
    pub fn cosh(self) -> Self {
        self.in_f32(|x| (x.exp() + (-x).exp()) * 0.5)
    }

    /// Zeros of the same shape and dtype.
    pub fn zeros_like(self) -> Self {
        self.full_like(0)
    }

    /// Ones of the same shape and dtype.
    pub fn ones_like(self) -> Self {
        self.full_like(1)
    }

    /// One number everywhere, in the same shape and dtype.
    pub fn full_like(self, value: impl Number) -> Self {
        self.scope().constant(value.scalar(), self.dtype(), self.shape())
    }

    /// Uniform numbers from 0 to 1, in the same shape and dtype.
    pub fn rand_like(self) -> Self {
        self.scope().rand(self.shape()).to_dtype(self.dtype())
    }

    /// Standard normal numbers, in the same shape and dtype.
    pub fn randn_like(self) -> Self {
        self.scope().randn(self.shape()).to_dtype(self.dtype())
    }

    /// Composes a function of floats in `F32`, so that an `F16` result is rounded only once.
    pub(super) fn in_f32(self, function: impl FnOnce(Self) -> Self) -> Self {
        function(self.to_dtype(DType::F32)).to_dtype(if self.dtype() == DType::F16 {
            DType::F16
        } else {
            DType::F32
        })
    }
}
