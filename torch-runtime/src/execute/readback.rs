//! Copies to the host, through pooled staging buffers.

use std::sync::{Arc, Mutex, OnceLock};
use std::time::Duration;

use wgpu::BufferUsages;

use super::encoder::Encoder;
use super::faults::Audit;
use crate::error::{Error, Fault, Result};
use crate::gpu::{Gpu, IN_BROWSER, Receipts, Submission, announce_arrival, mapped};
use crate::memory::{Doubts, Fate, Hold, Memory, Sources, Transfer};
use crate::util::{Instant, lock};
use torch_plan::size_class;

/// Idle staging buffers are kept up to this total, or this number. The latest is always kept.
const IDLE_BYTES: u64 = 32 << 20;
const IDLE_BUFFERS: usize = 128;

/// Each buffer has this much room for an audit, so that whether a read has one changes no allocation.
const AUDIT_BYTES: u64 = 4096;

/// A sleeping thread takes tens of microseconds to wake, so a blocking read polls this long first.
const SPIN: Duration = Duration::from_millis(2);

const NEVER_RAN: &str = "work that was submitted never ran; the driver's watchdog ended it, or \
                         the engine's encoder that held it was not valid";

pub(super) struct Staging {
    memory: Arc<Memory>,
    /// The longest idle first.
    idle: Mutex<Vec<Transfer>>,
    gpu: Arc<Gpu>,
}

/// A copy on its way to the host.
pub(crate) struct Readback {
    staging: Arc<Staging>,
    /// `None` only while dropping.
    counted: Option<Transfer>,
    bytes: u64,
    /// What makes the copy, if we submitted it.
    pub(super) submission: Submission,
    /// What the count of receipts in the buffer's last words has to have reached.
    receipts: Option<u32>,
    /// `None` until the data is asked for.
    arrival: Option<Arrival>,
    /// The earlier encoders that its data comes from.
    pub(super) sources: Sources,
    /// The engine's encoder that the copy is in, if it is in one.
    encoder: Option<Arc<Hold>>,
    /// The checks that its data was computed through.
    doubts: Doubts,
    /// The entries of those that had no verdict. Their copy lies after the data.
    audit: Audit,
    /// Or that copy is a read of its own, if the data fills a buffer.
    audit_apart: Option<Box<Self>>,
}

type Arrival = Arc<OnceLock<Result<(), Loss>>>;

enum Loss {
    Failed(wgpu::BufferAsyncError),
    Dropped,
}

/// The callback of a mapping. Anyone's submit may run it, so it only sets a flag.
struct MapCallback(Arrival);

impl MapCallback {
    fn announce(self, result: Result<(), wgpu::BufferAsyncError>) {
        let _ = self.0.set(result.map_err(Loss::Failed));
    }
}

impl Drop for MapCallback {
    fn drop(&mut self) {
        let _ = self.0.set(Err(Loss::Dropped));
        announce_arrival();
    }
}

impl Staging {
    pub(super) fn new(gpu: Arc<Gpu>, memory: Arc<Memory>) -> Self {
        Self { gpu, memory, idle: Mutex::default() }
    }

    /// Room for a copy of `bytes`.
    pub(super) fn take(self: &Arc<Self>, bytes: u64) -> Result<Readback> {
        self.take_with_room(bytes, 0)
    }

    /// Room for a copy of a tensor, which gives an error if any of its `doubts` has raised a fault.
    pub(super) fn take_doubted(self: &Arc<Self>, bytes: u64, doubts: Doubts) -> Result<Readback> {
        let audit = Audit::of(doubts.unjudged());
        let mut copy = self.take_with_room(bytes, audit.bytes())?;
        match audit.bytes() {
            0 => {}
            room if whole_words(bytes) + room <= copy.count_at() => copy.audit = audit,
            room => copy.audit_apart = Some(Box::new(self.take_for_audit(audit, room)?)),
        }
        copy.doubts = doubts;
        Ok(copy)
    }

    /// Room for an audit alone, of at least `room` bytes.
    pub(super) fn take_for_audit(self: &Arc<Self>, audit: Audit, room: u64) -> Result<Readback> {
        let mut copy = self.take_with_room(0, room.max(audit.bytes()))?;
        copy.audit = audit;
        Ok(copy)
    }

