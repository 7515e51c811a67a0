//! How a kernel slides along each spatial axis, which convolution and pooling share.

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
        for (slide, &size) in slides.iter_mut().zip(&x.shape()[2..]) {
            let Self { stride, .. } = *slide;
            match mode {
                "NOTSET" => {}
                "VALID" => slide.pads = [0; 2],
                _ => {
                    let end = size.div_ceil(stride).saturating_sub(1) * stride + slide.reach();
                    slide.pads =
                        halves(end.saturating_sub(size) as i64, mode).map(|pad| pad as usize);
                }
            }
            let (padded, rounds_up) =
                (size + slide.pads[0] + slide.pads[1], call.flag("ceil_mode") && mode == "NOTSET");
            let room = (padded + if rounds_up { stride - 1 } else { 0 }).checked_sub(slide.reach());
            slide.count = room.ok_or_else(|| {
                format!("a kernel of {kernel:?} is larger than the shape {}", x.shape())
            })? / stride
                + 1;
            // A window that is added by rounding up must not start in the padding.
            if rounds_up && (slide.count - 1) * stride >= size + slide.pads[0] {
                slide.count -= 1;
            }
        }
        Ok(slides)
    }

    /// The distance from the first element of a window to just past its last.
    pub(super) fn reach(&self) -> usize {
        (self.kernel - 1) * self.dilation + 1
    }

    /// For each window and each of its elements, the position in the unpadded axis.
    pub(super) fn positions<'b>(&self, x: Value<'b>) -> Value<'b> {
        x.builder.iota(self.count).unsqueeze(1) * self.stride
            + x.builder.iota(self.kernel) * self.dilation
            - self.pads[0]
    }
}
