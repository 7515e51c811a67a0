//! The profiler that a game leaves on: it times spans, not kernels, and never waits.

use std::collections::{BTreeMap, VecDeque};
use std::fmt;
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use super::averages::duration;
use super::subscription::Subscription;
use crate::device::current;
use crate::diagnostics::kernels::Detail;
use crate::diagnostics::session::{Listener, Run};
use crate::diagnostics::span::SpanNode;
use crate::util::table;

/// The frames that the statistics cover.
const WINDOW: u64 = 240;
/// Past this many frames, times are fetched without waiting for more runs to share the copy.
const MAX_LAG: usize = 12;
/// The most names that are followed at once.
const MAX_SPANS: usize = 1024;

/// Statistics of the time that a span takes in a frame.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Rolling {
    /// The mean.
    pub mean: Duration,
    /// The time that 99 frames in 100 stay within.
    pub p99: Duration,
}

/// One span's times, over those of the last 240 frames in which it ran.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct SpanTimes {
    /// The span's name.
    pub name: String,
    /// How many frames those are.
    pub frames: usize,
    /// Time on the host.
    pub cpu: Rolling,
    /// Time on the GPU, inner spans included. `None` if the device has no timestamps.
    pub gpu: Option<Rolling>,
}

#[derive(Clone, Copy)]
struct Sample {
    frame: u64,
    cpu: Duration,
    /// `None` if a timestamp was missing.
    gpu: Option<Duration>,
}

#[derive(Default)]
struct Frames {
    samples: BTreeMap<String, VecDeque<Sample>>,
    /// The frames before this one are complete.
    complete: u64,
    /// For each later frame that has ended, the first run after it.
    ends: VecDeque<u64>,
}

impl Frames {
    /// Changes the sample of `span`, unless a span around it has the same name and so counts it already.
    fn update(&mut self, span: &SpanNode, frame: u64, change: impl FnOnce(&mut Sample)) {
        if ancestry(span.parent.as_deref()).any(|outer| outer.name == span.name) {
            return;
        }
        if !self.samples.contains_key(&*span.name) && self.samples.len() < MAX_SPANS {
            self.samples.insert(span.name.to_string(), VecDeque::new());
        }
        let Some(samples) = self.samples.get_mut(&*span.name) else { return };
        let at = samples.partition_point(|sample| sample.frame < frame);
        if samples.get(at).is_none_or(|sample| sample.frame != frame) {
            samples.insert(at, Sample { frame, cpu: Duration::ZERO, gpu: Some(Duration::ZERO) });
        }
        change(&mut samples[at]);
    }
}

fn ancestry(span: Option<&SpanNode>) -> impl Iterator<Item = &SpanNode> {
    std::iter::successors(span, |span| span.parent.as_deref())
}

impl Listener for Frames {
    fn span_closed(&mut self, span: &Arc<SpanNode>, cpu_time: Duration) {
        self.update(span, self.complete + self.ends.len() as u64, |sample| sample.cpu += cpu_time);
    }

    fn run_timed(&mut self, run: &Run, times: &[Option<Range<u64>>]) {
        let frame = self.complete + self.ends.partition_point(|&end| end <= run.number) as u64;
        for (range, time) in run.timed_ranges.iter().zip(times) {
            let time = time.as_ref().map(|time| Duration::from_nanos(time.end - time.start));
            for span in ancestry(range.span.as_deref()) {
                self.update(span, frame, |sample| {
                    sample.gpu = sample.gpu.zip(time).map(|(sum, time)| sum + time)
                });
            }
        }
    }
}

/// Rolling times for each span, cheap enough to leave on. A frame counts once its times have arrived,
/// which is up to about 12 frames late. It prints as a table.
///
/// ```
/// let (x, mut profiler) = (torch::ones([64]), torch::profiler::FrameProfiler::start());
/// for _ in 0..3 {
///     {
///         torch::profile_span!("physics");
///         drop(x.exp());
///     }
///     profiler.end_frame();
/// }
/// println!("{profiler}");
/// ```
#[derive(Debug)]
#[must_use = "a profiler stops when it is dropped"]
pub struct FrameProfiler(Subscription);

impl FrameProfiler {
    /// Starts to follow the default device.
    #[track_caller]
    pub fn start() -> Self {
        Self(Subscription::new(current(), Detail::Spans, Frames::default()))
    }

    /// Ends a frame. It never waits for the GPU.
    pub fn end_frame(&mut self) {
        let overdue = self.0.with(|frames: &mut Frames, progress| {
            frames.ends.push_back(progress.submitted);
            while frames.ends.front().is_some_and(|&end| end <= progress.delivered) {
                frames.ends.pop_front();
                frames.complete += 1;
            }
            let first = frames.complete.saturating_sub(WINDOW);
            frames.samples.retain(|_, samples| {
                samples.drain(..samples.partition_point(|sample| sample.frame < first));
                !samples.is_empty()
            });
            frames.ends.len() > MAX_LAG
        });
        // Later runs bring earlier ones' times along, so only a program that has gone quiet needs this.
        if overdue {
            self.0.fetch_times();
        }
    }

    /// Each span that ran in the last 240 complete frames, by name.
    pub fn spans(&self) -> Vec<SpanTimes> {
        self.0.with(|frames: &mut Frames, _| {
            let times = |(name, samples): (&String, &VecDeque<Sample>)| {
                let complete = || samples.iter().filter(|sample| sample.frame < frames.complete);
                let (cpu, gpu) = (
                    rolling(complete().map(|sample| sample.cpu))?,
                    rolling(complete().filter_map(|sample| sample.gpu)),
                );
                Some(SpanTimes { name: name.clone(), frames: complete().count(), cpu, gpu })
            };
            frames.samples.iter().filter_map(times).collect()
        })
    }
}

fn rolling(times: impl Iterator<Item = Duration>) -> Option<Rolling> {
    let mut times: Vec<_> = times.collect();
    times.sort_unstable();
    let p99 = *times.get((times.len() * 99).div_ceil(100).checked_sub(1)?)?;
    Some(Rolling { mean: times.iter().sum::<Duration>() / times.len() as u32, p99 })
}

impl fmt::Display for FrameProfiler {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let row = |SpanTimes { name, cpu, gpu, .. }| {
            let gpu = gpu.map_or(["unavailable"; 2].map(String::from), |gpu| {
                [gpu.mean, gpu.p99].map(duration)
            });
            [name, duration(cpu.mean), duration(cpu.p99)].into_iter().chain(gpu).collect()
        };
        f.write_str(&table(
            &["Span", "CPU mean", "CPU p99", "GPU mean", "GPU p99"],
            &self.spans().into_iter().map(row).collect::<Vec<_>>(),
            1,
        ))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_percentile_is_the_nearest_rank() {
        let times = rolling((1..=200).rev().map(Duration::from_secs)).unwrap();
        assert_eq!(
            (times.mean, times.p99),
            (Duration::from_millis(100_500), Duration::from_secs(198))
        );
        assert_eq!(rolling(std::iter::empty()), None);
    }
}
