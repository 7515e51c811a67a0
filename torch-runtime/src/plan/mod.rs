//! The planner: pure functions from a trace to kernels and a memory layout.
//!
//! [`Schedule`] depends on the structure alone, so it is found once. [`Plan`] adds sizes, and is
//! remade from its predecessor when they change.

mod arena;
mod dependencies;
mod fuse;
mod group;
mod lower;
mod schedule;
mod sized;

pub(crate) use lower::{Code, Place};
pub(crate) use schedule::{Home, Schedule};
pub(crate) use sized::Plan;

/// What the planner knows of a device.
#[derive(Clone, Debug)]
pub(crate) struct Target {
    /// The storage bindings that one kernel may have.
    pub(crate) max_bindings: u32,
    /// The most that one storage binding covers: a multiple of [`ALIGNMENT`].
    pub(crate) page_bytes: u32,
    /// The largest buffer: a multiple of [`ALIGNMENT`].
    pub(crate) buffer_bytes: u64,
    pub(crate) workgroup_bytes: u32,
    pub(crate) immediate_bytes: u32,
    pub(crate) subgroups: bool,
    /// Off, every op is a kernel of its own. Tests compare the two.
    pub(crate) fusion: bool,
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
