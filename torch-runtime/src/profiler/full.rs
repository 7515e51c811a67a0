//! The profiler that keeps every span and kernel.

use std::ops::Range;
use std::sync::Arc;
use std::task::Poll;
use std::time::Duration;

use super::span_table::SpanTable;
use super::subscription::Subscription;
use super::{KernelEvent, MemorySample, Profile};
use crate::device::current;
use crate::diagnostics::kernels::Detail;
use crate::diagnostics::session::{Listener, Run};
use crate::diagnostics::span::SpanNode;
use crate::gpu::{IN_BROWSER, wake_soon};
use crate::util::Instant;

const DEFAULT_CAPACITY: usize = 1 << 20;

struct Collector {
    capacity: usize,
    start: Instant,
    /// Runs from this one on came after the stop.
    end: u64,
    /// The GPU's clock at the profile's start, in nanoseconds: the latest that lets every run start
    /// after it was submitted.
    gpu_start: Option<i128>,
    spans: SpanTable,
    /// Kernels' times are on the GPU's own clock until the end.
    profile: Profile,
}

impl Listener for Collector {
    fn span_closed(&mut self, span: &Arc<SpanNode>, cpu_time: Duration) {
        if self.end == u64::MAX {
            match self.spans.position(span) {
                Some(at) => self.spans.spans[at].cpu_time = Some(cpu_time),
                None => self.profile.dropped_spans += 1,
            }
        }
    }

    fn run_timed(&mut self, run: &Run, times: &[Option<Range<u64>>]) {
        if run.number >= self.end {
            return;
        }
        let time = run.submitted.saturating_duration_since(self.start);
        if self.profile.memory.len() < self.capacity {
            let (during, after) = run.memory;
            self.profile.memory.extend([
                MemorySample {
                    time: run.planned.saturating_duration_since(self.start),
                    stats: during,
                },
                MemorySample { time, stats: after },
            ]);
        }
        if let Some(first) = times.iter().flatten().next() {
            let start = i128::from(first.start) - time.as_nanos() as i128;
            self.gpu_start = Some(self.gpu_start.map_or(start, |known| known.min(start)));
        }
        let before = run.memory.0.active_bytes.saturating_sub(run.own_bytes);
        for (range, time) in run.timed_ranges.iter().zip(times) {
            let Some(kernel) =
                range.kernel.as_ref().filter(|_| self.profile.kernels.len() < self.capacity)
            else {
                self.profile.dropped_kernels += 1;
                continue;
            };
            let gpu = time
                .as_ref()
                .map(|time| Duration::from_nanos(time.start)..Duration::from_nanos(time.end));
            let span = range.span.as_ref().and_then(|span| self.spans.position(span));
            self.profile.kernels.push(KernelEvent {
                span,
                gpu,
                live_bytes: before + kernel.live_bytes,
                ..kernel.clone()
            });
        }
    }
}

/// A running profiler. Dropping it discards what it has seen.
#[derive(Debug)]
#[must_use = "a profiler stops when it is dropped"]
pub struct Profiler(Subscription);

impl Profiler {
    /// Starts to profile the default device, with room for 2²⁰ spans and as many kernels.
    #[track_caller]
    pub fn start() -> Self {
        Self::start_with_capacity(DEFAULT_CAPACITY)
    }

    /// Like [`start`](Self::start), keeping the first `capacity` of each and counting the rest.
    #[track_caller]
    pub fn start_with_capacity(capacity: usize) -> Self {
        let device = current();
        let profile = Profile {
            memory: vec![MemorySample { time: Duration::ZERO, stats: device.memory_stats() }],
            ..Profile::default()
        };
        let start = Instant::now();
        let spans = SpanTable::new(start, capacity);
        let collector =
            Collector { capacity, start, end: u64::MAX, gpu_start: None, spans, profile };
        Self(Subscription::new(device, Detail::Kernels, collector))
    }

    /// Stops, and blocks until the profiled work is done and its times have arrived.
    /// Work in an encoder that the host has not submitted yet has no GPU times. Nor has
    /// unfinished work in a browser, which cannot block: use [`stop_async`](Self::stop_async) there.
    pub fn stop(self) -> Profile {
        self.end();
        let executor = self.0.device.executor();
        loop {
            if let Some(profile) = self.finished() {
                return profile;
            }
            let _ = executor.synchronize();
            if IN_BROWSER || executor.has_unsubmitted() {
                self.0.device.sessions().stop_waiting();
            }
        }
    }

    /// Stops now, and gives a future of the profile. Neither blocks.
    pub fn stop_async(self) -> impl Future<Output = Profile> + Send + 'static {
        self.end();
        std::future::poll_fn(move |cx| {
            self.finished().map_or_else(
                || {
                    wake_soon(cx.waker().clone());
                    Poll::Pending
                },
                Poll::Ready,
            )
        })
    }

    fn end(&self) {
        let device = &self.0.device;
        let _ = device.run_pending();
        let (stats, arenas) = (device.memory_stats(), device.arenas().into_iter().collect());
        self.0.with(|collector: &mut Collector, progress| {
            (collector.end, collector.profile.arenas) = (progress.submitted, arenas);
            collector.profile.memory.push(MemorySample { time: collector.start.elapsed(), stats });
        });
    }

    /// The profile, if its times have arrived. On a device that has failed, they all count as arrived.
    fn finished(&self) -> Option<Profile> {
        self.0.fetch_times();
        self.0.with(|collector: &mut Collector, progress| {
            let mut profile = (progress.delivered >= collector.end)
                .then(|| std::mem::take(&mut collector.profile))?;
            profile.spans = std::mem::take(&mut collector.spans.spans);
            profile.memory.sort_by_key(|sample| sample.time);
            for time in profile.kernels.iter_mut().filter_map(|kernel| kernel.gpu.as_mut()) {
                let start = Duration::from_nanos(
                    (time.start.as_nanos() as i128 - collector.gpu_start.unwrap_or(0)).max(0)
                        as u64,
                );
                *time = start..start + (time.end - time.start);
            }
            Some(profile)
        })
    }
}

/// Runs `f` under a profiler on the default device, and blocks until its GPU work is done.
///
/// ```
/// let x = torch::ones([64, 64]);
/// let (_, profile) = torch::profiler::profile(|| x.matmul(&x));
/// assert_eq!(profile.kernels[0].name, "matmul");
/// println!("{}", profile.key_averages().table());
/// ```
#[track_caller]
pub fn profile<R>(f: impl FnOnce() -> R) -> (R, Profile) {
    let profiler = Profiler::start();
    let result = f();
    (result, profiler.stop())
}

/// Awaits `work` under a profiler on the default device, and then its GPU times. It never blocks.
pub async fn profile_async<R>(work: impl IntoFuture<Output = R>) -> (R, Profile) {
    let profiler = Profiler::start();
    let result = work.await;
    (result, profiler.stop_async().await)
}
