//! Strided views. Every node's result is contiguous, and a view is a [`Layout`] over one.

use std::ops::Range;

use torch_shaders::Run;

use super::Axis;
use crate::shape::{MAX_RANK, Shape};

/// Where each element of a view lies in its node's result.
///
/// Addresses wrap at 32 bits, as in kernels, so a flipped axis has a "negative" stride.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Layout {
    pub(crate) shape: Shape,
    pub(crate) strides: [u32; MAX_RANK],
    pub(crate) offset: u32,
}

impl Layout {
    #[inline]
    pub(crate) fn contiguous(shape: Shape) -> Self {
        let mut strides = [0; MAX_RANK];
        let mut stride = 1u32;
        for (axis, &size) in shape.iter().enumerate().rev() {
            strides[axis] = stride;
            stride = stride.wrapping_mul(size as u32);
        }
        Self { shape, strides, offset: 0 }
    }

    /// One element, seen at every position.
    #[inline]
    pub(crate) fn repeated(shape: Shape) -> Self {
        Self { shape, strides: [0; MAX_RANK], offset: 0 }
    }

    /// Whether this shows all of a result of `numel` elements, in order.
    #[inline]
    pub(crate) fn covers(&self, numel: u32) -> bool {
        let mut expected = 1u64;
        for (&size, &stride) in self.shape.iter().zip(&self.strides).rev() {
            if size != 1 && u64::from(stride) != expected {
                return false;
            }
            expected = expected.saturating_mul(size as u64);
        }
        self.offset == 0 && expected == u64::from(numel)
    }

    /// Whether its last axis is contiguous, and always starts at a multiple of four.
    pub(crate) fn has_rows_of_quads(&self) -> bool {
        let last = self.shape.len() - 1;
        let mut outer = self.shape.iter().zip(self.strides).take(last);
        self.offset.is_multiple_of(4)
            && self.strides[last] == 1
            && outer.all(|(&size, stride)| size == 1 || stride % 4 == 0)
    }

    /// `order` names each axis once.
    pub(crate) fn permute(&self, order: &[usize]) -> Self {
        let mut layout = *self;
        for (axis, &from) in order.iter().enumerate() {
            layout.shape[axis] = self.shape[from];
            layout.strides[axis] = self.strides[from];
        }
        layout
    }

    #[inline]
    pub(crate) fn transpose(mut self, a: usize, b: usize) -> Self {
        self.shape.swap(a, b);
        self.strides.swap(a, b);
        self
    }

    pub(crate) fn narrow(mut self, axis: usize, start: usize, len: usize) -> Self {
        self.offset = self.offset.wrapping_add(self.strides[axis].wrapping_mul(start as u32));
        self.shape[axis] = len;
        self
    }

    /// Every `step`th position of an axis.
    pub(crate) fn step(mut self, axis: usize, step: usize) -> Self {
        self.shape[axis] = self.shape[axis].div_ceil(step);
        self.strides[axis] = self.strides[axis].wrapping_mul(step as u32);
        self
    }

    pub(crate) fn flip(self, axis: usize) -> Self {
        let size = self.shape[axis];
        let mut layout = self.narrow(axis, size.saturating_sub(1), size);
        layout.strides[axis] = layout.strides[axis].wrapping_neg();
        layout
    }

    /// The region that indices of the shape `shape` pick from, at index 0 of `axis`, and that axis.
    pub(crate) fn indexed(mut self, axis: usize, shape: Shape) -> (Self, Axis) {
        let picked = Axis { size: self.shape[axis] as u32, stride: self.strides[axis] };
        (self.shape, self.strides[axis]) = (shape, 0);
        (self, picked)
    }

    /// Undoes [`Self::indexed`] for its axis.
    pub(crate) fn restore(mut self, axis: usize, picked: Axis) -> Self {
        (self.shape[axis], self.strides[axis]) = (picked.size as usize, picked.stride);
        self
    }

