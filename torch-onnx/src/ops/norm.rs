//! Ops that normalise.

use super::call::axes;
use super::window::Slide;
use super::{Call, Lowered, Op, Stop, one, op};
use crate::error::ensure;
use crate::values::Value;

pub(super) const OPS: &[Op] = &[
    op("BatchNormalization", 5..=5, "epsilon momentum spatial training_mode", batch_norm),
    op("GroupNormalization", 3..=3, "epsilon num_groups stash_type", |call| {
        one(group_norm(call, call.input(0), call.count("num_groups")?)?)
    }),
    op("InstanceNormalization", 3..=3, "epsilon", |call| {
        one(group_norm(call, call.input(0), call.input(0).size(1).max(1))?)
    }),
    op("LRN", 1..=1, "alpha beta bias size", local_response_norm),
    op("LayerNormalization", 2..=3, "axis epsilon stash_type", |call| layer_norm(call, true)),
    op("LpNormalization", 1..=1, "axis p", |call| {
        let (x, power) = (call.input(0), call.int("p", 2));
        let axis = [x.axis(call.int("axis", -1))?];
        ensure!(matches!(power, 1 | 2), "its p is {power}, not 1 or 2");
        one(x.widely(|x| {
            let length = if power == 1 { x.abs().sum(&axis) } else { (x * x).sum(&axis).sqrt() };
            length.eq(0).choose(x, x / length)
        }))
    }),
    op("MeanVarianceNormalization", 1..=1, "axes epsilon", |call| {
        let axes = axes(call.node.ints("axes").unwrap_or(&[0, 2, 3]), call.input(0).rank())?;
        one(call.input(0).widely(|x| {
            let centred = x - x.mean(&axes);
            centred / ((centred * centred).mean(&axes).sqrt() + call.float("epsilon", 1e-9))
        }))
    }),
    op("RMSNormalization", 2..=2, "axis epsilon stash_type", |call| layer_norm(call, false)),
];

fn batch_norm<'b>(call: &Call<'b>) -> Lowered<'b> {
    ensure!(
        !call.flag("training_mode") && call.int("spatial", 1) == 1,
        "only its spatial form for inference is supported"
    );
    let x = call.input(0);
    let [scale, shift, mean, variance] =
        [1, 2, 3, 4].map(|at| call.input(at).wide().reshape(&[x.size(1)]).along(1, x.rank()));
    one(x
        .widely(|x| (x - mean) * (scale / (variance + call.float("epsilon", 1e-5)).sqrt()) + shift))
}

/// The node's second and third inputs are the weights.
pub(super) fn group_norm<'b>(
    call: &Call<'b>,
    x: Value<'b>,
    groups: usize,
) -> Result<Value<'b>, Stop> {
    let channels = x.size(1);
    ensure!(channels.is_multiple_of(groups), "{channels} channels do not make {groups} groups");
    // Before opset 21 there is one for each group.
    let [scale, shift] = [1, 2].map(|at| {
        let each = call.input(at).wide();
        each.repeat(0, channels / each.numel().max(1), true).reshape(&[channels]).along(1, x.rank())
    });
    let rows = x.wide().reshape(&[x.size(0), groups, x.numel() / x.size(0).max(1) / groups]);
    Ok((rows.standardise(2, true, call.float("epsilon", 1e-5)).reshape(&x.shape()) * scale + shift)
        .cast(x.ty()))
}

/// A layer norm from `axis` on, or if not `centred` an RMS norm, with a scale and a shift. It gives `F32`.
pub(super) fn normalised<'b>(
    x: Value<'b>,
    axis: usize,
    centred: bool,
    epsilon: f64,
    [scale, shift]: [Option<Value<'b>>; 2],
) -> Value<'b> {
    let normal = x.floats().wide().standardise(axis, centred, epsilon);
    let scaled = scale.map_or(normal, |scale| normal * scale.wide());
    shift.map_or(scaled, |shift| scaled + shift.wide())
}

/// The mean that [`normalised`] takes off, and what it then multiplies by.
pub(super) fn statistics(x: Value<'_>, axis: usize, centred: bool, epsilon: f64) -> [Value<'_>; 2] {
    let (x, axes) = (x.wide(), (axis..x.rank()).collect::<Vec<_>>());
    let mean = x.mean(&axes);
    let (mean, rest) =
        if centred { (mean, x - mean) } else { (mean.like(0).expand(&mean.shape()), x) };
    [mean, mean.like(1) / ((rest * rest).mean(&axes) + epsilon).sqrt()]
}

fn layer_norm<'b>(call: &Call<'b>, centred: bool) -> Lowered<'b> {
    let (x, epsilon) = (call.input(0), call.float("epsilon", 1e-5));
    let (axis, weights) = (x.axis(call.int("axis", -1))?, [call.optional(1), call.optional(2)]);
    let mut outputs = vec![normalised(x, axis, centred, epsilon, weights).cast(x.ty())];
    if call.node.outputs.len() > 1 {
        let ty = call.element_type("stash_type", crate::ElementType::F32)?;
        outputs.extend(statistics(x, axis, centred, epsilon).map(|it| it.cast(ty)));
    }
    Ok(outputs)
}

fn local_response_norm<'b>(call: &Call<'b>) -> Lowered<'b> {
    let (x, kernel) = (call.input(0), call.count("size")?);
    let slide = Slide {
        kernel,
        stride: 1,
        dilation: 1,
        pads: [(kernel - 1) / 2, kernel / 2],
        count: x.size(1),
    };
    one(x.widely(|x| {
        let near = x.take_or_zero(1, slide.positions(x));
        let mean_square = (near * near).mean(&[2]).squeeze(&[2]);
        x / (mean_square * call.float("alpha", 1e-4) + call.float("bias", 1.0))
            .power(call.float("beta", 0.75))
    }))
}
