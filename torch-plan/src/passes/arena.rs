//! Lays out an arena: offsets for sized live ranges, so that only values never alive together share bytes. This pass
//! knows no graph and no device.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

/// Placing by size compares each lease with all that overlap it in time. Past this many comparisons
/// for each lease, the arena is laid out in one sweep, which may leave larger gaps.
const MOST_OVERLAPS: u64 = 256;

/// Memory that is needed from one step to another, both included.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Lease {
    /// The size. A lease of 0 bytes needs no memory.
    pub bytes: u64,
    pub first: u32,
    pub last: u32,
}

/// Where a lease lies.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Spot {
    pub buffer: u32,
    pub offset: u64,
}

/// Leases and their spots. An arena is one buffer unless that would pass the device's limit.
#[derive(Debug)]
pub struct ArenaLayout {
    pub leases: Vec<Lease>,
    pub spots: Vec<Spot>,
    pub buffer_bytes: Vec<u64>,
}

impl ArenaLayout {
    pub(crate) fn new(leases: Vec<Lease>, buffer_limit: u64) -> Self {
        let needed = leases.iter().filter(|lease| lease.bytes > 0);
        let steps: u64 = needed.clone().map(|lease| u64::from(lease.last - lease.first)).sum();
        match steps <= MOST_OVERLAPS * needed.count() as u64 {
            true => Self::by_size(leases, buffer_limit),
            false => Self::by_time(leases, buffer_limit),
        }
    }

    /// Goes through the steps as an allocator would, and gives each lease the smallest gap that fits.
    fn by_time(leases: Vec<Lease>, buffer_limit: u64) -> Self {
        let mut starts: Vec<usize> = (0..leases.len()).filter(|&at| leases[at].bytes > 0).collect();
        let mut ends = starts.clone();
        starts.sort_by_key(|&at| (leases[at].first, Reverse(leases[at].bytes)));
        ends.sort_by_key(|&at| leases[at].last);
        let (mut spots, mut buffer_bytes) = (vec![Spot::default(); leases.len()], Vec::new());
        let (mut gaps, mut ends) = (Gaps::default(), ends.into_iter().peekable());
        for at in starts {
            let Lease { bytes, first, .. } = leases[at];
            while let Some(ended) = ends.next_if(|&other| leases[other].last < first) {
                gaps.add(spots[ended], leases[ended].bytes);
            }
            spots[at] = gaps.take(bytes).unwrap_or_else(|| {
                let spot = Spot { buffer: buffer_bytes.len() as u32, offset: 0 };
                buffer_bytes.push(0);
                gaps.add(Spot { offset: bytes, ..spot }, buffer_limit.saturating_sub(bytes));
                spot
            });
            let size = &mut buffer_bytes[spots[at].buffer as usize];
            *size = (*size).max(spots[at].offset + bytes);
        }
        Self { leases, spots, buffer_bytes }
    }

    /// Places the largest lease first, each in the lowest gap between the leases that it overlaps in time.
    fn by_size(leases: Vec<Lease>, buffer_limit: u64) -> Self {
        let steps = leases.iter().map(|lease| lease.last as usize + 1).max().unwrap_or(0);
        // The leases that overlap a lease are alive at its first step, or start during it.
        let mut alive: Vec<Vec<usize>> = vec![Vec::new(); steps];
        let mut starting = alive.clone();
        let mut spots = vec![Spot::default(); leases.len()];
        let mut buffer_bytes: Vec<u64> = Vec::new();

        let mut order: Vec<usize> = (0..leases.len()).filter(|&at| leases[at].bytes > 0).collect();
        order.sort_by_key(|&at| (Reverse(leases[at].bytes), leases[at].first));
        for at in order {
            let Lease { bytes, first, last } = leases[at];
            let (first, last) = (first as usize, last as usize);
            let others = alive[first].iter().chain(starting[first + 1..=last].iter().flatten());
            let mut taken: Vec<_> =
                others.map(|&other| (spots[other], leases[other].bytes)).collect();
            taken.sort_unstable();
            let spot = lowest_gap(&taken, bytes, buffer_limit);

            spots[at] = spot;
            buffer_bytes.resize(buffer_bytes.len().max(spot.buffer as usize + 1), 0);
            let size = &mut buffer_bytes[spot.buffer as usize];
            *size = (*size).max(spot.offset + bytes);
            starting[first].push(at);
            alive[first..=last].iter_mut().for_each(|step| step.push(at));
        }
        Self { leases, spots, buffer_bytes }
    }

