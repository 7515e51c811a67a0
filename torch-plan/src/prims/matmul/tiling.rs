//! Chooses a product's tile, and the parts that `k` is split into (split-K), by an estimate of the time.

use std::fmt;

use torch_shaders::{MatmulParams, Tile, Unit};

use super::Elements;
use crate::{FastPath, Target};

/// Up to this many multiplications, a dispatch is mostly latency. Such work gets the smallest tile
/// whose depth its sums fill, and is split if they are long, so that a varying batch needs few kernels.
const SMALL_WORK: u64 = 1 << 26;
const LONG_SUM: u32 = 1024;

/// Each tile in use takes its time to compile, so a rare tile must promise to save this share of the time, or its toll
/// in nanoseconds.
const RARE_SAVING: f32 = 0.25;
const TOLL: f32 = 35_000.0;

const PARTS: [u32; 12] = [1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64];
const MAX_SCRATCH_BYTES: u64 = 16 << 20;

const fn threads(units: [u32; 2], blocks: [u32; 2], slices: u32, depth: u32) -> Tile {
    Tile { unit: Unit::Thread, units, blocks, slices, depth, dense: false }
}

const fn subgroups(units: [u32; 2], blocks: [u32; 2], depth: u32) -> Tile {
    Tile { unit: Unit::Subgroup, units, blocks, slices: 1, depth, dense: false }
}

/// What a tile takes on one core, in nanoseconds. The figures are fitted to timings of many shapes.
#[derive(Clone, Copy)]
struct Cost {
    /// The core's own time for one step of `k`. Where a core holds only one workgroup, this time is counted in
    /// `latency`.
    work: f32,
    /// The wait in each step, and the wait in starting and storing a tile.
    latency: [f32; 2],
    /// The workgroups that a core holds at once, and whose waits overlap.
    resident: u32,
    /// Larger for a tile that takes longer to compile.
    toll: f32,
}

const fn usual(work: f32, step: f32, ends: f32, resident: u32) -> Cost {
    Cost { work, latency: [step, ends], resident, toll: 0.0 }
}

const fn rare(work: f32, step: f32, ends: f32, resident: u32) -> Cost {
    Cost { toll: TOLL, ..usual(work, step, ends, resident) }
}

/// The tiles for threads and then for matrix units, each kind from large to small.
const TILES: &[(Tile, Cost)] = &[
    (threads([8, 32], [4, 2], 1, 16), Cost { toll: 3.0 * TOLL, ..usual(0.0, 169.0, 10500.0, 1) }),
    (threads([8, 16], [4, 2], 1, 16), Cost { toll: 3.0 * TOLL, ..usual(50.7, 143.0, 10500.0, 2) }),
    (threads([8, 16], [2, 2], 1, 16), rare(43.2, 66.1, 6300.0, 3)),
    (Tile { dense: true, ..threads([8, 8], [2, 2], 2, 32) }, usual(23.0, 34.0, 4900.0, 3)),
    (threads([8, 16], [2, 1], 2, 32), rare(27.6, 26.2, 3400.0, 2)),
    (threads([8, 16], [2, 1], 1, 16), rare(27.4, 56.9, 1900.0, 5)),
    (threads([8, 8], [1, 2], 2, 32), usual(14.0, 29.4, 1700.0, 3)),
    (Tile { dense: true, ..threads([8, 8], [1, 1], 4, 64) }, usual(10.3, 10.4, 1100.0, 3)),
    (threads([4, 8], [1, 1], 8, 64), usual(7.7, 7.0, 1100.0, 3)),
    (threads([8, 8], [1, 1], 2, 32), usual(8.6, 22.7, 1100.0, 6)),
    (threads([4, 8], [1, 1], 8, 128), rare(7.7, 1.3, 3400.0, 2)),
    (subgroups([2, 4], [4, 4], 32), rare(0.0, 27.8, 5700.0, 1)),
    (subgroups([2, 2], [4, 4], 32), rare(11.5, 12.5, 6400.0, 2)),
    (subgroups([2, 4], [4, 2], 64), usual(0.0, 15.0, 3500.0, 1)),
    (subgroups([4, 2], [2, 3], 64), usual(0.0, 13.1, 3100.0, 1)),
    (subgroups([2, 2], [3, 3], 32), usual(11.1, 6.0, 4700.0, 2)),
    (subgroups([2, 4], [2, 2], 64), rare(0.0, 9.9, 2700.0, 1)),
    (subgroups([3, 2], [1, 3], 128), usual(0.0, 7.5, 2700.0, 1)),
    (subgroups([4, 2], [1, 2], 128), rare(0.0, 7.5, 2100.0, 1)),
    (subgroups([2, 2], [2, 2], 64), usual(5.9, 3.9, 3000.0, 2)),
    (subgroups([3, 2], [1, 2], 128), usual(0.0, 6.2, 2100.0, 1)),
    (subgroups([1, 4], [2, 2], 32), rare(6.2, 8.9, 2700.0, 2)),
    (subgroups([2, 2], [1, 1], 128), usual(2.1, 4.8, 1700.0, 2)),
    (subgroups([2, 2], [1, 1], 32), usual(2.7, 8.2, 2100.0, 5)),
    (subgroups([2, 2], [1, 1], 64), usual(1.6, 6.5, 1600.0, 3)),
];

