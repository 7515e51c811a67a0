//! Ops on quantised values. Each takes its codes to floats, does the work of one of ONNX's ops, and rounds again.

use super::{channels_back, channels_first, plus};
use crate::ElementType::{self, F32, F64, I64, U2, U4, U8};
use crate::error::ensure;
use crate::ops::quantize::{centred, dynamic_range, for_rows, quantized};
use crate::ops::{Call, Lowered, MANY, Op, Stop, one, op, recurrent};
use crate::values::Value;

const POOL: &str = "auto_pad ceil_mode channels_last count_include_pad kernel_shape pads strides";
const CONV: &str = "auto_pad channels_last dilations group kernel_shape pads strides";

pub(crate) const OPS: &[Op] = &[
    op("com.microsoft.DequantizeLinear", 2..=3, "axis", |call| {
        call.lower_as("DequantizeLinear", &first::<3>(call))
    }),
    op("com.microsoft.DynamicQuantizeLSTM", 3..=12, recurrent::LSTM, quantized_lstm),
    op("com.microsoft.DynamicQuantizeMatMul", 3..=5, "", |call| {
        let [codes, scale, zero] = dynamic_range(call.input(0).floats());
        let sums = centred(codes, Some(zero)).matmul(centred(call.input(1), call.optional(3)));
        one(plus(sums * (scale * call.input(2).wide()), call.optional(4)).cast(call.input(0).ty()))
    }),
    op(
        "com.microsoft.GatherBlockQuantized",
        3..=4,
        "bits block_size gather_axis quantize_axis",
        gather_blocks,
    ),
    op(
        "com.microsoft.MatMulBnb4",
        3..=3,
        "K N block_size quant_type training_mode transB=1",
        bnb4_product,
    ),
    op("com.microsoft.MatMulIntegerToFloat", 4..=7, "", |call| {
        one(plus(scaled_product(call, call.input(0), [2, 4], [1, 3, 5]), call.optional(6))
            .cast(call.input(2).ty()))
    }),
    op(
        "com.microsoft.MatMulNBits",
        3..=6,
        "K N accuracy_level bits block_size weight_prepacked=0",
        block_product,
    )
    .without(&[4]),
    op("com.microsoft.QGemm", 5..=9, "alpha transA transB", gemm),
    op("com.microsoft.QLinearAdd", 2..=8, "", |call| {
        one(codes(call, real(call, 0) + real(call, 3), 6, 0))
    }),
    op("com.microsoft.QLinearAveragePool", 2..=5, POOL, |call| through(call, "AveragePool")),
    op("com.microsoft.QLinearConcat", 5..=MANY, "axis", |call| {
        let parts: Vec<_> = (2..call.node.inputs.len())
            .step_by(3)
            .map(|at| codes(call, real(call, at), 0, 2))
            .collect();
        one(Value::cat(&parts, parts[0].axis(call.int("axis", 0))?))
    }),
    op("com.microsoft.QLinearConv", 8..=9, CONV, |call| {
        let (mut inputs, are_last) = (first::<9>(call), call.flag("channels_last"));
        inputs[0] = Some(channels_first(call.input(0), are_last));
        one(channels_back(call.lower_as("QLinearConv", &inputs)?[0], are_last))
    }),
    op("com.microsoft.QLinearGlobalAveragePool", 5..=5, "channels_last", |call| {
        through(call, "GlobalAveragePool")
    }),
    op("com.microsoft.QLinearLeakyRelu", 2..=5, "alpha", |call| through(call, "LeakyRelu")),
    op("com.microsoft.QLinearMul", 2..=8, "", |call| {
        one(codes(call, real(call, 0) * real(call, 3), 6, 0))
    }),
    op("com.microsoft.QLinearReduceMean", 2..=5, "axes keepdims", |call| {
        through(call, "ReduceMean")
    }),
    op("com.microsoft.QLinearSigmoid", 2..=5, "", |call| through(call, "Sigmoid")),
    op("com.microsoft.QLinearSoftmax", 2..=5, "axis opset", |call| {
        let (x, flattens) = (real(call, 0), call.int("opset", 13) < 13);
        let axis = x.axis(call.int("axis", if flattens { 1 } else { -1 }))?;
        let rows = crate::ops::shape::as_matrix(x, axis);
        one(codes(
            call,
            if flattens { rows.softmax(1).reshape(&x.shape()) } else { x.softmax(axis) },
            3,
            0,
        ))
    }),
    op("com.microsoft.QLinearWhere", 9..=9, "", |call| {
        one(codes(call, call.input(0).choose(real(call, 1), real(call, 4)), 7, 1))
    }),
    op("com.microsoft.QuantizeLinear", 2..=3, "axis", |call| {
        call.lower_as("QuantizeLinear", &first::<3>(call))
    }),
];

