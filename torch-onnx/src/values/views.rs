//! Ops that rearrange elements.

use torch::__private::{PadMode, shapes};
use torch::Shape;

use super::{Kind, Value};
use crate::element::Number;
use crate::file::checked_shape;

/// Sizes as the shape rules take them.
fn signed(shape: Shape) -> Vec<i64> {
    shape.iter().map(|&size| size as i64).collect()
}

impl<'b> Value<'b> {
    /// Its shape, with `sizes` in place of the dimension `axis`.
    pub(crate) fn shape_with(self, axis: usize, sizes: &[usize]) -> Vec<usize> {
        let shape = self.shape();
        let (before, after) = (shape.iter().take(axis), shape.iter().skip(axis + 1));
        before.chain(sizes).chain(after).copied().collect()
    }

    /// Does a view on the host. `source` gives the coordinates that an element comes from.
    fn folded_view(self, sizes: &[usize], source: impl Fn(Shape) -> Shape) -> Option<Self> {
        self.builder.fold((self.ty(), sizes), &[self], |x, at| x[0].get(&source(at)))
    }

    pub(crate) fn reshape(self, sizes: &[usize]) -> Self {
        let shape =
            checked_shape(sizes).and_then(|to| Ok(shapes::reshape(&self.shape(), &signed(to))?));
        match (shape, self.host()) {
            (Err(reason), _) => self.fail(reason),
            (Ok(shape), _) if shape == self.shape() => self,

            (Ok(_), Some(array)) => self.builder.array(array.ty, sizes, array.numbers),
            (Ok(shape), None) => self.then(Kind::Reshape, sizes, move |x| x.reshape(shape)),
        }
    }

    pub(crate) fn flatten(self) -> Self {
        self.reshape(&[self.numel()])
    }

    /// Puts dimensions of these sizes in place of `axis`.
    pub(crate) fn unflatten(self, axis: usize, sizes: &[usize]) -> Self {
        self.reshape(&self.shape_with(axis, sizes))
    }

    pub(crate) fn unsqueeze(self, axis: usize) -> Self {
        let mut sizes = self.shape().to_vec();
        sizes.insert(axis.min(sizes.len()), 1);
        self.reshape(&sizes)
    }

    /// Its elements along `axis` of `rank` dimensions, to broadcast over the others.
    pub(crate) fn along(self, axis: usize, rank: usize) -> Self {
        let size = |at| if at == axis { self.numel() } else { 1 };
        self.reshape(&(0..rank).map(size).collect::<Vec<_>>())
    }

    /// Each position of `axis`, shaped to broadcast against this.
    pub(crate) fn positions(self, axis: usize) -> Self {
        self.builder.iota(self.size(axis)).along(axis, self.rank())
    }

    pub(crate) fn permute(self, order: &[usize]) -> Self {
        let sizes = match shapes::permute(&self.shape(), order) {
            Ok(sizes) => sizes,
            Err(cause) => return self.fail(cause),
        };
        if order.is_sorted() {
            return self;
        }
        let order = Shape::from(order);
        let source = |at: Shape| {
            let mut source = at;
            order.iter().zip(at.iter()).for_each(|(&axis, &at)| source[axis] = at);
            source
        };
        let kind = if order == [1, 0] { Kind::Transpose } else { Kind::Move };
        self.folded_view(&sizes, source)
            .unwrap_or_else(|| self.then(kind, &sizes, move |x| x.permute(order)))
    }

    /// Moves the dimension `from` so that it becomes the dimension `to`.
    pub(crate) fn move_axis(self, from: usize, to: usize) -> Self {
        let mut order: Vec<_> = (0..self.rank()).filter(|&axis| axis != from).collect();
        order.insert(to.min(order.len()), from);
        self.permute(&order)
    }

    /// Swaps its last two dimensions.
    pub(crate) fn transposed(self) -> Self {
        self.move_axis(self.rank().max(2) - 1, self.rank().max(2) - 2)
    }

    pub(crate) fn expand(self, sizes: &[usize]) -> Self {
        match checked_shape(sizes).and_then(|to| Ok(shapes::expand(&self.shape(), &signed(to))?)) {
            Err(reason) => self.fail(reason),
            Ok(shape) if shape == self.shape() => self,

            Ok(shape) => self
                .folded_view(sizes, |at| at)
                .unwrap_or_else(|| self.then(Kind::Expand, sizes, move |x| x.expand(shape))),
        }
    }

    /// `count` positions of `axis`, `step` apart from `start` on.
    pub(crate) fn slice(self, axis: usize, start: usize, count: usize, step: i64) -> Self {
        let (size, sizes) = (self.size(axis), self.shape_with(axis, &[count]));
        let step = if count > 1 { step } else { 1 };
        let last = start as i128 + (count as i128 - 1) * i128::from(step);
        if count > 0 && (start >= size || !(0..size as i128).contains(&last) || step == 0) {
            return self.fail(format!(
                "axis {axis} of the shape {} has no {count} positions from {start}",
                self.shape()
            ));
        }
        if (count, step) == (size, 1) {
            return self;
        }
        let source = |mut at: Shape| {
            at[axis] = (start as i64 + at[axis] as i64 * step) as usize;
            at
        };
        self.folded_view(&sizes, source).unwrap_or_else(|| {
            self.then(Kind::Pick, &sizes, move |x| {
                let range =
                    x.narrow(axis, start.min(last as usize), start.abs_diff(last as usize) + 1);
                match step {
                    1 => range,
                    2.. => range.step_by(axis, step as usize),
                    _ => range.flip(axis).step_by(axis, step.unsigned_abs() as usize),
                }
            })
        })
    }

