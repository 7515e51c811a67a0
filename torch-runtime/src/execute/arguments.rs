//! The uniform buffer that carries kernels' arguments, where they cannot be immediate.

use std::sync::atomic::Ordering::Relaxed;

use wgpu::BufferUsages;

use super::Executor;
use super::encode::Slice;
use crate::error::Result;
use crate::memory::{BufferId, id_outside_pool};
use crate::util::lock;
use torch_plan::{ALIGNMENT, MAX_ARG_BYTES};

/// The arguments of one submission. An upload lands before all of its commands, so each launch has
/// a range of its own, even where a plan is replayed twice.
#[derive(Default)]
pub(super) struct Arguments {
    pub(super) buffer: Option<(wgpu::Buffer, BufferId)>,
    words: Vec<u32>,
}

impl Arguments {
    /// Adds those of a slice's launches, each at a multiple of [`ALIGNMENT`]. Gives the first offset.
    pub(super) fn add(&mut self, executor: &Executor, slice: &Slice) -> Result<u32> {
        if !slice.compiled.has_uniforms {
            return Ok(4 * self.words.len() as u32);
        }
        self.reserve(executor, slice.uniform_bytes())?;
        let (start, faults) = (self.words.len(), slice.placement.fault_entries());
        for (launch, first) in slice.uniform_launches() {
            launch.write_args(slice.trace, faults, first, &mut self.words);
            self.words.resize(self.words.len().next_multiple_of(ALIGNMENT as usize / 4), 0);
        }
        Ok(4 * start as u32)
    }

    /// Makes sure that this many more bytes can be added.
    pub(super) fn reserve(&mut self, executor: &Executor, bytes: u64) -> Result<()> {
        let needed = 4 * self.words.len() as u64 + bytes + MAX_ARG_BYTES;
        let size = self.buffer.as_ref().map_or(0, |(buffer, _)| buffer.size());
        if bytes == 0 || needed <= size {
            return Ok(());
        }
        // What is encoded already keeps the old buffer. The new one will hold it all next time.
        let larger = needed.next_power_of_two().clamp(64 << 10, executor.target().buffer_bytes);
        let larger = larger.max(bytes + MAX_ARG_BYTES);
        let usage = BufferUsages::UNIFORM | BufferUsages::COPY_DST;
        let buffer = executor.gpu.create_buffer("torch-scope arguments", larger, usage)?;
        self.upload(executor)?;
        executor.memory.transfer_bytes.fetch_add(larger - size, Relaxed);
        if let Some((_, old)) = self.buffer.replace((buffer, id_outside_pool())) {
            lock(&executor.bind_groups).forget(&[old]);
        }
        Ok(())
    }

    /// Sends what was added, in one write, and starts again.
    pub(super) fn upload(&mut self, executor: &Executor) -> Result<()> {
        let outcome = match &self.buffer {
            Some((buffer, _)) if !self.words.is_empty() => {
                executor.gpu.write(buffer, 0, bytemuck::cast_slice(&self.words))
            }
            _ => Ok(()),
        };
        self.words.clear();
        outcome
    }
}
