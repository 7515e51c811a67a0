//! Convolutions and their transposes.

use torch::__private::shapes;
use torch::{Conv, Conv3, ScatterReduce};

use super::window::{Slide, auto_pad, each, halves, spatial_sizes};
use super::{Call, Lowered, Op, Stop, one, op};
use crate::ElementType::I64;
use crate::error::ensure;
use crate::file::checked_shape;
use crate::values::{Kind, Value};

pub(super) const ATTRIBUTES: &str = "auto_pad dilations group kernel_shape pads strides";

pub(super) const OPS: &[Op] = &[
    op("Col2Im", 3..=3, "dilations pads strides", columns_to_image).reading(&[1, 2]),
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

/// The number of groups, the channels of the result and the kernel's sizes, once the weight is known to fit.
fn checked(
    call: &Call,
    x: Value,
    weight: Value,
    is_transposed: bool,
) -> Result<(usize, usize, Vec<usize>), Stop> {
    let (groups, shape) =
        (super::call::size(call.int("group", 1))?, weight.of_type(x.floats().ty()).shape());
    let axes = shape.len().max(3) - 2;
    let channels = shapes::convolution(&x.shape(), &shape, axes, groups, is_transposed)?;
    let declared = call.node.ints("kernel_shape").map(super::call::sizes).transpose()?;
    ensure!(
        declared.is_none_or(|it| it == shape[2..]),
        "its kernel_shape is not that of a weight of the shape {shape}"
    );
    ensure!(shape.len() <= 5, "more than three spatial axes are not supported");
    Ok((groups, channels, shape[2..].to_vec()))
}

/// The library's options, as `Conv` or as `Conv3`.
macro_rules! options {
    ($Conv:ident, $slides:expr, $groups:expr) => {
        $Conv::default()
            .groups($groups)
            .stride(each($slides, |it| it.stride))
            .dilation(each($slides, |it| it.dilation))
            .uneven_padding(each($slides, |it| it.pads[0]), each($slides, |it| it.pads[1]))
    };
}

pub(super) fn convolved<'b>(
    call: &Call,
    x: Value<'b>,
    weight: Value<'b>,
) -> Result<Value<'b>, Stop> {
    let (groups, channels, kernel) = checked(call, x, weight, false)?;
    let slides = Slide::over(call, x, &kernel)?;
    let sizes: Vec<_> =
        [x.size(0), channels].into_iter().chain(slides.iter().map(|it| it.count)).collect();
    let (flat, deep) = (options!(Conv, &slides, groups), options!(Conv3, &slides, groups));
    let kind = Kind::Conv { depth: weight.numel() / weight.size(0) };
    Ok(x.builder.step(kind, (x.ty(), &sizes), &[x, weight], move |_, x| match x[0].dim() {
        3 => x[0].conv1d(x[1], flat),
        4 => x[0].conv2d(x[1], flat),
        _ => x[0].conv3d(x[1], deep),
    }))
}

fn transposed<'b>(call: &Call<'b>) -> Lowered<'b> {
    let (x, weight, mode) = (call.input(0), call.input(1), auto_pad(call)?);
    let (groups, channels, kernel) = checked(call, x, weight, true)?;
    let mut slides = Slide::declared(call, x, &kernel)?;
    let extra = spatial_sizes(call, "output_padding", kernel.len(), 0)?;
    let wanted = call.node.ints("output_shape").map(super::call::sizes).transpose()?;

    // The library cuts the same from both sides of the whole result. What is left to cut or add follows.
    let (mut sizes, mut rest) = (vec![x.size(0), channels], Vec::new());
    for (at, slide) in slides.iter_mut().enumerate() {
        let size = x.size(2 + at) as i64;
        let uncut = shapes::Slide { pads: [0; 2], ..slide.for_rules() };
        let whole = shapes::transposed_size(
            &x.shape(),
            2 + at,
            uncut,
            0,
            &format_args!("a kernel of {kernel:?}"),
        )?;
        ensure!(whole < 1 << 30, "axis {} of the shape {} grows past 2³⁰", 2 + at, x.shape());
        let whole = whole as i64;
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
    let (flat, deep) = (options!(Conv, &slides, groups), options!(Conv3, &slides, groups));
    let kind = Kind::Conv { depth: weight.numel() / weight.size(1) / groups };
    let y = call.builder.step(kind, (x.ty(), &sizes), &[x, weight], move |_, x| match x[0].dim() {
        3 => x[0].conv_transpose1d(x[1], flat),
        4 => x[0].conv_transpose2d(x[1], flat),
        _ => x[0].conv_transpose3d(x[1], deep),
    });
    one(biased(y.pad(&rest, 0), call.optional(2)))
}

/// Adds each column, which is a window's elements, to its place in an image.
fn columns_to_image<'b>(call: &Call<'b>) -> Lowered<'b> {
    let (x, image, kernel) = (call.input(0), call.shape_input(1)?, call.shape_input(2)?);
    let [batch, rows, _] = x.sizes()?;
    let taps = checked_shape(&kernel)?.numel().max(1);
    let shape = |sizes: &[usize]| [&[batch, rows / taps], sizes].concat();
    let slides = Slide::over(call, x.like(0).expand(&shape(&image)), &kernel)?;
    call.builder.check()?;

    // The place of each tap of each window in the padded image, as `[taps, windows]`.
    let (mut places, mut padded) = (call.builder.full(I64, &[1, 1], 0), Vec::new());
    for (slide, size) in slides.iter().zip(image) {
        let own = (slide.positions(x) + slide.pads[0]).transposed().reshape(&[
            1,
            slide.kernel,
            1,
            slide.count,
        ]);
        padded.push(size + slide.pads[0] + slide.pads[1]);
        let all = places.unsqueeze(1).unsqueeze(3) * padded[padded.len() - 1] + own;
        places = all.reshape(&[all.size(0) * all.size(1), all.size(2) * all.size(3)]);
    }
    ensure!(
        places.shape() == [taps, x.size(2)],
        "the shape {} does not have a column for each window",
        x.shape()
    );
    let terms = x.reshape(&shape(&[places.numel()]));
    let canvas = call.builder.full(x.ty(), &shape(&[checked_shape(&padded)?.numel()]), 0);
    let sums = canvas
        .scatter_reduce(2, places.flatten().expand(&terms.shape()), terms, ScatterReduce::Sum)
        .reshape(&shape(&padded));
    let cuts: Vec<_> = slides.iter().map(|slide| slide.pads.map(|pad| -(pad as i64))).collect();
    one(sums.pad(&cuts, 0))
}
