//! Activation functions, and dropout.

use torch_macros::tensor_ops;
use torch_shaders::MapOp;

use super::elementwise::Typing::{Any, Floats};
use crate::tensor::{Temp, misuse};

#[tensor_ops]
impl<'s> Temp<'s> {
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
        self.with_slope(|x| x * x.sigmoid(), |x| x.sigmoid() * (1 + x * (-x).sigmoid()))
    }

    /// The exact GELU, `x * Φ(x)`.
    pub fn gelu(self) -> Self {
        self.unary(MapOp::Gelu, Floats)
    }

    /// GELU's tanh approximation: PyTorch's `gelu(approximate="tanh")`.
    pub fn gelu_tanh(self) -> Self {
        self.unary(MapOp::GeluTanh, Floats)
    }

    /// `x` limited to the range from `min` to `max`, with no gradient at either end.
    pub fn hardtanh(self, min: f64, max: f64) -> Self {
        self.le(min).where_cond(min, self.ge(max).where_cond(max, self))
    }

    /// `x` limited to the range from 0 to 6.
    pub fn relu6(self) -> Self {
        self.hardtanh(0.0, 6.0)
    }

    /// `x` where it is positive, and `x * slope` elsewhere.
    pub fn leaky_relu(self, slope: f64) -> Self {
        self.gt(0).where_cond(self, self * slope)
    }

    /// `x` where it is positive, and `alpha * (exp(x) - 1)` elsewhere.
    pub fn elu(self, alpha: f64) -> Self {
        self.in_f32(|x| x.gt(0).where_cond(x, x.masked_fill(x.gt(0), 0).expm1() * alpha))
    }

    /// `log(1 + exp(x))`, without overflow.
    pub fn softplus(self) -> Self {
        self.with_slope(|x| x.relu() + (-x.abs()).exp().log1p(), |x| x.sigmoid())
    }

    /// `log(sigmoid(x))`, without underflow.
    pub fn logsigmoid(self) -> Self {
        self.in_f32(|x| -(-x).softplus())
    }

    /// `x * tanh(softplus(x))`.
    pub fn mish(self) -> Self {
        self.with_slope(
            |x| x * x.softplus().tanh(),
            |x| {
                let gate = x.softplus().tanh();
                gate + x * (x.sigmoid() * (1 - gate * gate))
            },
        )
    }

    /// `relu6(x + 3) / 6`.
    pub fn hardsigmoid(self) -> Self {
        self.in_f32(|x| (x + 3).relu6() / 6)
    }

    /// `x * hardsigmoid(x)`.
    pub fn hardswish(self) -> Self {
        self.in_f32(|x| x * x.hardsigmoid())
    }

    /// If `training`, zeroes each element with probability `p` and scales the others to keep the mean.
    pub fn dropout(self, p: f64, training: bool) -> Self {
        if !(0.0..=1.0).contains(&p) {
            misuse!("the probability must be from 0 to 1, not {p}");
        }
        if !training || p == 0.0 {
            return self;
        }
        let gain = if p < 1.0 { 1.0 / (1.0 - p) } else { 0.0 };
        self.scope().rand(self.shape()).lt(p).where_cond(0, self * gain)
    }
}
