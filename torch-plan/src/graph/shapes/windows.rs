//! The rules for convolution and pooling. Where a rule takes `options`, those are what its error calls the windows.

use std::fmt::Debug;

use super::{Result, refuse};
use crate::Shape;

/// How a window slides along one axis.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Slide {
    pub kernel: usize,
    pub stride: usize,
    pub dilation: usize,
    /// The padding before and after the axis.
    pub pads: [usize; 2],
}

impl Slide {
    /// The distance from the first element of a window to just past its last.
    #[inline]
    pub fn reach(self) -> usize {
        self.dilation.saturating_mul(self.kernel.saturating_sub(1)).saturating_add(1)
    }

    #[inline]
    pub fn both_pads(self) -> usize {
        self.pads[0].saturating_add(self.pads[1])
    }

    /// The total padding with which an axis of this `size` has `size / stride` windows, rounded up.
    #[inline]
    pub fn same_padding(self, size: usize) -> usize {
        let stride = self.stride.max(1);
        (size.saturating_sub(1) / stride * stride).saturating_add(self.reach()).saturating_sub(size)
    }

    #[inline]
    fn has_a_zero(self) -> bool {
        self.kernel.min(self.stride).min(self.dilation) == 0
    }
}

/// The number of windows along the dimension `dim` of `shape`. If it `rounds_up`, a last window may hang over the
/// end, as long as it starts before the padding there.
#[inline]
pub fn window_count(
    shape: &Shape,
    dim: i64,
    slide: Slide,
    rounds_up: bool,
    options: &dyn Debug,
) -> Result<usize> {
    let Some(axis) = super::position(dim, shape.len()).filter(|_| !slide.has_a_zero()) else {
        refuse!("{options:?} does not fit the shape {shape}")
    };
    let (size, stride) = (shape[axis], slide.stride);
    let padded = size.saturating_add(slide.both_pads());
    let end = if rounds_up { padded.saturating_add(stride - 1) } else { padded };
    let Some(last) = end.checked_sub(slide.reach()).map(|room| room / stride) else {
        refuse!("{options:?} is larger than the shape {shape}")
    };
    Ok(last + usize::from(!rounds_up || last * stride < size.saturating_add(slide.pads[0])))
}

/// Checks that pooling can take this padding.
#[inline]
pub fn pooling(slide: Slide, options: &dyn Debug) -> Result<()> {
    if slide.both_pads() > slide.reach() {
        refuse!("the padding of {options:?} is more than half its size");
    }
    Ok(())
}

/// The channels of the result of a convolution along `axes` spatial axes. The input is `[batch, in, …]`, and the
/// weight is `[out, in / groups, …]`, or for a transposed convolution `[in, out / groups, …]`.
#[inline]
pub fn convolution(
    input: &Shape,
    weight: &Shape,
    axes: usize,
    groups: usize,
    is_transposed: bool,
) -> Result<usize> {
    if [input.len(), weight.len()] == [2 + axes; 2]
        && groups > 0
        && weight[0].is_multiple_of(groups)
        && weight.numel() > 0
    {
        let channels = [weight[0], weight[1].saturating_mul(groups)];
        if input[1] == channels[usize::from(!is_transposed)] {
            return Ok(channels[usize::from(is_transposed)]);
        }
    }
    refuse!(
        "an input of the shape {input} does not fit a weight of the shape {weight} in {groups} groups"
    )
}

/// The size that a transposed convolution gives to `axis` of `shape`. Its padding is cut from the result, and
/// `extra` positions, fewer than a stride, are added at the end.
#[inline]
pub fn transposed_size(
    shape: &Shape,
    axis: usize,
    slide: Slide,
    extra: usize,
    options: &dyn Debug,
) -> Result<usize> {
    let size = || {
        let last = shape.get(axis)?.checked_sub(1)?.checked_mul(slide.stride)?;
        last.checked_add(slide.reach())?.checked_add(extra)?.checked_sub(slide.both_pads())
    };
    match size() {
        Some(size @ 1..) if extra < slide.stride => Ok(size),
        _ => refuse!("{options:?} does not fit the shape {shape}"),
    }
}
