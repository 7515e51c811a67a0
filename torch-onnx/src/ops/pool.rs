//! Pooling. Where the library's own does not fit, it is done one axis at a time.

use torch::__private::shapes;
use torch::{Window, Window3};

use super::call::sizes;
use super::window::{Slide, auto_pad, each};
use super::{Call, Lowered, Op, Stop, one, op};
use crate::ElementType::I64;
use crate::values::{Kind, Reduction, Value};

pub(super) const OPS: &[Op] = &[
    op(
        "AveragePool",
        1..=1,
        "auto_pad ceil_mode count_include_pad dilations kernel_shape pads strides",
        average,
    ),
    op("GlobalAveragePool", 1..=1, "", |call| one(call.input(0).mean(&spatial_axes(call)))),
    op("GlobalLpPool", 1..=1, "p", |call| one(norm(call, |x| x.sum(&spatial_axes(call))))),
    op("GlobalMaxPool", 1..=1, "", |call| {
        one(call.input(0).reduce(Reduction::Max, &spatial_axes(call)))
    }),
    op("LpPool", 1..=1, "auto_pad ceil_mode dilations kernel_shape p pads strides", |call| {
        let slides = slides(call)?;
        one(norm(call, |x| summed(x, &slides)))
    }),
    op(
        "MaxPool",
        1..=1,
        "auto_pad ceil_mode dilations kernel_shape pads storage_order strides",
        largest,
    ),
];

fn spatial_axes(call: &Call) -> Vec<usize> {
    (2..call.input(0).rank()).collect()
}

fn slides(call: &Call) -> Result<Vec<Slide>, Stop> {
    Slide::over(call, call.input(0), &sizes(call.node.ints("kernel_shape").unwrap_or_default())?)
}

fn norm<'b>(call: &Call<'b>, sum: impl FnOnce(Value<'b>) -> Value<'b>) -> Value<'b> {
    let power = call.int("p", 2) as f64;
    call.input(0).widely(|x| sum(x.abs().power(power)).power(power.recip()))
}

/// The library's pooling, if it has these windows.
fn by_library<'b>(call: &Call<'b>, slides: &[Slide], is_max: bool) -> Option<Value<'b>> {
    let x = call.input(0);
    let is_usual = |it: &Slide| shapes::pooling(it.for_rules(), &it.kernel).is_ok();
    (slides.len() <= 3 && x.ty().is_float() && x.numel() > 0 && slides.iter().all(is_usual))
        .then_some(())?;
    let is_padded_by_hand = auto_pad(call).is_ok_and(|mode| mode == "NOTSET");
    macro_rules! window {
        ($Window:ident) => {
            $Window::new(each(slides, |it| it.kernel))
                .stride(each(slides, |it| it.stride))
                .dilation(each(slides, |it| it.dilation))
                .uneven_padding(each(slides, |it| it.pads[0]), each(slides, |it| it.pads[1]))
                .ceil_mode(call.flag("ceil_mode") && is_padded_by_hand)
                .count_include_pad(call.flag("count_include_pad"))
        };
    }
    let (flat, deep) = (window!(Window), window!(Window3));
    let sizes: Vec<_> =
        x.shape()[..2].iter().copied().chain(slides.iter().map(|it| it.count)).collect();
    Some(x.then(Kind::Move, &sizes, move |x| match (x.dim(), is_max) {
        (3, true) => x.max_pool1d(flat),
        (3, false) => x.avg_pool1d(flat),
        (4, true) => x.max_pool2d(flat),
        (4, false) => x.avg_pool2d(flat),
        (_, true) => x.max_pool3d(deep),
        (_, false) => x.avg_pool3d(deep),
    }))
}

/// The sum of each window. Positions in the padding read as 0.
fn summed<'b>(x: Value<'b>, slides: &[Slide]) -> Value<'b> {
    (2..).zip(slides).fold(x, |x, (axis, slide)| {
        x.take_or_zero(axis, slide.positions(x)).sum(&[axis + 1]).squeeze(&[axis + 1])
    })
}

fn average<'b>(call: &Call<'b>) -> Lowered<'b> {
    let (x, slides, counts_padding) =
        (call.input(0), slides(call)?, call.flag("count_include_pad"));
    if let Some(means) = by_library(call, &slides, false) {
        return one(means);
    }
    let counts = (2..).zip(&slides).map(|(axis, slide)| {
        let ([before, after], at) =
            (if counts_padding { slide.pads } else { [0; 2] }, slide.positions(x));
        (at.ge(-(before as i64)) & at.lt(x.size(axis) + after))
            .wide()
            .sum(&[1])
            .along(axis, x.rank())
    });
    one(x.widely(|x| counts.fold(summed(x, &slides), |sums, count| sums / count)))
}

fn largest<'b>(call: &Call<'b>) -> Lowered<'b> {
    let (x, slides) = (call.input(0), slides(call)?);
    if let Some(largest) =
        (!call.wants_output(1)).then(|| by_library(call, &slides, true)).flatten()
    {
        return one(largest);
    }
    // Each element's place, in row-major order or with the spatial axes reversed.
    let (mut order, flat) = ((0..x.rank()).collect::<Vec<_>>(), call.builder.iota(x.numel()));
    if call.flag("storage_order") {
        order[2..].reverse();
    }
    let mut places =
        flat.reshape(&order.iter().map(|&axis| x.size(axis)).collect::<Vec<_>>()).permute(&order);
    let mut largest = x;
    // From the last axis on, so that the first of equals in row-major order wins.
    for (at, slide) in slides.iter().enumerate().rev() {
        let (axis, positions) = (2 + at, slide.positions(x));
        let inside = (positions.ge(0) & positions.lt(x.size(axis)))
            .reshape(&[&positions.shape()[..], &vec![1; slides.len() - 1 - at]].concat());
        let windows =
            inside.choose(largest.take_or_zero(axis, positions), Reduction::Max.identity(x));
        places = places
            .take_or_zero(axis, positions)
            .gather(axis + 1, windows.best_position(axis + 1, true))
            .squeeze(&[axis + 1]);
        largest = windows.reduce(Reduction::Max, &[axis + 1]).squeeze(&[axis + 1]);
    }
    Ok(vec![largest, places.of_type(I64)])
}
