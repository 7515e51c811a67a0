//! Copies to the host, through pooled staging buffers.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, OnceLock};
use std::time::{Duration, Instant};

use wgpu::BufferUsages;

use crate::error::{Error, Result};
use crate::gpu::{Gpu, Submission, mapped};
use crate::memory::Memory;
use crate::plan::size_class;
use crate::util::lock;

/// Idle staging buffers are kept up to this total, or this number. The latest is always kept.
const IDLE_BYTES: u64 = 32 << 20;
const IDLE_BUFFERS: usize = 128;

/// A sleeping thread takes tens of microseconds to wake, so a blocking read polls this long first.
const SPIN: Duration = Duration::from_millis(2);

pub(super) struct Staging {
    memory: Arc<Memory>,
    /// The longest idle first.
    idle: Mutex<Vec<Counted>>,
    gpu: Arc<Gpu>,
}

/// A buffer that counts toward `transfer_bytes` for as long as it lives.
struct Counted {
    buffer: wgpu::Buffer,
    memory: Arc<Memory>,
}

impl Drop for Counted {
    fn drop(&mut self) {
        self.memory.transfer_bytes.fetch_sub(self.buffer.size(), Relaxed);
    }
}

/// A staging buffer on loan.
pub(super) struct StagingBuffer {
    staging: Arc<Staging>,
    counted: Counted,
}

/// A copy on its way to the host.
pub(crate) struct Readback {
    /// `None` only while dropping.
    lent: Option<StagingBuffer>,
    bytes: u64,
    submission: Submission,
    mapped: Arc<OnceLock<Result<(), wgpu::BufferAsyncError>>>,
}

impl Staging {
    pub(super) fn new(gpu: Arc<Gpu>, memory: Arc<Memory>) -> Self {
        Self { gpu, memory, idle: Mutex::default() }
    }

    pub(super) fn take(self: &Arc<Self>, bytes: u64) -> Result<StagingBuffer> {
        let size = size_class(bytes.max(4096), 1).min(self.gpu.limits.max_buffer_size);
        let mut idle = lock(&self.idle);
        let counted =
            match idle.iter().rposition(|idle| (size..=4 * size).contains(&idle.buffer.size())) {
                Some(at) => idle.remove(at),
                None => {
                    let buffer = self.gpu.create_buffer(
                        "torch-scope reads",
                        size,
                        BufferUsages::MAP_READ | BufferUsages::COPY_DST,
                    )?;
                    self.memory.transfer_bytes.fetch_add(size, Relaxed);
                    Counted { buffer, memory: self.memory.clone() }
                }
            };
        Ok(StagingBuffer { staging: self.clone(), counted })
    }

    fn give_back(&self, counted: Counted) {
        let mut idle = lock(&self.idle);
        let mut total: u64 = idle.iter().chain([&counted]).map(|idle| idle.buffer.size()).sum();
        while !idle.is_empty() && (total > IDLE_BYTES || idle.len() >= IDLE_BUFFERS) {
            total -= idle.remove(0).buffer.size();
        }
        idle.push(counted);
    }

    pub(super) fn release_idle(&self) {
        lock(&self.idle).clear();
    }
}

impl StagingBuffer {
    pub(super) fn get(&self) -> &wgpu::Buffer {
        &self.counted.buffer
    }

    /// Asks for the first `bytes`, which `submission` fills.
    pub(super) fn map_after(self, submission: Submission, bytes: u64) -> Readback {
        let mapped = Arc::new(OnceLock::new());
        let flag = mapped.clone();
        // Anyone's submit may run this callback, so it only sets a flag.
        self.get().map_async(wgpu::MapMode::Read, .., move |result| drop(flag.set(result)));
        Readback { lent: Some(self), bytes, submission, mapped }
    }
}

impl Readback {
    fn lent(&self) -> &StagingBuffer {
        self.lent.as_ref().expect("the buffer is held until the drop")
    }

    /// Whether an earlier poll has seen the data arrive, or the device fail.
    pub(crate) fn has_arrived(&self) -> bool {
        self.mapped.get().is_some() || self.lent().staging.gpu.check().is_err()
    }

    /// Whether the data has arrived. It never blocks.
    pub(crate) fn is_ready(&self) -> Result<bool> {
        if self.mapped.get().is_none() {
            self.lent().staging.gpu.tick()?;
        }
        Ok(self.mapped.get().is_some())
    }

    /// Blocks until the data has arrived, and hands it to `convert`.
    pub(crate) fn wait<T>(&self, convert: impl FnOnce(&[u8]) -> T) -> Result<T> {
        let gpu = &self.lent().staging.gpu;
        // A software adapter needs the cores that spinning would take.
        let spin_until = Instant::now() + if gpu.is_software() { Duration::ZERO } else { SPIN };
        while !self.is_ready()? {
            if Instant::now() >= spin_until {
                gpu.wait(self.submission.clone())?;
            }
        }
        let failed = |error: &dyn std::fmt::Display| gpu.fail(format!("a read failed: {error}"));
        if let Some(Err(error)) = self.mapped.get() {
            return Err(failed(error));
        }
        let view = mapped(self.lent().get()).map_err(|error| failed(&error))?;
        Ok(convert(&view[..self.bytes as usize]))
    }
}

impl Drop for Readback {
    fn drop(&mut self) {
        // A buffer whose mapping is still on its way is not reused: wgpu frees it when that is done.
        if let (Some(Ok(())), Some(lent)) = (self.mapped.get(), self.lent.take()) {
            lent.get().unmap();
            lent.staging.give_back(lent.counted);
        }
    }
}