/// A way to run a product.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Tiling {
    pub(super) tile: Tile,
    pub(super) parts: u32,
}

impl Tiling {
    /// The ways to run a product, from the quickest by estimate. `cooperative` says that matrix
    /// units can take it, and `right` is what its right matrix is made of.
    pub(super) fn ranked(
        sizes: MatmulParams,
        cooperative: bool,
        right: Elements,
        target: &Target,
    ) -> Vec<Self> {
        let usable = TILES.iter().filter(|(tile, _)| {
            let [units, sums] = [tile.units, tile.blocks].map(|it| it[0] * it[1]);
            (tile.unit == Unit::Subgroup) == cooperative
                && (!cooperative || target.takes_fragments(units, [sums, tile.blocks[0] + 1]))
                && tile.workgroup_bytes() <= target.workgroup_bytes()
        });
        let filled = |tile: &Tile| tile.depth <= sizes.k.max(32);
        let steady =
            usable.clone().map(|&(tile, _)| tile).rfind(filled).filter(|_| is_small(sizes));
        let room = MAX_SCRATCH_BYTES.min(target.page_bytes.into());
        let spills = |tile: Tile| tile.is_crowded() && !target.has(FastPath::ManyRegisters);
        let mut all = Vec::with_capacity(TILES.len() * PARTS.len());
        for &(tile, mut cost) in usable {
            match right {
                // A quantised model has few shapes, which are worth a tile each.
                Elements::Codes(_) => {
                    cost.toll = 0.0;
                    // Each tile unpacks its codes anew, which few rows share, and a prompt's chunk is a power of two.
                    cost.work *= if cooperative && tile.size()[0] <= 64 { 1.5 } else { 1.0 };
                    if !tile.size()[0].is_power_of_two() {
                        continue;
                    }
                }
                // The fewer rows a tile has, the more of its time goes into gathering windows.
                Elements::Padded(..) if tile.size()[0] < 32 => cost.work *= 2.0,
                _ => {}
            }
            let steps = sizes.k.div_ceil(tile.depth).max(1);
            for parts in PARTS.into_iter().take_while(|&parts| parts <= steps) {
                let tiling = Self { tile, parts };
                let is_split = tiling.parts > 1;
                let has_empty_part = sizes.k.div_ceil(tiling.part_k(sizes)) < tiling.parts;
                if !is_split || (tiling.scratch_bytes(sizes) <= room && !has_empty_part) {
                    let is_steady = Some(tile) == steady && is_split == (sizes.k >= LONG_SUM);
                    all.push((
                        (spills(tile), !is_steady),
                        tiling.nanoseconds(sizes, cost, target.profile.cores),
                        tiling,
                    ));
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

    fn nanoseconds(self, sizes: MatmulParams, cost: Cost, cores: u32) -> f32 {
        const DISPATCH: f32 = 2500.0;
        const BYTES_A_NANOSECOND: f32 = 1500.0;
        let (on_a_core, steps) =
            (self.workgroups(sizes).div_ceil(cores), self.part_k(sizes) as f32);
        let waiting =
            on_a_core.div_ceil(cost.resident) as f32 * (steps * cost.latency[0] + cost.latency[1]);
        let working = on_a_core as f32 * steps * cost.work;
        let adding_up = if self.parts > 1 { DISPATCH } else { 0.0 }
            + self.scratch_bytes(sizes) as f32 / BYTES_A_NANOSECOND;
        let time = waiting.hypot(working) + adding_up;
        time + (RARE_SAVING * time).min(cost.toll)
    }
}

impl fmt::Display for Tiling {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}-parts{}", self.tile, self.parts)
    }
}

pub(super) fn is_small(MatmulParams { batch, m, n, k }: MatmulParams) -> bool {
    u64::from(batch * m * n) * u64::from(k.max(256)) <= SMALL_WORK
}
