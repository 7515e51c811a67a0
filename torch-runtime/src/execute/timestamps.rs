//! GPU timestamps around stretches of dispatches.
//!
//! One query set serves a kit, however many results are on their way: the queue runs in order, so
//! it can be written again as soon as it has been resolved and copied out. That costs tens of
//! microseconds, so runs that are in no hurry share one copy.

use std::ops::Range;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};

use wgpu::BufferUsages;

use super::Executor;
use super::readback::Readback;
use crate::error::Result;
use crate::util::lock;

const QUERIES: u32 = wgpu::QUERY_SET_MAX_QUERIES;
/// The most runs that share a copy.
const RUNS_PER_COPY: u32 = 8;
/// Metal allows 32 query sets in all, so the runs of any more encoders at once are not timed.
const STOPWATCHES: usize = 16;

/// What to time in a run.
#[derive(Clone, Copy, Default)]
pub(crate) struct Timed<'a> {
    /// The number of dispatches in each stretch. Empty if the run is not timed.
    pub(crate) stretches: &'a [usize],
    /// Whether the results may wait for later runs, or for [`Executor::send_timings`].
    pub(crate) may_wait: bool,
}

/// The timestamps that are copied out together.
#[derive(Default)]
enum Batch {
    #[default]
    Open,
    OnItsWay(Readback),
    /// Empty if they were lost.
    Arrived(Vec<u64>),
}

type SharedBatch = Arc<Mutex<Batch>>;

pub(super) struct Stopwatch {
    queries: wgpu::QuerySet,
    resolved: wgpu::Buffer,
    open: SharedBatch,
    /// The queries and runs of the open batch.
    used: u32,
    runs: u32,
}

/// The timestamps of one run: for each stretch, its batch and the position of its start there.
/// Its end comes next.
#[derive(Clone)]
pub(crate) struct Timings {
    starts: Vec<(SharedBatch, u32)>,
    period: f64,
}

impl Stopwatch {
    /// One for the kit with this number, if it can have one.
    pub(super) fn new(executor: &Executor, kit: usize) -> Result<Option<Self>> {
        if kit >= STOPWATCHES || !executor.gpu.features.contains(wgpu::Features::TIMESTAMP_QUERY) {
            return Ok(None);
        }
        let size = u64::from(QUERIES * wgpu::QUERY_SIZE);
        let usage = BufferUsages::QUERY_RESOLVE | BufferUsages::COPY_SRC;
        let resolved = executor.gpu.create_buffer("torch-scope timestamps", size, usage)?;
        executor.memory.transfer_bytes.fetch_add(size, Relaxed);
        let descriptor = wgpu::QuerySetDescriptor {
            label: Some("torch-scope"),
            ty: wgpu::QueryType::Timestamp,
            count: QUERIES,
        };
        let queries = executor.gpu.device.create_query_set(&descriptor);
        Ok(Some(Self { queries, resolved, open: SharedBatch::default(), used: 0, runs: 0 }))
    }

    /// Puts timestamps around each stretch, whose number of launches `encode_next` encodes.
    pub(super) fn encode(
        &mut self,
        executor: &Executor,
        encoder: &mut wgpu::CommandEncoder,
        timed: Timed,
        mut encode_next: impl FnMut(usize, &mut wgpu::ComputePass),
    ) -> Timings {
        let inside_passes =
            executor.gpu.features.contains(wgpu::Features::TIMESTAMP_QUERY_INSIDE_PASSES);
        let mut starts = Vec::with_capacity(timed.stretches.len());
        for chunk in timed.stretches.chunks(QUERIES as usize / 2) {
            if self.used + 2 * chunk.len() as u32 > QUERIES {
                self.close(executor, encoder);
            }
            // Inside a pass, one stretch's end is the next one's start.
            let numbered = (self.used..).step_by(if inside_passes { 1 } else { 2 }).zip(chunk);
            let mut shared = inside_passes.then(|| {
                encoder
                    .begin_compute_pass(&wgpu::ComputePassDescriptor::default())
                    .forget_lifetime()
            });
            shared.iter_mut().for_each(|pass| pass.write_timestamp(&self.queries, self.used));
            for (query, &len) in numbered {
                if let Some(pass) = &mut shared {
                    encode_next(len, pass);
                    pass.write_timestamp(&self.queries, query + 1);
                } else {
                    let timestamp_writes = Some(wgpu::ComputePassTimestampWrites {
                        query_set: &self.queries,
                        beginning_of_pass_write_index: Some(query),
                        end_of_pass_write_index: Some(query + 1),
                    });
                    let mut pass = encoder.begin_compute_pass(&wgpu::ComputePassDescriptor {
                        label: None,
                        timestamp_writes,
                    });
                    encode_next(len, &mut pass);
                }
                starts.push((self.open.clone(), query));
                self.used = query + 2;
            }
        }
        self.runs += 1;
        // A host's encoder is closed once, when it is given back.
        if !executor.gpu.is_recording() && (!timed.may_wait || self.runs >= RUNS_PER_COPY) {
            self.close(executor, encoder);
        }
        Timings { starts, period: executor.gpu.timestamp_period() }
    }

    pub(super) fn has_waiting_results(&self) -> bool {
        self.used > 0
    }

    /// Encodes the copy of the open batch, and opens another. With no memory for it, its times are missing.
    pub(super) fn close(&mut self, executor: &Executor, encoder: &mut wgpu::CommandEncoder) {
        if !self.has_waiting_results() {
            return;
        }
        let Ok(copy) = executor.staging.take(u64::from(self.used * wgpu::QUERY_SIZE)) else {
            return self.give_up();
        };
        encoder.resolve_query_set(&self.queries, 0..self.used, &self.resolved, 0);
        copy.copy(encoder, &self.resolved, 0);
        self.end_batch(Batch::OnItsWay(copy.fetch_after(encoder, None)));
    }

    /// The commands will never run, and resolving a query that was never written may hang.
    pub(super) fn give_up(&mut self) {
        self.end_batch(Batch::Arrived(Vec::new()));
    }

    fn end_batch(&mut self, state: Batch) {
        *lock(&self.open) = state;
        (self.open, self.used, self.runs) = (SharedBatch::default(), 0, 0);
    }
}

impl Timings {
    /// Each stretch's time on the GPU's clock in nanoseconds, once all have arrived or been lost.
    /// It neither waits nor polls the device.
    pub(crate) fn times(&self) -> Option<Vec<Option<Range<u64>>>> {
        let time = |(batch, start): &(SharedBatch, u32)| {
            let mut batch = lock(batch);
            if let Batch::OnItsWay(copy) = &*batch
                && copy.has_arrived()
            {
                *batch =
                    Batch::Arrived(copy.wait(bytemuck::pod_collect_to_vec).unwrap_or_default());
            }
            let Batch::Arrived(ticks) = &*batch else { return None };
            Some(
                ticks
                    .get(*start as usize..*start as usize + 2)
                    .and_then(|pair| interval(pair[0], pair[1], self.period)),
            )
        };
        self.starts.iter().map(time).collect()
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
    use super::interval;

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
