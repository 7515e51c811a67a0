//! How a fused training kernel lays its threads over its tiles.

use super::program::{Padded, RowProgram, WEIGHT_PITCH};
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
    /// The quads of terms whose weights a thread has fetched ahead.
    pub(super) ahead: u32,
}

impl std::fmt::Display for Variant {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let Self { rows, threads, per_core, ahead } = self;
        write!(f, "rows{rows}-threads{threads}-groups{per_core}-ahead{ahead}")
    }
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
        const ALL: [[u32; 4]; 12] = [
            [32, 128, 2, 2],
            [32, 128, 2, 4],
            [32, 128, 2, 1],
            [64, 256, 1, 2],
            [64, 256, 1, 4],
            [64, 256, 1, 1],
            [64, 128, 1, 2],
            [64, 128, 1, 4],
            [32, 256, 2, 1],
            [32, 256, 2, 2],
            [64, 512, 1, 2],
            [32, 128, 4, 2],
        ];
        let sums = program.places_of_sums();
        let most_registers = if target.has(FastPath::ManyRegisters) { 176 } else { 80 };
        let fits = |variant: &Self| {
            let registers = sums.iter().map(|&sum| variant.blocks(sum));
            let registers: u32 = registers.map(|it| 4 * it.lanes * it.each[0] * it.each[1]).sum();
            variant.workgroup_bytes(stages) <= target.workgroup_bytes()
                && variant.threads <= target.max_threads
                && registers + 16 * variant.ahead <= most_registers
                && variant.scratch_bytes(program, target) <= target.page_bytes.into()
        };
        let all = ALL.into_iter().map(|[rows, threads, per_core, ahead]| Self {
            rows,
            threads,
            per_core,
            ahead,
        });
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

    /// The weights, and then each workgroup's part of the sums. Fetching ahead may go past the last weight.
    pub(super) fn scratch_bytes(self, program: &RowProgram, target: &Target) -> u64 {
        let [parts, _] = self.division(program.rows, target).map(u64::from);
        let weights = program.shared().last().map_or(0, |it| it.1.end());
        let sums = parts * u64::from(program.places_of_sums().last().map_or(0, |it| it.end()));
        16 * (u64::from(weights) + sums.max((4 * self.ahead * WEIGHT_PITCH).into()))
    }

    /// The threads that share out the rows of each quad of a stage.
    pub(super) fn units(self, width: u32) -> u32 {
        self.rows.min(1 << (self.threads / width.div_ceil(4)).ilog2())
    }

    pub(super) fn blocks(self, sum: Padded) -> Blocks {
        let counts =
            |[tall, wide]: [u32; 2]| [sum.height.div_ceil(4 * tall), sum.width.div_ceil(4 * wide)];
        let fits = |&each: &[u32; 2]| counts(each).iter().product::<u32>() <= self.threads;
        let each = Some([1, 1]).filter(fits).unwrap_or([1, 2]);
        let [down, across] = counts(each);
        // A slice takes four rows in each round of its loop.
        let slices = (self.rows / 4).min(1 << (self.threads / (down * across)).ilog2());
        Blocks { each, counts: [down, across], lanes: sum.height.min(4), slices }
    }
}
