//! Strided views. Every node's result is contiguous, and a view is a [`Layout`] over one.

use std::ops::{Range, RangeInclusive};

use crate::shape::{MAX_RANK, Shape, ShapeEdits};

/// Where each element of a view lies in its node's result.
///
/// Addresses wrap at 32 bits, as in kernels, so a flipped axis has a "negative" stride.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Layout {
    pub shape: Shape,
    pub strides: [u32; MAX_RANK],
    pub offset: u32,
}

impl Layout {
    #[inline]
    pub fn contiguous(shape: Shape) -> Self {
        let mut strides = [0; MAX_RANK];
        let mut stride = 1u32;
        for (axis, &size) in shape.iter().enumerate().rev() {
            strides[axis] = stride;
            stride = stride.wrapping_mul(size as u32);
        }
        Self { shape, strides, offset: 0 }
    }

    /// A single element, seen at every position.
    #[inline]
    pub fn repeated(shape: Shape) -> Self {
        Self { shape, strides: [0; MAX_RANK], offset: 0 }
    }

    /// Whether this shows all of a result of `numel` elements, in order.
    #[inline]
    pub fn covers(&self, numel: u32) -> bool {
        let mut expected = 1u64;
        for (&size, &stride) in self.shape.iter().zip(&self.strides).rev() {
            if size != 1 && u64::from(stride) != expected {
                return false;
            }
            expected = expected.saturating_mul(size as u64);
        }
        self.offset == 0 && expected == u64::from(numel)
    }

    /// Whether the view's last axis is contiguous, and always starts at a multiple of four.
    #[inline]
    pub fn has_rows_of_quads(&self) -> bool {
        let last = self.shape.len() - 1;
        let mut outer = self.shape.iter().zip(self.strides).take(last);
        self.offset.is_multiple_of(4)
            && self.strides[last] == 1
            && outer.all(|(&size, stride)| size == 1 || stride % 4 == 0)
    }

    /// `order` names each axis once.
    #[inline]
    pub fn permute(&self, order: &[usize]) -> Self {
        let mut layout = *self;
        for (axis, &from) in order.iter().enumerate() {
            layout.shape[axis] = self.shape[from];
            layout.strides[axis] = self.strides[from];
        }
        layout
    }

    #[inline]
    pub fn transpose(mut self, a: usize, b: usize) -> Self {
        self.shape.swap(a, b);
        self.strides.swap(a, b);
        self
    }

    #[inline]
    pub fn narrow(mut self, axis: usize, start: usize, len: usize) -> Self {
        self.offset = self.offset.wrapping_add(self.strides[axis].wrapping_mul(start as u32));
        self.shape[axis] = len;
        self
    }

    /// Every `step`th position of an axis.
    pub fn step(mut self, axis: usize, step: usize) -> Self {
        self.shape[axis] = self.shape[axis].div_ceil(step);
        self.strides[axis] = self.strides[axis].wrapping_mul(step as u32);
        self
    }

    pub fn flip(self, axis: usize) -> Self {
        let size = self.shape[axis];
        let mut layout = self.narrow(axis, size.saturating_sub(1), size);
        layout.strides[axis] = layout.strides[axis].wrapping_neg();
        layout
    }

    /// The region that indices of the shape `shape` pick from, at index 0 of `axis`, and that axis.
    pub fn indexed(mut self, axis: usize, shape: Shape) -> (Self, Axis) {
        let picked = Axis { size: self.shape[axis] as u32, stride: self.strides[axis] };
        (self.shape, self.strides[axis]) = (shape, 0);
        (self, picked)
    }

    /// Undoes [`Self::indexed`] for its axis.
    pub fn restore(mut self, axis: usize, picked: Axis) -> Self {
        (self.shape[axis], self.strides[axis]) = (picked.size as usize, picked.stride);
        self
    }

    /// The view with only these axes, at position 0 of the others.
    #[inline]
    pub fn only(&self, axes: Range<usize>) -> Self {
        let mut layout =
            Self { offset: self.offset, ..Self::repeated(self.shape[axes.clone()].into()) };
        layout.strides[..axes.len()].copy_from_slice(&self.strides[axes]);
        layout
    }

    /// Adds an axis along which every position shows the same element.
    #[track_caller]
    #[inline]
    pub fn insert(mut self, axis: usize, size: usize) -> Self {
        self.shape.insert(axis, size);
        self.strides.copy_within(axis..MAX_RANK - 1, axis + 1);
        self.strides[axis] = 0;
        self
    }

    /// Drops an axis, keeping position 0 of it.
    #[inline]
    pub fn remove(mut self, axis: usize) -> Self {
        self.shape.remove(axis);
        self.strides.copy_within(axis + 1.., axis);
        self
    }

    /// Broadcasts to `shape`, if PyTorch's rules allow it.
    #[inline]
    pub fn expand(&self, shape: Shape) -> Option<Self> {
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
    #[inline]
    pub fn reshape(&self, shape: Shape) -> Option<Self> {
        let mut layout = Self { offset: self.offset, ..Self::repeated(shape) };
        if shape.numel() == 0 {
            return Some(layout);
        }
        let merged = self.merged();
        let mut runs = merged.axes().rev();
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

    /// The lowest and the highest address that the view shows, unless it is empty.
    pub fn addresses(&self) -> Option<RangeInclusive<i64>> {
        let start = i64::from(self.offset);
        let mut axes = self.shape.iter().zip(self.strides);
        axes.try_fold(start..=start, |so_far, (size, stride)| {
            let reach = size.checked_sub(1)? as i64 * i64::from(stride.cast_signed());
            Some(so_far.start() + reach.min(0)..=so_far.end() + reach.max(0))
        })
    }
}

/// The size and stride of the axis that indices pick from.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Axis {
    pub size: u32,
    pub stride: u32,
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
        fn merging_and_reshaping_keep_every_address(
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
            prop_assert_eq!(&addresses(view.offset, view.merged().axes()), &expected);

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
