//! Decides which frames are timed, and sorts spans and runs into those.
//!
//! Timestamps cost a short workload up to a sixth of its time. So every frame is timed only while somebody looks at the
//! results, and otherwise a few are, so that a first look finds something.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use super::clock::GpuClock;
use super::statistics::Statistics;
use super::{Frame, GpuWork, SpanTimes};
use crate::diagnostics::session::{Listener, Progress, Run};
use crate::diagnostics::span::SpanNode;
use crate::memory::MemoryStats;
use crate::profiler::span_table::SpanTable;
use crate::util::Instant;

/// The frames that the statistics cover, that wait to be taken, and that are all timed after a look.
const WINDOW: u64 = 240;
/// The frames that are all timed after the start, so that a short program has its results.
const FIRST_FRAMES: u64 = 32;
/// While nobody looks, one frame in this many is timed. A prime also meets work that comes every few frames.
const SAMPLING: u64 = 31;
/// While somebody looks, times that are this many frames late are fetched without waiting for runs to share the copy.
const MAX_LAG: u64 = 12;
/// The most spans that a frame keeps, and the most pieces of work.
const CAPACITY: usize = 4096;

pub(super) struct Timeline {
    pub(super) origin: Instant,
    /// The number of the frame that has not ended.
    current: u64,
    /// The frames before this one are all timed.
    attended: u64,
    /// The timed frames that are not complete, the oldest first.
    open: VecDeque<OpenFrame>,
    untaken: VecDeque<Frame>,
    statistics: Statistics,
    clock: GpuClock,
}

struct OpenFrame {
    frame: Frame,
    /// The numbers of its runs. Until the frame ends, they have no end.
    runs: Range<u64>,
    spans: SpanTable,
    /// Whether the frame before it was not timed. A span that is open at its end then still counts for it.
    is_sample: bool,
}

impl Timeline {
    pub(super) fn new() -> Self {
        let (open, untaken, statistics, clock) = Default::default();
        let (origin, attended) = (Instant::now(), FIRST_FRAMES);
        let mut timeline = Self { origin, current: 0, attended, open, untaken, statistics, clock };
        timeline.open_frame(Duration::ZERO, 0, false);
        timeline
    }

    fn open_frame(&mut self, start: Duration, first_run: u64, is_sample: bool) {
        self.open.push_back(OpenFrame {
            frame: Frame { number: self.current, time: start..start, ..Frame::default() },
            runs: first_run..u64::MAX,
            spans: SpanTable::new(self.origin, CAPACITY),
            is_sample,
        });
    }

    /// Notes that somebody wants the results.
    pub(super) fn look(&mut self) {
        self.attended = self.current + WINDOW + 1;
    }

    /// Whether the frame that has not ended is timed.
    pub(super) fn is_timing(&self) -> bool {
        self.open.back().is_some_and(|open| open.frame.number == self.current)
    }

    /// Begins the next frame. `memory` has the accounts if the one that ends was timed. Each frame that is now complete
    /// is shown to `on_frame`.
    pub(super) fn end_frame(
        &mut self,
        Progress { submitted, delivered }: Progress,
        memory: Option<MemoryStats>,
        mut on_frame: impl FnMut(&Frame),
    ) {
        self.current += 1;
        let is_timed = self.current < self.attended || self.current.is_multiple_of(SAMPLING);
        if is_timed || memory.is_some() {
            let now = self.origin.elapsed();
            if let Some((OpenFrame { frame, runs, .. }, memory)) = self.open.back_mut().zip(memory)
            {
                (frame.time.end, frame.memory, runs.end) = (now, memory, submitted);
                frame.peak_active_bytes = frame.peak_active_bytes.max(memory.active_bytes);
            }
            if is_timed {
                self.open_frame(now, submitted, memory.is_none());
            }
        }

        let current = self.current;
        let is_complete = |open: &OpenFrame| {
            open.runs.end <= delivered && open.frame.number + u64::from(open.is_sample) < current
        };
        while self.open.front().is_some_and(is_complete)
            && let Some(OpenFrame { frame, spans, .. }) = self.open.pop_front()
        {
            let (frame, first) = (Frame { spans: spans.spans, ..frame }, self.window().start);
            on_frame(&frame);
            self.untaken.drain(..self.untaken.partition_point(|old| old.number < first));
            self.untaken.push_back(frame);
            self.statistics.forget_before(first);
        }
    }

    /// Whether times should be sent for. Later runs bring earlier ones' along, so only a quiet program needs that.
    pub(super) fn is_overdue(&self) -> bool {
        let patience = if self.current < self.attended { MAX_LAG } else { WINDOW };
        self.current - self.window().end > patience
    }

    /// The latest frames that are complete.
    fn window(&self) -> Range<u64> {
        let end = self.open.front().map_or(self.current, |open| open.frame.number);
        end.saturating_sub(WINDOW)..end
    }

    pub(super) fn spans(&self) -> Vec<SpanTimes> {
        self.statistics.over(self.window())
    }

    pub(super) fn take_frames(&mut self) -> Vec<Frame> {
        self.untaken.drain(..).collect()
    }
}

impl Listener for Timeline {
    fn span_closed(&mut self, span: &Arc<SpanNode>, cpu_time: Duration) {
        let (current, start) = (self.current, span.start.saturating_duration_since(self.origin));
        let takes_it = |open: &&mut OpenFrame| {
            open.frame.number == current || (open.is_sample && open.frame.time.contains(&start))
        };
        let Some(OpenFrame { frame, spans, .. }) = self.open.back_mut().filter(takes_it) else {
            return;
        };
        self.statistics.add_cpu_time(span, frame.number, cpu_time);
        match spans.position(span) {
            Some(at) => spans.spans[at].cpu_time = Some(cpu_time),
            None => frame.dropped += 1,
        }
    }

    fn run_timed(&mut self, run: &Run, times: &[Option<Range<u64>>]) {
        let open = self.open.iter_mut().find(|open| open.runs.contains(&run.number));
        let Some(OpenFrame { frame, spans, .. }) = open else { return };
        frame.peak_active_bytes = frame.peak_active_bytes.max(run.memory.0.active_bytes);
        let known = || times.iter().flatten();
        if let Some((first, last)) = known().next().zip(known().next_back()) {
            let submitted = run.submitted.saturating_duration_since(self.origin);
            self.clock.observe(first.start..last.end, submitted..self.origin.elapsed());
        }
        for (range, time) in run.timed_ranges.iter().zip(times) {
            if let Some(span) = &range.span {
                let time = time.as_ref().map(|time| Duration::from_nanos(time.end - time.start));
                self.statistics.add_gpu_time(span, frame.number, time);
            }
            if frame.work.len() == CAPACITY {
                frame.dropped += 1;
                continue;
            }
            frame.work.push(GpuWork {
                span: range.span.as_ref().and_then(|span| spans.position(span)),
                time: time
                    .as_ref()
                    .map(|it| self.clock.on_host(it.start)..self.clock.on_host(it.end)),
            });
        }
    }
}
