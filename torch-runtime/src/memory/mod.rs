//! GPU memory: a pool of buffers, the blocks that it lends, and their accounts.

mod block;
mod checks;
mod derived;
mod doubts;
mod forecast;
mod hold;
mod pool;
mod ranges;
mod resource;
mod snapshot;
mod stats;
mod transfer;
mod versions;

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex, Weak};

use wgpu::BufferUsages;

pub(crate) use self::block::{Block, Spare};
pub use self::checks::FaultCount;
use self::checks::Reports;
pub(crate) use self::checks::{CheckSite, Checks, FROM_FINITE, FROM_INFINITY, FaultTable};
use self::derived::Derived;
pub(crate) use self::derived::{Key, Results};
pub(crate) use self::doubts::Doubts;
pub(crate) use self::forecast::{Forecast, Peaks};
use self::hold::Holds;
pub(crate) use self::hold::{Cursor, Fate, Hold, Review, Route, Sources, Use};
pub(crate) use self::pool::{BufferId, Purpose};
use self::pool::{Loan, Pool};
pub(crate) use self::resource::{BoundTexture, Resource, TextureUse};
use self::snapshot::Census;
pub use self::snapshot::{LiveTensor, MemorySnapshot};
pub use self::stats::MemoryStats;
pub(crate) use self::transfer::Transfer;
pub(crate) use self::versions::{Provisional, Versions};
use crate::error::Result;
use crate::gpu::{Gpu, UPLOAD_CHUNK};
use crate::util::lock;
use torch_plan::ALIGNMENT;

/// Any tensor may be handed out to the engine, to draw from.
const USAGE: BufferUsages = BufferUsages::STORAGE
    .union(BufferUsages::COPY_SRC)
    .union(BufferUsages::COPY_DST)
    .union(BufferUsages::VERTEX)
    .union(BufferUsages::INDEX)
    .union(BufferUsages::INDIRECT);

/// One device's memory.
pub(crate) struct Memory {
    pool: Mutex<Pool<wgpu::Buffer>>,
    /// It counts as active.
    parked: Mutex<Vec<Parked>>,
    provisional: Mutex<Vec<Weak<dyn Provisional>>>,
    pub(crate) derived: Mutex<Derived>,
    poison: bool,
    pub(crate) census: Mutex<Census>,
    reports: Mutex<Reports>,
    /// The size of the buffers that carry arguments, timestamps, faults and reads.
    pub(crate) transfer_bytes: AtomicU64,
    gpu: Arc<Gpu>,
}

/// Memory that nothing owns, but that an encoder which the engine has not submitted still uses.
struct Parked {
    loan: Loan<wgpu::Buffer>,
    purpose: Purpose,
    holds: Holds,
}

/// A name for a buffer that is not the pool's.
pub(crate) fn id_outside_pool() -> BufferId {
    static NEXT: AtomicU64 = AtomicU64::new(1 << 63);
    NEXT.fetch_add(1, Relaxed)
}

impl Memory {
    pub(crate) fn new(gpu: Arc<Gpu>, buffer_limit: u64, poison: bool) -> Self {
        // DX12 copies textures at multiples of 512 bytes. For any other offset wgpu makes a buffer.
        let alignment = if gpu.info.backend == wgpu::Backend::Dx12 { 512 } else { ALIGNMENT };
        Self {
            gpu,
            pool: Mutex::new(Pool::new(buffer_limit, alignment)),
            parked: Mutex::default(),
            provisional: Mutex::default(),
            derived: Mutex::default(),
            poison,
            census: Mutex::default(),
            reports: Mutex::default(),
            transfer_bytes: AtomicU64::new(0),
        }
    }

    pub(crate) fn allocate(self: &Arc<Self>, bytes: u64, purpose: Purpose) -> Result<Block> {
        self.gpu.admit(bytes)?;
        let create = |size| {
            let number = self.gpu.tally.buffers_created.load(Relaxed);
            let label = format!("torch-scope {} #{number}", purpose.name_of_buffer(bytes));
            self.gpu.create_buffer(&label, size, USAGE)
        };
        let loan = lock(&self.pool).lend(bytes, purpose, create)?;
        let block = Block::lent(self, Parked { loan, purpose, holds: Holds::default() });
        if self.poison {
            let not_numbers = vec![0xff; UPLOAD_CHUNK.min(block.bytes() as usize)];
            for at in (0..block.bytes()).step_by(not_numbers.len()) {
                block.write(
                    at,
                    &not_numbers[..not_numbers.len().min((block.bytes() - at) as usize)],
                )?;
            }
        }
        Ok(block)
    }

    /// Parked memory that kernels may fill. An arena means nothing between runs, so any other arena
    /// can have it. A tensor's can go only to later work in the same `encoder`.
    pub(crate) fn reuse(
        self: &Arc<Self>,
        bytes: u64,
        purpose: Purpose,
        encoder: Option<&Arc<Hold>>,
    ) -> Option<Block> {
        let bytes = bytes.max(1).next_multiple_of(ALIGNMENT);
        let fits = |parked: &Parked| match (purpose, parked.purpose) {
            (Purpose::Arena, Purpose::Arena) | (Purpose::Apart, Purpose::Apart) => {
                parked.loan.bytes >= bytes
            }
            (Purpose::Tensor, Purpose::Tensor) => {
                parked.loan.bytes == bytes && encoder.is_some_and(|own| parked.holds.is_only(own))
            }
            _ => false,
        };
        let mut parked = lock(&self.parked);
        let at = parked.iter().position(fits)?;
        Some(Block::lent(self, parked.remove(at)))
    }

    /// Gives the pool what no encoder holds any more.
    fn unpark(&self) {
        lock(&self.parked).retain_mut(|parked| {
            parked.holds.vacate();
            if parked.holds.is_empty() {
                lock(&self.pool).take_back(&parked.loan);
            }
            !parked.holds.is_empty()
        });
    }

    /// Gives the pool what was derived from weights, and says whether there was any.
    pub(crate) fn release_derived(&self) -> bool {
        let gone = lock(&self.derived).clear();
        !gone.is_empty()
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