    pub(crate) fn narrow(self, axis: usize, start: usize, count: usize) -> Self {
        self.slice(axis, start, count, 1)
    }

    /// One position of `axis`, without that dimension.
    pub(crate) fn select(self, axis: usize, at: usize) -> Self {
        self.narrow(axis, at, 1).unflatten(axis, &[])
    }

    pub(crate) fn flip(self, axis: usize) -> Self {
        self.slice(axis, self.size(axis).saturating_sub(1), self.size(axis), -1)
    }

    /// Repeats `axis`: as a whole, or if `each`, position by position.
    pub(crate) fn repeat(self, axis: usize, times: usize, each: bool) -> Self {
        if times == 1 {
            return self;
        }
        let (size, wider) = (self.size(axis), self.unsqueeze(axis + usize::from(each)));
        let copies = wider.expand(&wider.shape_with(axis + usize::from(each), &[times]));
        copies.reshape(&self.shape_with(axis, &[size.saturating_mul(times)]))
    }

    /// Joins values end to end. There is at least one.
    pub(crate) fn cat(parts: &[Self], axis: usize) -> Self {
        let first = parts[0];
        let sizes =
            match shapes::cat(parts.iter().map(|part| part.of_type(first.ty()).shape()), axis) {
                Ok(sizes) => sizes,
                Err(cause) => return first.fail(cause),
            };
        let result = (first.ty(), &sizes[..]);
        let parts: Vec<_> = parts.iter().copied().filter(|part| part.numel() > 0).collect();
        if let [only] = parts[..] {
            return only;
        }
        let folded = first.builder.fold(result, &parts, |mut parts, mut at| {
            while at[axis] >= parts[0].shape[axis] {
                (at[axis], parts) = (at[axis] - parts[0].shape[axis], &parts[1..]);
            }
            parts[0].get(&at)
        });
        folded.unwrap_or_else(|| {
            first.builder.step(Kind::Move, result, &parts, move |_, x| torch::cat(x, axis))
        })
    }

    /// Joins values of one shape along a new dimension. There is at least one.
    pub(crate) fn stack(parts: &[Self], axis: usize) -> Self {
        Self::cat(&parts.iter().map(|part| part.unsqueeze(axis)).collect::<Vec<_>>(), axis)
    }

    /// Adds `fill` before and after each of the last dimensions. A negative count cuts instead.
    pub(crate) fn pad(self, counts: &[[i64; 2]], fill: impl Into<Number>) -> Self {
        let each = || counts.iter().rev().map(|sides| sides.map(|it| it.clamp(-1 << 31, 1 << 31)));
        let padding: Vec<_> = each().flatten().map(|count| count.max(0) as usize).collect();
        let (mut kept, mut sizes) = match shapes::pad(&self.shape(), &padding, PadMode::Number) {
            Ok(sizes) => (self, sizes),
            Err(cause) => return self.fail(cause),
        };
        for (axis, sides) in (0..self.rank()).rev().zip(each()) {
            let [before, after] = sides.map(|count| count.min(0).unsigned_abs() as usize);
            let cut = before.saturating_add(after);
            let Some(total) = sizes[axis].checked_sub(cut) else {
                return self.fail(format!(
                    "{sides:?} cuts more than axis {axis} of the shape {} has",
                    self.shape()
                ));
            };
            kept = kept.narrow(axis, before, self.size(axis).saturating_sub(cut));
            sizes[axis] = total;
        }
        let (ty, fill) = (self.ty(), fill.into().to(self.ty()));
        let kind = if fill.float() == 0.0 { Kind::Move } else { Kind::Other };
        match fill.narrowed(ty) {
            _ if kept.shape() == sizes => kept,
            _ if kept.numel() == 0 => self.builder.full(ty, &sizes, fill),
            Err(reason) => self.fail(reason),
            Ok(narrowed) => {
                let folded = self.builder.fold((ty, &sizes), &[kept], |x, mut at| {
                    at.iter_mut()
                        .rev()
                        .zip(padding.chunks(2))
                        .for_each(|(at, pair)| *at = at.wrapping_sub(pair[0]));
                    if at.iter().zip(x[0].shape.iter()).all(|(at, size)| at < size) {
                        x[0].get(&at)
                    } else {
                        fill
                    }
                });
                folded.unwrap_or_else(|| {
                    kept.then(kind, &sizes, move |x| x.pad(&padding, narrowed.float()))
                })
            }
        }
    }
}
