//! GPU timestamps around ranges of dispatches.
//!
//! One query set serves an encoder, however many results are on their way: the queue runs in order, so
//! it can be written again as soon as it has been resolved and copied out. That costs tens of
//! microseconds, so runs that are in no hurry share one copy.

use std::ops::Range;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

use wgpu::BufferUsages;

use super::Executor;
use super::encoder::Encoder;
use super::readback::Readback;
use crate::error::Result;
use crate::gpu::Gpu;
use crate::util::lock;

const QUERIES: u32 = wgpu::QUERY_SET_MAX_QUERIES;
/// The most runs that share a copy.
const RUNS_PER_COPY: u32 = 8;
/// The most query sets of a device. The runs of any more encoders at once are not timed.
const STOPWATCHES: usize = 16;

/// Metal allows a process 32 query sets, so all our devices there share [`STOPWATCHES`] of them.
static ON_METAL: AtomicUsize = AtomicUsize::new(0);

/// What to time in a run.
#[derive(Clone, Copy, Default)]
pub(crate) struct Timed<'a> {
    /// The number of steps in each timed range. Empty if the run is not timed.
    pub(crate) timed_ranges: &'a [usize],
    /// Whether the results may wait for later runs, or for [`Executor::send_timings`].
    pub(crate) may_wait: bool,
}

/// The timestamps that are copied out together.
#[derive(Default)]
enum Batch {
    #[default]
    Open,
    /// With its number among its stopwatch's batches.
    OnItsWay(Readback, u64, SharedLatest),
    /// `ticks` is empty if they were lost. Any that is before `earliest` is left from an older batch.
    Arrived { ticks: Vec<u64>, earliest: u64 },
}

type SharedBatch = Arc<Mutex<Batch>>;
/// The number of the latest batch that has arrived from a stopwatch, and its last tick.
type SharedLatest = Arc<Mutex<(u64, u64)>>;

pub(super) struct Stopwatch {
    queries: wgpu::QuerySet,
    resolved: wgpu::Buffer,
    /// Whether timestamps can be written within a pass. If not, each timed range needs a pass.
    pub(super) inside_passes: bool,
    open: SharedBatch,
    /// The queries and runs of the open batch.
    used: u32,
    runs: u32,
    closed_batches: u64,
    latest: SharedLatest,
    _share: Option<MetalShare>,
}

/// One of the query sets that [`ON_METAL`] counts.
struct MetalShare(());

impl MetalShare {
    fn take() -> Option<Self> {
        let one_more = |taken| (taken < STOPWATCHES).then_some(taken + 1);
        ON_METAL.fetch_update(Relaxed, Relaxed, one_more).ok().map(|_| Self(()))
    }
}

impl Drop for MetalShare {
    fn drop(&mut self) {
        ON_METAL.fetch_sub(1, Relaxed);
    }
}

/// The two queries of one timed range.
#[derive(Clone)]
pub(super) struct Stamp {
    batch: SharedBatch,
    /// The position of its start in the batch. Its end comes next.
    start: u32,
    /// Whether its start is the end of the timed range before.
    follows: bool,
}

/// The timestamps of one run, for each timed range that could be timed.
#[derive(Clone)]
pub(crate) struct Timings {
    stamps: Vec<Option<Stamp>>,
    period: f64,
}

