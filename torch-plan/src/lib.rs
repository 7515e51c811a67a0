//! The planner of torch-scope: pure functions from a [`Trace`] to kernels and a memory layout.
//!
//! A [`TraceBuilder`] makes a trace of [`prims`], and [`rewrite`] turns that into a better trace, which the device has
//! kernels for. A trace's [`Schedule`] depends on the structure alone, so it is found once. A [`Plan`] adds sizes, and
//! is remade from its predecessor when they change.
//!
//! This crate is internal to torch-scope and has no stable interface of its own.

// What users see of this crate is documented, and `torch-scope`'s own lint checks that.
#![allow(missing_docs)]

mod choices;
mod display;
mod error;
mod fast_paths;
mod fit;
mod graph;
mod ir;
mod lower;
mod passes;
mod plan;
pub mod prims;
mod rewrite;
pub mod row;
mod select;
mod shape;
mod target;
mod validate;

pub use choices::{Choices, Decision, Trial, without_op_count};
pub use error::PlanError;
pub use fast_paths::{FastPath, FastPaths};
pub use fit::{Fitting, Role, fit};
pub use graph::{Rewritten, Shaped, shapes};
pub use ir::{
    Axis, Class, Geometry, Invocation, Invocations, Layout, NewNode, Node, NodeId, Pairing,
    ReduceShape, Rows, Shader, Sharing, Strides, Trace, TraceBuilder, View,
};
pub use lower::live::GRID_BYTES;
pub use lower::{Code, FaultEntries, Launch, Place, Step};
pub use passes::{
    ArenaLayout, Derivation, Derivations, Group, Home, Lease, NotInPlace, Schedule, Slot, SlotId,
    Spot,
};
pub use plan::Plan;
pub use prims::Prim;
pub use rewrite::{Rules, rewrite};
pub use shape::{MAX_RANK, Shape, ShapeEdits, product};
pub use target::{
    ALIGNMENT, MAX_ARG_BYTES, PORTABLE_WORKGROUP_BYTES, Passes, Profile, Target, size_class,
};

/// Property tests draw the same cases on every run.
#[cfg(test)]
fn seeded(cases: u32) -> proptest::test_runner::Config {
    let rng_seed = proptest::test_runner::RngSeed::Fixed(1);
    proptest::test_runner::Config {
        cases,
        rng_seed,
        failure_persistence: None,
        ..Default::default()
    }
}
