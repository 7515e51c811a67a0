//! Lays out an arena: offsets for sized live ranges, so that only values never alive together
//! share bytes. It knows no graph and no device.

use std::cmp::Reverse;

/// Memory that is needed from one step to another, both included.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Lease {
    /// With 0, nothing is needed.
    pub(crate) bytes: u64,
    pub(crate) first: u32,
    pub(crate) last: u32,
}

/// Where a lease lies.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Spot {
    pub(crate) buffer: u32,
    pub(crate) offset: u64,
}

/// Leases and their spots. An arena is one buffer unless that would pass the device's limit.
#[derive(Debug)]
pub(crate) struct ArenaLayout {
    pub(crate) leases: Vec<Lease>,
    pub(crate) spots: Vec<Spot>,
    pub(crate) buffer_bytes: Vec<u64>,
}

impl ArenaLayout {
    /// Places the largest first, each in the lowest gap among those that it overlaps in time.
    pub(crate) fn new(leases: Vec<Lease>, buffer_limit: u64) -> Self {
        let steps = leases.iter().map(|lease| lease.last as usize + 1).max().unwrap_or(0);
        // Those that overlap a lease are alive at its first step, or start during it.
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

    pub(crate) fn bytes(&self) -> u64 {
        self.buffer_bytes.iter().sum()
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
        assert_eq!(ArenaLayout::new(leases.collect(), u64::MAX).bytes(), 200);
    }

    proptest! {
        #![proptest_config(crate::seeded(256))]

        #[test]
        fn values_alive_together_never_share_bytes(
            raw in prop::collection::vec((1u64..100, 0u32..20, 0u32..8), 1..40),
            limit in 100u64..600,
        ) {
            let leases = raw.iter().map(|&(bytes, first, len)| Lease { bytes, first, last: first + len });
            let ArenaLayout { leases, spots, buffer_bytes } = ArenaLayout::new(leases.collect(), limit);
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
