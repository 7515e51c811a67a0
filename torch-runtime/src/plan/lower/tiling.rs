//! Chooses a product's tile, and the parts that `k` is split into, by an estimate of the time.

use std::fmt;

use torch_shaders::{MatmulParams, Tile, Unit};

use crate::plan::Target;

/// The cores that the estimate assumes: those of a large GPU. No API gives the real number.
pub(super) const CORES: u32 = 132;

/// Up to this many multiplications, with short sums, a dispatch is mostly latency. Such work always
/// gets the last tile that fits, so that a varying batch compiles nothing.
const SMALL_WORK: u64 = 1 << 26;
const SHORT_SUM: u32 = 2048;

const MAX_PARTS: u32 = 64;
const MAX_SCRATCH_BYTES: u64 = 4 << 20;

const fn threads(units: [u32; 2], blocks: [u32; 2], slices: u32, depth: u32) -> Tile {
    Tile { unit: Unit::Thread(slices), units, blocks, depth }
}

const fn subgroups(units: [u32; 2], blocks: [u32; 2], depth: u32) -> Tile {
    Tile { unit: Unit::Subgroup, units, blocks, depth }
}

/// Each tile, from large to small, with the nanoseconds that a busy core takes for one step of `k`,
/// and those that it takes if it has only one workgroup to hide latency with.
const TILES: &[(Tile, f32, f32)] = &[
    (threads([8, 16], [4, 2], 1, 16), 93.0, 140.0),
    (threads([16, 16], [2, 2], 1, 32), 96.0, 102.0),
    (threads([8, 16], [2, 2], 1, 16), 48.0, 80.0),
    (threads([8, 16], [2, 2], 2, 32), 49.0, 49.0),
    (threads([8, 8], [2, 2], 1, 16), 26.0, 60.0),
    (threads([8, 8], [2, 2], 2, 32), 25.5, 34.0),
    (threads([8, 8], [2, 2], 4, 64), 26.0, 26.0),
    (threads([4, 8], [2, 2], 4, 32), 15.0, 18.0),
    (threads([8, 8], [1, 1], 2, 32), 9.5, 18.0),
    (threads([8, 8], [1, 1], 4, 64), 9.0, 11.0),
    (subgroups([4, 2], [4, 4], 32), 29.3, 29.3),
    (subgroups([2, 4], [4, 2], 64), 15.5, 15.5),
    (subgroups([2, 4], [2, 2], 64), 12.0, 12.0),
    (subgroups([2, 2], [2, 2], 64), 7.5, 7.5),
    (subgroups([2, 2], [1, 1], 64), 3.1, 6.0),
];

/// One way to run a product.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Tiling {
    pub(super) tile: Tile,
    pub(super) parts: u32,
}

impl Tiling {
    /// The ways to run a product, from the quickest by estimate. `cooperative` says that matrix
    /// units can take it.
    pub(super) fn ranked(sizes: MatmulParams, cooperative: bool, target: &Target) -> Vec<Self> {
        let usable = |cooperative: bool| {
            TILES.iter().filter(move |(tile, ..)| {
                (tile.unit == Unit::Subgroup) == cooperative
                    && tile.workgroup_bytes() <= target.workgroup_bytes
            })
        };
        let room = MAX_SCRATCH_BYTES.min(target.page_bytes.into());
        let mut all = Vec::new();
        for &(tile, busy, alone) in usable(cooperative) {
            let splits =
                [1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, MAX_PARTS].map(|parts| Self { tile, parts });
            let sensible = splits.into_iter().filter(|tiling| {
                tiling.parts == 1
                    || (tiling.scratch_bytes(sizes) <= room
                        && sizes.k.div_ceil(tiling.part_k(sizes)) == tiling.parts)
            });
            all.extend(sensible.map(|tiling| (tiling.nanoseconds(sizes, busy, alone), tiling)));
        }
        if is_small(sizes) {
            let steady = usable(cooperative).next_back().map(|&(tile, ..)| Self { tile, parts: 1 });
            all.iter_mut()
                .filter(|(_, tiling)| Some(*tiling) == steady)
                .for_each(|(time, _)| *time = 0.0);
        }
        all.sort_by(|a, b| a.0.total_cmp(&b.0));
        all.into_iter().map(|(_, tiling)| tiling).collect()
    }

    pub(super) fn part_k(self, sizes: MatmulParams) -> u32 {
        sizes.k.div_ceil(self.parts).next_multiple_of(self.tile.depth)
    }

    pub(super) fn workgroups(self, sizes: MatmulParams) -> u32 {
        let [rows, cols] = self.tile.size();
        self.parts * sizes.batch * sizes.m.div_ceil(rows) * sizes.n.div_ceil(cols)
    }

    /// The memory for the sums of each part.
    pub(super) fn scratch_bytes(self, MatmulParams { batch, m, n, .. }: MatmulParams) -> u64 {
        if self.parts == 1 { 0 } else { 4 * u64::from(self.parts) * u64::from(batch * m * n) }
    }

    fn nanoseconds(self, sizes: MatmulParams, busy: f32, alone: f32) -> f32 {
        // Starting a tile and storing it cost about as much as this many steps.
        const EDGE_STEPS: f32 = 64.0;
        const DISPATCH: f32 = 3500.0;
        const BYTES_A_NANOSECOND: f32 = 1500.0;
        let rounds = self.workgroups(sizes).div_ceil(CORES) as f32;
        let second = if self.parts > 1 { DISPATCH } else { 0.0 };
        (self.part_k(sizes) as f32 + EDGE_STEPS) * (rounds * busy).max(alone)
            + second
            + self.scratch_bytes(sizes) as f32 / BYTES_A_NANOSECOND
    }
}

impl fmt::Display for Tiling {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}-parts{}", self.tile, self.parts)
    }
}

pub(super) fn is_small(MatmulParams { batch, m, n, k }: MatmulParams) -> bool {
    u64::from(batch * m * n) * u64::from(k) <= SMALL_WORK && k < SHORT_SUM
}
