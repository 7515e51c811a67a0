//! The kinds of matrix unit that kernels are written for.

use crate::Vars;

/// The tiles that a GPU's matrix units multiply, and the subgroups that hold them. All take halves and sum in floats.
///
/// Kernels are written once, for *units* of 32 threads that hold *fragments* of 16×16. `fragments/` makes those of what
/// the GPU has.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum MatrixUnits {
    /// Tiles of 16×16 in subgroups of 32, as NVIDIA's GPUs have them.
    Tiles16,
    /// Tiles of 16×16 in subgroups of 32 or 64, as AMD's drivers choose for each kernel. A subgroup of 64 is a pair of
    /// units, and holds the fragments of both.
    Tiles16InPairs,
    /// Tiles of 8×8 in subgroups of 32, as Apple's GPUs have them. A fragment is four tiles.
    Tiles8,
    /// Tiles of 8×8 in subgroups of under 32, as lavapipe has them. This is for tests: each subgroup repeats the products
    /// of its whole unit, which runs the code for Apple's GPUs.
    Tiles8Repeated,
    /// The same with the products of a pair of units, which runs the code for AMD's too.
    Tiles8RepeatedInPairs,
    /// Plain WGSL, for tests on an adapter that has no matrix units.
    Emulated,
}

impl MatrixUnits {
    /// Whether two units may share a subgroup. A workgroup must then have an even number of them, and both of a pair must
    /// reach the same operations on fragments.
    pub fn pairs_units(self) -> bool {
        matches!(self, Self::Tiles16InPairs | Self::Tiles8RepeatedInPairs)
    }

    /// Whether fragments move through arrays of scalars, and not of quads. Metal takes no other pointers.
    pub fn needs_scalars(self) -> bool {
        matches!(self, Self::Tiles8 | Self::Tiles8Repeated | Self::Tiles8RepeatedInPairs)
    }

    /// Whether the threads of a unit exchange values through workgroup memory, since no subgroup holds them all.
    pub fn is_for_tests(self) -> bool {
        matches!(self, Self::Tiles8Repeated | Self::Tiles8RepeatedInPairs | Self::Emulated)
    }

    /// Adds what the templates in `fragments/` name.
    pub(crate) fn vars(self, vars: Vars) -> Vars {
        let (scalars, pairs) = (self.needs_scalars(), self.pairs_units());
        let side = if scalars { 8 } else { 16 };
        let types = if scalars { ["f16", "f32"] } else { ["vec4h", "vec4f"] };
        let (emulated, repeated) = (self == Self::Emulated, scalars && self.is_for_tests());
        vars.set_each(["EMULATED", "REPEATED", "ANY_SIZE"], [emulated, repeated, pairs || repeated])
            .set_each(["IN_TILES", "IN_SCALARS", "IN_PAIRS"], [scalars || pairs, scalars, pairs])
            .set_each(["TILE_SIDE", "GRID", "COPIES"], [side, 16 / side, 1 + u32::from(pairs)])
            .set_each(["HALVES", "FLOATS"], types)
            .set_each(["FACTORS", "ROLES"], ["left right", "left right sums"])
            .set("PER_QUAD", if scalars { 4 } else { 1 })
    }
}
