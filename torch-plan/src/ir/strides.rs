//! A view as a kernel follows it: sizes and strides, with as few axes as will do.

use std::ops::Range;

use torch_shaders::QuadLayout;

use super::Layout;
use crate::shape::MAX_RANK;

/// The axes of a view. Its offset is a run-time value, so only the offset's alignment is here.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Strides {
    rank: u8,
    /// The longest run that a kernel could load at once, given the offset.
    alignment: u8,
    sizes: [u32; MAX_RANK],
    strides: [u32; MAX_RANK],
}

impl Strides {
    /// The fewest axes that give the same addresses as these sizes and strides, from address 0.
    #[inline]
    pub(crate) fn merging(axes: impl IntoIterator<Item = (u32, u32)>) -> Self {
        let mut merged = Self { alignment: 4, ..Self::default() };
        for (size, stride) in axes.into_iter().filter(|&(size, _)| size != 1) {
            let rank = usize::from(merged.rank);
            if rank > 0 && merged.strides[rank - 1] == stride.wrapping_mul(size) {
                merged.sizes[rank - 1] = merged.sizes[rank - 1].wrapping_mul(size);
                merged.strides[rank - 1] = stride;
            } else {
                (merged.sizes[rank], merged.strides[rank]) = (size, stride);
                merged.rank += 1;
            }
        }
        if merged.rank == 0 {
            (merged.rank, merged.sizes[0]) = (1, 1);
        }
        merged
    }

    /// These strides, from an offset that is as aligned as the offset of `other`.
    pub(crate) fn aligned_as(self, other: &Self) -> Self {
        Self { alignment: other.alignment, ..self }
    }

    /// Notes whether `offset` is a multiple of `run`, which is 4 or 8, or failing that of 4.
    #[inline]
    pub(crate) fn aligned_to(self, offset: u32, run: u8) -> Self {
        let fits = [run, 4].into_iter().find(|&run| offset.is_multiple_of(run.into()));
        Self { alignment: fits.unwrap_or(1), ..self }
    }

    /// These strides without their sizes, for axes whose sizes are run-time arguments.
    pub(crate) fn without_sizes(self) -> Self {
        Self { sizes: [0; MAX_RANK], ..self }
    }

    pub(crate) fn alignment(&self) -> u32 {
        self.alignment.into()
    }

    /// Whether the view goes through neighbouring addresses in order.
    pub(crate) fn is_range(&self) -> bool {
        self.rank == 1 && self.strides[0] == 1
    }

    /// Whether the view goes through one row of `cols` elements again and again.
    pub(crate) fn repeats_row(&self, cols: u32) -> bool {
        self.rank == 2 && self.strides[0] == 0 && self.sizes[1] == cols
    }

    /// The view's other axes, if the innermost repeats each address `count` times.
    pub(crate) fn without_repeats(&self, count: u32) -> Option<Self> {
        let mut axes = self.axes();
        (self.rank > 1 && axes.next_back() == Some((count, 0))).then(|| Self::merging(axes))
    }

    /// If the view has one value for each of `channels` planes of `area` elements, the distance between those.
    pub(crate) fn stride_of_channels(&self, [channels, area]: [u32; 2]) -> Option<u32> {
        let mut axes = self.axes().rev();
        let (plane, (count, stride)) = (axes.next()?, axes.next()?);
        (plane == (area, 0) && count == channels && axes.all(|(_, stride)| stride == 0))
            .then_some(stride)
    }

    /// The size and stride of each axis, outermost first. There is at least one.
    pub fn axes(&self) -> impl DoubleEndedIterator<Item = (u32, u32)> + ExactSizeIterator {
        (0..usize::from(self.rank)).map(|axis| (self.sizes[axis], self.strides[axis]))
    }

    /// The size and stride of each of the view's `N` axes.
    pub(crate) fn each<const N: usize>(&self) -> [(u32, u32); N] {
        std::array::from_fn(|axis| (self.sizes[axis], self.strides[axis]))
    }

    /// Where the elements of each aligned four positions lie.
    pub(crate) fn run(&self) -> QuadLayout {
        let mut axes = self.axes().rev();
        match axes.next() {
            _ if self.is_uniform() => QuadLayout::Repeated,
            Some((size, 0)) if size % 4 == 0 => QuadLayout::Repeated,
            Some((size, 1))
                if size % 4 == 0
                    && self.alignment >= 4
                    && axes.all(|(_, stride)| stride % 4 == 0) =>
            {
                QuadLayout::Contiguous
            }
            _ => QuadLayout::Scattered,
        }
    }

    pub(crate) fn innermost_stride(&self) -> u32 {
        self.strides[usize::from(self.rank) - 1]
    }

    /// Whether every position has the same address.
    pub(crate) fn is_uniform(&self) -> bool {
        self.rank == 1 && self.strides[0] == 0
    }
}

impl Layout {
    /// The layout with as few axes as give the same addresses.
    #[inline]
    pub fn merged(&self) -> Strides {
        self.strides_of(0..self.shape.len()).aligned_to(self.offset, 4)
    }

    /// Like [`Self::merged`], for some of the axes, and from address 0.
    #[inline]
    pub(crate) fn strides_of(&self, axes: Range<usize>) -> Strides {
        let axes = self.shape[axes.clone()].iter().zip(&self.strides[axes]);
        Strides::merging(axes.map(|(&size, &stride)| (size as u32, stride)))
    }

    /// The strides of each of the last `rank` axes, as they are.
    #[inline]
    pub(crate) fn unmerged(&self, rank: usize) -> Strides {
        let mut merged = Strides { rank: rank as u8, ..Strides::default() };
        for (at, axis) in (self.shape.len() - rank..self.shape.len()).enumerate() {
            (merged.sizes[at], merged.strides[at]) = (self.shape[axis] as u32, self.strides[axis]);
        }
        merged
    }
}
