//! GPU time for each op, layer and line, from timestamp queries.
//!
//! Profiling does not change the plan: what is timed is what runs. A profile covers one device, and
//! the work of every thread on it.

mod averages;
pub(crate) mod kernels;
mod profile;
pub(crate) mod session;
pub(crate) mod span;

pub use averages::{Average, GroupBy, KeyAverages};
pub use profile::{KernelEvent, Profile, SpanEvent};
pub use session::{Profiler, profile};
