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
use crate::memory::{Block, LiveTensor};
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
    /// Where it waits until it has an outcome.
    pub(super) pending: Option<Ticket>,
    outcome: OnceLock<Result<Arc<Block>>>,
    /// A copy that was made along with it, because a read was expected.
    pub(super) copy: Mutex<Option<Readback>>,
    /// Whether it has been read. If it is a capture's result, so will the next replay's be.
    pub(super) was_read: AtomicBool,
    waiting: Mutex<Waiting>,
    resolved: Condvar,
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
        let _ = value.outcome.set(outcome);
        value
    }

    pub(crate) fn outcome(&self) -> Option<&Result<Arc<Block>>> {
        self.outcome.get()
    }

    /// Its memory, if it is ready and nothing else could see a write to that.
    pub(crate) fn own_block(self: &mut Arc<Self>) -> Option<&Arc<Block>> {
        let block = Arc::get_mut(self)?.outcome.get()?.as_ref().ok()?;
        (Arc::strong_count(block) == 1 && block.may_be_overwritten()).then_some(block)
    }

    /// Makes it stand for the contents of `block`, and gives its old memory. It allocates only if it
    /// has a clone, which keeps the old contents.
    pub(crate) fn repoint(self: &mut Arc<Self>, block: Arc<Block>) -> Option<Arc<Block>> {
        let Some(own) = Arc::get_mut(self) else {
            *self = Self::ready(self.device.clone(), self.shape, self.dtype, Ok(block));
            return None;
        };
        (own.pending, own.cut_in, own.copy, own.was_read) = Default::default();
        std::mem::replace(&mut own.outcome, Ok(block).into()).into_inner()?.ok()
    }

    /// Tells waiting threads that the outcome is on its way, however long its kernels take to compile.
    pub(super) fn mark_running(&self) {
        lock(&self.waiting).running = true;
    }

    pub(super) fn resolve(&self, outcome: Result<Arc<Block>>) {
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
        if self.outcome().is_none() {
            with_stack(|stack| stack.flush_value(self));
        }
        if let (None, Some(task)) = (self.outcome(), task) {
            let mut waiting = lock(&self.waiting);
            if !waiting.tasks.iter().any(|known| known.will_wake(task)) {
                waiting.tasks.push(task.clone());
            }
        }
        self.outcome().cloned()
    }

    /// The data, waiting for another thread's scope if need be.
    pub(crate) fn block(&self) -> Result<Arc<Block>> {
        self.poll(None).unwrap_or_else(|| self.wait())
    }

    pub(super) fn wait(&self) -> Result<Arc<Block>> {
        let mut waiting = lock(&self.waiting);
        loop {
            waiting.threads = true;
            let unresolved = |_: &mut Waiting| self.outcome().is_none();
            (waiting, _) = self
                .resolved
                .wait_timeout_while(waiting, PATIENCE, unresolved)
                .unwrap_or_else(PoisonError::into_inner);
            match self.outcome() {
                Some(outcome) => return outcome.clone(),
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
