//! How a fused training kernel lays its threads over its tiles.

use super::program::{Padded, RowProgram};
use super::stages::Stages;
use crate::{FastPath, Target};

/// No workgroup takes more rounds than this, so that its sums stay accurate and a job can stop between workgroups.
const MAX_ROUNDS: u32 = 64;

#[derive(Clone, Copy)]
pub(super) struct Variant {
    /// The rows of a tile.
    pub(super) rows: u32,
    pub(super) threads: u32,
    /// The workgroups for each core.
    per_core: u32,
}

impl std::fmt::Display for Variant {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "rows{}-threads{}-groups{}", self.rows, self.threads, self.per_core)
    }
}

/// The threads' shares of a stage: `units` threads down, and `columns` across.
pub(super) struct Spread {
    pub(super) units: u32,
    pub(super) columns: u32,
    pub(super) rows_each: u32,
    pub(super) quads_each: u32,
}

/// The threads' shares of a sum over rows.
pub(super) struct Blocks {
    /// The quads of the left and the right tile that a thread takes, and the blocks of that size in each direction.
    pub(super) each: [u32; 2],
    pub(super) counts: [u32; 2],
    /// How many lanes of a left quad are in use.
    pub(super) lanes: u32,
    /// The sets of threads that share out the rows.
    pub(super) slices: u32,
}

impl Variant {
    /// The variants that `target` has room for, with the best by estimate first.
    pub(super) fn ranked(program: &RowProgram, stages: &Stages, target: &Target) -> Vec<Self> {
        const ALL: [[u32; 3]; 12] = [
            [64, 128, 2],
            [64, 256, 2],
            [64, 128, 3],
            [64, 128, 4],
            [64, 256, 1],
            [64, 256, 4],
            [64, 64, 4],
            [128, 256, 2],
            [32, 128, 4],
            [32, 128, 2],
            [32, 256, 2],
            [32, 64, 4],
        ];
        let (sums, shared) = (program.places_of_sums(), program.shared());
        let most_registers = if target.has(FastPath::ManyRegisters) { 144 } else { 64 };
        let fits = |variant: &Self| {
            let registers = sums.iter().map(|&sum| variant.blocks(sum));
            let registers: u32 = registers.map(|it| 4 * it.lanes * it.each[0] * it.each[1]).sum();
            let [parts, _] = variant.division(program.rows, target);
            let scratch = u64::from(shared.last().map_or(0, |it| it.1.end()))
                + u64::from(parts) * u64::from(sums.last().map_or(0, |it| it.end()));
            variant.workgroup_bytes(stages) <= target.workgroup_bytes()
                && registers <= most_registers
                && 16 * scratch <= target.page_bytes.into()
        };
        let all = ALL.into_iter().map(|[rows, threads, per_core]| Self { rows, threads, per_core });
        all.filter(fits).collect()
    }

    /// The tiles' memory also serves to add up the slices of sums, with a quad for each thread.
    pub(super) fn workgroup_bytes(self, stages: &Stages) -> u32 {
        16 * (stages.quads * self.rows).max(self.threads)
    }

    /// The workgroups, and the rows of each.
    pub(super) fn division(self, rows: u32, target: &Target) -> [u32; 2] {
        let rounds = rows.div_ceil(self.rows * self.per_core * target.profile.cores);
        let share = self.rows * rounds.min(MAX_ROUNDS);
        [rows.div_ceil(share), share]
    }

    pub(super) fn spread(self, width: u32) -> Spread {
        let with = |quads_each: u32| {
            let columns = width.div_ceil(4 * quads_each);
            let units = self.rows.min(1 << (self.threads / columns).ilog2());
            Spread { units, columns, rows_each: self.rows / units, quads_each }
        };
        // A square share takes the fewest loads.
        Some(with(1)).filter(|it| it.rows_each <= 8).unwrap_or_else(|| with(2))
    }

    pub(super) fn blocks(self, sum: Padded) -> Blocks {
        let counts =
            |[tall, wide]: [u32; 2]| [sum.height.div_ceil(4 * tall), sum.width.div_ceil(4 * wide)];
        let fits = |&each: &[u32; 2]| counts(each).iter().product::<u32>() <= self.threads;
        let each = [[1, 1], [1, 2]].into_iter().find(fits).unwrap_or([2, 2]);
        let [down, across] = counts(each);
        // A slice takes four rows in each round of its loop.
        let slices = (self.rows / 4).min(1 << (self.threads / (down * across)).ilog2());
        Blocks { each, counts: [down, across], lanes: sum.height.min(4), slices }
    }
}
