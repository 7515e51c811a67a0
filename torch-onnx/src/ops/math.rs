//! Elementwise ops.

use std::f64::consts::LN_2;

use super::{Call, Lowered, MANY, Op, one, op};
use crate::ElementType::{self, Bool};
use crate::error::ensure;
use crate::values::Value;

macro_rules! unary {
    ($name:literal, $attributes:literal, |$x:ident $(, $call:ident)?| $result:expr) => {
        op($name, 1..=1, $attributes, |call| {
            let $x = call.input(0);
            $(let $call = call;)?
            one($result)
        })
    };
}

macro_rules! binary {
    ($name:literal, |$a:ident, $b:ident| $result:expr) => {
        op($name, 2..=2, "", |call| {
            let ($a, $b) = (call.input(0), call.input(1));
            one($result)
        })
    };
}

pub(super) const ARITHMETIC: &[Op] = &[
    unary!("Abs", "", |x| x.abs().unless_wrapped(|| x.wide().abs())),
    unary!("Acos", "", |x| x.map(|x| x.acos())),
    unary!("Acosh", "", |x| x.widely(|x| inverse_hyperbolic(x, x - 1, (x - 1) * (x + 1)))),
    binary!("Add", |a, b| a.biased_by(b)),
    binary!("And", |a, b| a.of_type(Bool) & b),
    unary!("Asin", "", |x| x.map(|x| x.asin())),
    unary!("Asinh", "", |x| x.widely(|x| {
        let (size, root) = (x.abs(), (x * x + 1).sqrt());
        x.sign() * inverse_hyperbolic(size, size + x * x / (root + 1), x.like(0))
    })),
    unary!("Atan", "", |x| x.atan()),
    unary!("Atanh", "", |x| x.widely(|x| (x.log1p() - (-x).log1p()) * 0.5)),
    op("BitShift", 2..=2, "direction", bit_shift),
    binary!("BitwiseAnd", |a, b| a & b),
    unary!("BitwiseNot", "", |x| !held_whole(x)),
    binary!("BitwiseOr", |a, b| a | b),
    binary!("BitwiseXor", |a, b| a ^ b),
    unary!("Cast", "to saturate round_mode", |x, call| x
        .cast_as_written(ElementType::from_code(call.int("to", 0))?)),
    op("CastLike", 2..=2, "saturate round_mode", |call| {
        one(call.input(0).cast_as_written(call.input(1).ty()))
    }),
    unary!("Ceil", "", |x| x.ceil()),
    op("Clip", 1..=3, "min max", clip),
    unary!("Cos", "", |x| x.cos()),
    unary!("Cosh", "", |x| x.map(|x| x.cosh())),
    binary!("Div", |a, b| a / b),
    binary!("Equal", |a, b| a.eq(b)),
    unary!("Erf", "", |x| x.erf()),
    unary!("Exp", "", |x| x.exp()),
    unary!("Expm1", "", |x| x.expm1()),
    unary!("Floor", "", |x| x.floor()),
    binary!("Greater", |a, b| a.gt(b)),
    binary!("GreaterOrEqual", |a, b| a.ge(b)),
    unary!("IsInf", "detect_negative detect_positive", |x, call| {
        let is = |name, infinity: f64| x.floats().eq(infinity) & call.int(name, 1);
        is("detect_positive", f64::INFINITY) | is("detect_negative", f64::NEG_INFINITY)
    }),
    unary!("IsNaN", "", |x| x.is_nan()),
    binary!("Less", |a, b| a.lt(b)),
    binary!("LessOrEqual", |a, b| a.le(b)),
    unary!("Log", "", |x| x.log()),
    unary!("Log1p", "", |x| x.log1p()),
    op("Max", 1..=MANY, "", |call| one(combined(call, |a, b| a.maximum(b)))),
    op("Mean", 1..=MANY, "", |call| one(combined(call, |a, b| a + b) / call.inputs().len())),
    op("Min", 1..=MANY, "", |call| one(combined(call, |a, b| a.minimum(b)))),
    op("Mod", 2..=2, "fmod", |call| {
        let (a, b) = (call.input(0), call.input(1));
        one(if call.flag("fmod") { a.fmod(b) } else { a.remainder(b) })
    }),
    binary!("Mul", |a, b| a * b),
    unary!("Neg", "", |x| -x),
    unary!("Not", "", |x| !x.of_type(Bool)),
    binary!("Or", |a, b| a.of_type(Bool) | b),
    binary!("Pow", |a, b| power(a, b)),
    unary!("Reciprocal", "", |x| x.like(1) / x.floats()),
    unary!("Round", "", |x| x.round()),
    unary!("Sign", "", |x| x.sign()),
    unary!("Sin", "", |x| x.sin()),
    unary!("Sinh", "", |x| x.map(|x| x.sinh())),
    unary!("Sqrt", "", |x| x.sqrt()),
    binary!("Sub", |a, b| a - b),
    op("Sum", 1..=MANY, "", |call| one(combined(call, |a, b| a + b))),
    unary!("Tan", "", |x| x.map(|x| x.tan())),
    op("Where", 3..=3, "", |call| one(call.input(0).choose(call.input(1), call.input(2)))),
    binary!("Xor", |a, b| a.of_type(Bool) ^ b),
];

