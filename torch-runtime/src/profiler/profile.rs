//! A finished profile, as plain data.

use std::ops::Range;
use std::panic::Location;
use std::time::Duration;

use crate::{Arena, MemoryStats};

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
    /// The thread that it opened on, numbered from 0 as the profile meets them.
    pub thread: usize,
    /// When it opened, from the start of the profile.
    pub start: Duration,
    /// The time spent in it on the host. `None` if it was still open when the profile ended.
    pub cpu_time: Option<Duration>,
}

/// One kernel.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct KernelEvent {
    /// The ops fused into it, joined with `+`.
    pub name: String,
    /// The position in [`Profile::spans`] of the innermost span that it is charged to.
    pub span: Option<usize>,
    /// Whether it computes gradients. It is then charged to the op that they are the gradients of.
    pub backward: bool,
    /// The line that it is charged to.
    pub location: &'static Location<'static>,
    /// When it ran, from the start of the profile. The GPU has its own clock, which is set so that
    /// no kernel starts before it was submitted. `None` if the device has no timestamps or gave
    /// a bad pair.
    pub gpu: Option<Range<Duration>>,
    /// The size of the tensors that it reads and writes.
    pub bytes: u64,
    /// Its arithmetic: two for each multiply-add, and one for each element of any other op.
    pub flops: u64,
    /// The memory in use while it ran: what was active before its scope ran, and the scope's values
    /// that were then alive.
    pub live_bytes: u64,
}

impl KernelEvent {
    /// How long it ran.
    pub fn gpu_time(&self) -> Option<Duration> {
        self.gpu.as_ref().map(|range| range.end - range.start)
    }
}