impl Stopwatch {
    /// One for the resources with this number, if it can have one.
    pub(super) fn new(executor: &Executor, resources: usize) -> Result<Option<Self>> {
        let gpu = &executor.gpu;
        if resources >= STOPWATCHES || !gpu.features.contains(wgpu::Features::TIMESTAMP_QUERY) {
            return Ok(None);
        }
        let share = gpu.metal_rules.then(MetalShare::take);
        if let Some(None) = share {
            return Ok(None);
        }
        let size = u64::from(QUERIES * wgpu::QUERY_SIZE);
        let usage = BufferUsages::QUERY_RESOLVE | BufferUsages::COPY_SRC;
        let resolved = gpu.create_buffer("torch-scope timestamps", size, usage)?;
        executor.memory.transfer_bytes.fetch_add(size, Relaxed);
        let descriptor = wgpu::QuerySetDescriptor {
            label: Some("torch-scope"),
            ty: wgpu::QueryType::Timestamp,
            count: QUERIES,
        };
        Ok(Some(Self {
            queries: gpu.device.create_query_set(&descriptor),
            resolved,
            inside_passes: gpu.features.contains(wgpu::Features::TIMESTAMP_QUERY_INSIDE_PASSES),
            open: SharedBatch::default(),
            used: 0,
            runs: 0,
            closed_batches: 0,
            latest: SharedLatest::default(),
            _share: share.flatten(),
        }))
    }

    pub(super) fn is_full(&self) -> bool {
        self.used + 2 > QUERIES
    }

    /// Takes the queries for a timed range. Inside a pass, one that `follows` another shares its end.
    pub(super) fn stamp(&mut self, follows: bool) -> Stamp {
        let follows = follows && self.inside_passes && self.used > 0;
        let start = self.used - u32::from(follows);
        self.used = start + 2;
        Stamp { batch: self.open.clone(), start, follows }
    }

    /// Goes before some of a timed range's steps. `ends` says whether they have its first and its last.
    pub(super) fn before(&self, encoder: &mut Encoder, stamp: &Stamp, [first, last]: [bool; 2]) {
        if !self.inside_passes {
            encoder.begin_pass((first || last).then(|| wgpu::ComputePassTimestampWrites {
                query_set: &self.queries,
                beginning_of_pass_write_index: first.then_some(stamp.start),
                end_of_pass_write_index: last.then_some(stamp.start + 1),
            }));
        } else if first && !stamp.follows {
            encoder.pass().write_timestamp(&self.queries, stamp.start);
        }
    }

    /// Goes after those steps.
    pub(super) fn after(&self, encoder: &mut Encoder, stamp: &Stamp, [_, last]: [bool; 2]) {
        if !self.inside_passes {
            encoder.end_pass();
        } else if last {
            encoder.pass().write_timestamp(&self.queries, stamp.start + 1);
        }
    }

    /// Counts a run, and tells whether the batch should now be closed.
    pub(super) fn end_run(&mut self, may_wait: bool) -> bool {
        self.runs += 1;
        !may_wait || self.runs >= RUNS_PER_COPY
    }

    pub(super) fn has_waiting_results(&self) -> bool {
        self.used > 0
    }

    /// Encodes the copy of the open batch, and opens another. With no memory for it, its times are missing.
    pub(super) fn close(&mut self, executor: &Executor, encoder: &mut Encoder) {
        if !self.has_waiting_results() {
            return;
        }
        let Ok(copy) = executor.staging.take(u64::from(self.used * wgpu::QUERY_SIZE)) else {
            return self.give_up();
        };
        // While the pass is still open, this needs no other.
        encoder.sign(&executor.gpu);
        encoder.copies().resolve_query_set(&self.queries, 0..self.used, &self.resolved, 0);
        copy.copy_unchecked(encoder, &self.resolved, 0);
        self.closed_batches += 1;
        let copy = copy.fetch_after(encoder.raw(), None);
        self.end_batch(Batch::OnItsWay(copy, self.closed_batches, self.latest.clone()));
    }

    /// The commands will never run, and resolving a query that was never written may hang.
    pub(super) fn give_up(&mut self) {
        self.end_batch(Batch::Arrived { ticks: Vec::new(), earliest: 0 });
    }

    fn end_batch(&mut self, state: Batch) {
        *lock(&self.open) = state;
        (self.open, self.used, self.runs) = (SharedBatch::default(), 0, 0);
    }
}

