//! Copies to the host, through pooled staging buffers.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, OnceLock};
use std::time::Duration;

use wgpu::BufferUsages;

use super::encoder::Encoder;
use crate::error::{Error, Result};
use crate::gpu::{Gpu, IN_BROWSER, Receipts, Submission, announce_arrival, mapped};
use crate::memory::{Fate, Hold, Memory, Sources};
use crate::util::{Instant, lock};
use torch_plan::size_class;

/// Idle staging buffers are kept up to this total, or this number. The latest is always kept.
const IDLE_BYTES: u64 = 32 << 20;
const IDLE_BUFFERS: usize = 128;

/// A sleeping thread takes tens of microseconds to wake, so a blocking read polls this long first.
const SPIN: Duration = Duration::from_millis(2);

const NEVER_RAN: &str = "work that was submitted never ran; the driver's watchdog ended it, or \
                         the engine's encoder that held it was not valid";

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

/// A copy on its way to the host.
pub(crate) struct Readback {
    staging: Arc<Staging>,
    /// `None` only while dropping.
    counted: Option<Counted>,
    bytes: u64,
    /// What makes the copy, if we submitted it.
    pub(super) submission: Submission,
    /// What the count of receipts in the buffer's last words has to have reached.
    receipts: Option<u32>,
    /// `None` until the data is asked for.
    arrival: Option<Arrival>,
    /// The earlier encoders that its data comes from.
    pub(super) sources: Sources,
}

type Arrival = Arc<OnceLock<Result<(), Loss>>>;

enum Loss {
    Failed(wgpu::BufferAsyncError),
    /// With the hold of the engine's encoder that the copy was in.
    Dropped(Option<Arc<Hold>>),
}

/// The callback of a mapping. Anyone's submit may run it, so it only sets a flag.
struct MapCallback(Arrival, Option<Arc<Hold>>);

impl MapCallback {
    fn announce(self, result: Result<(), wgpu::BufferAsyncError>) {
        let _ = self.0.set(result.map_err(Loss::Failed));
    }
}

impl Drop for MapCallback {
    fn drop(&mut self) {
        let _ = self.0.set(Err(Loss::Dropped(self.1.take())));
        announce_arrival();
    }
}

impl Staging {
    pub(super) fn new(gpu: Arc<Gpu>, memory: Arc<Memory>) -> Self {
        Self { gpu, memory, idle: Mutex::default() }
    }

