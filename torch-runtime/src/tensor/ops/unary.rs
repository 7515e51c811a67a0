//! Elementwise ops of one operand.

use torch_macros::tensor_ops;
use torch_shaders::{DType, MapOp};

use super::elementwise::Typing::{Any, Floats, Numbers, Predicate};
use crate::scope::Prim;
use crate::tensor::Temp;

#[tensor_ops]
impl<'s> Temp<'s> {
    /// Converts each element. Floats become integers by dropping their fraction.
    pub fn to_dtype(self, dtype: DType) -> Self {
        if dtype == self.dtype() {
            return self;
        }
        self.scope().record(Prim::Map(MapOp::Cast), dtype, self.shape(), &[self])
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

    /// `1 / (1 + exp(-x))`.
    pub fn sigmoid(self) -> Self {
        self.unary(MapOp::Sigmoid, Floats)
    }

    /// `max(x, 0)`.
    pub fn relu(self) -> Self {
        self.unary(MapOp::Relu, Any)
    }

    /// `x * sigmoid(x)`.
    pub fn silu(self) -> Self {
        self * self.sigmoid()
    }

    /// The exact GELU, `x * Φ(x)`.
    pub fn gelu(self) -> Self {
        self.unary(MapOp::Gelu, Floats)
    }

    /// GELU's tanh approximation: PyTorch's `gelu(approximate="tanh")`.
    pub fn gelu_tanh(self) -> Self {
        self.unary(MapOp::GeluTanh, Floats)
    }

    /// Whether each element is NaN.
    pub fn isnan(self) -> Self {
        self.unary(MapOp::IsNan, Predicate)
    }

    /// Whether each element is zero or false.
    pub fn logical_not(self) -> Self {
        self.eq(false)
    }
}
