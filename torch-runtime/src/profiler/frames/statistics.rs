//! The mean and the 99th percentile of each span's time in a frame.

use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use crate::diagnostics::span::{SpanNode, ancestry};

/// The most names that are followed at once.
const MAX_NAMES: usize = 1024;

/// Statistics of the time that a span takes in a frame.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Rolling {
    /// The mean.
    pub mean: Duration,
    /// The time that 99 frames in 100 stay within.
    pub p99: Duration,
}

/// One span's times, over those of the last 240 frames that were timed and in which it ran.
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

/// Each name's samples, in the order of their frames.
#[derive(Default)]
pub(super) struct Statistics(BTreeMap<String, VecDeque<Sample>>);

impl Statistics {
    pub(super) fn add_cpu_time(&mut self, span: &SpanNode, frame: u64, time: Duration) {
        self.update(span, frame, |sample| sample.cpu += time);
    }

    /// Charges `time` to a span and to those around it.
    pub(super) fn add_gpu_time(
        &mut self,
        span: &Arc<SpanNode>,
        frame: u64,
        time: Option<Duration>,
    ) {
        for span in ancestry(Some(span)) {
            self.update(span, frame, |sample| {
                sample.gpu = sample.gpu.zip(time).map(|(sum, time)| sum + time)
            });
        }
    }

    /// Changes the sample of `span`, unless a span around it has the same name and so counts it already.
    fn update(&mut self, span: &SpanNode, frame: u64, change: impl FnOnce(&mut Sample)) {
        if ancestry(span.parent()).any(|outer| outer.name == span.name) {
            return;
        }
        if !self.0.contains_key(&*span.name) && self.0.len() < MAX_NAMES {
            self.0.insert(span.name.to_string(), VecDeque::new());
        }
        let Some(samples) = self.0.get_mut(&*span.name) else { return };
        let at = samples.partition_point(|sample| sample.frame < frame);
        if samples.get(at).is_none_or(|sample| sample.frame != frame) {
            samples.insert(at, Sample { frame, cpu: Duration::ZERO, gpu: Some(Duration::ZERO) });
        }
        change(&mut samples[at]);
    }

    pub(super) fn forget_before(&mut self, frame: u64) {
        self.0.retain(|_, samples| {
            samples.drain(..samples.partition_point(|sample| sample.frame < frame));
            !samples.is_empty()
        });
    }

    /// Each span that ran in these frames, by name.
    pub(super) fn over(&self, frames: Range<u64>) -> Vec<SpanTimes> {
        let times = |(name, samples): (&String, &VecDeque<Sample>)| {
            let within = || samples.iter().filter(|sample| frames.contains(&sample.frame));
            let cpu = rolling(within().map(|sample| sample.cpu))?;
            let gpu = rolling(within().filter_map(|sample| sample.gpu));
            Some(SpanTimes { name: name.clone(), frames: within().count(), cpu, gpu })
        };
        self.0.iter().filter_map(times).collect()
    }
}

fn rolling(times: impl Iterator<Item = Duration>) -> Option<Rolling> {
    let mut times: Vec<_> = times.collect();
    times.sort_unstable();
    let p99 = *times.get((times.len() * 99).div_ceil(100).checked_sub(1)?)?;
    Some(Rolling { mean: times.iter().sum::<Duration>() / times.len() as u32, p99 })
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
