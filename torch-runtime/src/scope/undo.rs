//! Puts back the gradients that a scope cleared or replaced, if that scope fails.
//!
//! A write undoes itself: its value falls back to the one before. A cleared gradient has no value left
//! to do so, so the recording keeps the old one until it has run.

use std::sync::Arc;

use smallvec::SmallVec;

use super::recording::{Before, Recording};
use super::stack::{Later, Stack, later};
use super::value::Value;
use crate::device::Device;

/// A gradient, as the values that add up to it.
pub(crate) type Parts = SmallVec<[Arc<Value>; 1]>;

/// What has a gradient.
pub(crate) trait Learner {
    fn restore_grad(&self, parts: Parts);
}

pub(super) struct Undo {
    pub(super) learner: Arc<dyn Learner>,
    pub(super) parts: Parts,
}

impl Stack {
    /// Notes that the gradient `old` has given way to `new`, if a scope on `device` is open.
    pub(crate) fn replace_grad(
        &mut self,
        device: &Device,
        learner: Arc<dyn Learner>,
        old: Parts,
        new: Option<&Value>,
    ) {
        let Some(recording) = self.recordings.iter_mut().rfind(|it| it.device == *device) else {
            // A dry run changes nothing, even between its scopes.
            if self.sink.is_dry_run() {
                later(Later::Restore(Undo { learner, parts: old }));
            }
            return;
        };
        if !matches!((&old[..], new), ([old], Some(new)) if recording.is_write_over(new, old)) {
            recording.lists.undos.push(Undo { learner, parts: old });
        }
    }
}

impl Recording {
    /// The position of `value` among the escapes, if it waits there.
    fn escape_of(&self, value: &Value) -> Option<usize> {
        let ticket =
            value.pending.filter(|it| it.recording == self.id && value.outcome().is_none());
        Some((ticket?.number - self.first_ticket) as usize)
    }

    fn is_write_over(&self, new: &Value, old: &Value) -> bool {
        let before = self.escape_of(new).and_then(|at| self.lists.escapes[at].source.before);
        match (before, old.outcome()) {
            (Some(Before::Stored(node)), Some(Ok(block))) => {
                self.node(node).stored.as_ref().is_some_and(|it| Arc::ptr_eq(it, block))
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

    /// Puts back the gradients from the undo `first` on. Their escapes must be aborted next.
    pub(super) fn undo_from(&mut self, first: usize) {
        self.want_undone_values(first, true);
        let undos = self.lists.undos.drain(first.min(self.lists.undos.len())..);
        undos.rev().map(Later::Restore).for_each(later);
    }
}