    /// Only these axes, at position 0 of the others.
    #[inline]
    pub(crate) fn only(&self, axes: Range<usize>) -> Self {
        let mut layout =
            Self { offset: self.offset, ..Self::repeated(self.shape[axes.clone()].into()) };
        layout.strides[..axes.len()].copy_from_slice(&self.strides[axes]);
        layout
    }

    /// Adds an axis along which every position shows the same element.
    #[track_caller]
    pub(crate) fn insert(mut self, axis: usize, size: usize) -> Self {
        self.shape.insert(axis, size);
        self.strides.copy_within(axis..MAX_RANK - 1, axis + 1);
        self.strides[axis] = 0;
        self
    }

    /// Drops an axis, keeping position 0 of it.
    pub(crate) fn remove(mut self, axis: usize) -> Self {
        self.shape.remove(axis);
        self.strides.copy_within(axis + 1.., axis);
        self
    }

    /// Broadcasts to `shape`, if PyTorch's rules allow it.
    #[inline]
    pub(crate) fn expand(&self, shape: Shape) -> Option<Self> {
        let added = shape.len().checked_sub(self.shape.len())?;
        let mut layout = Self { offset: self.offset, ..Self::repeated(shape) };
        for (axis, &size) in self.shape.iter().enumerate() {
            if size == shape[added + axis] {
                layout.strides[added + axis] = self.strides[axis];
            } else if size != 1 {
                return None;
            }
        }
        Some(layout)
    }

    /// The same elements in the same order under `shape`, if strides can express that.
    pub(crate) fn reshape(&self, shape: Shape) -> Option<Self> {
        let mut layout = Self { offset: self.offset, ..Self::repeated(shape) };
        if shape.numel() == 0 {
            return Some(layout);
        }
        let walk = self.walk();
        let mut runs = walk.axes().rev();
        let (mut left, mut stride) = (1, 0u32);
        for (axis, &size) in shape.iter().enumerate().rev().filter(|&(_, &size)| size != 1) {
            if left == 1 {
                (left, stride) = runs.next()?;
            }
            let size = u32::try_from(size).ok().filter(|size| left % size == 0)?;
            layout.strides[axis] = stride;
            (left, stride) = (left / size, stride.wrapping_mul(size));
        }
        Some(layout)
    }

    /// The layout with as few axes as give the same addresses.
    #[inline]
    pub(crate) fn walk(&self) -> Walk {
        self.walk_of(0..self.shape.len()).aligned_to(self.offset, 4)
    }

    /// The same for some of its axes, from address 0.
    #[inline]
    pub(crate) fn walk_of(&self, axes: Range<usize>) -> Walk {
        let mut walk = Walk { alignment: 4, ..Walk::default() };
        let axes = self.shape[axes.clone()].iter().zip(&self.strides[axes]);
        for (&size, &stride) in axes.filter(|&(&size, _)| size != 1) {
            let (size, rank) = (size as u32, usize::from(walk.rank));
            if rank > 0 && walk.strides[rank - 1] == stride.wrapping_mul(size) {
                walk.sizes[rank - 1] = walk.sizes[rank - 1].wrapping_mul(size);
                walk.strides[rank - 1] = stride;
            } else {
                (walk.sizes[rank], walk.strides[rank]) = (size, stride);
                walk.rank += 1;
            }
        }
        if walk.rank == 0 {
            (walk.rank, walk.sizes[0]) = (1, 1);
        }
        walk
    }

    /// A walk with each of its last `rank` axes as it is.
    #[inline]
    pub(crate) fn unmerged(&self, rank: usize) -> Walk {
        let mut walk = Walk { rank: rank as u8, ..Walk::default() };
        for (at, axis) in (self.shape.len() - rank..self.shape.len()).enumerate() {
            (walk.sizes[at], walk.strides[at]) = (self.shape[axis] as u32, self.strides[axis]);
        }
        walk
    }
}

/// A layout as a kernel follows it. The offset is a run-time argument, so only its alignment is here.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Walk {
    rank: u8,
    /// The longest run that its kernel could load at once, given the offset.
    alignment: u8,
    sizes: [u32; MAX_RANK],
    strides: [u32; MAX_RANK],
}

