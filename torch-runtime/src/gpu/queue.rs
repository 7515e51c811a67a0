//! Uploading, submitting and waiting, none of which panics when the device is lost.

use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use wgpu::{PollStatus, PollType};

use super::{Gpu, IN_BROWSER, Submission, exit, thread, version};
use crate::error::{Error, Result};
use crate::util::{Instant, lock};

/// Submitting waits for the GPU so that at most twice this many submissions are in flight.
const SUBMITS_PER_FENCE: u64 = 32;

/// Uploads are staged in chunks of this size, at most a few at once: running out of staging memory
/// loses the device.
pub(crate) const UPLOAD_CHUNK: usize = 8 << 20;

/// Where panics cannot be caught, wgpu is polled only for this long after a submit has found the
/// device alive. A watchdog takes seconds to reset a GPU.
const SAFE_TO_POLL: Duration = Duration::from_millis(2);
/// The sleep between the empty submits that take the place of polls after that.
const BETWEEN_SUBMITS: Duration = Duration::from_millis(1);

#[derive(Default)]
pub(super) struct QueueState {
    /// What to wait for before the queue gets much longer.
    fence: Mutex<Option<Fence>>,
    /// The bytes staged for upload since the last fence.
    staged: AtomicU64,
    has_unsent_uploads: AtomicBool,
    /// Whether a poll has found all our work done.
    is_drained: AtomicBool,
    /// When we last submitted work. It is kept only where panics cannot be caught.
    last_submit: Mutex<Option<Instant>>,
}

/// A point in the queue.
enum Fence {
    Index(Submission),
    /// Set by a callback when the queue gets there.
    Flag(Arc<AtomicBool>),
}

impl Gpu {
    /// Writes `bytes` before all work that is submitted from now on.
    pub(crate) fn write(
        self: &Arc<Self>,
        buffer: &wgpu::Buffer,
        offset: u64,
        bytes: &[u8],
    ) -> Result<()> {
        self.send_gathered();
        for (at, chunk) in (offset..).step_by(UPLOAD_CHUNK).zip(bytes.chunks(UPLOAD_CHUNK)) {
            let staged = || self.state.staged.fetch_add(chunk.len() as u64, Relaxed);
            if !self.is_recording() && staged() >= 2 * UPLOAD_CHUNK as u64 {
                self.advance_fence(self.send_uploads()?)?;
            }
            self.guard(|| self.queue.write_buffer(buffer, at, chunk))?;
            self.state.has_unsent_uploads.store(true, Relaxed);
        }
        self.check()
    }

    fn send_uploads(self: &Arc<Self>) -> Result<Submission> {
        let mut encoder = self.encoder();
        self.receipts.issue(&mut encoder.begin_compute_pass(&Default::default()));
        self.submit(encoder, 1)
    }

    pub(crate) fn encoder(&self) -> wgpu::CommandEncoder {
        self.device
            .create_command_encoder(&wgpu::CommandEncoderDescriptor { label: Some("torch-scope") })
    }

    /// Submits an encoder that has issued this many receipts.
    pub(crate) fn submit(
        self: &Arc<Self>,
        encoder: wgpu::CommandEncoder,
        receipts: u32,
    ) -> Result<Submission> {
        self.send_gathered();
        let index = self.send(encoder)?;
        self.receipts.add_submitted(receipts);
        if self.is_software() {
            exit::finish_before_exit(self);
        }
        if self.count_submit() {
            self.advance_fence(index.clone())?;
        }
        self.check().map(|()| index)
    }

    /// Hands an encoder to wgpu, and never waits for the GPU.
    pub(super) fn send(&self, encoder: wgpu::CommandEncoder) -> Result<Submission> {
        let commands = self.guard(|| encoder.finish())?;
        self.check()?;
        self.state.has_unsent_uploads.store(false, Relaxed);
        self.state.is_drained.store(false, Relaxed);
        let index = self.submit_through_gate(Some(commands));
        self.follow_submit();
        if !self.catches_panics {
            *lock(&self.state.last_submit) = Some(Instant::now());
        }
        Ok(index)
    }

    /// Counts one more submit, and tells whether a fence is due after it.
    pub(super) fn count_submit(&self) -> bool {
        (self.tally.submits.fetch_add(1, Relaxed) + 1).is_multiple_of(SUBMITS_PER_FENCE)
    }