    pub fn bytes(&self) -> u64 {
        self.buffer_bytes.iter().sum()
    }
}

/// The free ranges of an arena's buffers, by place and by size.
#[derive(Default)]
struct Gaps {
    sizes: BTreeMap<Spot, u64>,
    by_size: BTreeSet<(u64, Spot)>,
}

impl Gaps {
    fn remove(&mut self, spot: Spot) -> Option<u64> {
        self.sizes.remove(&spot).inspect(|&bytes| _ = self.by_size.remove(&(bytes, spot)))
    }

    /// Adds a range, and joins it with its neighbours.
    fn add(&mut self, mut spot: Spot, mut bytes: u64) {
        bytes += self.remove(Spot { offset: spot.offset + bytes, ..spot }).unwrap_or(0);
        if let Some((&before, &size)) = self.sizes.range(..spot).next_back()
            && (Spot { offset: before.offset + size, ..before }) == spot
        {
            self.remove(before);
            (spot, bytes) = (before, bytes + size);
        }
        if bytes > 0 {
            self.sizes.insert(spot, bytes);
            self.by_size.insert((bytes, spot));
        }
    }

    fn take(&mut self, bytes: u64) -> Option<Spot> {
        let &(size, spot) = self.by_size.range((bytes, Spot::default())..).next()?;
        self.remove(spot);
        self.add(Spot { offset: spot.offset + bytes, ..spot }, size - bytes);
        Some(spot)
    }
}

fn lowest_gap(taken: &[(Spot, u64)], bytes: u64, buffer_limit: u64) -> Spot {
    let mut spot = Spot::default();
    for &(other, other_bytes) in taken {
        if other.buffer > spot.buffer
            || (other.buffer == spot.buffer && other.offset >= spot.offset + bytes)
        {
            break;
        }
        if other.buffer == spot.buffer {
            spot.offset = spot.offset.max(other.offset + other_bytes);
            if spot.offset + bytes > buffer_limit {
                spot = Spot { buffer: spot.buffer + 1, offset: 0 };
            }
        }
    }
    spot
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn a_chain_needs_two_values() {
        let leases = (0..50).map(|step| Lease { bytes: 100, first: step, last: step + 1 });
        for lay_out in [ArenaLayout::by_size, ArenaLayout::by_time] {
            assert_eq!(lay_out(leases.clone().collect(), u64::MAX).bytes(), 200);
        }
    }

    proptest! {
        #![proptest_config(crate::seeded(256))]

        #[test]
        fn values_alive_together_never_share_bytes(
            raw in prop::collection::vec((1u64..100, 0u32..20, 0u32..8), 1..40),
            limit in 100u64..600,
            by_size: bool,
        ) {
            let leases = raw.iter().map(|&(bytes, first, len)| Lease { bytes, first, last: first + len });
            let lay_out = if by_size { ArenaLayout::by_size } else { ArenaLayout::by_time };
            let ArenaLayout { leases, spots, buffer_bytes } = lay_out(leases.collect(), limit);
            prop_assert!(buffer_bytes.iter().all(|&bytes| bytes <= limit));
            for (at, (a, here)) in leases.iter().zip(&spots).enumerate() {
                prop_assert!(here.offset + a.bytes <= buffer_bytes[here.buffer as usize]);
                for (b, there) in leases.iter().zip(&spots).take(at) {
                    let in_time = a.first <= b.last && b.first <= a.last;
                    let in_space = here.offset < there.offset + b.bytes && there.offset < here.offset + a.bytes;
                    prop_assert!(!(in_time && in_space && here.buffer == there.buffer));
                }
            }
        }
    }
}
