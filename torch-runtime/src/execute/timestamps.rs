//! GPU timestamps around each dispatch.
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

/// The start and end of each dispatch of one submission, on their way to the host.
pub(crate) struct Timings {
    readback: Readback,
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

    /// Encodes `commands` between timestamps, and gives the buffer that will hold those.
    pub(super) fn encode(
        &self,
        executor: &Executor,
        encoder: &mut wgpu::CommandEncoder,
        commands: &[Command],
    ) -> Result<StagingBuffer> {
        let stamps = executor.staging.take(commands.len() as u64 * PAIR_BYTES)?;
        let inside_passes =
            executor.gpu.features.contains(wgpu::Features::TIMESTAMP_QUERY_INSIDE_PASSES);
        let mut copied = 0;
        for chunk in commands.chunks(QUERIES as usize / 2) {
            let numbered = (0..).step_by(2).zip(chunk);
            if inside_passes {
                let mut pass = encoder.begin_compute_pass(&wgpu::ComputePassDescriptor::default());
                for (query, command) in numbered {
                    pass.write_timestamp(&self.queries, query);
                    command.encode(&mut pass);
                    pass.write_timestamp(&self.queries, query + 1);
                }
            } else {
                for (query, command) in numbered {
                    let timestamp_writes = Some(wgpu::ComputePassTimestampWrites {
                        query_set: &self.queries,
                        beginning_of_pass_write_index: Some(query),
                        end_of_pass_write_index: Some(query + 1),
                    });
                    command.encode(&mut encoder.begin_compute_pass(&wgpu::ComputePassDescriptor {
                        label: None,
                        timestamp_writes,
                    }));
                }
            }
            let bytes = chunk.len() as u64 * PAIR_BYTES;
            encoder.resolve_query_set(&self.queries, 0..2 * chunk.len() as u32, &self.resolved, 0);
            encoder.copy_buffer_to_buffer(&self.resolved, 0, stamps.get(), copied, bytes);
            copied += bytes;
        }
        Ok(stamps)
    }
}

impl Timings {
    pub(super) fn after(
        stamps: StagingBuffer,
        submission: wgpu::SubmissionIndex,
        dispatches: usize,
        period: f64,
    ) -> Self {
        Self { readback: stamps.map_after(submission, dispatches as u64 * PAIR_BYTES), period }
    }

    /// Whether [`Self::wait`] would return at once.
    pub(crate) fn is_ready(&self) -> bool {
        self.readback.is_ready().unwrap_or(true)
    }

    /// Each dispatch's time on the GPU's clock, in nanoseconds. Empty if the device has failed.
    pub(crate) fn wait(&self) -> Vec<Option<Range<u64>>> {
        let ticks =
            self.readback.wait(bytemuck::pod_collect_to_vec::<u8, [u64; 2]>).unwrap_or_default();
        ticks.into_iter().map(|[start, end]| interval(start, end, self.period)).collect()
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