    /// Room for a copy of `bytes`.
    pub(super) fn take(self: &Arc<Self>, bytes: u64) -> Result<Readback> {
        let size = size_class(whole_words(bytes).max(4096), 1) + Receipts::BYTES;
        let size = size.min(self.gpu.limits.max_buffer_size);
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
        let (staging, counted) = (self.clone(), Some(counted));
        let (submission, receipts, arrival, sources) = Default::default();
        Ok(Readback { staging, counted, bytes, submission, receipts, arrival, sources })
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

impl Readback {
    fn buffer(&self) -> &wgpu::Buffer {
        &self.counted.as_ref().expect("the buffer is held until the drop").buffer
    }

    /// Encodes the copy, along with the proof that it and all our work before it ran. Only a tensor
    /// as large as a buffer can be leaves no room for that.
    pub(super) fn copy(&mut self, encoder: &mut Encoder, from: &wgpu::Buffer, offset: u64) {
        let (gpu, count_at) = (&self.staging.gpu, self.count_at());
        encoder.sign(gpu);
        self.copy_unchecked(encoder, from, offset);
        if gpu.wants_receipts && whole_words(self.bytes) <= count_at {
            gpu.receipts.copy_count(encoder.copies(), self.buffer(), count_at);
            self.receipts = Some(gpu.receipts.submitted().wrapping_add(encoder.receipts));
        }
    }

    pub(super) fn copy_unchecked(&self, encoder: &mut Encoder, from: &wgpu::Buffer, offset: u64) {
        let bytes = whole_words(self.bytes);
        encoder.copies().copy_buffer_to_buffer(from, offset, self.buffer(), 0, bytes);
    }

    fn count_at(&self) -> u64 {
        (self.buffer().size() / Receipts::BYTES - 1) * Receipts::BYTES
    }

    /// Asks for the data of a copy that has been submitted.
    pub(crate) fn fetch(mut self) -> Self {
        let callback = MapCallback(self.arrival.insert(Arrival::default()).clone(), None);
        let map = || self.buffer().map_async(wgpu::MapMode::Read, .., |it| callback.announce(it));
        // The callback gets the error too.
        let _ = self.staging.gpu.guard(map);
        self
    }

    /// Asks for the data once `encoder`, which has the copy, is submitted.
    pub(super) fn fetch_after(
        mut self,
        encoder: &wgpu::CommandEncoder,
        hold: Option<Arc<Hold>>,
    ) -> Self {
        let callback = MapCallback(self.arrival.insert(Arrival::default()).clone(), hold);
        encoder.map_buffer_on_submit(self.buffer(), wgpu::MapMode::Read, .., |result| {
            callback.announce(result);
        });
        self
    }

    fn outcome(&self) -> Option<&Result<(), Loss>> {
        self.arrival.as_ref()?.get()
    }

    /// Whether an earlier poll has seen the data arrive, or it never will.
    pub(crate) fn has_arrived(&self) -> bool {
        self.outcome().is_some() || self.staging.gpu.check().is_err()
    }

    /// Whether the data has arrived. It never blocks.
    pub(crate) fn is_ready(&self) -> Result<bool> {
        if self.outcome().is_none() {
            self.staging.gpu.tick()?;
        }
        Ok(self.outcome().is_some())
    }

    /// Blocks until the data has arrived, and hands it to `convert`.
    pub(crate) fn wait<T>(&self, convert: impl FnOnce(&[u8]) -> T) -> Result<T> {
        let gpu = &self.staging.gpu;
        let spin_until = Instant::now() + if gpu.spins() { SPIN } else { Duration::ZERO };
        while !self.is_ready()? {
            if IN_BROWSER {
                return Err(Error::WouldBlock { instead: "await the tensor's `read()`" });
            }
            if Instant::now() >= spin_until {
                gpu.wait(self.submission.clone())?;
            }
        }
        // In a browser, the commands may have been refused and the buffer mapped all the same.
        gpu.check()?;
        self.sources.check(true)?;
        match self.outcome() {
            Some(Err(Loss::Failed(error))) => {
                gpu.check_for_loss()?;
                Err(gpu.fail(format!("a read failed: {error}")))
            }
            Some(Err(Loss::Dropped(Some(hold)))) => {
                hold.settle(Fate::Discarded);
                Err(hold.error())
            }
            Some(Err(Loss::Dropped(None))) => {
                Err(Error::Device { reason: "a read was never submitted".to_owned() })
            }
            _ => {
                let contents = mapped(gpu, self.buffer())?;
                let count = &contents[self.count_at() as usize..][..Receipts::BYTES as usize];
                let [count, strayed]: [u32; 2] = bytemuck::pod_read_unaligned(count);
                match self.receipts {
                    Some(least) if Receipts::is_behind(count, least) => {
                        Err(gpu.fail(NEVER_RAN.to_owned()))
                    }
                    Some(_) if strayed != 0 => {
                        Err(gpu.fail("a kernel reached outside a binding".to_owned()))
                    }
                    _ => Ok(convert(&contents[..self.bytes as usize])),
                }
            }
        }
    }
}

fn whole_words(bytes: u64) -> u64 {
    bytes.max(1).next_multiple_of(wgpu::COPY_BUFFER_ALIGNMENT)
}

impl Drop for Readback {
    fn drop(&mut self) {
        match (&self.arrival, self.outcome()) {
            (None, _) => {}
            // A buffer that went with its device cannot be unmapped.
            (_, Some(Ok(()))) if self.staging.gpu.guard(|| self.buffer().unmap()).is_ok() => {}
            // A buffer whose mapping is still on its way is not reused: wgpu frees it when that is done.
            _ => return,
        }
        self.counted.take().into_iter().for_each(|counted| self.staging.give_back(counted));
    }
}
