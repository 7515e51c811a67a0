//! Sliding windows over the last two dimensions, which convolution and pooling share.

use torch_macros::tensor_ops;

use super::fitted;
use crate::shape::Shape;
use crate::shape::shapes::{self, Slide};
use crate::tensor::{Scope, Temp, misuse};

/// One size for both the height and the width, or `[height, width]`.
pub trait Pair: sealed::Pair {}

mod sealed {
    pub trait Pair {
        fn both(self) -> [usize; 2];
    }
}

impl Pair for usize {}
impl sealed::Pair for usize {
    fn both(self) -> [usize; 2] {
        [self; 2]
    }
}

impl Pair for [usize; 2] {}
impl sealed::Pair for [usize; 2] {
    fn both(self) -> [usize; 2] {
        self
    }
}

/// The window of a pooling op. By default windows touch without overlapping, and there is no padding.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use]
pub struct Window {
    pub(super) size: [usize; 2],
    pub(super) stride: [usize; 2],
    /// The padding before the first element of each axis, and after its last.
    pub(super) padding: [usize; 2],
    pub(super) end_padding: [usize; 2],
    pub(super) dilation: [usize; 2],
    ceil_mode: bool,
    pub(super) counts_padding: bool,
}

impl Window {
    /// A window of this size.
    pub fn new(size: impl Pair) -> Self {
        let size = size.both();
        Self {
            size,
            stride: size,
            padding: [0; 2],
            end_padding: [0; 2],
            dilation: [1; 2],
            ceil_mode: false,
            counts_padding: true,
        }
    }

    /// How far it moves each time.
    pub fn stride(self, stride: impl Pair) -> Self {
        Self { stride: stride.both(), ..self }
    }

    /// How far past each edge it starts and ends.
    pub fn padding(self, padding: impl Pair) -> Self {
        let padding = padding.both();
        self.uneven_padding(padding, padding)
    }

    /// How far before the top and the left it starts, and how far after the bottom and the right it ends.
    pub fn uneven_padding(self, before: impl Pair, after: impl Pair) -> Self {
        Self { padding: before.both(), end_padding: after.both(), ..self }
    }

    /// The distance between its elements.
    pub fn dilation(self, dilation: impl Pair) -> Self {
        Self { dilation: dilation.both(), ..self }
    }

    /// Whether a last window may hang over the end, as long as it starts before the padding there.
    pub fn ceil_mode(self, ceil_mode: bool) -> Self {
        Self { ceil_mode, ..self }
    }

    /// Whether an average counts the padding as zeros, as it does by default, or leaves it out.
    pub fn count_include_pad(self, counts_padding: bool) -> Self {
        Self { counts_padding, ..self }
    }

    pub(super) fn with_size(self, size: [usize; 2]) -> Self {
        Self { size, ..self }
    }

    /// The window for a line, as an image of one row.
    #[track_caller]
    pub(super) fn widths_only(self) -> Self {
        Self {
            size: width_only("size", self.size, 1),
            stride: width_only("stride", self.stride, 1),
            dilation: width_only("dilation", self.dilation, 1),
            padding: width_only("padding", self.padding, 0),
            end_padding: width_only("padding", self.end_padding, 0),
            ..self
        }
    }

    /// How many places it has along the last two dimensions of `shape`.
    #[track_caller]
    pub(super) fn counts(&self, shape: Shape) -> [usize; 2] {
        let count = |axis| {
            shapes::window_count(&shape, axis as i64 - 2, self.slide(axis), self.ceil_mode, self)
        };
        [fitted(count(0)), fitted(count(1))]
    }

    /// Kernels find places in 32 bits, with a sign.
    #[track_caller]
    pub(super) fn expect_short_sides(&self, shape: Shape) {
        let padded =
            |axis| self.slide(axis).both_pads().saturating_add(shape[shape.len() - 2 + axis]);
        if (padded(0) | padded(1)) >> 31 != 0 {
            misuse!("with its padding, each side of {shape} must be under 2^31");
        }
    }

    /// How it slides along the height, which is axis 0, or along the width.
    pub(super) fn slide(&self, axis: usize) -> Slide {
        Slide {
            kernel: self.size[axis],
            stride: self.stride[axis],
            dilation: self.dilation[axis],
            pads: [self.padding[axis], self.end_padding[axis]],
        }
    }

    /// How far the last of `count` windows reaches past the padding of an axis of this `size`.
    pub(super) fn overhang(&self, axis: usize, size: usize, count: usize) -> usize {
        let end =
            (count.saturating_sub(1) * self.stride[axis]).saturating_add(self.slide(axis).reach());
        end.saturating_sub(size.saturating_add(self.slide(axis).both_pads()))
    }

    /// For each of `count` windows and each of its elements, the position along the unpadded `axis`.
    #[track_caller]
    pub(super) fn taps<'s>(&self, scope: Scope<'s>, axis: usize, count: usize) -> Temp<'s> {
        let grid = scope.zeros([count, self.size[axis]]);
        grid.positions(0) * self.stride[axis] + grid.positions(1) * self.dilation[axis]
            - self.padding[axis]
    }
}

/// An option of an op in one dimension, with a height that is `neutral`. One number gave both the same.
#[track_caller]
pub(super) fn width_only(name: &str, [height, width]: [usize; 2], neutral: usize) -> [usize; 2] {
    if height != width && height != neutral {
        misuse!("it works in one dimension, so its {name} is one number, not [{height}, {width}]");
    }
    [neutral, width]
}

/// Sizes as kernels take them. A stride or a dilation that is larger still is never taken: there is one
/// window, or one pixel in it.
pub(super) fn narrowed(pair: [usize; 2]) -> [u32; 2] {
    pair.map(|size| size.min(i32::MAX as usize) as u32)
}

#[tensor_ops]
impl<'s> Temp<'s> {
    /// Turns `[…, height, width]` into `[…, window rows, window columns, rows, columns]`, as a view
    /// of the padded tensor. It overlaps itself, so it has no gradient.
    pub(super) fn windows(self, window: Window, fill: f64) -> Self {
        let Window { size, stride, padding: [top, left], end_padding, dilation, .. } = window;
        let (counts, first) = (window.counts(self.shape()), self.dim() - 2);
        let [bottom, right] = [0, 1].map(|axis| {
            end_padding[axis] + window.overhang(axis, self.size(first + axis), counts[axis])
        });
        let padded = self.detach().pad(&[left, right, top, bottom], fill);
        let mut layout = padded.layout();
        for axis in 0..2 {
            let step = layout.strides[first + axis];
            layout = layout.insert(first + 2 + axis, counts[axis]);
            layout.strides[first + 2 + axis] = step.wrapping_mul(stride[axis] as u32);
            (layout.shape[first + axis], layout.strides[first + axis]) =
                (size[axis], step.wrapping_mul(dilation[axis] as u32));
        }
        padded.relayout(layout)
    }
}
