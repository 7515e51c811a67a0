//! The planner: pure functions from a trace to kernels and a memory layout.
//!
//! [`Schedule`] depends on the structure alone, so it is found once. [`Plan`] adds sizes, and is
//! remade from its predecessor when they change.

mod arena;
mod choices;
mod combine;
mod dependencies;
mod fast_paths;
mod fuse;
mod group;
mod lower;
mod schedule;
mod sized;

use torch_shaders::{DType, MatmulParams, THREADS};

pub(crate) use choices::{Choices, Trial};
pub use fast_paths::FastPath;
pub(crate) use fast_paths::FastPaths;
pub(crate) use lower::{Code, Launch, Place, Step};
pub(crate) use schedule::{Home, Schedule};
pub(crate) use sized::Plan;

/// What the planner knows of a device.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Target {
    /// The storage bindings that one kernel may have.
    pub(crate) max_bindings: u32,
    /// The most that one storage binding covers: a multiple of [`ALIGNMENT`].
    pub(crate) page_bytes: u32,
    /// The largest buffer: a multiple of [`ALIGNMENT`].
    pub(crate) buffer_bytes: u64,
    pub(crate) max_workgroup_bytes: u32,
    pub(crate) max_immediate_bytes: u32,
    pub(crate) fast_paths: FastPaths,
    /// Off, every op is a kernel of its own. Tests compare the two.
    pub(crate) fusion: bool,
}

/// The workgroup memory that every WebGPU device has.
pub(crate) const PORTABLE_WORKGROUP_BYTES: u32 = 16 << 10;

impl Target {
    pub(crate) fn has(&self, path: FastPath) -> bool {
        self.fast_paths.has(path)
    }

    pub(crate) fn without(self, paths: FastPaths) -> Self {
        Self { fast_paths: self.fast_paths.without(paths), ..self }
    }

    /// The workgroup memory that a kernel may take.
    pub(crate) fn workgroup_bytes(&self) -> u32 {
        match self.has(FastPath::LargeTiles) {
            true => self.max_workgroup_bytes,
            false => self.max_workgroup_bytes.min(PORTABLE_WORKGROUP_BYTES),
        }
    }

    /// The storage bindings that a tensor takes.
    #[inline]
    pub(crate) fn pages(&self, numel: usize, dtype: DType) -> u64 {
        let (bytes, page) =
            ((numel as u64).saturating_mul(dtype.size() as u64), self.page_bytes.into());
        if bytes <= page { 1 } else { bytes.div_ceil(page) }
    }

    /// Whether each workgroup of a product can afford to compute the left operand for itself.
    pub(crate) fn has_room_for_vector(
        &self,
        MatmulParams { batch, m, n, k }: MatmulParams,
    ) -> bool {
        /// The workgroup memory for combining sums, the product's own and the vector's.
        const EXCHANGE_BYTES: u32 = 8192;
        (batch, m, k % 4) == (1, 1, 0)
            && n <= 8192
            && k <= 4096
            && 4 * k.next_multiple_of(4 * THREADS) + EXCHANGE_BYTES <= self.workgroup_bytes()
    }
}

/// Every tensor starts at a multiple of this: the largest binding alignment that WebGPU allows.
pub(crate) const ALIGNMENT: u64 = 256;

/// The most bytes of arguments that a kernel can have, given the limits on a group.
pub(crate) const MAX_ARG_BYTES: u64 = 4096;

/// Rounds up to one of `1 << bits` sizes in each octave.
pub(crate) fn size_class(bytes: u64, bits: u32) -> u64 {
    let step = (1u64 << bytes.max(1).ilog2()) >> bits;
    bytes.max(1).next_multiple_of(step.max(ALIGNMENT))
}
