//! Random numbers. They come from the device's generator, so `torch::manual_seed` sets them and a node's seed does not.

use super::call::{size, sizes};
use super::{Call, Lowered, Op, one, op};
use crate::ElementType::{self, F32, F64, I32, I64};
use crate::error::ensure;
use crate::file::checked_shape;
use crate::values::Kind;

pub(super) const OPS: &[Op] = &[
    op("Bernoulli", 1..=1, "dtype seed", |call| {
        let chances = call.input(0).floats();
        let hits = chances.wide().map(|x| x.rand_like()).lt(chances.wide());
        one(hits.cast(call.element_type("dtype", chances.ty())?))
    }),
    op("Multinomial", 1..=1, "dtype sample_size seed", multinomial),
    op("RandomNormal", 0..=0, "dtype mean scale seed shape", |call| drawn(call, true)),
    op("RandomNormalLike", 1..=1, "dtype mean scale seed", |call| drawn(call, true)),
    op("RandomUniform", 0..=0, "dtype high low seed shape", |call| drawn(call, false)),
    op("RandomUniformLike", 1..=1, "dtype high low seed", |call| drawn(call, false)),
];

fn drawn<'b>(call: &Call<'b>, is_normal: bool) -> Lowered<'b> {
    let (ty, shape): (ElementType, _) = match call.optional(0) {
        Some(like) => (like.ty(), like.shape()),
        None => (F32, checked_shape(&sizes(call.node.ints("shape").unwrap_or_default())?)?),
    };
    let unit =
        call.builder.step(Kind::Other, (F64, &shape), &[], move |scope, _| match is_normal {
            true => scope.randn(shape),
            false => scope.rand(shape),
        });
    let (low, high) = (call.float("low", 0.0), call.float("high", 1.0));
    let (offset, scale) = if is_normal {
        (call.float("mean", 0.0), call.float("scale", 1.0))
    } else {
        (low, high - low)
    };
    one((unit * scale + offset).cast(call.element_type("dtype", ty)?))
}

/// Its input has the logarithms of the weights.
fn multinomial<'b>(call: &Call<'b>) -> Lowered<'b> {
    let ([batch, classes], samples) = (call.input(0).sizes()?, size(call.int("sample_size", 1))?);
    ensure!(classes > 0, "it has no classes to draw from");
    let weights = [call.input(0).floats().wide().softmax(1)];
    let draws = call.builder.step(Kind::Other, (I64, &[batch, samples]), &weights, move |_, x| {
        x[0].multinomial(samples, true)
    });
    one(draws.cast(call.element_type("dtype", I32)?))
}
