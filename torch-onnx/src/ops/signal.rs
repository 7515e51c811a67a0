//! Windows and Fourier transforms.

use std::f64::consts::TAU;

use super::call::size;
use super::window::Slide;
use super::{Call, Lowered, Op, Stop, one, op};
use crate::ElementType::F32;
use crate::error::ensure;
use crate::values::{Kind, Value};

/// The library's own limit.
const MAX_LENGTH: usize = 1 << 23;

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

#[derive(Clone, Copy)]
struct Transform {
    length: usize,
    is_inverse: bool,
    /// Whether the spectrum lacks the bins that mirror others.
    is_onesided: bool,
}

impl Transform {
    /// Transforms `[…, samples, 1 or 2]`.
    fn of(self, x: Value<'_>) -> Result<Value<'_>, Stop> {
        let Self { length, is_inverse, is_onesided } = self;
        ensure!(
            (1..=MAX_LENGTH).contains(&length),
            "a length of {length} is outside the limit of 1 to {MAX_LENGTH}"
        );
        let (axis, last) = (x.floats().axis(-2)?, x.axis(-1)?);
        let (samples, parts, half) = (x.size(axis), x.size(last), length / 2 + 1);
        ensure!(matches!(parts, 1 | 2), "the shape {} does not end with 1 or 2", x.shape());
        let fitted = |samples_wanted: usize, parts_wanted: usize| {
            x.pad(
                &[[0, samples_wanted as i64 - samples as i64], [0, (parts_wanted - parts) as i64]],
                0,
            )
        };
        let sizes = |last_two: [usize; 2]| [&x.shape()[..axis], &last_two].concat();
        Ok(match (is_inverse, is_onesided) {
            (true, true) => fitted(half, 2)
                .then(Kind::Other, &sizes([length, 1]), move |x| x.irfft(length, -1).unsqueeze(-1)),
            (true, false) => {
                fitted(length, 2).then(Kind::Other, &sizes([length, 2]), |x| x.ifft(-1))
            }
            (false, true) if parts == 1 => {
                fitted(length, 1).then(Kind::Other, &sizes([half, 2]), |x| x.squeeze(-1).rfft(-1))
            }
            (false, _) => fitted(length, 2)
                .then(Kind::Other, &sizes([length, 2]), |x| x.fft(-1))
                .narrow(axis, 0, if is_onesided { half } else { length }),
        })
    }
}

fn dft<'b>(call: &Call<'b>) -> Lowered<'b> {
    let (x, is_inverse, is_onesided) = (call.input(0), call.flag("inverse"), call.flag("onesided"));
    let default = if call.node.opset < 20 { 1 } else { -2 };
    let (axis, last) = (x.axis(call.scalar(2)?.unwrap_or(call.int("axis", default)))?, x.axis(-2)?);
    let whole =
        if is_inverse && is_onesided { 2 * x.size(axis).saturating_sub(1) } else { x.size(axis) };
    let length = call.scalar(1)?.map_or(Ok(whole), size)?;
    let transform = Transform { length, is_inverse, is_onesided };
    one(transform.of(x.move_axis(axis, last))?.move_axis(last, axis))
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
    let is_onesided = call.int("onesided", 1) != 0;
    one(Transform { length: kernel, is_inverse: false, is_onesided }.of(frames)?)
}
