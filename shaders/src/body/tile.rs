//! How a workgroup divides its part of a matrix product.

use std::fmt;

use crate::{Vars, Width};

/// The shape of a workgroup's part of a product. Its threads share each stage evenly.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Tile {
    /// What does the arithmetic.
    pub unit: Unit,
    /// The units along `m` and `n`. Threads come in multiples of 4 and 8.
    pub units: [u32; 2],
    /// The blocks of results that each unit holds, along `m` and `n`.
    pub blocks: [u32; 2],
    /// The sets of threads that share out each stage's steps, and add up their sums at the end. Subgroups have one,
    /// and threads with several blocks have at most two.
    pub slices: u32,
    /// The part of `k` staged in workgroup memory at once.
    pub depth: u32,
    /// Whether the stage avoids bank conflicts by a swizzle, and has no padding. That takes more arithmetic, and pays
    /// where a core then holds another workgroup. The threads must come in eights.
    pub dense: bool,
}

/// What holds a block of results.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Unit {
    /// A thread, with blocks of 4×4.
    Thread,
    /// A subgroup of 32 threads, with cooperative matrices of 16×16. The operands are halves.
    Subgroup,
}

impl Tile {
    /// The rows and columns that a workgroup computes.
    pub const fn size(self) -> [u32; 2] {
        let side = if matches!(self.unit, Unit::Subgroup) { 16 } else { 4 };
        [self.units[0] * self.blocks[0] * side, self.units[1] * self.blocks[1] * side]
    }

    /// The threads in a workgroup.
    pub const fn threads(self) -> u32 {
        let lanes = if matches!(self.unit, Unit::Subgroup) { 32 } else { 1 };
        self.units[0] * self.units[1] * self.slices * lanes
    }

    /// Whether threads pass all their sums through workgroup memory, and then share out the epilogue.
    pub fn spreads_results(self) -> bool {
        self.unit == Unit::Thread && self.slices > 1 && self.blocks == [1; 2]
    }

    /// Whether threads have several blocks in two slices, each of which then finishes half of them.
    pub(super) fn trades_blocks(self) -> bool {
        self.unit == Unit::Thread && self.slices > 1 && self.blocks != [1; 2]
    }

    /// Whether each thread holds 128 sums or more.
    pub const fn is_crowded(self) -> bool {
        matches!(self.unit, Unit::Thread) && self.blocks[0] * self.blocks[1] >= 8
    }

    /// The most workgroup memory that the tile needs, in bytes.
    pub fn workgroup_bytes(self) -> u32 {
        let ([rows, cols], depth) = (self.size(), self.depth);
        let units = self.units[0] * self.units[1];
        match self.unit {
            Unit::Thread => {
                let padding = if self.dense { 0 } else { 2 * (depth / 4) * 16 };
                let stage = (rows + cols) * depth * 4 + padding;
                stage.max(if self.slices > 1 { 64 * self.threads() } else { 0 })
            }
            Unit::Subgroup => {
                let stage = |lines: u32| 2 * (lines * depth + 8 * lines.max(depth));
                stage(rows) + stage(cols) + units * 64 * 16
            }
        }
    }
}

/// A name that tells tiles apart.
impl fmt::Display for Tile {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let ([rows, cols], [down, across], depth) = (self.size(), self.units, self.depth);
        write!(f, "{rows}x{cols}x{depth}-")?;
        match self.unit {
            Unit::Thread => write!(f, "threads{down}x{across}x{}", self.slices),
            Unit::Subgroup => write!(f, "subgroups{down}x{across}"),
        }
    }
}

/// How a workgroup on matrix units holds its sums. Pairs are for the rows and the columns.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Fragments {
    /// The subgroups in a slice.
    pub units: [u32; 2],
    /// The fragments of a subgroup. Their number is a multiple of the slices'.
    pub blocks: [u32; 2],
    /// The sets of subgroups that each sum a share of the terms.
    pub slices: u32,
}

impl Fragments {
    /// The fragments that a subgroup finishes in one round.
    fn together(self, width: Width) -> u32 {
        let owned = self.blocks[0] * self.blocks[1] / self.slices;
        let most = if width == Width::Quad { 2 } else { 1 };
        (1..=most).rfind(|&count| owned.is_multiple_of(count)).unwrap_or(1)
    }

    /// The quads or single results that a thread finishes in one round.
    pub fn items(self, width: Width) -> u32 {
        self.together(width) * 8 / width.elements()
    }

    /// Adds what `fragments/results.wgsl` and `fragments/round.wgsl` name.
    pub fn vars(self, vars: Vars, width: Width) -> Vars {
        let Self { units, blocks, slices } = self;
        let (count, together) = (blocks[0] * blocks[1], self.together(width));
        vars.set_each(["UNITS_M", "UNITS_N", "UNITS"], [units[0], units[1], units[0] * units[1]])
            .set_each(["BLOCKS_M", "BLOCKS_N", "FRAGMENTS"], [blocks[0], blocks[1], count])
            .set_each(["SLICES", "OTHER_SLICES"], [slices, slices - 1])
            .set_each(["SLICED", "HALVED"], [slices > 1, false])
            .set_each(["ITEM", "RESULTS_BY"], [width.float_type(), "rows"])
            .set_each(["EACH", "TOGETHER"], [8 / width.elements(), together])
            .set_each(["PER_ROUND", "ROUNDS"], [together * slices, count / (together * slices)])
    }
}
