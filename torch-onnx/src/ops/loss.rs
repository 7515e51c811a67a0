//! Losses over classes.

use super::{Call, Op, Stop, one, op};
use crate::ElementType::I64;
use crate::values::Value;

pub(super) const OPS: &[Op] = &[
    op("NegativeLogLikelihoodLoss", 2..=3, "ignore_index reduction", |call| {
        one(loss(call, call.input(0).floats().wide())?)
    }),
    op("SoftmaxCrossEntropyLoss", 2..=3, "ignore_index reduction", |call| {
        let logarithms = call.input(0).floats().wide().log_softmax(1);
        Ok(vec![loss(call, logarithms)?, logarithms.cast(call.input(0).ty())])
    }),
];

fn loss<'b>(call: &Call<'b>, logarithms: Value<'b>) -> Result<Value<'b>, Stop> {
    let classes = call.input(1).cast(I64);
    let counts = !classes.eq(call.int("ignore_index", i32::MIN.into()));
    let classes = counts.choose(classes, 0);
    let weights = counts
        .choose(call.optional(2).map_or(logarithms.like(1), |all| all.wide().take(0, classes)), 0);
    let losses =
        counts.choose(-logarithms.gather(1, classes.unsqueeze(1)).squeeze(&[1]) * weights, 0);
    let total = |x: Value<'b>| x.flatten().sum(&[0]).reshape(&[]);
    let reduced = match call.choice("reduction", &["mean", "sum", "none"])? {
        "mean" => total(losses) / total(weights),
        "sum" => total(losses),
        _ => losses,
    };
    Ok(reduced.cast(call.input(0).ty()))
}
