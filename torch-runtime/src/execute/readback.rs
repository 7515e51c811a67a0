//! Copies to the host, through pooled staging buffers.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, OnceLock};
use std::time::Duration;

use wgpu::BufferUsages;

use crate::error::{Error, Result};
use crate::gpu::{Gpu, IN_BROWSER, Submission, announce_arrival, mapped};
use crate::memory::{Fate, Hold, Memory};
use crate::plan::size_class;
use crate::util::{Instant, lock};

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

/// A copy on its way to the host.
pub(crate) struct Readback {
    staging: Arc<Staging>,
    /// `None` only while dropping.
    counted: Option<Counted>,
    bytes: u64,
    /// What makes the copy, if we submitted it.
    pub(super) submission: Submission,
    /// `None` until the data is asked for.
    arrival: Option<Arrival>,
}

type Arrival = Arc<OnceLock<Result<(), Loss>>>;

enum Loss {
    Failed(wgpu::BufferAsyncError),
    /// With the hold of the host's encoder that the copy was in.
    Dropped(Option<Arc<Hold>>),
}

/// The callback of a mapping. Anyone's submit may run it, so it only sets a flag.
struct Herald(Arrival, Option<Arc<Hold>>);

impl Herald {
    fn announce(self, result: Result<(), wgpu::BufferAsyncError>) {
        let _ = self.0.set(result.map_err(Loss::Failed));
    }
}

impl Drop for Herald {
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
        let size = size_class(whole_words(bytes).max(4096), 1).min(self.gpu.limits.max_buffer_size);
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
        Ok(Readback { staging, counted, bytes, submission: None, arrival: None })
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

    pub(super) fn copy(
        &self,
        encoder: &mut wgpu::CommandEncoder,
        from: &wgpu::Buffer,
        offset: u64,
    ) {
        encoder.copy_buffer_to_buffer(from, offset, self.buffer(), 0, whole_words(self.bytes));
    }

    /// Asks for the data of a copy that has been submitted.
    pub(crate) fn fetch(mut self) -> Self {
        let herald = Herald(self.arrival.insert(Arrival::default()).clone(), None);
        self.buffer().map_async(wgpu::MapMode::Read, .., |result| herald.announce(result));
        self
    }

    /// Asks for the data once `encoder`, which has the copy, is submitted.
    pub(super) fn fetch_after(
        mut self,
        encoder: &wgpu::CommandEncoder,
        hold: Option<Arc<Hold>>,
    ) -> Self {
        let herald = Herald(self.arrival.insert(Arrival::default()).clone(), hold);
        encoder.map_buffer_on_submit(self.buffer(), wgpu::MapMode::Read, .., |result| {
            herald.announce(result);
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
        // A software adapter needs the cores that spinning would take.
        let spin_until = Instant::now() + if gpu.is_software() { Duration::ZERO } else { SPIN };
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
        let failed = |error: &dyn std::fmt::Display| gpu.fail(format!("a read failed: {error}"));
        match self.outcome() {
            Some(Err(Loss::Failed(error))) => Err(failed(error)),
            Some(Err(Loss::Dropped(Some(hold)))) => {
                hold.settle(Fate::Discarded);
                Err(hold.error())
            }
            Some(Err(Loss::Dropped(None))) => {
                Err(Error::Device { reason: "a read was never submitted".to_owned() })
            }
            _ => Ok(convert(
                &mapped(self.buffer()).map_err(|error| failed(&error))?[..self.bytes as usize],
            )),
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
            (_, Some(Ok(()))) => self.buffer().unmap(),
            // A buffer whose mapping is still on its way is not reused: wgpu frees it when that is done.
            _ => return,
        }
        self.counted.take().into_iter().for_each(|counted| self.staging.give_back(counted));
    }
}
