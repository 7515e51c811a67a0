//! The gradient of every kind of view, from its layout alone.
//!
//! A view that has a gradient never shows an element twice, except along an axis of stride 0.

use std::cmp::Reverse;

use smallvec::SmallVec;

use crate::tensor::Temp;
use torch_plan::Layout;

/// The gradient of one view.
pub(super) struct Share<'s> {
    pub(super) layout: Layout,
    pub(super) grad: Temp<'s>,
}

/// Few values have more uses than this holds without the heap.
pub(super) type Shares<'s> = SmallVec<[Share<'s>; 3]>;

/// The gradient of `whole`, from those of its views.
pub(super) fn total<'s>(shares: Shares<'s>, whole: Temp<'s>) -> Temp<'s> {
    let (shape, numel) = (whole.shape(), whole.numel() as u32);
    let shares =
        shares.into_iter().filter(|share| share.grad.numel() > 0).map(Share::in_memory_order);
    let (full, mut partial): (Shares, Shares) =
        shares.partition(|share| share.layout.covers(numel));
    let mut terms: SmallVec<[Temp; 4]> =
        full.iter().map(|share| share.grad.reshape(shape)).collect();

    partial.sort_by_key(|share| share.layout.offset);
    let pieces = partial.iter().map(|share| (share.layout, share.grad));
    if are_a_split(&partial, numel) {
        terms.push(whole.scope().assemble(whole.dtype(), shape, pieces));
    } else {
        terms.extend(pieces.map(|(region, grad)| whole.zeros_like().written(region, grad)));
    }
    terms.into_iter().reduce(|sum, term| sum + term).unwrap_or_else(|| whole.zeros_like())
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
