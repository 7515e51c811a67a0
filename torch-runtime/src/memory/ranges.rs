//! The free ranges of one buffer.

use std::ops::Range;

/// Sorted, and never touching each other.
pub(super) struct FreeRanges(Vec<Range<u64>>);

impl FreeRanges {
    pub(super) fn new(size: u64) -> Self {
        Self(std::iter::once(0..size).collect())
    }

    /// Takes the lowest range that fits, and gives its offset.
    pub(super) fn take(&mut self, bytes: u64) -> Option<u64> {
        let at = self.0.iter().position(|free| free.end - free.start >= bytes)?;
        let offset = self.0[at].start;
        self.0[at].start += bytes;
        if self.0[at].is_empty() {
            self.0.remove(at);
        }
        Some(offset)
    }

    pub(super) fn give(&mut self, mut range: Range<u64>) {
        let at = self.0.partition_point(|free| free.start < range.start);
        if self.0.get(at).is_some_and(|next| next.start == range.end) {
            range.end = self.0.remove(at).end;
        }
        match at.checked_sub(1).map(|before| &mut self.0[before]) {
            Some(before) if before.end == range.start => before.end = range.end,
            _ => self.0.insert(at, range),
        }
    }

    /// The size of the largest range.
    pub(super) fn largest(&self) -> u64 {
        self.0.iter().map(|free| free.end - free.start).max().unwrap_or(0)
    }
}
