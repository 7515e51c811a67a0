//! Scopes at run time: this thread's stack of them, what they record, and how that is run.

mod call;
mod custom;
mod dry_run;
mod engine;
mod extract;
mod finite;
mod flush;
mod joined;
mod moves;
mod notes;
mod reads;
mod recording;
mod send;
mod stack;
mod tape;
mod undo;
mod value;
mod widest;

pub(crate) use call::Call;
pub(crate) use custom::Bound;
pub use dry_run::{DryRun, dry_run, rehearses_a_wait};
pub(crate) use dry_run::{find_kernels, rehearsal};
pub use joined::in_open_scope;
pub(crate) use recording::{View, ViewId};
pub(crate) use stack::{Entry, Exit, Handle, ScopeId, Stack, with_sink, with_stack};
pub(crate) use tape::{Flow, Forward, Junction};
pub(crate) use undo::{Learner, Parts, SetAside, Undo};
pub(crate) use value::Value;

use crate::device::{Device, current};
use crate::error::{Result, or_panic};
use crate::gpu::is_capturing;
use crate::replay::Sink;

impl Device {
    /// See [`synchronize`].
    #[track_caller]
    pub fn synchronize(&self) {
        or_panic(self.try_synchronize());
    }

    /// Like [`synchronize`], but returns an error where that panics.
    pub fn try_synchronize(&self) -> Result<()> {
        self.run_pending()?;
        self.executor().synchronize()
    }

    /// Whether a scope that this thread opened on it now would be inside another.
    pub fn is_in_scope(&self) -> bool {
        with_stack(|stack| stack.recordings.last().is_some_and(|open| open.device == *self))
    }

    /// Whether what this thread computes on it now could be read before going on. It could not in a
    /// [`capture`](crate::capture), a [`job`](crate::job), a [`dry_run`] or [`record`](Self::record).
    pub fn can_read(&self) -> bool {
        let on_the_queue = with_stack(|stack| matches!(stack.sink.on(self), Sink::Queue));
        on_the_queue && !is_capturing() && !self.executor().gpu.is_recording()
    }

    /// Submits what this thread's open scopes have escaped so far.
    pub(crate) fn run_pending(&self) -> Result<()> {
        with_stack(|stack| stack.flush_device(self))
    }
}

/// Runs what this thread's open scopes have escaped so far on the default device, then blocks until
/// that device has finished all its work. A browser cannot block, so there it only submits.
#[track_caller]
pub fn synchronize() {
    current().synchronize();
}
