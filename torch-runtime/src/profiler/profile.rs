//! A finished profile, as plain data.

use std::time::Duration;

use crate::diagnostics::{Arena, KernelEvent};
use crate::memory::MemoryStats;

/// What a profiler saw.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Profile {
    /// Each opening of a span. A span stands after its parent.
    pub spans: Vec<SpanEvent>,
    /// Each kernel, in the order of submission.
    pub kernels: Vec<KernelEvent>,
    /// The accounts at the start, during and after each run, and at the end.
    pub memory: Vec<MemorySample>,
    /// The device's arenas when the profile ended.
    pub arenas: Vec<Arena>,
    /// Spans left out because the profile was full.
    pub dropped_spans: u64,
    /// Kernels left out because the profile was full.
    pub dropped_kernels: u64,
}

/// The memory accounts at one moment.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct MemorySample {
    /// From the start of the profile.
    pub time: Duration,
    /// The accounts.
    pub stats: MemoryStats,
}

/// One opening of a span.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct SpanEvent {
    /// Its name.
    pub name: String,
    /// The position in [`Profile::spans`] of the span around it.
    pub parent: Option<usize>,
    /// The thread that it opened on, numbered from 0 as the profile or the frame meets them.
    pub thread: usize,
    /// When it opened, from the start of the profile.
    pub start: Duration,
    /// The time spent in it on the host. `None` if it was still open when the profile or the frame ended.
    pub cpu_time: Option<Duration>,
}
