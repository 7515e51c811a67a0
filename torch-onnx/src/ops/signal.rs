//! Windows and Fourier transforms. A transform is a product with its matrix, which suits the short frames of audio.

use std::f64::consts::TAU;

use super::call::size;
use super::window::Slide;
use super::{Call, Lowered, Op, Stop, one, op};
use crate::ElementType::F32;
use crate::error::ensure;
use crate::values::Value;

const MAX_LENGTH: usize = 4096;

pub(super) const OPS: &[Op] = &[
    op("BlackmanWindow", 1..=1, "output_datatype periodic", |call| window(call, [0.42, 0.5, 0.08]))
        .reading(&[0]),
    op("DFT", 1..=3, "axis inverse onesided", dft).reading(&[1, 2]),
    op("HammingWindow", 1..=1, "alpha beta output_datatype periodic", |call| {
        let [alpha, beta] =
            if call.node.opset < 29 { [25.0 / 46.0, 21.0 / 46.0] } else { [0.54, 0.46] };
        window(call, [call.float("alpha", alpha), call.float("beta", beta), 0.0])
    })
    .reading(&[0]),
    op("HannWindow", 1..=1, "output_datatype periodic", |call| window(call, [0.5, 0.5, 0.0]))
        .reading(&[0]),
    op("STFT", 2..=4, "onesided", stft).reading(&[1, 3]),
];

fn window<'b>(call: &Call<'b>, [constant, first, second]: [f64; 3]) -> Lowered<'b> {
    let length = size(call.scalar(0)?.unwrap_or(0))?;
    let period = if call.int("periodic", 1) != 0 { length } else { length.saturating_sub(1) };
    let angle = call.builder.iota(length).wide() * (TAU / period.max(1) as f64);
    one(((angle * 2).cos() * second - angle.cos() * first + constant)
        .cast(call.element_type("output_datatype", F32)?))
}

/// The first `bins` of the transform of `[…, samples, 1 or 2]`, padded or cut to `length`, as `[…, bins, 2]`.
fn transformed(
    x: Value<'_>,
    length: usize,
    bins: usize,
    is_inverse: bool,
) -> Result<Value<'_>, Stop> {
    ensure!(
        (1..=MAX_LENGTH).contains(&length),
        "a length of {length} is outside the limit of 1 to {MAX_LENGTH}"
    );
    let (axis, last) = (x.axis(-2)?, x.axis(-1)?);
    let (samples, parts) = (x.size(axis).min(length), x.size(last));
    ensure!(matches!(parts, 1 | 2), "the shape {} does not end with 1 or 2", x.shape());
    // Whole turns are taken away among the integers, where that is exact.
    let turns = (x.builder.iota(samples).unsqueeze(1) * x.builder.iota(bins)).remainder(length);
    let angle = turns.wide() * (if is_inverse { TAU } else { -TAU } / length as f64);
    let (cos, sin) = (angle.cos(), angle.sin());
    let rows = [Value::stack(&[cos, sin], 2), Value::stack(&[-sin, cos], 2)];
    let matrix = Value::stack(&rows[..parts], 1).reshape(&[samples * parts, 2 * bins]);
    Ok(x.widely(|x| {
        let flat = x
            .narrow(axis, 0, samples)
            .reshape(&[&x.shape()[..axis.min(x.rank())], &[samples * parts]].concat());
        let sums = flat.matmul(matrix).unflatten(axis, &[bins, 2]);
        if is_inverse { sums / length } else { sums }
    }))
}

fn dft<'b>(call: &Call<'b>) -> Lowered<'b> {
    let (x, is_inverse, is_onesided) = (call.input(0), call.flag("inverse"), call.flag("onesided"));
    ensure!(!(is_inverse && is_onesided), "a one-sided inverse is not supported");
    let default = if call.node.opset < 20 { 1 } else { -2 };
    let (axis, last) = (x.axis(call.scalar(2)?.unwrap_or(call.int("axis", default)))?, x.axis(-2)?);
    let length = call.scalar(1)?.map_or(Ok(x.size(axis)), size)?;
    let bins = if is_onesided { length / 2 + 1 } else { length };
    one(transformed(x.move_axis(axis, last), length, bins, is_inverse)?.move_axis(last, axis))
}

fn stft<'b>(call: &Call<'b>) -> Lowered<'b> {
    let (x, window) = (call.input(0), call.optional(2));
    let x = if x.rank() == 2 { x.unsqueeze(2) } else { x };
    let ([_, samples, _], stride) = (x.sizes()?, size(call.scalar(1)?.unwrap_or(0))?);
    let kernel = call.scalar(3)?.map_or(Ok(window.map_or(samples, Value::numel)), size)?;
    ensure!(
        stride > 0 && kernel <= samples,
        "frames of {kernel}, {stride} apart, do not fit {samples} samples"
    );
    let slide =
        Slide { kernel, stride, dilation: 1, pads: [0; 2], count: (samples - kernel) / stride + 1 };
    let frames = x.take(1, slide.positions(x));
    let frames = window.map_or(frames, |window| frames * window.reshape(&[kernel, 1]));
    one(transformed(
        frames,
        kernel,
        if call.int("onesided", 1) != 0 { kernel / 2 + 1 } else { kernel },
        false,
    )?)
}