pub(super) const ACTIVATIONS: &[Op] = &[
    unary!("Celu", "alpha", |x, call| {
        let alpha = call.float("alpha", 1.0);
        x.widely(|x| x.gt(0).choose(x, (x / alpha).expm1() * alpha))
    }),
    op("Dropout", 1..=3, "ratio seed", |call| {
        ensure!(call.scalar(2)?.unwrap_or(0) == 0, "its training mode is not supported");
        Ok(vec![call.input(0), call.builder.full(Bool, &call.input(0).shape(), 1)])
    })
    .reading(&[2]),
    unary!("Elu", "alpha", |x, call| elu(x, call.float("alpha", 1.0))),
    op("GeGLU", 2..=2, "approximate", |call| {
        let gate = gelu(call, call.input(0).wide())?;
        one((gate * call.input(1).wide()).cast(call.input(0).ty()))
    }),
    unary!("Gelu", "approximate", |x, call| gelu(call, x)?),
    unary!("HardSigmoid", "alpha beta", |x, call| hard_sigmoid(
        x,
        call.float("alpha", 0.2),
        call.float("beta", 0.5)
    )),
    unary!("HardSwish", "", |x| x.gate(|x| x.hardswish())),
    unary!("LeakyRelu", "alpha", |x, call| leaky_relu(x, call.float("alpha", 0.01))),
    unary!("Mish", "", |x| x.gate(|x| x.mish())),
    op("PRelu", 2..=2, "", |call| {
        let (x, slope) = (call.input(0), call.input(1));
        // Before opset 7 a vector of slopes has one for each channel.
        let is_per_channel = call.node.opset < 7 && slope.rank() == 1 && x.rank() > 1;
        one(x.lt(0).choose(x * if is_per_channel { slope.along(1, x.rank()) } else { slope }, x))
    }),
    unary!("Relu", "", |x| x.relu()),
    unary!("Selu", "alpha gamma", |x, call| {
        x.widely(|x| elu(x, call.float("alpha", 1.673_263_2)) * call.float("gamma", 1.050_701))
    }),
    unary!("Shrink", "bias lambd", |x, call| {
        let (wide, bias, edge) = (x.wide(), call.float("bias", 0.0), call.float("lambd", 0.5));
        wide.lt(-edge).choose(wide + bias, wide.gt(edge).choose(wide - bias, 0)).cast(x.ty())
    }),
    unary!("Sigmoid", "", |x| x.sigmoid()),
    unary!("Softplus", "", |x| x.softplus()),
    unary!("Softsign", "", |x| x.widely(|x| x / (x.abs() + 1))),
    op("SwiGLU", 2..=2, "alpha", |call| {
        one(call.input(0).widely(|x| swish(call, x) * call.input(1).wide()))
    }),
    unary!("Swish", "alpha", |x, call| x.widely(|x| swish(call, x))),
    unary!("Tanh", "", |x| x.tanh()),
    unary!("ThresholdedRelu", "alpha", |x, call| x.gt(call.float("alpha", 1.0)).choose(x, 0)),
];

fn combined<'b>(call: &Call<'b>, combine: impl Fn(Value<'b>, Value<'b>) -> Value<'b>) -> Value<'b> {
    call.inputs()[1..].iter().copied().fold(call.input(0), combine)
}

/// `log(1 + offset + sqrt(square))`, or where the steps to that would overflow, `log(2 * size)`.
fn inverse_hyperbolic<'b>(size: Value<'b>, offset: Value<'b>, square: Value<'b>) -> Value<'b> {
    size.gt(1e9).choose(size.log() + LN_2, (offset + square.sqrt()).log1p())
}

/// Refuses a value on the GPU whose upper bits would matter.
fn held_whole(x: Value<'_>) -> Value<'_> {
    match x.ty() == ElementType::U64 && !x.is_on_host() {
        true => x
            .builder
            .fail("its result would not fit in the 32 bits that the GPU has of uint64".to_owned()),
        false => x,
    }
}

fn bit_shift<'b>(call: &Call<'b>) -> Lowered<'b> {
    let (x, count) = (call.input(0), call.input(1));
    one(if call.choice("direction", &["LEFT", "RIGHT"])? == "LEFT" {
        x << count
    } else {
        x >> count
    })
}

fn clip<'b>(call: &Call<'b>) -> Lowered<'b> {
    let x = call.input(0);
    let bound = |at, name| call.optional(at).or(call.node.float(name).map(|bound| x.like(bound)));
    let raised = bound(1, "min").map_or(x, |least| x.maximum(least));
    one(bound(2, "max").map_or(raised, |most| raised.minimum(most)))
}

fn power<'b>(base: Value<'b>, exponent: Value<'b>) -> Value<'b> {
    let known = exponent.host().filter(|_| exponent.numel() == 1 && exponent.rank() <= base.rank());
    match known.map(|array| array.floats()[0]) {
        Some(2.0) => base * base,
        Some(3.0) => base * base * base,
        _ if exponent.ty().is_float() && !base.ty().is_float() => {
            base.wide().power(exponent.wide()).cast(base.ty())
        }
        _ => base.power(exponent.cast(base.ty())).wrapped(),
    }
}

fn gelu<'b>(call: &Call, x: Value<'b>) -> Result<Value<'b>, super::Stop> {
    let is_exact = call.choice("approximate", &["none", "tanh"])? == "none";
    Ok(x.gate(move |x| if is_exact { x.gelu() } else { x.gelu_tanh() }))
}

fn swish<'b>(call: &Call, x: Value<'b>) -> Value<'b> {
    x * (x * call.float("alpha", 1.0)).sigmoid()
}

pub(super) fn elu(x: Value<'_>, alpha: f64) -> Value<'_> {
    x.map(move |x| x.elu(alpha))
}

pub(super) fn leaky_relu(x: Value<'_>, slope: f64) -> Value<'_> {
    x.map(move |x| x.leaky_relu(slope))
}

pub(super) fn hard_sigmoid(x: Value<'_>, alpha: f64, beta: f64) -> Value<'_> {
    x.widely(|x| (x * alpha + beta).clamp(0, 1))
}
