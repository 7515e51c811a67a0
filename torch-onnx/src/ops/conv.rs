//! Convolutions and their transposes.

use torch::Conv;

use super::window::{Slide, auto_pad, halves, spatial_sizes};
use super::{Call, Lowered, Op, Stop, one, op};
use crate::error::ensure;
use crate::values::{Kind, Value};

pub(super) const ATTRIBUTES: &str = "auto_pad dilations group kernel_shape pads strides";

pub(super) const OPS: &[Op] = &[
    op("Conv", 2..=3, ATTRIBUTES, |call| {
        one(biased(convolved(call, call.input(0), call.input(1))?, call.optional(2)))
    }),
    op(
        "ConvTranspose",
        2..=3,
        "auto_pad dilations group kernel_shape output_padding output_shape pads strides",
        transposed,
    ),
];

pub(super) fn biased<'b>(y: Value<'b>, bias: Option<Value<'b>>) -> Value<'b> {
    bias.map_or(y, |bias| y + bias.reshape(&[y.size(1)]).along(1, y.rank()))
}

/// The number of groups and the kernel's sizes, once the weight is known to fit.
fn checked(
    call: &Call,
    x: Value,
    weight: Value,
    is_transposed: bool,
) -> Result<(usize, Vec<usize>), Stop> {
    let (groups, shape) =
        (super::call::size(call.int("group", 1))?, weight.of_type(x.floats().ty()).shape());
    let fits = match shape[..] {
        [first, second, _, ..] if groups > 0 && first % groups == 0 && shape.numel() > 0 => {
            x.size(1) == if is_transposed { first } else { second * groups }
        }
        _ => false,
    };
    ensure!(
        fits,
        "the shape {} does not fit a weight of the shape {shape} in {groups} groups",
        x.shape()
    );
    Ok((groups, shape[2..].to_vec()))
}

/// The library's options for one or two axes, each padded by the less of its two sides.
fn options(slides: &[Slide], groups: usize) -> Conv {
    let pair = |of: fn(&Slide) -> usize| [&slides[0], &slides[slides.len() - 1]].map(of);
    let conv = Conv::default()
        .groups(groups)
        .stride(pair(|it| it.stride))
        .dilation(pair(|it| it.dilation));
    conv.padding(pair(|it| it.pads[0].min(it.pads[1])))
}

pub(super) fn convolved<'b>(
    call: &Call,
    x: Value<'b>,
    weight: Value<'b>,
) -> Result<Value<'b>, Stop> {
    let (groups, kernel) = checked(call, x, weight, false)?;
    Ok(convolved_along(x, weight, &Slide::over(call, x, &kernel)?, groups))
}

fn convolved_along<'b>(
    x: Value<'b>,
    weight: Value<'b>,
    slides: &[Slide],
    groups: usize,
) -> Value<'b> {
    let (batch, channels) = (x.size(0), weight.size(0));
    if let [outer, inner @ ..] = slides
        && inner.len() >= 2
    {
        // The windows of the first axis join the batch, and their elements join the channels.
        let (windows, merged) =
            (x.take(2, outer.positions(x)).move_axis(2, 1), x.size(1).saturating_mul(outer.kernel));
        let sizes = |of: Value, first: [usize; 2]| {
            first.into_iter().chain((3..of.rank()).map(|axis| of.size(axis))).collect::<Vec<_>>()
        };
        let planes = windows.reshape(&sizes(x, [batch.saturating_mul(outer.count), merged]));
        let y = convolved_along(
            planes,
            weight.reshape(&sizes(weight, [channels, merged / groups])),
            inner,
            groups,
        );
        return y.unflatten(0, &[batch, outer.count]).move_axis(1, 2);
    }
    let uneven =
        slides.iter().map(|it| it.pads.map(|pad| (pad - it.pads[0].min(it.pads[1])) as i64));
    let operands = [x.pad(&uneven.collect::<Vec<_>>(), 0), weight];
    let sizes: Vec<_> =
        [batch, channels].into_iter().chain(slides.iter().map(|it| it.count)).collect();
    let conv = options(slides, groups);
    x.builder.step(Kind::Other, (x.ty(), &sizes), &operands, move |_, x| match x[0].dim() {
        3 => x[0].conv1d(x[1], conv),
        _ => x[0].conv2d(x[1], conv),
    })
}

fn transposed<'b>(call: &Call<'b>) -> Lowered<'b> {
    let (x, weight, mode) = (call.input(0), call.input(1), auto_pad(call)?);
    let (groups, kernel) = checked(call, x, weight, true)?;
    ensure!(kernel.len() <= 2, "more than two spatial axes are not supported");
    let mut slides = Slide::declared(call, x, &kernel)?;
    let extra = spatial_sizes(call, "output_padding", kernel.len(), 0)?;
    let wanted = call.node.ints("output_shape").map(super::call::sizes).transpose()?;

    // The library cuts the same from both sides of the whole result. What is left to cut or add follows.
    let (mut sizes, mut rest) = (vec![x.size(0), weight.size(1) * groups], Vec::new());
    for (at, slide) in slides.iter_mut().enumerate() {
        let size = x.size(2 + at) as i64;
        let whole = (size - 1) * slide.stride as i64 + slide.reach() as i64;
        ensure!(
            size > 0 && whole < 1 << 30,
            "axis {} of the shape {} is empty, or grows past 2³⁰",
            2 + at,
            x.shape()
        );
        let given = wanted.as_ref().and_then(|all| all.iter().rev().nth(kernel.len() - 1 - at));
        let same = mode.starts_with("SAME").then_some(size * slide.stride as i64);
        let cuts = match given
            .map(|&it| it as i64)
            .or(same)
            .map(|length| whole + extra[at] as i64 - length)
        {
            Some(surplus @ ..0) => [0, surplus],
            Some(surplus) => halves(surplus, mode),
            None => slide.pads.map(|pad| pad as i64),
        };
        let cuts = [cuts[0], cuts[1] - extra[at] as i64];
        ensure!(cuts[0] + cuts[1] < whole, "its padding leaves nothing of axis {}", 2 + at);
        let even = cuts[0].min(cuts[1]).max(0);
        slide.pads = [even as usize; 2];
        sizes.push((whole - 2 * even) as usize);
        rest.push(cuts.map(|cut| even - cut));
    }
    let conv = options(&slides, groups);
    let y = call.builder.step(Kind::Other, (x.ty(), &sizes), &[x, weight], move |_, x| {
        match x[0].dim() {
            3 => x[0].conv_transpose1d(x[1], conv),
            _ => x[0].conv_transpose2d(x[1], conv),
        }
    });
    one(biased(y.pad(&rest, 0), call.optional(2)))
}
