//! GPU memory: a pool of buffers, the blocks that it lends, and their accounts.

mod pool;
mod ranges;
mod snapshot;
mod stats;

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

use wgpu::BufferUsages;

pub(crate) use self::pool::{BufferId, Purpose};
use self::pool::{Loan, Pool};
use self::snapshot::Census;
pub use self::snapshot::{LiveTensor, MemorySnapshot};
pub use self::stats::MemoryStats;
use crate::error::Result;
use crate::gpu::{Gpu, UPLOAD_CHUNK};
use crate::util::lock;

/// One device's memory.
pub(crate) struct Memory {
    pool: Mutex<Pool<wgpu::Buffer>>,
    poison: bool,
    pub(crate) census: Mutex<Census>,
    /// The size of the buffers that carry arguments, timestamps and reads.
    pub(crate) transfer_bytes: AtomicU64,
    gpu: Arc<Gpu>,
}

/// A range of a buffer, which goes back to the pool when dropped.
///
/// The queue runs in order, so a block may be dropped as soon as its last use is submitted.
pub(crate) struct Block {
    loan: Loan<wgpu::Buffer>,
    memory: Arc<Memory>,
}

impl Memory {
    pub(crate) fn new(gpu: Arc<Gpu>, buffer_limit: u64, poison: bool) -> Self {
        Self {
            gpu,
            pool: Mutex::new(Pool::new(buffer_limit)),
            poison,
            census: Mutex::default(),
            transfer_bytes: AtomicU64::new(0),
        }
    }

    pub(crate) fn allocate(self: &Arc<Self>, bytes: u64, purpose: Purpose) -> Result<Block> {
        self.gpu.admit(bytes)?;
        let usage = BufferUsages::STORAGE | BufferUsages::COPY_SRC | BufferUsages::COPY_DST;
        let create = |size| self.gpu.create_buffer("torch-scope tensors", size, usage);
        let block =
            Block { loan: lock(&self.pool).lend(bytes, purpose, create)?, memory: self.clone() };
        if self.poison {
            let not_numbers = vec![0xff; UPLOAD_CHUNK.min(block.loan.bytes as usize)];
            for at in (0..block.loan.bytes).step_by(not_numbers.len()) {
                block.write(
                    at,
                    &not_numbers[..not_numbers.len().min((block.loan.bytes - at) as usize)],
                )?;
            }
        }
        Ok(block)
    }

    pub(crate) fn release_idle(&self) {
        lock(&self.pool).release_idle();
    }

    /// The buffers released since the last call, which cached bind groups must let go of.
    pub(crate) fn take_released(&self) -> Vec<BufferId> {
        lock(&self.pool).take_released()
    }

    pub(crate) fn reset_peaks(&self) {
        lock(&self.pool).reset_peaks();
    }

    pub(crate) fn set_budget(&self, bytes: u64) {
        lock(&self.pool).set_budget(bytes);
    }

    pub(crate) fn stats(&self) -> MemoryStats {
        let (num_tensors, num_bytes) = lock(&self.census).totals();
        MemoryStats {
            num_tensors,
            num_bytes,
            transfer_bytes: self.transfer_bytes.load(Relaxed),
            device_allocs: self.gpu.tally.buffers_created.load(Relaxed),
            ..lock(&self.pool).stats()
        }
    }
}

impl Block {
    pub(crate) fn buffer(&self) -> &wgpu::Buffer {
        &self.loan.buffer
    }

    pub(crate) fn buffer_id(&self) -> BufferId {
        self.loan.id
    }

    pub(crate) fn offset(&self) -> u64 {
        self.loan.offset
    }

    /// The size lent: the request, rounded up to the alignment.
    pub(crate) fn bytes(&self) -> u64 {
        self.loan.bytes
    }

    /// Uploads whole words, `at` bytes into the block.
    pub(crate) fn write(&self, at: u64, bytes: &[u8]) -> Result<()> {
        self.memory.gpu.write(self.buffer(), self.offset() + at, bytes)
    }
}

impl Drop for Block {
    fn drop(&mut self) {
        lock(&self.memory.pool).take_back(&self.loan);
    }
}
