//! Elementwise ops of one operand.

use std::f64::consts::E;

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
        self.unary(MapOp::IsFinite, Predicate)
    }

    /// NaN becomes `nan`, and the infinities become the largest finite values.
    pub fn nan_to_num(self, nan: f64) -> Self {
        let largest = if self.dtype() == DType::F16 { half::f16::MAX.into() } else { f32::MAX };
        if self.dtype().is_floating_point() {
            self.clamp(-largest, largest).masked_fill(self.isnan(), nan)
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
        self.unary(MapOp::Exp2, Floats)
    }

    /// `exp(x) - 1`, accurate near 0.
    pub fn expm1(self) -> Self {
        self.unary(MapOp::Expm1, Floats)
    }

    /// The logarithm to base 2.
    pub fn log2(self) -> Self {
        self.unary(MapOp::Log2, Floats)
    }

    /// The logarithm to base 10.
    pub fn log10(self) -> Self {
        self.unary(MapOp::Log10, Floats)
    }

    /// `log(1 + x)`, accurate near 0.
    pub fn log1p(self) -> Self {
        self.unary(MapOp::Log1p, Floats)
    }

    /// The tangent.
    pub fn tan(self) -> Self {
        self.with_slope(|x| x.sin() / x.cos(), |x| x.cos().square().reciprocal())
    }

    /// The inverse sine.
    pub fn asin(self) -> Self {
        self.with_slope(
            |x| x.atan2(x.cos_squared_of_asin().sqrt()),
            |x| x.cos_squared_of_asin().rsqrt(),
        )
    }

    /// The inverse cosine.
    pub fn acos(self) -> Self {
        self.with_slope(
            |x| x.cos_squared_of_asin().sqrt().atan2(x),
            |x| -x.cos_squared_of_asin().rsqrt(),
        )
    }

    /// `1 - x²`, without the cancellation near either end.
    fn cos_squared_of_asin(self) -> Self {
        (1 - self) * (1 + self)
    }

    /// The inverse tangent.
    pub fn atan(self) -> Self {
        self.atan2(1)
    }

    /// The hyperbolic sine.
    pub fn sinh(self) -> Self {
        let sinh = |x: Self| {
            x.abs()
                .lt(1)
                .where_cond((x.expm1() - (-x).expm1()) * 0.5, x.half_exp() - (-x).half_exp())
        };
        self.with_slope(sinh, |x| x.cosh())
    }

    /// The hyperbolic cosine.
    pub fn cosh(self) -> Self {
        self.with_slope(|x| x.half_exp() + (-x).half_exp(), |x| x.sinh())
    }

    /// `exp(x) / 2`, which overflows only if its result does.
    fn half_exp(self) -> Self {
        self.gt(80).where_cond((self - 1).exp() * (0.5 * E), self.exp() * 0.5)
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

    /// Uniform numbers from 0 up to but not including 1, in the same shape and dtype.
    pub fn rand_like(self) -> Self {
        let uniform = self.scope().rand(self.shape());
        // Halves take 11 of its bits. Rounding to the nearest would reach 1.
        let is_half = self.dtype() == DType::F16;
        if is_half { (uniform * 2048).floor() / 2048 } else { uniform }.to_dtype(self.dtype())
    }

    /// Standard normal numbers, in the same shape and dtype.
    pub fn randn_like(self) -> Self {
        self.scope().randn(self.shape()).to_dtype(self.dtype())
    }

    /// Like [`Self::in_f32`], with the derivative given. That of the function's own steps would meet
    /// zero times infinity at the ends of its domain.
    pub(super) fn with_slope(
        self,
        function: impl FnOnce(Self) -> Self,
        slope: for<'t> fn(Temp<'t>) -> Temp<'t>,
    ) -> Self {
        let result = self.detach().in_f32(function);
        result.with_backward([self], move |grad, [x], _| [grad.widened() * slope(x.widened())])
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
