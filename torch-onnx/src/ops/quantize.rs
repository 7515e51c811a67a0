//! Quantised values. Most matrices have become block weights at load (`file/blocks.rs`). Other weights stay
//! packed on the GPU, and each run unpacks one at a time.
//!
//! Products of integers are made in `F32`, which is exact while their sums stay under 2²⁴.

use super::conv::{self, biased, convolved};
use super::{Call, Lowered, Op, Stop, one, op};
use crate::ElementType::{self, I32, U2, U4, U8};
use crate::error::ensure;
use crate::values::{Reduction, Value};

pub(super) const OPS: &[Op] = &[
    op("ConvInteger", 2..=4, conv::ATTRIBUTES, |call| {
        one(integer_convolution(call, [0, 2], [1, 3])?.cast(I32))
    }),
    op("DequantizeLinear", 2..=3, "axis block_size output_dtype", |call| {
        let (x, scale) = (call.input(0), call.input(1));
        let zero = call.optional(2).map(|zero| spread(call, zero, x)).transpose()?;
        one((centred(x, zero) * spread(call, scale.wide(), x)?)
            .cast(call.element_type("output_dtype", scale.ty())?))
    }),
    op("DynamicQuantizeLinear", 1..=1, "", dynamic),
    op("MatMulInteger", 2..=4, "", |call| one(integer_product(call, [0, 2], [1, 3]).cast(I32))),
    op("QLinearConv", 8..=9, conv::ATTRIBUTES, |call| {
        let sums =
            biased(integer_convolution(call, [0, 2], [3, 5])?, call.optional(8).map(Value::wide));
        let scale = call.input(1).wide() * call.input(4).wide().along(1, sums.rank());
        one(requantized(call, sums * scale))
    }),
    op("QLinearMatMul", 8..=8, "", |call| {
        let scale = for_rows(call.input(1)).wide() * call.input(4).wide();
        one(requantized(call, integer_product(call, [0, 2], [3, 5]) * scale))
    }),
    op("QuantizeLinear", 2..=3, "axis block_size output_dtype precision saturate", |call| {
        let (x, zero) = (call.input(0), call.optional(2));
        let ty = zero.map_or(call.element_type("output_dtype", U8), |zero| Ok(zero.ty()))?;
        ensure!(ty.is_integer(), "quantising to {ty} is not supported");
        let steps = x.wide() / spread(call, call.input(1).wide(), x)?;
        one(quantized(steps, zero.map(|zero| spread(call, zero, x)).transpose()?, ty))
    }),
    op("com.microsoft.MatMulNBits", 3..=6, "K N accuracy_level bits block_size", block_product),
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

fn centred<'b>(codes: Value<'b>, zero: Option<Value<'b>>) -> Value<'b> {
    let is_zero =
        |zero: &Value| zero.host().is_some_and(|array| array.ints().iter().all(|&it| it == 0));
    zero.filter(|zero| !is_zero(zero)).map_or(codes.wide(), |zero| codes.wide() - zero.wide())
}

/// The nearest codes to `steps`, which are counted from the zero point.
fn quantized<'b>(steps: Value<'b>, zero: Option<Value<'b>>, ty: ElementType) -> Value<'b> {
    let [least, most] = ty.range();
    zero.map_or(steps.round(), |zero| steps.round() + zero.wide())
        .clamp(least, most)
        .cast(I32)
        .cast(ty)
}

fn requantized<'b>(call: &Call<'b>, y: Value<'b>) -> Value<'b> {
    quantized(y / call.input(6).wide(), call.optional(7), call.input(7).ty())
}

fn dynamic<'b>(call: &Call<'b>) -> Lowered<'b> {
    let x = call.input(0).floats();
    let extreme = |how| x.wide().flatten().reduce(how, &[0]).reshape(&[]);
    let (least, most) = (extreme(Reduction::Min).minimum(0), extreme(Reduction::Max).maximum(0));
    let scale = most.eq(least).choose(most.like(1), (most - least) / 255);
    let zero = quantized(-least / scale, None, U8);
    Ok(vec![quantized(x.wide() / scale, Some(zero), U8), scale.cast(x.ty()), zero])
}

/// A vector for a left matrix has a number for each row.
fn for_rows(each: Value<'_>) -> Value<'_> {
    if each.rank() == 1 && each.numel() > 1 { each.unsqueeze(1) } else { each }
}

/// Each operand is given as the positions of its codes and of its zero point.
fn integer_product<'b>(call: &Call<'b>, left: [usize; 2], right: [usize; 2]) -> Value<'b> {
    let left = centred(call.input(left[0]), call.optional(left[1]).map(for_rows));
    left.matmul(centred(call.input(right[0]), call.optional(right[1])))
}

fn integer_convolution<'b>(
    call: &Call<'b>,
    x: [usize; 2],
    weight: [usize; 2],
) -> Result<Value<'b>, Stop> {
    let (codes, zero) = (call.input(weight[0]), call.optional(weight[1]));
    let weight = centred(codes, zero.map(|zero| zero.along(0, codes.rank())));
    convolved(call, centred(call.input(x[0]), call.optional(x[1])), weight)
}

/// ONNX Runtime's product with a weight of `[N, blocks, bytes]`, which has a scale and a zero point for each block.
fn block_product<'b>(call: &Call<'b>) -> Lowered<'b> {
    ensure!(call.optional(4).is_none(), "reordered groups (g_idx) are not supported");
    let (x, depth, columns, block) =
        (call.input(0), call.count("K")?, call.count("N")?, call.count("block_size")?);
    let ty = [U2, U4, U8]
        .into_iter()
        .find(|ty| i64::from(ty.bits()) == call.int("bits", 4))
        .ok_or("its bits are not 2, 4 or 8")?;
    let blocks = depth.div_ceil(block);
    let per_block =
        |each: Value<'b>| each.reshape(&[columns, each.numel() / columns, 1]).narrow(1, 0, blocks);
    let zero = match call.optional(3) {
        Some(zero) => per_block(if zero.ty() == U8 { zero.split_bytes(ty) } else { zero }),
        None => call.builder.full(ty, &[], 1 << (ty.bits() - 1)),
    };
    let codes = call.input(1).split_bytes(ty).reshape(&[columns, blocks, block]);
    let weight = (centred(codes, Some(zero)) * per_block(call.input(2)).wide()).cast(x.ty());
    let product =
        x.matmul(weight.reshape(&[columns, blocks * block]).narrow(1, 0, depth).transposed());
    one(call.optional(5).map_or(product, |bias| product + bias))
}
