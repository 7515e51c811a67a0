//! How a workgroup divides its part of a matrix product.

use std::fmt;

/// The shape of a workgroup's part of a product. Its threads share each stage evenly.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Tile {
    /// What does the arithmetic.
    pub unit: Unit,
    /// The units along `m` and `n`. Threads come in multiples of 4 and 8.
    pub units: [u32; 2],
    /// The blocks of results that each unit holds, along `m` and `n`.
    pub blocks: [u32; 2],
    /// The part of `k` staged in workgroup memory at once.
    pub depth: u32,
    /// Whether the stage avoids bank conflicts by a swizzle, and has no padding. That takes more arithmetic, and pays
    /// where a core then holds another workgroup. The threads must come in eights.
    pub dense: bool,
}

/// What holds a block of results.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Unit {
    /// A thread, with blocks of 4×4. This many sets of them share out each stage's steps.
    Thread(u32),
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
        self.units[0]
            * self.units[1]
            * if let Unit::Thread(slices) = self.unit { slices } else { 32 }
    }

    /// Whether each thread holds 128 sums or more.
    pub const fn is_crowded(self) -> bool {
        matches!(self.unit, Unit::Thread(_)) && self.blocks[0] * self.blocks[1] >= 8
    }

    /// The most workgroup memory that the tile needs, in bytes.
    pub fn workgroup_bytes(self) -> u32 {
        let ([rows, cols], depth) = (self.size(), self.depth);
        let units = self.units[0] * self.units[1];
        match self.unit {
            Unit::Thread(slices) => {
                let padding = if self.dense { 0 } else { 2 * (depth / 4) * 16 };
                let stage = (rows + cols) * depth * 4 + padding;
                stage.max((slices - 1) * units * self.blocks[1] * 64)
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
        match self.unit {
            Unit::Thread(slices) => {
                write!(f, "{rows}x{cols}x{depth}-threads{down}x{across}x{slices}")
            }
            Unit::Subgroup => write!(f, "{rows}x{cols}x{depth}-subgroups{down}x{across}"),
        }
    }
}
