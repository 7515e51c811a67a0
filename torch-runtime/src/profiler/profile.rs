//! A finished profile, as plain data.

use std::ops::Range;
use std::panic::Location;
use std::time::Duration;

/// What a profiler saw.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Profile {
    /// Each opening of a span. A span stands after its parent.
    pub spans: Vec<SpanEvent>,
    /// Each kernel, in the order of submission.
    pub kernels: Vec<KernelEvent>,
    /// Spans and kernels left out because the profile was full.
    pub dropped: u64,
}

/// One opening of a span.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct SpanEvent {
    /// Its name.
    pub name: String,
    /// The position in [`Profile::spans`] of the span around it.
    pub parent: Option<usize>,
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
    /// When it ran, from the start of the profile's first kernel. `None` if the device has no
    /// timestamps or gave a bad pair.
    pub gpu: Option<Range<Duration>>,
    /// The size of the tensors that it reads and writes.
    pub bytes: u64,
    /// Its arithmetic: two for each multiply-add, and one for each element of any other op.
    pub flops: u64,
}

impl KernelEvent {
    /// How long it ran.
    pub fn gpu_time(&self) -> Option<Duration> {
        self.gpu.as_ref().map(|range| range.end - range.start)
    }
}
