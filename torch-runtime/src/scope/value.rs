//! What an owned tensor points to: data that is ready, still pending in a scope, or failed.

use std::panic::Location;
use std::sync::atomic::AtomicBool;
use std::sync::{Arc, Condvar, Mutex, OnceLock, PoisonError};
use std::task::Waker;
use std::time::Duration;

use torch_shaders::DType;

use super::stack::{Later, later};
use super::{Call, with_stack};
use crate::device::Device;
use crate::error::{Error, Result};
use crate::execute::Readback;
use crate::gpu::callback_depth;
use crate::memory::{Block, LiveTensor, Versions};
use crate::shape::Shape;
use crate::util::lock;

/// How long a thread waits for another's open scope. Once that scope is running, it waits on.
const PATIENCE: Duration = Duration::from_secs(5);

/// An owned value. Its data is contiguous.
pub(crate) struct Value {
    pub(crate) device: Device,
    pub(crate) shape: Shape,
    pub(crate) dtype: DType,
    pub(crate) bytes: u64,
    /// Its place in the device's census.
    number: u64,
    /// The line that made or escaped it.
    pub(crate) origin: &'static Location<'static>,
    /// The recording, if any, in which it was escaped from a value that needed a gradient.
    pub(super) cut_in: Option<u64>,
    /// The recording and the view that it was escaped from, if it keeps its gradient there.
    pub(super) joined: OnceLock<(u64, super::Handle)>,
    /// Where it waits until it has an outcome.
    pub(super) pending: Option<Ticket>,
    outcome: OnceLock<Outcome>,
    /// A copy that was made along with it, because a read was expected.
    pub(super) copy: Mutex<Option<Readback>>,
    /// Whether it has been read. If it is a capture's result, so will the next replay's be.
    pub(super) was_read: AtomicBool,
    waiting: Mutex<Waiting>,
    resolved: Condvar,
}

enum Outcome {
    Final(Result<Arc<Block>>),
    /// The work that writes it may yet be dropped.
    Provisional(Arc<Versions>),
}

impl Outcome {
    /// The last of `blocks`, or an earlier one if that is lost.
    fn latest(blocks: Vec<Arc<Block>>) -> Self {
        Versions::new(blocks).map_or_else(|block| Self::Final(Ok(block)), Self::Provisional)
    }
}

/// A place among a recording's escapes.
#[derive(Clone, Copy)]
pub(super) struct Ticket {
    pub(super) recording: u64,
    pub(super) number: u64,
}

#[derive(Default)]
struct Waiting {
    running: bool,
    threads: bool,
    tasks: Vec<Waker>,
}

impl Value {
    pub(super) fn new(
        device: Device,
        shape: Shape,
        dtype: DType,
        pending: Option<Ticket>,
        cut_in: Option<u64>,
    ) -> Arc<Self> {
        let (origin, bytes) =
            (Call::location(), (shape.numel() as u64).saturating_mul(dtype.size() as u64));
        let number = lock(&device.executor().memory.census).add(LiveTensor {
            shape,
            dtype,
            bytes,
            location: origin,
        });
        let (outcome, copy, was_read, waiting, resolved) = Default::default();
        Arc::new(Self {
            device,
            shape,
            dtype,
            bytes,
            number,
            origin,
            cut_in,
            joined: OnceLock::new(),
            pending,
            outcome,
            copy,
            was_read,
            waiting,
            resolved,
        })
    }

    pub(crate) fn ready(
        device: Device,
        shape: Shape,
        dtype: DType,
        outcome: Result<Arc<Block>>,
    ) -> Arc<Self> {
        let value = Self::new(device, shape, dtype, None, None);
        let _ = value.outcome.set(Outcome::Final(outcome));
        value
    }

    pub(crate) fn is_pending(&self) -> bool {
        self.outcome.get().is_none()
    }

    pub(crate) fn outcome(&self) -> Option<Result<Arc<Block>>> {
        Some(match self.outcome.get()? {
            Outcome::Final(Ok(block)) if block.has_expired() => Err(Error::DryRun),
            Outcome::Final(outcome) => outcome.clone(),
            Outcome::Provisional(versions) => Ok(versions.with(|latest, _| latest.clone())),
        })
    }

    /// Whether the work that was to make it has failed, or was dropped.
    pub(crate) fn has_failed(&self) -> bool {
        self.outcome().is_some_and(|outcome| !outcome.is_ok_and(|block| !block.is_lost()))
    }

