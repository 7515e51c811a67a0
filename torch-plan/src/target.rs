//! What the planner knows of a device, and which of its own passes it may use.

use torch_shaders::{DType, MatrixUnits};

use crate::{FastPath, FastPaths, Rules};

#[derive(Clone, Copy, Debug)]
pub struct Target {
    /// The storage bindings that one kernel may have.
    pub max_bindings: u32,
    /// The most that one storage binding covers: a multiple of [`ALIGNMENT`].
    pub page_bytes: u32,
    /// The largest buffer: a multiple of [`ALIGNMENT`].
    pub buffer_bytes: u64,
    pub max_workgroup_bytes: u32,
    /// The threads in a workgroup: at least 256.
    pub max_threads: u32,
    pub max_immediate_bytes: u32,
    pub fast_paths: FastPaths,
    pub profile: Profile,
    pub passes: Passes,
    /// Whether kernels report any access outside a binding. That takes a binding of its own.
    pub bounds_checks: bool,
    /// Whether matrix units take work of any size, which is for tests.
    pub forces_matrix_units: bool,
    /// What [`FastPath::MatrixUnits`] runs on.
    pub kind_of_matrix_units: MatrixUnits,
}

/// The size of a GPU, which estimates of time need. No API gives the size, so it is guessed from the kind of device
/// until tuning has measured it.
#[derive(Clone, Copy, Debug)]
pub struct Profile {
    /// NVIDIA's streaming multiprocessors, AMD's compute units or Apple's cores.
    pub cores: u32,
}

impl Profile {
    pub const DISCRETE: Self = Self { cores: 132 };
    pub const INTEGRATED: Self = Self { cores: 32 };
    pub const MAX_CORES: u32 = 1024;

    /// Enough workgroups to keep every core busy while some wait for memory.
    #[inline]
    pub fn full_grid(self) -> u32 {
        1 << (8 * self.cores).ilog2()
    }

    /// How many more workgroups a dispatch would need to keep nearly every core busy.
    pub(crate) fn shortfall(&self, workgroups: u32) -> u32 {
        (self.cores * 7 / 8).saturating_sub(workgroups)
    }
}

/// A switch for each optimisation, so that a test can compare a plan with and without it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Passes {
    pub rules: Rules,
    /// Equal nodes are computed once.
    pub merge: bool,
    /// Nodes share a kernel. Without it, every primitive has its own.
    pub fuse: bool,
    /// Independent kernels share a dispatch.
    pub combine: bool,
    /// Kernels run in another order than the program's, where that saves memory.
    pub reorder: bool,
    /// A result takes the memory of an operand that dies.
    pub reuse_slots: bool,
}

impl Passes {
    pub const fn all(on: bool) -> Self {
        let rules = if on { Rules::ALL } else { Rules::NONE };
        Self { rules, merge: on, fuse: on, combine: on, reorder: on, reuse_slots: on }
    }
}

/// The workgroup memory that every WebGPU device has.
pub const PORTABLE_WORKGROUP_BYTES: u32 = 16 << 10;

impl Target {
    /// A discrete GPU with WebGPU's default limits, and the fast paths that need no feature.
    pub fn portable() -> Self {
        use FastPath::{
            DirectConvolution, FusedAttention, FusedTraining, TiledTransposes, UnrolledLoops,
        };
        let paths =
            [DirectConvolution, FusedAttention, FusedTraining, TiledTransposes, UnrolledLoops];
        Self {
            max_bindings: 8,
            page_bytes: 128 << 20,
            buffer_bytes: 256 << 20,
            max_workgroup_bytes: PORTABLE_WORKGROUP_BYTES,
            max_threads: 256,
            max_immediate_bytes: 0,
            fast_paths: FastPaths::of(paths.map(|path| (path, true))),
            profile: Profile::DISCRETE,
            passes: Passes::all(true),
            bounds_checks: false,
            forces_matrix_units: false,
            kind_of_matrix_units: MatrixUnits::Tiles16,
        }
    }

    /// Whether products of this dtype run on tensor cores.
    #[inline]
    pub(crate) fn has_matrix_units_for(&self, dtype: DType) -> bool {
        dtype == DType::F16 && self.has(FastPath::MatrixUnits)
    }

    pub(crate) fn matrix_units(&self) -> Option<MatrixUnits> {
        self.has(FastPath::MatrixUnits).then_some(self.kind_of_matrix_units)
    }

    /// Whether the matrix units take a workgroup of this many `units`, each of which keeps this many fragments of `sums`
    /// and of `factors` in its registers. Mesa's compilers spill beyond these counts of registers.
    pub(crate) fn takes_fragments(&self, units: u32, [sums, factors]: [u32; 2]) -> bool {
        let kind = self.kind_of_matrix_units;
        let has_room = match kind {
            MatrixUnits::Tiles16 | MatrixUnits::Emulated => true,
            // Each 16 threads of a Radeon's subgroup hold a whole copy of a factor.
            MatrixUnits::Tiles16InPairs => 8 * sums + 16 * factors <= 160,
            _ => 8 * sums + 4 * factors <= 88,
        };
        has_room && (units.is_multiple_of(2) || !kind.pairs_units())
    }

    /// Whether several kernels can be made into one. FXC's compile time grows with the length of a kernel.
    pub(crate) fn can_share_dispatches(&self) -> bool {
        self.has(FastPath::UnrolledLoops) && !self.kind_of_matrix_units.is_for_tests()
    }

    #[inline]
    pub fn has(&self, path: FastPath) -> bool {
        self.fast_paths.has(path)
    }

    #[inline]
    pub fn without(self, paths: FastPaths) -> Self {
        Self { fast_paths: self.fast_paths.without(paths), ..self }
    }

    /// The workgroup memory that a kernel may take.
    pub fn workgroup_bytes(&self) -> u32 {
        match self.has(FastPath::LargeTiles) {
            true => self.max_workgroup_bytes,
            false => self.max_workgroup_bytes.min(PORTABLE_WORKGROUP_BYTES),
        }
    }

    /// The storage bindings that a tensor takes.
    #[inline]
    pub fn pages(&self, numel: usize, dtype: DType) -> u64 {
        let (bytes, page) =
            ((numel as u64).saturating_mul(dtype.size() as u64), self.page_bytes.into());
        if bytes <= page { 1 } else { bytes.div_ceil(page) }
    }
}

/// Every tensor starts at a multiple of this: the largest binding alignment that WebGPU allows.
pub const ALIGNMENT: u64 = 256;

/// The most bytes of arguments that a kernel can have, given the limits on a group.
pub const MAX_ARG_BYTES: u64 = 4096;

/// Rounds up to one of `1 << bits` sizes in each octave.
pub fn size_class(bytes: u64, bits: u32) -> u64 {
    let step = (1u64 << bytes.max(1).ilog2()) >> bits;
    bytes.max(1).next_multiple_of(step.max(ALIGNMENT))
}
