//! Quantised values. Most matrices have become block weights at load (`file/blocks.rs`). Other weights stay
//! packed on the GPU, and each run unpacks one at a time.

use super::conv::{self, biased, convolved};
use super::{Call, Lowered, Op, Stop, one, op};
use crate::ElementType::{self, F16, I32, U8};
use crate::error::ensure;
use crate::values::{Reduction, Value};

pub(super) const OPS: &[Op] = &[
    op("ConvInteger", 2..=4, conv::ATTRIBUTES, |call| {
        let (x, weight) = (centred(call.input(0), call.optional(2)), centred_filters(call, [1, 3]));
        exact_sums(x, weight.numel() / weight.size(0).max(1), |x| convolved(call, x, weight))
    }),
    op("DequantizeLinear", 2..=3, "axis block_size output_dtype", |call| {
        let (x, scale) = (call.input(0), call.input(1));
        let zero = call.optional(2).map(|zero| spread(call, zero, x)).transpose()?;
        one((centred(x, zero) * spread(call, scale.wide(), x)?)
            .cast(call.element_type("output_dtype", scale.ty())?))
    }),
    op("DynamicQuantizeLinear", 1..=1, "", |call| {
        let [codes, scale, zero] = dynamic_range(call.input(0).floats());
        Ok(vec![codes, scale.cast(call.input(0).ty()), zero])
    }),
    op("MatMulInteger", 2..=4, "", |call| {
        let x = centred(call.input(0), call.optional(2).map(for_rows));
        let weight = centred(call.input(1), call.optional(3));
        exact_sums(x, x.size(x.axis(-1)?), |x| Ok(x.matmul(weight)))
    }),
    op("QLinearConv", 8..=9, conv::ATTRIBUTES, |call| {
        let (x, weight) = (centred(call.input(0), call.optional(2)), centred_filters(call, [3, 5]));
        let sums = biased(convolved(call, x, weight)?, call.optional(8).map(Value::wide));
        let scale = call.input(1).wide() * call.input(4).wide().along(1, sums.rank());
        one(requantized(call, sums * scale))
    }),
    op("QLinearMatMul", 8..=8, "", |call| {
        let scale = for_rows(call.input(1)).wide() * call.input(4).wide();
        let x = centred(call.input(0), call.optional(2).map(for_rows));
        one(requantized(call, x.matmul(centred(call.input(3), call.optional(5))) * scale))
    }),
    op("QuantizeLinear", 2..=3, "axis block_size output_dtype precision saturate", |call| {
        let (x, zero) = (call.input(0), call.optional(2));
        let ty = zero.map_or(call.element_type("output_dtype", U8), |zero| Ok(zero.ty()))?;
        ensure!(ty.is_integer(), "quantising to {ty} is not supported");
        let steps = x.wide() / spread(call, call.input(1).wide(), x)?;
        let steps = if call.element_type("precision", ElementType::F32)? == F16 {
            steps.cast_as_written(F16).wide()
        } else {
            steps
        };
        one(quantized(steps, zero.map(|zero| spread(call, zero, x)).transpose()?, ty))
    }),
];

/// Shapes a scale or a zero point for `x`. There is one for it all, for each position of an axis, or for each block.
fn spread<'b>(call: &Call, each: Value<'b>, x: Value) -> Result<Value<'b>, Stop> {
    if each.numel() == 1 {
        return Ok(each.reshape(&[]));
    }
    let axis = x.axis(call.int("axis", 1))?;
    Ok(match super::call::size(call.int("block_size", 0))? {
        0 => each.reshape(&[x.size(axis)]).along(axis, x.rank()),
        block => each
            .repeat(axis, block.min(x.size(axis)), true)
            .narrow(axis, 0, x.size(axis))
            .reshape(&x.shape()),
    })
}

pub(super) fn centred<'b>(codes: Value<'b>, zero: Option<Value<'b>>) -> Value<'b> {
    let is_zero =
        |zero: &Value| zero.host().is_some_and(|array| array.ints().iter().all(|&it| it == 0));
    zero.filter(|zero| !is_zero(zero)).map_or(codes.wide(), |zero| codes.wide() - zero.wide())
}

/// The nearest codes to `steps`, which are counted from the zero point.
pub(super) fn quantized<'b>(
    steps: Value<'b>,
    zero: Option<Value<'b>>,
    ty: ElementType,
) -> Value<'b> {
    let [least, most] = ty.range();
    zero.map_or(steps.round(), |zero| steps.round() + zero.wide())
        .clamp(least, most)
        .cast(I32)
        .cast(ty)
}

fn requantized<'b>(call: &Call<'b>, y: Value<'b>) -> Value<'b> {
    quantized(y / call.input(6).wide(), call.optional(7), call.input(7).ty())
}

/// The bytes, the scale and the zero point that span the range of `x`.
pub(super) fn dynamic_range(x: Value<'_>) -> [Value<'_>; 3] {
    let extreme = |how| x.wide().flatten().reduce(how, &[0]).reshape(&[]);
    let (least, most) = (extreme(Reduction::Min).minimum(0), extreme(Reduction::Max).maximum(0));
    let scale = most.eq(least).choose(most.like(1), (most - least) / 255);
    let zero = quantized(-least / scale, None, U8);
    [quantized(x.wide() / scale, Some(zero), U8), scale, zero]
}

/// The integer sums that `product` gives for these centred bytes, each of up to `depth` terms. `F32` is exact up to
/// 2²⁴, so the bytes are cut into digits whose sums stay under that.
fn exact_sums<'b>(
    bytes: Value<'b>,
    depth: usize,
    product: impl Fn(Value<'b>) -> Result<Value<'b>, Stop>,
) -> Lowered<'b> {
    let (rounded, bits) = (product(bytes)?, ((1 << 24) / 255 / depth.max(1)).max(2).ilog2());
    if bits >= 8 {
        return one(rounded.cast(I32));
    }
    let (mut rest, mut sums) = (bytes, rounded.builder.full(I32, &[], 0));
    for shift in (0..8).step_by(bits as usize) {
        let higher = (rest / (1 << bits)).floor();
        let digit = if shift + bits >= 8 { rest } else { rest - higher * (1 << bits) };
        (rest, sums) = (higher, sums + product(digit)?.cast(I32) * (1 << shift));
    }
    one(sums.or_rounded(rounded))
}

/// A vector for a left matrix has a number for each row.
pub(super) fn for_rows(each: Value<'_>) -> Value<'_> {
    if each.rank() == 1 && each.numel() > 1 { each.unsqueeze(1) } else { each }
}

/// The weight of a convolution, from the positions of its codes and of its zero points.
fn centred_filters<'b>(call: &Call<'b>, [codes, zero]: [usize; 2]) -> Value<'b> {
    let codes = call.input(codes);
    centred(codes, call.optional(zero).map(|zero| zero.along(0, codes.rank())))
}
