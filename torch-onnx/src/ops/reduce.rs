//! Reductions, running sums and softmax.

use super::call::axes;
use super::shape::as_matrix;
use super::{Call, Lowered, Op, Stop, one, op};
use crate::values::Reduction::{self, Max, Min, Prod, Sum};
use crate::values::Value;

macro_rules! reduction {
    ($name:literal, |$x:ident, $axes:ident| $result:expr) => {
        op($name, 1..=2, "axes keepdims noop_with_empty_axes", |call| {
            reduce(call, |$x, $axes| $result)
        })
        .reading(&[1])
    };
}

pub(super) const OPS: &[Op] = &[
    op("ArgMax", 1..=1, "axis keepdims select_last_index", |call| best_position(call, true)),
    op("ArgMin", 1..=1, "axis keepdims select_last_index", |call| best_position(call, false)),
    op("CumProd", 2..=2, "exclusive reverse", |call| running(call, Prod)).reading(&[1]),
    op("CumSum", 2..=2, "exclusive reverse", |call| running(call, Sum)).reading(&[1]),
    op("Hardmax", 1..=1, "axis", |call| {
        along_rows(call, |x, axis| x.positions(axis).eq(x.best_position(axis, true)).cast(x.ty()))
    }),
    op("LogSoftmax", 1..=1, "axis", |call| along_rows(call, Value::log_softmax)),
    reduction!("ReduceL1", |x, axes| x.abs().sum(axes)),
    reduction!("ReduceL2", |x, axes| (x.wide() * x.wide()).sum(axes).sqrt().cast(x.ty())),
    reduction!("ReduceLogSum", |x, axes| x.wide().sum(axes).log().cast(x.ty())),
    reduction!("ReduceLogSumExp", |x, axes| {
        let (wide, largest) = (x.wide(), x.wide().reduce(Max, axes));
        let shift = largest.abs().lt(f64::INFINITY).choose(largest, 0);
        ((wide - shift).exp().sum(axes).log() + shift).cast(x.ty())
    }),
    reduction!("ReduceMax", |x, axes| x.reduce(Max, axes)),
    reduction!("ReduceMean", |x, axes| x.mean(axes)),
    reduction!("ReduceMin", |x, axes| x.reduce(Min, axes)),
    reduction!("ReduceProd", |x, axes| x.reduce(Prod, axes)),
    reduction!("ReduceSum", |x, axes| x.sum(axes)),
    reduction!("ReduceSumSquare", |x, axes| (x * x).sum(axes)),
    op("Softmax", 1..=1, "axis", |call| along_rows(call, Value::softmax)),
];

fn kept<'b>(call: &Call, reduced: Value<'b>, axes: &[usize]) -> Lowered<'b> {
    one(if call.int("keepdims", 1) != 0 { reduced } else { reduced.squeeze(axes) })
}

fn reduce<'b>(call: &Call<'b>, how: fn(Value<'b>, &[usize]) -> Value<'b>) -> Lowered<'b> {
    let x = call.input(0);
    let mut axes = axes(&call.list(1, "axes")?.unwrap_or_default(), x.rank())?;
    if axes.is_empty() && !call.flag("noop_with_empty_axes") {
        axes.extend(0..x.rank());
    }
    kept(call, how(x, &axes), &axes)
}

fn best_position<'b>(call: &Call<'b>, largest: bool) -> Lowered<'b> {
    let (x, axis) = (call.input(0), call.input(0).axis(call.int("axis", 0))?);
    let position = match call.flag("select_last_index") {
        true => -x.flip(axis).best_position(axis, largest) + x.size(axis) - 1,
        false => x.best_position(axis, largest),
    };
    kept(call, position, &[axis])
}

/// Before opset 13, a row is all the dimensions from the axis on.
fn along_rows<'b>(call: &Call<'b>, function: fn(Value<'b>, usize) -> Value<'b>) -> Lowered<'b> {
    let (x, flattens) = (call.input(0), call.node.opset < 13);
    let axis = x.axis(call.int("axis", if flattens { 1 } else { -1 }))?;
    one(match flattens && axis + 1 < x.rank() {
        true => function(as_matrix(x, axis), 1).reshape(&x.shape()),
        false => function(x, axis),
    })
}

/// Moves each position of `axis` on by `distance`, and fills the first with `how`'s identity.
fn delayed(x: Value<'_>, axis: usize, distance: usize, how: Reduction) -> Value<'_> {
    let mut counts = vec![[0; 2]; x.rank().saturating_sub(axis).max(1)];
    let distance = distance.min(x.size(axis)) as i64;
    counts[0] = [distance, -distance];
    x.pad(&counts, how.identity(x))
}

fn running<'b>(call: &Call<'b>, how: Reduction) -> Result<Vec<Value<'b>>, Stop> {
    let axis = call.input(0).axis(call.scalar(1)?.unwrap_or(0))?;
    let turned = |x: Value<'b>| if call.flag("reverse") { x.flip(axis) } else { x };
    let x = delayed(turned(call.input(0)), axis, call.flag("exclusive").into(), how);
    // Each round doubles how far back a product reaches.
    let distances = (0..31).map(|bits| 1 << bits).take_while(|&distance| distance < x.size(axis));
    one(turned(match how {
        Sum => x.cumsum(axis),
        _ => distances.fold(x, |x, distance| how.combine(x, delayed(x, axis, distance, how))),
    }))
}
