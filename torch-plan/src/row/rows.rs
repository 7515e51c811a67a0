//! Where the rows of a batch lie in a value, whatever shape it has been given.
//!
//! A value whose rows have the *pitch* `p` is `[outer, rows, p]` in its own order. One row is its `outer * p` elements.
//!
//! ```text
//! x            [rows, 6]        pitch 6
//! x.t()        [6, rows]        pitch 1
//! x.reshape    [rows * 3, 2]    pitch 6
//! x.flip(0)    [rows, 6]        none: its rows are not those of x
//! ```

use crate::Layout;

/// The number of rows in the batch. With one row, every pitch is taken to be 1.
#[derive(Clone, Copy)]
pub(super) struct Rows(pub(super) usize);

impl Rows {
    /// The pitch of a view of a value whose own is `pitch`, if the view goes through all its rows in order.
    pub(super) fn pitch_of_view(self, view: &Layout, pitch: usize) -> Option<usize> {
        if self.0 == 1 {
            return Some(1);
        }
        let mut below = 1;
        for (size, stride) in view.merged().axes().rev() {
            let (size, stride) = (size as usize, stride as usize);
            if pitch.is_multiple_of(stride) && size.is_multiple_of(pitch / stride * self.0) {
                return Some(below * (pitch / stride));
            }
            below *= size;
        }
        None
    }

    /// For a view of this `pitch`, the distance between its rows in memory, and the addresses of its first row.
    pub(super) fn first_row(self, view: &Layout, pitch: usize) -> Option<(u32, Vec<u32>)> {
        let (mut addresses, mut row_stride) = (vec![view.offset], (self.0 == 1).then_some(0));
        for (size, stride) in view.merged().axes().rev() {
            let (size, below) = (size as usize, addresses.len());
            let inner = pitch / below;
            let has_the_rows = row_stride.is_none()
                && pitch.is_multiple_of(below)
                && size.is_multiple_of(inner * self.0);
            let positions: Vec<_> = if has_the_rows {
                row_stride = Some(stride.wrapping_mul(inner as u32));
                (0..size).step_by(inner * self.0).flat_map(|at| at..at + inner).collect()
            } else if row_stride.is_none() && below * size > pitch {
                return None;
            } else {
                (0..size).collect()
            };
            let moved = |at: usize| {
                addresses.iter().map(move |it| it.wrapping_add(stride.wrapping_mul(at as u32)))
            };
            addresses = positions.into_iter().flat_map(moved).collect();
        }
        Some((row_stride?, addresses))
    }

    /// The position of `address` within the first row of a value of this `pitch`. `None` if it is in another row.
    pub(super) fn position(self, address: u32, pitch: usize) -> Option<usize> {
        let (line, within) = (address as usize / pitch, address as usize % pitch);
        line.is_multiple_of(self.0).then_some(line / self.0 * pitch + within)
    }

    /// The pitch once an axis whose positions are `step` apart has gone `from` one size `to` another. `None` if that axis
    /// runs across the rows.
    pub(super) fn resized(
        self,
        pitch: usize,
        step: usize,
        from: usize,
        to: usize,
    ) -> Option<usize> {
        if step.is_multiple_of(pitch * self.0) {
            return Some(pitch);
        }
        pitch.is_multiple_of(step * from).then(|| pitch / from * to)
    }

    /// How far apart the positions of such an axis are within one row.
    pub(super) fn step_in_a_row(self, pitch: usize, step: usize) -> usize {
        if step.is_multiple_of(pitch * self.0) { step / self.0 } else { step }
    }
}
