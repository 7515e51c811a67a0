//! The free ranges of one buffer.

use std::ops::Range;

#[derive(Clone)]
pub(super) struct FreeRanges {
    /// Sorted, and never touching each other.
    ranges: Vec<Range<u64>>,
    size: u64,
    /// Every range starts at a multiple of this.
    alignment: u64,
}

impl FreeRanges {
    pub(super) fn new(size: u64, alignment: u64) -> Self {
        Self { ranges: std::iter::once(0..size).collect(), size, alignment }
    }

    /// Where the next range can start, after one that ends at `end`.
    fn next_start(&self, end: u64) -> u64 {
        end.next_multiple_of(self.alignment).min(self.size)
    }

    /// Takes the lowest range that fits, and gives its offset.
    pub(super) fn take(&mut self, bytes: u64) -> Option<u64> {
        let at = self.ranges.iter().position(|free| free.end - free.start >= bytes)?;
        let offset = self.ranges[at].start;
        self.ranges[at].start = self.next_start(offset + bytes);
        if self.ranges[at].is_empty() {
            self.ranges.remove(at);
        }
        Some(offset)
    }

    pub(super) fn give(&mut self, mut range: Range<u64>) {
        range.end = self.next_start(range.end);
        let at = self.ranges.partition_point(|free| free.start < range.start);
        if self.ranges.get(at).is_some_and(|next| next.start == range.end) {
            range.end = self.ranges.remove(at).end;
        }
        match at.checked_sub(1).map(|before| &mut self.ranges[before]) {
            Some(before) if before.end == range.start => before.end = range.end,
            _ => self.ranges.insert(at, range),
        }
    }

    /// The size of the largest range.
    pub(super) fn largest(&self) -> u64 {
        self.ranges.iter().map(|free| free.end - free.start).max().unwrap_or(0)
    }
}
