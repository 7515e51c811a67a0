//! One timed frame, as plain data.

use std::ops::Range;
use std::time::Duration;

use crate::memory::MemoryStats;
use crate::profiler::SpanEvent;

/// What happened between two calls of [`end_frame`](super::FrameProfiler::end_frame). All of its times count from the
/// start of the profiler.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Frame {
    /// How many frames came before it, timed or not.
    pub number: u64,
    /// When it began and ended on the host.
    pub time: Range<Duration>,
    /// Each opening of a span that ended in this frame, or whose work was submitted in it. A span stands after its parent.
    pub spans: Vec<SpanEvent>,
    /// Its GPU work, in the order of submission.
    pub work: Vec<GpuWork>,
    /// The accounts at its end.
    pub memory: MemoryStats,
    /// The most memory that was active in it, which includes its scopes' arenas.
    pub peak_active_bytes: u64,
    /// Spans and pieces of work that were left out, because a frame keeps 4,096 of each.
    pub dropped: u64,
}

/// Neighbouring kernels that are charged to one span.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct GpuWork {
    /// The position in [`Frame::spans`] of the innermost such span.
    pub span: Option<usize>,
    /// When they ran. The GPU's clock is set so that no work starts before it was submitted. `None` if the device has
    /// no timestamps or gave a bad pair.
    pub time: Option<Range<Duration>>,
}

impl Frame {
    /// How long its work took on the GPU. `None` if any of that has no time.
    pub fn gpu_time(&self) -> Option<Duration> {
        total(self.work.iter())
    }

    /// Likewise for the span at this position in [`spans`](Self::spans), inner spans included.
    pub fn gpu_time_of(&self, span: usize) -> Option<Duration> {
        total(self.work.iter().filter(|work| self.spans_around(work).any(|it| it == span)))
    }

    /// The positions of the spans that some of its work is charged to, the innermost first.
    pub fn spans_around(&self, work: &GpuWork) -> impl Iterator<Item = usize> {
        std::iter::successors(work.span, |&at| self.spans.get(at)?.parent)
    }
}

fn total<'a>(work: impl Iterator<Item = &'a GpuWork>) -> Option<Duration> {
    work.map(|work| work.time.as_ref().map(|time| time.end.saturating_sub(time.start))).sum()
}
