//! Convolution and pooling in three dimensions, as those in two over the planes and then the depth.

use torch_macros::tensor_ops;

use super::{Conv, Window, fitted};
use crate::shape::shapes;
use crate::tensor::{Operand, Temp, misuse};

/// One size for the depth, the height and the width, or `[depth, height, width]`.
pub trait Triple: sealed::Triple {}

mod sealed {
    pub trait Triple {
        fn all(self) -> [usize; 3];
    }
}

impl Triple for usize {}
impl sealed::Triple for usize {
    fn all(self) -> [usize; 3] {
        [self; 3]
    }
}

impl Triple for [usize; 3] {}
impl sealed::Triple for [usize; 3] {
    fn all(self) -> [usize; 3] {
        self
    }
}

/// The pairs for the depth and for a plane. The first is for `[depth, pixels]`, whose pixels take `neutral`.
fn split(triple: impl Triple, neutral: usize) -> ([usize; 2], [usize; 2]) {
    let [depth, height, width] = triple.all();
    ([depth, neutral], [height, width])
}

/// A [`Window`] for pooling in three dimensions.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use]
pub struct Window3 {
    depth: Window,
    plane: Window,
}

/// The options of a convolution in three dimensions, as [`Conv`] has them for two.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[must_use]
pub struct Conv3 {
    depth: Conv,
    plane: Conv,
}

/// Passes options on to the depth and the plane: first those with sizes, and then the others.
macro_rules! options {
    ($Flat:ident; $($sized:ident($($sizes:ident),*) or $neutral:literal),*; $($plain:ident($($value:ident: $type:ty)?)),*) => {
        $(
            #[doc = concat!("As [`", stringify!($Flat), "::", stringify!($sized), "`].")]
            pub fn $sized(self, $($sizes: impl Triple),*) -> Self {
                $(let $sizes = split($sizes, $neutral);)*
                Self { depth: self.depth.$sized($($sizes.0),*), plane: self.plane.$sized($($sizes.1),*) }
            }
        )*
        $(
            #[doc = concat!("As [`", stringify!($Flat), "::", stringify!($plain), "`].")]
            pub fn $plain(self, $($value: $type)?) -> Self {
                Self { depth: self.depth.$plain($($value)?), plane: self.plane.$plain($($value)?) }
            }
        )*
    };
}

impl Window3 {
    /// A window of this size.
    pub fn new(size: impl Triple) -> Self {
        let (depth, plane) = split(size, 1);
        Self { depth: Window::new(depth), plane: Window::new(plane) }
    }

    options! {
        Window;
        stride(stride) or 1, dilation(dilation) or 1, padding(padding) or 0, uneven_padding(before, after) or 0;
        ceil_mode(ceil_mode: bool), count_include_pad(counts_padding: bool)
    }
}

impl Conv3 {
    options! {
        Conv;
        stride(stride) or 1, dilation(dilation) or 1, padding(padding) or 0, uneven_padding(before, after) or 0,
        output_padding(output_padding) or 0;
        padding_same(), groups(groups: usize)
    }

    /// The number of groups.
    pub fn group_count(&self) -> usize {
        self.plane.group_count()
    }
}

#[tensor_ops]
impl<'s> Temp<'s> {
    /// The largest in each window of the last three dimensions.
    pub fn max_pool3d(self, window: Window3) -> Self {
        self.pooled_volume(window, Self::max_pool2d)
    }

    /// The mean of each window of the last three dimensions.
    pub fn avg_pool3d(self, window: Window3) -> Self {
        self.pooled_volume(window, Self::avg_pool2d)
    }

    /// Convolves `[batch, in, depth, height, width]`, or one such volume, with a `weight` of
    /// `[out, in / groups, kernel depth, kernel height, kernel width]`.
    ///
    /// It stores a copy of the input for each plane of the kernel.
    pub fn conv3d(self, weight: impl Operand<'s>, conv: Conv3) -> Self {
        if self.dim() == 4 {
            return self.unsqueeze(0).conv3d(weight, conv).squeeze(0);
        }
        let weight = self.scope().lift(weight);
        let window = self.depth_window(weight, conv, false);
        let [count, _] = window.counts([self.size(2), 1].into());
        // The windows along the depth join the batch, and their elements join the channels.
        let taps = window.taps(self.scope(), 0, count).flatten(0, 1);
        let planes = self.index_select_or_zero(2, taps).unflatten(2, [count, weight.size(2)]);
        let images = planes.transpose(1, 2).flatten(2, 3).flatten(0, 1);
        let convolved = images.conv2d(weight.flatten(1, 2), conv.plane);
        convolved.unflatten(0, [self.size(0), count]).transpose(1, 2)
    }

    /// The transpose of [`conv3d`](Self::conv3d), with a `weight` of
    /// `[in, out / groups, kernel depth, kernel height, kernel width]`.
    pub fn conv_transpose3d(self, weight: impl Operand<'s>, conv: Conv3) -> Self {
        if self.dim() == 4 {
            return self.unsqueeze(0).conv_transpose3d(weight, conv).squeeze(0);
        }
        let weight = self.scope().lift(weight);
        let window = self.depth_window(weight, conv, true);
        let (depth, taps) = (self.size(2), weight.size(2));
        let extra = conv.depth.output_padding[0];
        let size = fitted(shapes::transposed_size(&self.shape(), 2, window.slide(0), extra, &conv));
        // Each plane gives one for each tap, and those that land at one depth are added up.
        let images = self.widened().transpose(1, 2).flatten(0, 1);
        let planes = images.conv_transpose2d(weight.widened().flatten(1, 2), conv.plane);
        let planes = planes.unflatten(1, [planes.size(1) / taps, taps]);
        let planes = planes.unflatten(0, [self.size(0), depth]).transpose(1, 2).flatten(2, 3);
        let grid = self.scope().zeros([size, taps]);
        let offset = grid.positions(0) + window.padding[0] - grid.positions(1) * window.dilation[0];
        let source = offset.floor_divide(window.stride[0]) * taps + grid.positions(1);
        // An index out of range reads as 0.
        let source = offset.remainder(window.stride[0]).eq(0).where_cond(source, -1);
        let landing =
            planes.index_select_or_zero(2, source.flatten(0, 1)).unflatten(2, [size, taps]);
        landing.sum_dim(3, false).to_dtype(self.dtype())
    }

    fn pooled_volume(self, window: Window3, pool: fn(Self, Window) -> Self) -> Self {
        if self.dim() < 3 {
            misuse!("the shape {} does not end with depth, height and width", self.shape());
        }
        let planes = pool(self.widened(), window.plane);
        let pooled = pool(planes.flatten(-2, -1), window.depth);
        pooled.unflatten(-1, [planes.size(-2), planes.size(-1)]).to_dtype(self.dtype())
    }

    /// The windows along the depth, once the weight is known to fit.
    fn depth_window(self, weight: Self, conv: Conv3, transposed: bool) -> Window {
        let groups = conv.group_count();
        if weight.dtype() != self.dtype()
            || shapes::convolution(&self.shape(), &weight.shape(), 3, groups, transposed).is_err()
        {
            misuse!(
                "{} of the shape {} does not fit a weight of {} and the shape {} in {groups} groups",
                self.dtype(),
                self.shape(),
                weight.dtype(),
                weight.shape()
            );
        }
        conv.depth.window_for([weight.size(2), 1], [self.size(2), 1].into(), transposed)
    }
}
