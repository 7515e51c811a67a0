//! Which elements of a result a part of a view shows.
//!
//! A result is cut along an axis by seeing it as a list of equal *planes*, and taking one range of elements from each. For
//! images that are cut into rows, a plane is one channel. For a batch, it is the whole result. A plane's size does not change
//! when the result is reshaped, as the number of an axis would.

use std::ops::Range;

use smallvec::SmallVec;

use crate::graph::elements_after;
use crate::ir::{Axis, Layout};
use crate::{MAX_RANK, Shape};

/// The axis of `shape` in which planes of this size end, and how many of its positions a plane has.
pub(super) fn cut_axis(shape: Shape, plane: usize) -> Option<(usize, usize)> {
    let axis = (0..shape.len()).find(|&axis| elements_after(shape, axis) < plane)?;
    let inner = elements_after(shape, axis);
    (plane.is_multiple_of(inner) && shape[axis].is_multiple_of(plane / inner))
        .then_some((axis, plane / inner))
}

/// The shape that is left if each plane keeps only `kept` elements.
pub(super) fn narrowed(mut shape: Shape, plane: usize, kept: usize) -> Shape {
    match cut_axis(shape, plane).filter(|&(_, len)| kept.is_multiple_of(plane / len)) {
        Some((axis, len)) => shape[axis] = shape[axis] / len * (kept / (plane / len)),
        None => shape = [shape.numel() / plane, kept].into(),
    }
    shape
}

/// The planes that start at each axis of `shape`.
pub(super) fn planes_of(shape: Shape) -> impl Iterator<Item = usize> {
    let axes = (0..shape.len()).filter(move |&axis| shape[axis] > 1);
    axes.map(move |axis| shape[axis] * elements_after(shape, axis))
}

/// A view with its axes regrouped, so that one of them runs along a cut.
#[derive(Clone, Copy)]
pub(super) struct Along {
    layout: Layout,
    axis: usize,
    /// For a table, the axis that indices pick from.
    picked: Option<Axis>,
}

impl Along {
    /// `plane` counts the view's own elements.
    pub(super) fn of(view: &Layout, plane: usize, picked: Option<Axis>) -> Option<Self> {
        let mut runs: SmallVec<[_; MAX_RANK + 1]> = view.merged().axes().collect();
        let sizes: SmallVec<[_; MAX_RANK]> = runs.iter().map(|run| run.0 as usize).collect();
        let (mut axis, len) = cut_axis(sizes[..].into(), plane)?;
        let ((size, stride), len) = (runs[axis], len as u32);
        if size > len {
            runs[axis] = (size / len, stride.wrapping_mul(len));
            axis += 1;
            runs.insert(axis, (len, stride));
        }
        let sizes: SmallVec<[_; MAX_RANK + 1]> = runs.iter().map(|run| run.0 as usize).collect();
        let shape = (runs.len() <= MAX_RANK).then(|| Shape::from(&sizes[..]))?;
        let mut layout = Layout { offset: view.offset, ..Layout::repeated(shape) };
        layout.strides.iter_mut().zip(runs).for_each(|(own, run)| *own = run.1);
        Some(Self { layout, axis, picked })
    }

    /// The positions along the cut.
    pub(super) fn len(&self) -> usize {
        self.layout.shape[self.axis]
    }

    /// The view of these elements of each of its planes.
    pub(super) fn part(self, elements: &Range<usize>) -> Self {
        let inner = elements_after(self.layout.shape, self.axis);
        Self {
            layout: self.layout.narrow(self.axis, elements.start / inner, elements.len() / inner),
            ..self
        }
    }

    pub(super) fn layout(&self) -> Layout {
        self.layout
    }

    pub(super) fn picked(&self) -> Option<Axis> {
        self.picked
    }

    fn axes(&self) -> impl Iterator<Item = (usize, i64)> {
        let picked = self.picked.map(|it| (it.size as usize, it.stride));
        let all = self.layout.shape.iter().copied().zip(self.layout.strides).chain(picked);
        all.map(|(size, stride)| (size, stride.cast_signed().into()))
    }

    /// How the viewed result, which has this `shape`, must be cut for each part of the view to need only a part of it.
    pub(super) fn source_plane(&self, shape: Shape) -> Option<usize> {
        let stride = self.layout.strides[self.axis].cast_signed().unsigned_abs() as usize;
        let strides = self.axes().map(|(_, stride)| stride.unsigned_abs() as usize);
        let holds_the_axis = |&plane: &usize| {
            plane > stride * (self.len() - 1) && shape.numel().is_multiple_of(plane)
        };
        let first = Self { layout: self.layout.narrow(self.axis, 0, 1), ..*self };
        let saves = |&plane: &usize| {
            self.reach(plane).and(first.reach(plane)).is_some_and(|it| 4 * it.len() <= 3 * plane)
        };
        planes_of(shape)
            .chain(strides)
            .filter(|_| stride > 0)
            .filter(holds_the_axis)
            .filter(saves)
            .min()
    }

    /// The elements that the view shows of the viewed result's planes. `None` if an axis runs from one plane into the next.
    pub(super) fn reach(&self, plane: usize) -> Option<Range<usize>> {
        let (plane, start) = (plane as i64, i64::from(self.layout.offset) % plane as i64);
        let (least, most) = self.axes().fold((start, start), |(least, most), (size, stride)| {
            let reach = stride % plane * (size as i64 - 1);
            (least + reach.min(0), most + reach.max(0))
        });
        (least >= 0 && most < plane).then(|| least as usize..most as usize + 1)
    }

    /// The same elements, in a result that has only `strip` of each plane.
    pub(super) fn in_strip(mut self, plane: usize, strip: &Range<usize>) -> Self {
        let moved = |distance: i64| {
            (distance / plane as i64 * strip.len() as i64 + distance % plane as i64) as u32
        };
        self.layout.offset = moved(self.layout.offset.into()) - strip.start as u32;
        let strides =
            self.layout.strides.iter_mut().chain(self.picked.as_mut().map(|it| &mut it.stride));
        strides.for_each(|stride| *stride = moved(stride.cast_signed().into()));
        self
    }
}

/// The planes of a view that might run along the planes of what it views.
pub(super) fn planes_along(view: &Layout, source_plane: usize) -> SmallVec<[usize; MAX_RANK]> {
    let (mut planes, mut inner) = (SmallVec::new(), 1);
    for (size, stride) in view.merged().axes().rev() {
        let (size, stride) = (size as usize, stride.cast_signed().unsigned_abs() as usize);
        if (1..source_plane).contains(&stride) {
            planes.insert(0, inner * size.min(source_plane.div_ceil(stride)));
        }
        inner *= size;
    }
    planes
}
