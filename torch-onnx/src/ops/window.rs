//! How a kernel slides along each spatial axis, which convolution and pooling share.

use torch::__private::shapes;

use super::call::sizes;
use super::{Call, Stop};
use crate::error::ensure;
use crate::values::Value;

/// The windows along one axis. Every figure is under 2³¹.
#[derive(Clone, Copy)]
pub(super) struct Slide {
    pub(super) kernel: usize,
    pub(super) stride: usize,
    pub(super) dilation: usize,
    /// The padding before and after.
    pub(super) pads: [usize; 2],
    /// How many windows there are.
    pub(super) count: usize,
}

/// An attribute with `count` sizes.
pub(super) fn spatial_sizes(
    call: &Call,
    name: &str,
    count: usize,
    default: usize,
) -> Result<Vec<usize>, Stop> {
    let given = call.node.ints(name).map_or(Ok(vec![default; count]), sizes)?;
    ensure!(given.len() == count, "its {name} {given:?} are not {count} numbers");
    Ok(given)
}

/// A figure for each of the last `N` axes. With fewer axes than that, the first is repeated.
pub(super) fn each<const N: usize>(slides: &[Slide], of: fn(&Slide) -> usize) -> [usize; N] {
    std::array::from_fn(|at| of(&slides[(slides.len() + at).saturating_sub(N)]))
}

/// Splits padding as `auto_pad` says.
pub(super) fn halves(total: i64, mode: &str) -> [i64; 2] {
    let less = total.div_euclid(2);
    if mode == "SAME_UPPER" { [less, total - less] } else { [total - less, less] }
}

pub(super) fn auto_pad(call: &Call) -> Result<&'static str, Stop> {
    call.choice("auto_pad", &["NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"])
}

impl Slide {
    /// One for each dimension of `x` after its channels, as the attributes have them. None is counted yet.
    pub(super) fn declared(call: &Call, x: Value, kernel: &[usize]) -> Result<Vec<Self>, Stop> {
        let rank = kernel.len();
        ensure!(
            rank > 0 && x.rank() == rank + 2,
            "a kernel of {kernel:?} does not fit the shape {}",
            x.shape()
        );
        let (strides, dilations) =
            (spatial_sizes(call, "strides", rank, 1)?, spatial_sizes(call, "dilations", rank, 1)?);
        let pads = spatial_sizes(call, "pads", 2 * rank, 0)?;
        let slide = |at: usize| {
            let (kernel, stride, dilation) = (kernel[at], strides[at], dilations[at]);
            ensure!(
                kernel.min(stride).min(dilation) > 0,
                "a size of its kernel, a stride or a dilation is 0"
            );
            let longest = (kernel as u64 * dilation as u64 + (pads[at] + pads[rank + at]) as u64)
                + x.size(2 + at) as u64;
            ensure!(
                longest < 1 << 30,
                "its kernel and padding are past the limit of 2³⁰ along an axis"
            );
            Ok(Self { kernel, stride, dilation, pads: [pads[at], pads[rank + at]], count: 0 })
        };
        (0..rank).map(slide).collect()
    }

    /// Like [`Self::declared`], with `auto_pad` applied and the windows counted.
    pub(super) fn over(call: &Call, x: Value, kernel: &[usize]) -> Result<Vec<Self>, Stop> {
        let (mut slides, mode) = (Self::declared(call, x, kernel)?, auto_pad(call)?);
        let (shape, rounds_up) = (x.shape(), call.flag("ceil_mode") && mode == "NOTSET");
        for (axis, slide) in (2..).zip(&mut slides) {
            slide.pads = match mode {
                "NOTSET" => slide.pads,
                "VALID" => [0; 2],
                _ => halves(slide.for_rules().same_padding(shape[axis]) as i64, mode)
                    .map(|pad| pad as usize),
            };
            slide.count = shapes::window_count(
                &shape,
                axis as i64,
                slide.for_rules(),
                rounds_up,
                &format_args!("a kernel of {kernel:?}"),
            )?;
        }
        Ok(slides)
    }

    /// The same windows, as the shape rules take them.
    pub(super) fn for_rules(&self) -> shapes::Slide {
        let Self { kernel, stride, dilation, pads, .. } = *self;
        shapes::Slide { kernel, stride, dilation, pads }
    }

    /// For each window and each of its elements, the position in the unpadded axis.
    pub(super) fn positions<'b>(&self, x: Value<'b>) -> Value<'b> {
        x.builder.iota(self.count).unsqueeze(1) * self.stride
            + x.builder.iota(self.kernel) * self.dilation
            - self.pads[0]
    }
}
