//! The gradient of every kind of view, from its layout alone.
//!
//! A view that has a gradient never shows an element twice, except along an axis of stride 0.

use std::cmp::Reverse;

use smallvec::SmallVec;

use crate::tensor::Temp;
use torch_plan::Layout;

/// The gradient of one view.
struct Share<'s> {
    layout: Layout,
    grad: Temp<'s>,
}

/// The gradients of one value's views, which have yet to be added up.
#[derive(Default)]
pub(super) struct Shares<'s> {
    /// Few values have more uses than this holds without the heap.
    shares: SmallVec<[Share<'s>; 3]>,
    elements: usize,
}

impl<'s> Shares<'s> {
    /// Adds the gradient of the view `layout` of `whole`. Shares hold memory until they are added up,
    /// so that is done whenever they have grown to several times the size of `whole`.
    pub(super) fn add(&mut self, layout: Layout, grad: Temp<'s>, whole: Temp<'s>) {
        if grad.numel() == 0 {
            return;
        }
        if self.elements > 2 * whole.numel() {
            let sum = std::mem::take(self).total(whole);
            self.add(Layout::contiguous(whole.shape()), sum, whole);
        }
        let share = Share { layout, grad }.in_memory_order();
        self.elements += share.grad.numel();
        self.shares.push(share);
    }

    /// The gradient of `whole`.
    pub(super) fn total(self, whole: Temp<'s>) -> Temp<'s> {
        let (shape, numel) = (whole.shape(), whole.numel() as u32);
        let (full, mut partial): (SmallVec<[_; 3]>, SmallVec<[_; 3]>) =
            self.shares.into_iter().partition(|share| share.layout.covers(numel));
        let sum = full.iter().map(|share| share.grad.reshape(shape)).reduce(|sum, term| sum + term);

        partial.sort_by_key(|share| share.layout.offset);
        partial.dedup_by(|next, kept| {
            let is_same_view = next.layout == kept.layout;
            if is_same_view {
                kept.grad += next.grad;
            }
            is_same_view
        });
        let pieces = partial.iter().map(|share| (share.layout, share.grad));
        if are_a_split(&partial, numel) {
            let joined = whole.scope().assemble(whole.dtype(), shape, pieces);
            return sum.map_or(joined, |sum| sum + joined);
        }
        // Each piece is added in place, so it costs its own size and not that of the whole. A write passes all of
        // its gradient to the old sum, so the part that is read back must not pass any.
        let sum = pieces.fold(sum, |sum, (region, grad)| {
            Some(match sum.map(Temp::contiguous) {
                Some(sum) => sum.written(region, sum.detach().relayout(region) + grad),
                None => whole.zeros_like().written(region, grad),
            })
        });
        sum.unwrap_or_else(|| whole.zeros_like())
    }
}

impl Share<'_> {
    /// The same share with repeats added up, and with its axes running as memory does.
    fn in_memory_order(self) -> Self {
        let Self { mut layout, mut grad } = self;
        let axes = 0..layout.shape.len();
        let repeated: SmallVec<[usize; 8]> = axes
            .clone()
            .filter(|&axis| layout.strides[axis] == 0 && layout.shape[axis] > 1)
            .collect();
        grad = grad.sum_dim(&repeated[..], true);
        layout.shape = grad.shape();
        for axis in axes.clone() {
            if layout.strides[axis].cast_signed() < 0 {
                (layout, grad) = (layout.flip(axis), grad.flip(axis));
            }
        }
        let mut order: SmallVec<[usize; 8]> = axes.collect();
        order.sort_by_key(|&axis| Reverse(layout.strides[axis]));
        Self { layout: layout.permute(&order), grad: grad.permute(&order[..]) }
    }
}

/// Whether the views, in order of offset, are the pieces of one `split`: then they need no zeros.
fn are_a_split(shares: &[Share], numel: u32) -> bool {
    let mut end = 0;
    let mut rows = None;
    for share in shares {
        let (outer, len) = match share.layout.merged().axes().collect::<SmallVec<[_; 8]>>()[..] {
            [(len, 1)] | [(len @ 1, 0)] => ((1, numel), len),
            [outer] => (outer, 1),
            [outer, (len, 1)] => (outer, len),
            _ => return false,
        };
        if share.layout.offset != end || *rows.get_or_insert(outer) != outer {
            return false;
        }
        end += len;
    }
    rows.is_some_and(|(count, pitch)| {
        end == pitch && u64::from(count) * u64::from(pitch) == u64::from(numel)
    })
}