fn first<'b, const N: usize>(call: &Call<'b>) -> [Option<Value<'b>>; N] {
    std::array::from_fn(|at| call.optional(at))
}

/// What the codes at this position stand for. Their scale and their zero point follow them.
fn real<'b>(call: &Call<'b>, at: usize) -> Value<'b> {
    centred(call.input(at), call.optional(at + 2).map(|it| it.reshape(&[])))
        * call.input(at + 1).wide().reshape(&[])
}

/// The codes of `y`, by the scale at the position `scale` and the zero point after it. They have the type of that
/// zero point, or else of the input `like`.
fn codes<'b>(call: &Call<'b>, y: Value<'b>, scale: usize, like: usize) -> Value<'b> {
    let zero = call.optional(scale + 1).map(|it| it.reshape(&[]));
    quantized(
        y / call.input(scale).wide().reshape(&[]),
        zero,
        zero.unwrap_or(call.input(like)).integers().ty(),
    )
}

/// One of ONNX's ops of one input, on codes.
fn through<'b>(call: &Call<'b>, op: &str) -> Lowered<'b> {
    let are_last = call.flag("channels_last");
    let y = call.lower_as(op, &[Some(channels_first(real(call, 0), are_last))])?[0];
    one(codes(call, channels_back(y, are_last), 3, 0))
}

/// The product of the codes `x` with a weight's, as floats. The others are positions: of the scale and the zero
/// point of `x`, and of the weight's codes, scales and zero points.
pub(super) fn scaled_product<'b>(
    call: &Call<'b>,
    x: Value<'b>,
    [scale, zero]: [usize; 2],
    weight: [usize; 3],
) -> Value<'b> {
    let sums = centred(x, call.optional(zero).map(for_rows))
        .matmul(centred(call.input(weight[0]), call.optional(weight[2])));
    sums * (call.input(scale).wide() * call.input(weight[1]).wide())
}

fn gemm<'b>(call: &Call<'b>) -> Lowered<'b> {
    let matrix =
        |at, flag| if call.flag(flag) { call.input(at).transposed() } else { call.input(at) };
    let sums = centred(matrix(0, "transA"), call.optional(2))
        .matmul(centred(matrix(3, "transB"), call.optional(5)));
    let y = plus(sums, call.optional(6))
        * (call.input(1).wide() * call.input(4).wide() * call.float("alpha", 1.0));
    one(if call.optional(7).is_some() { codes(call, y, 7, 0) } else { y.cast(F32) })
}

/// Its weights are `[directions, inputs, gates]`.
pub(crate) fn quantized_lstm<'b>(call: &Call<'b>) -> Lowered<'b> {
    let mut inputs = first::<8>(call);
    for (at, scale) in [(1, 8), (2, 10)] {
        let directions = call.input(at).size(0);
        let [scale, zero] = [scale, scale + 1].map(|at| {
            let each = call.input(at);
            each.reshape(&[directions, 1, each.numel() / directions.max(1)])
        });
        inputs[at] = Some(
            (centred(call.input(at), Some(zero)) * scale.wide())
                .transposed()
                .cast(call.input(0).ty()),
        );
    }
    recurrent::lstm(&call.with_inputs(&inputs))
}

/// The type of the codes that share a byte.
fn code_type(call: &Call) -> Result<ElementType, Stop> {
    let found = [U2, U4, U8].into_iter().find(|ty| i64::from(ty.bits()) == call.int("bits", 4));
    Ok(found.ok_or("its bits are not 2, 4 or 8")?)
}