impl Batch {
    fn arrived(ticks: Vec<u64>, number: u64, latest: &mut (u64, u64)) -> Self {
        let is_newest = number > latest.0;
        let earliest = if is_newest { latest.1 } else { 0 };
        if is_newest {
            // Not the greatest so far, since a GPU's clock may start again.
            *latest = (number, ticks.iter().copied().max().unwrap_or(earliest));
        }
        Self::Arrived { ticks, earliest }
    }

    /// The time of the timed range that starts at `start`, once that is known.
    fn time(&self, start: usize, period: f64) -> Option<Option<Range<u64>>> {
        let Self::Arrived { ticks, earliest } = self else { return None };
        let pair = ticks.get(start..start + 2).filter(|pair| pair[0] >= *earliest);
        Some(pair.and_then(|pair| interval(pair[0], pair[1], period)))
    }
}

impl Timings {
    pub(super) fn new(stamps: Vec<Option<Stamp>>, gpu: &Gpu) -> Self {
        Self { stamps, period: gpu.timestamp_period() }
    }

    /// Each timed range's time on the GPU's clock in nanoseconds, once all have arrived or been lost.
    /// It neither waits nor polls the device.
    pub(crate) fn times(&self) -> Option<Vec<Option<Range<u64>>>> {
        let time = |stamp: &Option<Stamp>| {
            let Some(Stamp { batch, start, .. }) = stamp else { return Some(None) };
            let mut batch = lock(batch);
            if let Batch::OnItsWay(copy, number, latest) = &*batch
                && copy.has_arrived()
            {
                let ticks = copy.wait(bytemuck::pod_collect_to_vec).unwrap_or_default();
                let arrived = Batch::arrived(ticks, *number, &mut lock(latest));
                *batch = arrived;
            }
            batch.time(*start as usize, self.period)
        };
        self.stamps.iter().map(time).collect()
    }
}

/// Some drivers give zeros or reversed pairs. Such a sample is missing, not 0.
fn interval(start: u64, end: u64, period: f64) -> Option<Range<u64>> {
    // In fixed point, since some clocks count from 1970, which is past an `f64`'s whole numbers.
    let nanos = |ticks: u64| ((u128::from(ticks) * (period * 2f64.powi(32)) as u128) >> 32) as u64;
    Some(nanos(start)..nanos(end)).filter(|time| start != 0 && time.start <= time.end)
}

#[cfg(test)]
mod tests {
    use super::{Batch, interval};

    #[test]
    fn a_pair_left_from_an_earlier_batch_is_missing_and_a_restarted_clock_is_followed() {
        let mut latest = (0, 0);
        let mut times = |number, ticks: [u64; 4]| {
            let batch = Batch::arrived(ticks.into(), number, &mut latest);
            [0, 2].map(|start| batch.time(start, 1.0).unwrap())
        };
        assert_eq!(times(1, [100, 110, 120, 130]), [Some(100..110), Some(120..130)]);
        assert_eq!(times(3, [200, 210, 120, 130]), [Some(200..210), None]);
        // One that is read late is not judged by those that came after it.
        assert_eq!(times(2, [150, 160, 170, 180]), [Some(150..160), Some(170..180)]);
        assert_eq!(times(4, [1, 2, 3, 4]), [None, None]);
        assert_eq!(times(5, [5, 6, 7, 8]), [Some(5..6), Some(7..8)]);
    }

    #[test]
    fn a_zero_or_reversed_pair_is_missing() {
        assert_eq!(interval(10, 30, 2.0), Some(20..60));
        assert_eq!(interval(30, 10, 2.0), None);
        assert_eq!(interval(0, 10, 2.0), None);
        assert_eq!(interval(0, 0, 2.0), None);
    }

    #[test]
    fn a_clock_that_counts_from_1970_keeps_its_nanoseconds() {
        let now = 1_800_000_000_000_000_001;
        assert_eq!(interval(now, now + 33, 1.0), Some(now..now + 33));
    }
}