    pub(super) fn has_unsent_uploads(&self) -> bool {
        self.state.has_unsent_uploads.load(Relaxed)
    }

    pub(super) fn submit_through_gate(&self, commands: Option<wgpu::CommandBuffer>) -> Submission {
        let _inside = self.gate.enter();
        thread::with_callbacks(|| version::submit(&self.queue, commands))
    }

    /// The end of the queue, where the submission `index` is the latest.
    fn fence(&self, index: Submission) -> Fence {
        if self.catches_panics {
            return Fence::Index(index);
        }
        let reached = Arc::new(AtomicBool::new(false));
        let flag = reached.clone();
        self.queue.on_submitted_work_done(move || flag.store(true, Relaxed));
        Fence::Flag(reached)
    }

    pub(super) fn advance_fence(&self, index: Submission) -> Result<()> {
        self.state.staged.store(0, Relaxed);
        let fence = self.fence(index);
        let previous = lock(&self.state.fence).replace(fence);
        previous.map_or(Ok(()), |previous| self.wait_for(previous))
    }

    fn wait_for(&self, fence: Fence) -> Result<()> {
        match fence {
            Fence::Index(index) => self.wait(index),
            Fence::Flag(reached) => loop {
                self.tick()?;
                if reached.load(Relaxed) {
                    return Ok(());
                }
                self.wait(None)?;
            },
        }
    }

    /// Blocks until all that was submitted is done.
    pub(crate) fn wait_for_all(&self) -> Result<()> {
        self.send_gathered();
        self.wait_for(self.fence(None))
    }

    /// Blocks until the submission `index` is done and its callbacks have run. Where panics cannot be
    /// caught it only pauses, so call it in a loop with [`Self::tick`].
    pub(crate) fn wait(&self, index: Submission) -> Result<()> {
        if self.catches_panics {
            return self.poll(PollType::Wait { submission_index: index, timeout: None }).map(drop);
        }
        match self.may_poll() {
            true => std::thread::yield_now(),
            false => std::thread::sleep(BETWEEN_SUBMITS),
        }
        self.check()
    }

    /// Blocks until all that was submitted or uploaded is done.
    pub(crate) fn finish(self: &Arc<Self>) -> Result<()> {
        /// A sleeping thread can take a tenth of a millisecond to wake, so it polls this long first.
        const SPIN: Duration = Duration::from_millis(8);
        self.send_gathered();
        if self.has_unsent_uploads() {
            self.send_uploads()?;
        }
        let start = Instant::now();
        while self.spins() && start.elapsed() < SPIN && !self.poll(PollType::Poll)?.is_queue_empty()
        {
        }
        self.wait_for_all()
    }

    /// Whether a wait should begin by polling in a loop. A software adapter needs the cores.
    pub(crate) fn spins(&self) -> bool {
        self.catches_panics && !self.is_software() && !IN_BROWSER
    }

    /// Whether a real GPU is waiting for our next submit, as it is after a read.
    pub(crate) fn is_idle(&self) -> bool {
        self.spins() && self.state.is_drained.load(Relaxed)
    }

    /// Runs the callbacks of finished work, without waiting.
    pub(crate) fn tick(&self) -> Result<()> {
        if self.catches_panics {
            return self.poll(PollType::Poll).map(drop);
        }
        self.check_for_loss()?;
        if self.may_poll() {
            return self.poll(PollType::Poll).map(drop);
        }
        // A submit polls too, and reports a loss where a poll would panic.
        self.submit_through_gate(None);
        self.check_for_loss()
    }

    fn may_poll(&self) -> bool {
        lock(&self.state.last_submit).is_some_and(|time| time.elapsed() < SAFE_TO_POLL)
    }

    pub(super) fn poll(&self, how: PollType) -> Result<PollStatus> {
        self.check()?;
        let poll = || thread::with_callbacks(|| self.device.poll(how));
        match catch_unwind(AssertUnwindSafe(poll)) {
            Ok(Ok(status)) => {
                self.state.is_drained.store(status.is_queue_empty(), Relaxed);
                self.check().map(|()| status)
            }
            Ok(Err(error)) => self.check().and(Err(Error::Device { reason: error.to_string() })),
            // If the device is not lost, the panic came from one of the engine's callbacks.
            Err(panic) => self.check_for_loss().map(|()| resume_unwind(panic)),
        }
    }
}
