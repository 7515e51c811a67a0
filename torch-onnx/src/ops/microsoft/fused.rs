//! Activations and products with their neighbours.

use super::{channels_back, channels_first, plus};
use crate::error::ensure;
use crate::file::Attribute;
use crate::ops::{Call, Lowered, Op, Stop, conv, one, op, sample};
use crate::values::Value;

const CONV: &str =
    "activation activation_params auto_pad dilations group kernel_shape pads strides";
const GEMM: &str =
    "activation activation_alpha activation_beta activation_gamma alpha beta transA transB";

pub(crate) const OPS: &[Op] = &[
    op("com.microsoft.BiasAdd", 3..=3, "", |call| {
        one(call.input(0) + call.input(1) + call.input(2))
    }),
    op("com.microsoft.BiasGelu", 2..=2, "", |call| {
        one((call.input(0) + call.input(1)).gate(|x| x.gelu()))
    }),
    op("com.microsoft.BiasSplitGelu", 2..=2, "", |call| {
        let (x, last) = (call.input(0) + call.input(1), call.input(0).axis(-1)?);
        let halves = x.unflatten(last, &[2, x.size(last) / 2]);
        one(halves.select(last, 0) * halves.select(last, 1).gate(|x| x.gelu()))
    }),
    op("com.microsoft.FastGelu", 1..=2, "", |call| {
        one(plus(call.input(0), call.optional(1)).gate(|x| x.gelu_tanh()))
    }),
    op("com.microsoft.FusedConv", 2..=4, CONV, |call| {
        let y = call.lower_as("Conv", &[0, 1, 2].map(|at| call.optional(at)))?[0];
        let given = call.node.floats("activation_params").unwrap_or_default();
        let names = if call.node.text("activation") == Some("Clip") {
            ["min", "max"]
        } else {
            ["alpha", "beta"]
        };
        one(activated(
            call,
            plus(y, call.optional(3)),
            names.into_iter().zip(given.iter().copied()),
        )?)
    }),
    op("com.microsoft.FusedGemm", 2..=3, GEMM, |call| {
        let y = call.lower_as("Gemm", &[0, 1, 2].map(|at| call.optional(at)))?[0];
        let given = |name| Some((name, call.node.float(&format!("activation_{name}"))?));
        one(activated(call, y, ["alpha", "beta", "gamma"].into_iter().filter_map(given))?)
    }),
    op("com.microsoft.FusedMatMul", 2..=2, "alpha transA transB transBatchA transBatchB", product),
    op("com.microsoft.Gelu", 1..=1, "", |call| one(call.input(0).gate(|x| x.gelu()))),
    op("com.microsoft.GemmFastGelu", 2..=3, "", |call| {
        one(plus(call.input(0).matmul(call.input(1)), call.optional(2)).gate(|x| x.gelu_tanh()))
    }),
    op("com.microsoft.GridSample", 2..=2, "align_corners mode padding_mode", sample::grid_sample),
    op("com.microsoft.NhwcConv", 2..=3, conv::ATTRIBUTES, |call| {
        let [x, weight] = [0, 1].map(|at| Some(channels_first(call.input(at), true)));
        one(channels_back(call.lower_as("Conv", &[x, weight, call.optional(2)])?[0], true))
    }),
    op(
        "com.microsoft.NhwcMaxPool",
        1..=1,
        "auto_pad ceil_mode dilations kernel_shape pads strides",
        |call| {
            let x = channels_first(call.input(0), true);
            one(channels_back(call.lower_as("MaxPool", &[Some(x.wide())])?[0].cast(x.ty()), true))
        },
    ),
    op("com.microsoft.QuickGelu", 1..=1, "alpha", |call| {
        let (x, alpha) = (call.input(0), call.float("alpha", 1.702));
        one(x.gate(move |x| if alpha == 1.0 { x.silu() } else { x * (x * alpha).sigmoid() }))
    }),
    op("com.microsoft.TransposeMatMul", 2..=2, "alpha transA transB", product),
    op("com.microsoft.Trilu", 1..=2, "upper", |call| {
        call.lower_as("Trilu", &[call.optional(0), call.optional(1)])
    }),
];

/// Applies the op that the attribute `activation` names, with these attributes.
fn activated<'b>(
    call: &Call<'b>,
    y: Value<'b>,
    numbers: impl Iterator<Item = (&'static str, f64)>,
) -> Result<Value<'b>, Stop> {
    const ACTIVATIONS: &str = "Clip Elu HardSigmoid HardSwish LeakyRelu Relu Selu Sigmoid Softplus Softsign Tanh ThresholdedRelu";
    let Some(name) = call.node.text("activation").filter(|name| !name.is_empty()) else {
        return Ok(y);
    };
    ensure!(
        ACTIVATIONS.split(' ').any(|known| known == name),
        "the activation {name:?} is not supported"
    );
    let attributes = numbers.map(|(name, number)| (name.to_owned(), Attribute::Float(number)));
    Ok(call.lower_with(name, &[Some(y)], attributes.collect())?[0])
}

fn product<'b>(call: &Call<'b>) -> Lowered<'b> {
    let factor = |at, [batch, matrix]: [&str; 2]| {
        let x: Value = call.input(at);
        let x = if call.flag(batch) { x.move_axis(0, x.rank().saturating_sub(2)) } else { x };
        if call.flag(matrix) && x.rank() > 1 { x.transposed() } else { x }
    };
    let product = factor(0, ["transBatchA", "transA"]).matmul(factor(1, ["transBatchB", "transB"]));
    one(match call.float("alpha", 1.0) {
        1.0 => product,
        alpha => product.floats() * alpha,
    })
}
