//! Chooses a product's tile, and the parts that `k` is split into, by an estimate of the time.

use std::fmt;

use torch_shaders::{MatmulParams, Tile, Unit};

use crate::plan::Target;

/// The cores that the estimate assumes: those of a large GPU. No API gives the real number.
pub(super) const CORES: u32 = 132;

/// Up to this many multiplications, a dispatch is mostly latency. Such work always gets the last
/// tile, and is split if its sums are long, so that a varying batch compiles nothing.
const SMALL_WORK: u64 = 1 << 26;
const LONG_SUM: u32 = 1024;

/// Each tile in use takes its time to compile, so a rare one must promise to save this share of
/// the time, or this many nanoseconds.
const RARE_SAVING: (f32, f32) = (0.25, 35_000.0);

const PARTS: [u32; 12] = [1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64];
const MAX_SCRATCH_BYTES: u64 = 4 << 20;

const fn threads(units: [u32; 2], blocks: [u32; 2], slices: u32, depth: u32) -> Tile {
    Tile { unit: Unit::Thread(slices), units, blocks, depth }
}

const fn subgroups(units: [u32; 2], blocks: [u32; 2], depth: u32) -> Tile {
    Tile { unit: Unit::Subgroup, units, blocks, depth }
}

/// What a tile takes on one core, in nanoseconds. The figures are fitted to timings of many shapes.
#[derive(Clone, Copy)]
struct Cost {
    /// The core's own time for one step of `k`.
    work: f32,
    /// The wait in each step, and that in starting and storing a tile.
    latency: [f32; 2],
    /// The workgroups that a core holds at once, and whose waits overlap.
    resident: u32,
    is_rare: bool,
}

const fn usual(work: f32, step: f32, ends: f32, resident: u32) -> Cost {
    Cost { work, latency: [step, ends], resident, is_rare: false }
}

const fn rare(work: f32, step: f32, ends: f32, resident: u32) -> Cost {
    Cost { is_rare: true, ..usual(work, step, ends, resident) }
}

/// Each kind from large to small.
const TILES: &[(Tile, Cost)] = &[
    (threads([8, 16], [4, 2], 1, 16), rare(58.5, 138.0, 18900.0, 2)),
    (threads([8, 16], [2, 2], 1, 16), rare(39.4, 72.8, 8600.0, 3)),
    (threads([8, 8], [2, 2], 2, 32), rare(14.1, 38.7, 10300.0, 2)),
    (threads([8, 16], [2, 1], 2, 32), usual(28.2, 23.2, 5400.0, 8)),
    (threads([8, 16], [2, 1], 1, 16), rare(23.1, 53.7, 4800.0, 4)),
    (threads([8, 8], [1, 2], 2, 32), rare(9.5, 29.3, 5000.0, 3)),
    (threads([8, 8], [1, 1], 4, 64), rare(4.5, 15.8, 2400.0, 2)),
    (threads([8, 8], [1, 1], 2, 32), usual(6.7, 21.5, 3400.0, 5)),
    (subgroups([2, 4], [4, 4], 32), rare(31.0, 15.9, 10200.0, 4)),
    (subgroups([2, 2], [4, 4], 32), rare(20.7, 26.0, 7900.0, 8)),
    (subgroups([2, 4], [4, 2], 64), usual(16.3, 9.3, 10400.0, 3)),
    (subgroups([2, 4], [2, 2], 64), usual(15.0, 10.2, 6500.0, 8)),
    (subgroups([4, 2], [1, 2], 128), rare(8.8, 7.6, 6200.0, 2)),
    (subgroups([2, 2], [2, 2], 64), rare(6.8, 14.0, 7100.0, 8)),
    (subgroups([2, 2], [1, 1], 64), usual(2.8, 10.2, 4500.0, 6)),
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
        let usable = TILES.iter().filter(|(tile, _)| {
            (tile.unit == Unit::Subgroup) == cooperative
                && tile.workgroup_bytes() <= target.workgroup_bytes
        });
        let steady = usable.clone().next_back().filter(|_| is_small(sizes)).map(|(tile, _)| *tile);
        let room = MAX_SCRATCH_BYTES.min(target.page_bytes.into());
        let mut all = Vec::new();
        for &(tile, cost) in usable {
            for tiling in PARTS.map(|parts| Self { tile, parts }) {
                let is_split = tiling.parts > 1;
                let has_empty_part = sizes.k.div_ceil(tiling.part_k(sizes)) < tiling.parts;
                if !is_split || (tiling.scratch_bytes(sizes) <= room && !has_empty_part) {
                    let is_steady = Some(tile) == steady && is_split == (sizes.k >= LONG_SUM);
                    all.push((!is_steady, tiling.nanoseconds(sizes, cost), tiling));
                }
            }
        }
        all.sort_by(|a, b| a.0.cmp(&b.0).then(a.1.total_cmp(&b.1)));
        all.into_iter().map(|(.., tiling)| tiling).collect()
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

    fn nanoseconds(self, sizes: MatmulParams, cost: Cost) -> f32 {
        const DISPATCH: f32 = 2500.0;
        const BYTES_A_NANOSECOND: f32 = 1500.0;
        let (on_a_core, steps) =
            (self.workgroups(sizes).div_ceil(CORES), self.part_k(sizes) as f32);
        let waiting =
            on_a_core.div_ceil(cost.resident) as f32 * (steps * cost.latency[0] + cost.latency[1]);
        let working = on_a_core as f32 * steps * cost.work;
        let adding_up = if self.parts > 1 { DISPATCH } else { 0.0 }
            + self.scratch_bytes(sizes) as f32 / BYTES_A_NANOSECOND;
        let time = waiting.hypot(working) + adding_up;
        time + if cost.is_rare { (RARE_SAVING.0 * time).min(RARE_SAVING.1) } else { 0.0 }
    }
}

impl fmt::Display for Tiling {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}-parts{}", self.tile, self.parts)
    }
}

pub(super) fn is_small(MatmulParams { batch, m, n, k }: MatmulParams) -> bool {
    u64::from(batch * m * n) * u64::from(k) <= SMALL_WORK
}
