//! Ops that add positions at the edges.

use smallvec::SmallVec;
use torch_macros::tensor_ops;
use torch_plan::prims::{Pad, PadMode};

use super::fitted;
use crate::shape::{MAX_RANK, shapes};
use crate::tensor::{Number, Temp};

#[tensor_ops]
impl<'s> Temp<'s> {
    /// Adds `value` around the last dimensions. `padding` has the counts before and after the last,
    /// then those of the one before it, and so on.
    pub fn pad(self, padding: &[usize], value: impl Number) -> Self {
        let value = value.scalar();
        let filling = self.scope().constant(value, self.dtype(), [0; 0].into());
        let mode = if value.bits(self.dtype()) == 0 { PadMode::Zeros } else { PadMode::Number };
        self.padded(padding, mode, Some(filling))
    }

    /// Like [`pad`](Self::pad), repeating the edge.
    pub fn pad_replicate(self, padding: &[usize]) -> Self {
        self.padded(padding, PadMode::Replicate, None)
    }

    /// Like [`pad`](Self::pad), mirroring what lies inside the edge.
    pub fn pad_reflect(self, padding: &[usize]) -> Self {
        self.padded(padding, PadMode::Reflect, None)
    }

    /// Like [`pad`](Self::pad), wrapping around.
    pub fn pad_circular(self, padding: &[usize]) -> Self {
        self.padded(padding, PadMode::Circular, None)
    }

    fn padded(self, padding: &[usize], mode: PadMode, filling: Option<Self>) -> Self {
        let (mut shape, mut padded) = (self.shape(), self);
        let whole = fitted(shapes::pad(&shape, padding, mode));
        let sides: SmallVec<[_; MAX_RANK]> =
            (0..shape.len()).rev().zip(padding.chunks(2)).collect();
        for sides in sides.chunks(Pad::MAX_AXES) {
            let mut pad = Pad { mode, last: sides[0].0 as u8, counts: Default::default() };
            for (counts, &(axis, pair)) in pad.counts.iter_mut().zip(sides) {
                shape[axis] = whole[axis];
                // With counts past 32 bits, the result is empty or too large.
                *counts = [pair[0] as u32, pair[1] as u32];
            }
            padded = match filling {
                _ if shape == padded.shape() => padded,
                Some(filling) if padded.numel() == 0 => filling.expand(shape).beside_empty(padded),
                Some(filling) => self.scope().record(pad, self.dtype(), shape, &[padded, filling]),
                None => self.scope().record(pad, self.dtype(), shape, &[padded]),
            };
        }
        padded
    }

    /// From the gradient of the result of `pad`, that of what it padded. Each edge's goes back to where it came from.
    pub(crate) fn padding_gradient(self, pad: Pad) -> Self {
        let has_sources = !matches!(pad.mode, PadMode::Zeros | PadMode::Number);
        let mut grad = if has_sources { self.widened() } else { self };
        for (axis, [before, after]) in pad.sides() {
            let size = grad.size(axis) - before - after;
            let (whole, edges) = (grad, [(0, before), (before + size, after)]);
            grad = whole.narrow(axis, before, size);
            for (side, (start, count)) in
                edges.into_iter().enumerate().filter(|(_, edge)| edge.1 > 0)
            {
                let edge = whole.narrow(axis, start, count);
                // What the edge shows, and how far that lies from the same end.
                let (shown, inset) = match pad.mode {
                    PadMode::Zeros | PadMode::Number => continue,
                    PadMode::Replicate => (edge.sum_dim(axis, true), 0),
                    PadMode::Reflect => (edge.flip(axis), 1),
                    PadMode::Circular => (edge, size - count),
                };
                let mut padding = [0; 2 * MAX_RANK];
                let own = 2 * (self.dim() - 1 - axis);
                (padding[own + side], padding[own + 1 - side]) =
                    (inset, size - inset - shown.size(axis));
                grad += shown.pad(&padding[..own + 2], 0);
            }
        }
        grad.to_dtype(self.dtype())
    }
}
