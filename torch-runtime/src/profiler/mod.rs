//! GPU time for each op, layer and line, from timestamp queries.
//!
//! Profiling does not change the plan: what is timed is what runs. A profile covers one device, and
//! the work of every thread on it.

mod averages;
mod chrome;
mod frames;
mod full;
mod html;
mod json;
mod live;
mod profile;
pub(crate) mod span;
mod span_table;
mod subscription;

pub use averages::{Average, Column, GroupBy, KeyAverages};
pub use frames::{Frame, FrameProfiler, GpuWork, Rolling, SpanTimes};
pub use full::{Profiler, profile, profile_async};
pub use profile::{MemorySample, Profile, SpanEvent};

pub use crate::diagnostics::{KernelEvent, Watched};
pub use crate::memory::FaultCount;
