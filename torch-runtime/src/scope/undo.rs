//! Puts back the gradients that a scope cleared or replaced, if that scope fails or its work is dropped.
//!
//! A write undoes itself: its value falls back to the one before. A cleared gradient has no value left
//! to do so, so the recording keeps the old one until it has run. If it runs into an encoder or a job,
//! the learner keeps the old one until that is submitted.

use std::sync::{Arc, Mutex};

use smallvec::SmallVec;

use super::recording::{Before, Recording};
use super::stack::{Later, Stack, later};
use super::value::Value;
use crate::device::Device;
use crate::memory::{Fate, Hold, Provisional};
use crate::util::lock;

/// A gradient, as the values that add up to it.
pub(crate) type Parts = SmallVec<[Arc<Value>; 1]>;

/// What has a gradient.
pub(crate) trait Learner {
    fn restore_grad(&self, parts: Parts);

    /// Keeps an old gradient, or with `None` forgets all that it keeps: it has been replaced for good.
    fn set_aside(&self, old: Option<Arc<SetAside>>);
}

/// A gradient that has been cleared or replaced.
pub(crate) struct Undo {
    pub(crate) learner: Arc<dyn Learner>,
    pub(crate) parts: Parts,
    /// Whether another has taken its place.
    pub(crate) is_replaced: bool,
    /// Whether the learner has set older ones aside.
    pub(crate) has_older: bool,
}

/// The same, by work that may yet be dropped.
pub(crate) struct SetAside {
    pub(crate) hold: Arc<Hold>,
    pub(crate) parts: Mutex<Parts>,
    pub(crate) is_replaced: bool,
}

impl SetAside {
    pub(crate) fn new(
        device: &Device,
        hold: Arc<Hold>,
        parts: Parts,
        is_replaced: bool,
    ) -> Arc<Self> {
        let old = Arc::new(Self { hold, parts: Mutex::new(parts), is_replaced });
        device.executor().memory.review_later(Arc::downgrade(&old) as _);
        old
    }
}

impl Provisional for SetAside {
    fn review(&self) -> bool {
        let fate = self.hold.fate();
        if fate.is_some_and(|fate| fate != Fate::Discarded) {
            drop(std::mem::take(&mut *lock(&self.parts)));
        }
        fate.is_none()
    }
}

impl Undo {
    /// Tells the learner that the change has been submitted, or that `hold` stands for it until it is.
    fn commit(self, device: &Device, hold: Option<Arc<Hold>>) {
        if hold.is_some() || self.has_older {
            let old = hold.map(|hold| SetAside::new(device, hold, self.parts, self.is_replaced));
            later(Later::SetAside(self.learner, old));
        }
    }
}

impl Stack {
    /// Notes that a gradient on `device` has given way to `new`.
    pub(crate) fn replace_grad(&mut self, device: &Device, undo: Undo, new: Option<&Value>) {
        let Some(recording) = self.recordings.iter_mut().rfind(|it| it.device == *device) else {
            return undo.commit(device, device.executor().hold());
        };
        if !matches!((&undo.parts[..], new), ([old], Some(new)) if recording.is_write_over(new, old))
        {
            recording.lists.undos.push(undo);
        }
    }
}

impl Recording {
    /// The position of `value` among the escapes, if it waits there.
    fn escape_of(&self, value: &Value) -> Option<usize> {
        let ticket = value.pending.filter(|it| it.recording == self.id && value.is_pending());
        Some((ticket?.number - self.first_ticket) as usize)
    }

    fn is_write_over(&self, new: &Value, old: &Value) -> bool {
        let before = self.escape_of(new).and_then(|at| self.lists.escapes[at].source.before);
        match (before, old.outcome()) {
            (Some(Before::Stored(node)), Some(Ok(block))) => {
                self.node(node).stored.as_ref().is_some_and(|it| Arc::ptr_eq(it, &block))
            }
            (Some(Before::Pending(ticket)), None) => {
                self.escape_of(old) == Some((ticket - self.first_ticket) as usize)
            }
            _ => false,
        }
    }

    /// Says whether the values that only an undo holds are `wanted`. They must not be computed for it.
    pub(super) fn want_undone_values(&mut self, first: usize, wanted: bool) {
        for undo in first..self.lists.undos.len() {
            for part in 0..self.lists.undos[undo].parts.len() {
                let value = &self.lists.undos[undo].parts[part];
                if let Some(at) = self.escape_of(value).filter(|_| Arc::strong_count(value) == 1) {
                    let link = if wanted { Arc::downgrade(value) } else { Default::default() };
                    self.lists.escapes[at].value = link;
                }
            }
        }
    }

    /// Ends the undos of a run that has been submitted, or that `hold` stands for. The live escapes
    /// have their results.
    pub(super) fn commit_undos(&mut self, hold: Option<Arc<Hold>>) {
        if let Some(hold) = hold.as_ref().filter(|_| !self.lists.undos.is_empty()) {
            // The old gradients are wanted only if the run is dropped, and so are as they were before it.
            self.want_undone_values(0, true);
            self.abort_from(self.first_ticket, Some(&hold.error()));
        }
        self.lists.undos.drain(..).for_each(|undo| undo.commit(&self.device, hold.clone()));
    }

    /// Puts back the gradients from the undo `first` on. Their escapes must be aborted next.
    pub(super) fn undo_from(&mut self, first: usize) {
        self.want_undone_values(first, true);
        let undos = self.lists.undos.drain(first.min(self.lists.undos.len())..);
        undos.rev().map(Later::Restore).for_each(later);
    }
}