/// A product with a weight of `[N, blocks, bytes]`, which has a scale and a zero point for each block.
fn block_product<'b>(call: &Call<'b>) -> Lowered<'b> {
    let (x, depth, columns, block) =
        (call.input(0), call.count("K")?, call.count("N")?, call.count("block_size")?);
    let (ty, blocks) = (code_type(call)?, depth.div_ceil(block));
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
    one(plus(product, call.optional(5)))
}

/// Where the blocks do not run along the axis that is picked from, only what is picked is unpacked.
fn gather_blocks<'b>(call: &Call<'b>) -> Lowered<'b> {
    let (table, block) = (call.input(0), crate::ops::call::size(call.int("block_size", 128))?);
    let (axis, along) =
        (table.axis(call.int("gather_axis", 0))?, table.axis(call.int("quantize_axis", 1))?);
    let (index, last) = (call.input(1).counted_from_start(table.size(axis)), table.rank() - 1);
    let ty = if table.ty() == U8 { code_type(call)? } else { table.ty() };
    ensure!(
        block > 0 && (ty == table.ty() || (along == last && axis != last)),
        "its blocks do not fit its codes"
    );

    let picked = |x: Value<'b>| if axis == along { x } else { x.take(axis, index.flatten()) };
    let unpacked = |x: Value<'b>| match x.ty() == ty {
        true => x,
        false => x
            .split_bytes(ty)
            .reshape(&x.shape_with(last, &[x.size(last) * (8 / ty.bits() as usize)])),
    };
    let codes = unpacked(picked(table));
    let length = codes.size(along);
    let spread = |each: Value<'b>| {
        each.narrow(along, 0, length.div_ceil(block))
            .repeat(along, block.min(length), true)
            .narrow(along, 0, length)
    };
    let middle = codes.like(if table.ty() == U8 { 1 << (ty.bits() - 1) } else { 0 });
    let zero = call.optional(3).map_or(middle, |zeros| spread(unpacked(picked(zeros))));
    let values = (centred(codes, Some(zero)) * spread(picked(call.input(2))).wide())
        .cast(call.input(2).ty());
    one(if axis == along {
        values.take(axis, index)
    } else {
        values.unflatten(axis, &index.shape())
    })
}

/// The levels of bitsandbytes' NormalFloat, which are quantiles of a normal distribution.
const NF4: [f64; 16] = [
    -1.0,
    -0.696_192_8,
    -0.525_073_05,
    -0.394_917_5,
    -0.284_441_38,
    -0.184_773_43,
    -0.091_050_04,
    0.0,
    0.079_580_3,
    0.160_930_2,
    0.246_112_3,
    0.337_915_24,
    0.440_709_83,
    0.562_617,
    0.722_956_84,
    1.0,
];
/// The positive levels of its 4-bit floats, in twelfths.
const FP4: [f64; 8] = [0.0, 0.0625, 8.0, 12.0, 4.0, 6.0, 2.0, 3.0];

/// The weight is `[N, K]`, with the first of two codes in a byte's high bits. Its blocks run on from row to row.
fn bnb4_product<'b>(call: &Call<'b>) -> Lowered<'b> {
    let (x, depth, columns, block) =
        (call.input(0), call.count("K")?, call.count("N")?, call.count("block_size")?);
    let levels = match call.node.int("quant_type") {
        Some(0) => call.builder.array(
            F64,
            &[16],
            [1.0, -1.0].iter().flat_map(|sign| FP4.map(|it| sign * it / 12.0)),
        ),
        Some(1) => call.builder.array(F64, &[16], NF4),
        _ => return Err("its quant_type is not 0 or 1".into()),
    };
    let count = columns.saturating_mul(depth);
    let codes = call.input(1).split_bytes_from_the_top().narrow(0, 0, count);
    let scales = call.input(2).flatten().repeat(0, block.min(count), true).narrow(0, 0, count);
    let weight = (levels.take(0, codes.cast(I64)) * scales.wide()).cast(x.ty());
    one(x.matmul(weight.reshape(&[columns, depth]).transposed()))
}