impl Walk {
    /// Notes whether `offset` is a multiple of `run`, which is 4 or 8, or failing that of 4.
    #[inline]
    pub(crate) fn aligned_to(self, offset: u32, run: u8) -> Self {
        let fits = [run, 4].into_iter().find(|&run| offset.is_multiple_of(run.into()));
        Self { alignment: fits.unwrap_or(1), ..self }
    }

    /// The same strides, for axes whose sizes are run-time arguments.
    pub(crate) fn without_sizes(self) -> Self {
        Self { sizes: [0; MAX_RANK], ..self }
    }

    pub(crate) fn alignment(&self) -> u32 {
        self.alignment.into()
    }

    /// Whether it goes through neighbouring addresses in order.
    pub(crate) fn is_range(&self) -> bool {
        self.rank == 1 && self.strides[0] == 1
    }

    /// Whether it goes through one row of `cols` elements again and again.
    pub(crate) fn repeats_row(&self, cols: u32) -> bool {
        self.rank == 2 && self.strides[0] == 0 && self.sizes[1] == cols
    }

    /// The size and stride of each axis, outermost first. There is at least one.
    pub(crate) fn axes(&self) -> impl DoubleEndedIterator<Item = (u32, u32)> + ExactSizeIterator {
        (0..usize::from(self.rank)).map(|axis| (self.sizes[axis], self.strides[axis]))
    }

    /// The size and stride of each of its `N` axes.
    pub(crate) fn each<const N: usize>(&self) -> [(u32, u32); N] {
        std::array::from_fn(|axis| (self.sizes[axis], self.strides[axis]))
    }

    /// Where the elements of each aligned four positions lie.
    pub(crate) fn run(&self) -> Run {
        let mut axes = self.axes().rev();
        match axes.next() {
            _ if self.is_uniform() => Run::Repeated,
            Some((size, 0)) if size % 4 == 0 => Run::Repeated,
            Some((size, 1))
                if size % 4 == 0
                    && self.alignment >= 4
                    && axes.all(|(_, stride)| stride % 4 == 0) =>
            {
                Run::Contiguous
            }
            _ => Run::Scattered,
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

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn addresses(offset: u32, axes: impl Iterator<Item = (u32, u32)>) -> Vec<u32> {
        axes.fold(vec![offset], |outer, (size, stride)| {
            outer.iter().flat_map(|base| (0..size).map(move |at| base + at * stride)).collect()
        })
    }

    fn elements(layout: &Layout) -> Vec<u32> {
        addresses(layout.offset, layout.shape.iter().map(|&size| size as u32).zip(layout.strides))
    }

    proptest! {
        #![proptest_config(crate::seeded(256))]

        #[test]
        fn walks_and_reshapes_keep_every_address(
            sizes in prop::array::uniform4(1usize..5),
            order in Just(vec![0, 1, 2, 3]).prop_shuffle(),
            regroup in Just(vec![0, 1, 2, 3, 4]).prop_shuffle(),
            repeat in 1usize..3,
            cut in 0usize..4,
        ) {
            let base = Layout::contiguous(sizes.into()).permute(&order);
            let len = base.shape[cut];
            let view = base.narrow(cut, len / 3, len - len / 3).insert(cut, repeat);
            let expected = elements(&view);
            prop_assert_eq!(&addresses(view.offset, view.walk().axes()), &expected);

            let all: Vec<u32> = (0..base.shape.numel() as u32).collect();
            prop_assert_eq!(view.covers(all.len() as u32), expected == all);

            let size = |axis: usize| view.shape[regroup[axis]];
            let shape = Shape::from([size(0) * size(1), size(2), size(3) * size(4)]);
            if let Some(reshaped) = view.reshape(shape) {
                prop_assert_eq!(elements(&reshaped), expected);
            }
            prop_assert!(Layout::contiguous(view.shape).reshape(shape).is_some());
        }
    }
}