    fn take_with_room(self: &Arc<Self>, bytes: u64, room: u64) -> Result<Readback> {
        let size = size_class(whole_words(bytes).max(4096), 1)
            + room.max(AUDIT_BYTES).next_power_of_two()
            + Receipts::BYTES;
        let size = size.min(self.gpu.limits.max_buffer_size);
        let fits = |idle: &Transfer| (size..=4 * size).contains(&idle.buffer.size());
        let mut idle = lock(&self.idle);
        let counted = match idle.iter().rposition(fits) {
            Some(at) => idle.remove(at),
            None => {
                let usage = BufferUsages::MAP_READ | BufferUsages::COPY_DST;
                Transfer::new(&self.memory, "torch-scope reads", size, usage)?
            }
        };
        let (staging, counted) = (self.clone(), Some(counted));
        let (submission, receipts, arrival, sources, encoder, doubts, audit, audit_apart) =
            Default::default();
        Ok(Readback {
            staging,
            counted,
            bytes,
            submission,
            receipts,
            arrival,
            sources,
            encoder,
            doubts,
            audit,
            audit_apart,
        })
    }

    fn give_back(&self, counted: Transfer) {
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
        self.copy_audit(encoder);
        self.copy_unchecked(encoder, from, offset);
    }

    /// Encodes all of that but the data.
    pub(super) fn copy_audit(&mut self, encoder: &mut Encoder) {
        let (gpu, count_at) = (&self.staging.gpu, self.count_at());
        encoder.sign(gpu);
        self.audit.copy(encoder, self.buffer(), whole_words(self.bytes));
        if gpu.wants_receipts && whole_words(self.bytes) <= count_at {
            gpu.receipts.copy_count(encoder.copies(), self.buffer(), count_at);
            self.receipts = Some(gpu.receipts.submitted().wrapping_add(encoder.receipts));
        }
        self.audit_apart.iter_mut().for_each(|audit| audit.copy_audit(encoder));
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
        self.audit_apart = self.audit_apart.take().map(|audit| Box::new(audit.fetch()));
        let callback = MapCallback(self.arrival.insert(Arrival::default()).clone());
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
        let audit = self.audit_apart.take();
        self.audit_apart = audit.map(|it| Box::new(it.fetch_after(encoder, hold.clone())));
        self.encoder = hold;
        let callback = MapCallback(self.arrival.insert(Arrival::default()).clone());
        encoder.map_buffer_on_submit(self.buffer(), wgpu::MapMode::Read, .., |result| {
            callback.announce(result);
        });
        self
    }

    fn outcome(&self) -> Option<&Result<(), Loss>> {
        let has_audit = self.audit_apart.as_ref().is_none_or(|audit| audit.outcome().is_some());
        // Until its encoder has a fate, that may have been submitted ahead of one that it needs.
        let has_fate = || self.encoder.as_ref().is_none_or(|encoder| encoder.fate().is_some());
        self.arrival.as_ref()?.get().filter(|arrival| has_audit && (arrival.is_err() || has_fate()))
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

    /// Blocks until its audit has arrived, and gives those runs their verdicts.
    pub(super) fn wait_for_audit(&self) -> Result<()> {
        self.wait(drop_bytes)
    }

    /// Blocks until the data has arrived, and hands it to `convert`.
    pub(crate) fn wait<T>(&self, convert: impl FnOnce(&[u8]) -> T) -> Result<T> {
        self.wait_for_bytes(|bytes| self.doubts.check().map(|()| convert(bytes)))?
    }

    /// Like [`Self::wait`], but a fault comes with the data, and is still reported.
    pub(super) fn wait_despite_faults(
        &self,
        receive: impl FnOnce(&[u8], Option<Fault>),
    ) -> Result<()> {
        self.wait_for_bytes(|bytes| receive(bytes, self.doubts.first_fault()))
    }

    fn wait_for_bytes<T>(&self, convert: impl FnOnce(&[u8]) -> T) -> Result<T> {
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
        match (self.outcome(), &self.encoder) {
            (Some(Err(Loss::Failed(error))), _) => {
                gpu.check_for_loss()?;
                Err(gpu.fail(format!("a read failed: {error}")))
            }
            (Some(Err(Loss::Dropped)), Some(encoder)) => {
                encoder.report(false);
                Err(encoder.error())
            }
            (Some(Err(Loss::Dropped)), None) => {
                Err(Error::Device { reason: "a read was never submitted".to_owned() })
            }
            (_, Some(encoder)) if encoder.fate() == Some(Fate::Spoilt) => Err(encoder.error()),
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
                    _ => {
                        self.audit.judge(&contents[whole_words(self.bytes) as usize..]);
                        self.audit_apart.iter().try_for_each(|audit| audit.wait_for_audit())?;
                        Ok(convert(&contents[..self.bytes as usize]))
                    }
                }
            }
        }
    }
}

fn drop_bytes(_: &[u8]) {}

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
