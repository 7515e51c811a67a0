//! GPU timestamps around stretches of dispatches.
//!
//! Each submission resolves its own queries and copies them out, so one query set serves a device
//! however many results are still on their way.

use std::ops::Range;
use std::sync::atomic::Ordering::Relaxed;

use wgpu::BufferUsages;

use super::Executor;
use super::encode::Command;
use super::readback::{Readback, StagingBuffer};
use crate::error::Result;

const QUERIES: u32 = wgpu::QUERY_SET_MAX_QUERIES;
const PAIR_BYTES: u64 = 2 * wgpu::QUERY_SIZE as u64;

pub(super) struct Stopwatch {
    queries: wgpu::QuerySet,
    resolved: wgpu::Buffer,
}

/// Timestamps that are encoded but not yet submitted.
pub(super) struct Stamps {
    buffer: StagingBuffer,
    /// The position of each stretch's start. Its end comes next.
    starts: Vec<u32>,
}

/// The timestamps of one submission, on their way to the host.
pub(crate) struct Timings {
    readback: Readback,
    starts: Vec<u32>,
    period: f64,
}

impl Stopwatch {
    pub(super) fn new(executor: &Executor) -> Result<Self> {
        let size = u64::from(QUERIES / 2) * PAIR_BYTES;
        let usage = BufferUsages::QUERY_RESOLVE | BufferUsages::COPY_SRC;
        let resolved = executor.gpu.create_buffer("torch-scope timestamps", size, usage)?;
        executor.memory.transfer_bytes.fetch_add(size, Relaxed);
        let descriptor = wgpu::QuerySetDescriptor {
            label: Some("torch-scope"),
            ty: wgpu::QueryType::Timestamp,
            count: QUERIES,
        };
        Ok(Self { queries: executor.gpu.device.create_query_set(&descriptor), resolved })
    }

    /// Encodes `commands` with timestamps around each stretch, whose lengths are `timed`.
    pub(super) fn encode(
        &self,
        executor: &Executor,
        encoder: &mut wgpu::CommandEncoder,
        mut commands: &[Command],
        timed: &[usize],
    ) -> Result<Stamps> {
        let buffer = executor.staging.take(timed.len() as u64 * PAIR_BYTES)?;
        let inside_passes =
            executor.gpu.features.contains(wgpu::Features::TIMESTAMP_QUERY_INSIDE_PASSES);
        let (mut starts, mut copied) = (Vec::with_capacity(timed.len()), 0);
        for chunk in timed.chunks(QUERIES as usize / 2) {
            // Inside a pass, one stretch's end is the next one's start.
            let numbered = (0..).step_by(if inside_passes { 1 } else { 2 }).zip(chunk);
            let mut shared = inside_passes.then(|| {
                encoder
                    .begin_compute_pass(&wgpu::ComputePassDescriptor::default())
                    .forget_lifetime()
            });
            shared.iter_mut().for_each(|pass| pass.write_timestamp(&self.queries, 0));
            let mut used = 0;
            for (query, &len) in numbered {
                let stretch = commands.split_off(..len).unwrap_or_default();
                if let Some(pass) = &mut shared {
                    stretch.iter().for_each(|command| command.encode(pass));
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
                    stretch.iter().for_each(|command| command.encode(&mut pass));
                }
                starts.push(copied + query);
                used = query + 2;
            }
            drop(shared);
            let bytes = |queries: u32| u64::from(queries * wgpu::QUERY_SIZE);
            encoder.resolve_query_set(&self.queries, 0..used, &self.resolved, 0);
            encoder.copy_buffer_to_buffer(
                &self.resolved,
                0,
                buffer.get(),
                bytes(copied),
                bytes(used),
            );
            copied += used;
        }
        Ok(Stamps { buffer, starts })
    }
}

impl Stamps {
    pub(super) fn after(self, submission: wgpu::SubmissionIndex, period: f64) -> Timings {
        let bytes = self.starts.last().map_or(0, |last| (last + 2) * wgpu::QUERY_SIZE);
        Timings {
            readback: self.buffer.map_after(submission, bytes.into()),
            starts: self.starts,
            period,
        }
    }
}

impl Timings {
    /// Whether [`Self::take`] would return at once. It does not poll the device.
    pub(crate) fn has_arrived(&self) -> bool {
        self.readback.has_arrived()
    }

    /// Each stretch's time on the GPU's clock, in nanoseconds. Empty if the device has failed.
    pub(crate) fn take(self) -> Vec<Option<Range<u64>>> {
        let Ok(ticks) = self.readback.wait(bytemuck::pod_collect_to_vec::<u8, u64>) else {
            return Vec::new();
        };
        self.starts
            .iter()
            .map(|&at| interval(ticks[at as usize], ticks[at as usize + 1], self.period))
            .collect()
    }
}

/// Some drivers give zeros or reversed pairs. Such a sample is missing, not 0.
fn interval(start: u64, end: u64, period: f64) -> Option<Range<u64>> {
    let length = (end.checked_sub(start)? as f64 * period) as u64;
    let start_nanos = (start as f64 * period) as u64;
    (start != 0).then(|| start_nanos..start_nanos.saturating_add(length))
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
}