    /// The blocks that it goes back to if the one that it has now is lost, the latest last.
    pub(super) fn earlier(&self) -> Vec<Arc<Block>> {
        match self.outcome.get() {
            Some(Outcome::Provisional(versions)) => versions.with(|_, earlier| earlier.to_vec()),
            _ => Vec::new(),
        }
    }

    /// Its memory, if it is ready and nothing else could see a write to that.
    pub(crate) fn own_block(self: &mut Arc<Self>) -> Option<Arc<Block>> {
        let block = Arc::get_mut(self)?.outcome()?.ok()?;
        // The value's own reference, and this one.
        (block.sharers() == 2 && block.may_be_overwritten()).then_some(block)
    }

    /// Makes it stand for the contents of `block`, and gives its old memory. If the work that writes
    /// `block` `may_be_dropped`, it then goes back to that. It allocates only if it has a clone, which
    /// keeps the old contents.
    pub(crate) fn repoint(
        self: &mut Arc<Self>,
        block: Arc<Block>,
        may_be_dropped: bool,
    ) -> Option<Arc<Block>> {
        let (old, mut blocks) = (self.outcome().and_then(Result::ok), self.earlier());
        let is_in_place = old.as_ref().is_some_and(|old| Arc::ptr_eq(old, &block));
        let outcome = match &old {
            Some(old) if may_be_dropped && !(is_in_place && blocks.is_empty()) => {
                blocks.extend([old.clone(), block]);
                Outcome::latest(blocks)
            }
            _ => Outcome::Final(Ok(block)),
        };
        let Some(own) = Arc::get_mut(self) else {
            *self = Self::new(self.device.clone(), self.shape, self.dtype, None, None);
            let _ = self.outcome.set(outcome);
            return None;
        };
        (own.pending, own.cut_in, own.copy, own.was_read, own.joined) = Default::default();
        own.outcome = outcome.into();
        old
    }

    /// Tells waiting threads that the outcome is on its way, however long its kernels take to compile.
    pub(super) fn mark_running(&self) {
        lock(&self.waiting).running = true;
    }

    pub(super) fn resolve(&self, outcome: Result<Arc<Block>>) {
        self.announce(Outcome::Final(outcome));
    }

    /// Like [`Self::resolve`], with the last of `blocks`. It goes back to the one before if that is lost.
    pub(super) fn resolve_over(&self, blocks: Vec<Arc<Block>>) {
        self.announce(Outcome::latest(blocks));
    }

    fn announce(&self, outcome: Outcome) {
        let _ = self.outcome.set(outcome);
        let Waiting { threads, tasks, .. } = std::mem::take(&mut *lock(&self.waiting));
        if threads {
            self.resolved.notify_all();
        }
        tasks.into_iter().map(Later::Wake).for_each(later);
    }

    /// The outcome, running this thread's recording for it if need be. It never waits: while the
    /// value is pending on another thread, it gives `None` and wakes `task` later.
    pub(crate) fn poll(&self, task: Option<&Waker>) -> Option<Result<Arc<Block>>> {
        if self.is_pending() {
            with_stack(|stack| stack.flush_value(self));
        }
        if let Some(task) = task.filter(|_| self.is_pending()) {
            let mut waiting = lock(&self.waiting);
            if !waiting.tasks.iter().any(|known| known.will_wake(task)) {
                waiting.tasks.push(task.clone());
            }
        }
        self.outcome()
    }

    /// The data, waiting for another thread's scope if need be.
    pub(crate) fn block(&self) -> Result<Arc<Block>> {
        self.poll(None).unwrap_or_else(|| self.wait())
    }

    pub(super) fn wait(&self) -> Result<Arc<Block>> {
        let mut waiting = lock(&self.waiting);
        loop {
            waiting.threads = true;
            let unresolved = |_: &mut Waiting| self.is_pending();
            (waiting, _) = self
                .resolved
                .wait_timeout_while(waiting, PATIENCE, unresolved)
                .unwrap_or_else(PoisonError::into_inner);
            match self.outcome() {
                Some(outcome) => return outcome,
                // A callback may have interrupted the very run that it would wait for.
                None if waiting.running && callback_depth() == 0 => {}
                None => {
                    return Err(Error::StillPending { escaped_at: self.origin, waited: PATIENCE });
                }
            }
        }
    }
}

impl Drop for Value {
    fn drop(&mut self) {
        lock(&self.device.executor().memory.census).remove(self.number);
    }
}
