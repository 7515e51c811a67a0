//! How much of a job has really run, when the engine may drop any encoder that has a slice of it.

use std::collections::VecDeque;
use std::sync::Arc;

use super::{Fate, Hold};

/// A place in a job: a run, a step of that, and a workgroup of that step's launches.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(crate) struct Cursor {
    pub(crate) run: usize,
    pub(crate) step: usize,
    pub(crate) workgroup: u64,
}

#[derive(Default)]
pub(crate) struct Progress {
    /// Whether a slice that writes in place has been submitted. From then on the job has to finish.
    has_written: bool,
    /// Whether its last slice has been dispatched.
    pub(crate) is_complete: bool,
    /// Whether that was not the last that it had. Its writes in place may then stay half made.
    is_abandoned: bool,
    /// The encoders that are not known to be submitted, in order.
    waiting: VecDeque<Slices>,
}

/// The slices in one encoder. One that has none has made an input of the next.
struct Slices {
    encoder: Arc<Hold>,
    start: Cursor,
    writes: bool,
}

/// What a job is to do next.
pub(crate) enum Review {
    GoOn,
    /// An encoder was dropped, and the fate of a later one is not known yet.
    Wait,
    /// Its latest slices were dropped, so it goes back to here.
    Rewind(Cursor),
    /// A slice has run without one that it needed.
    Broken,
}

impl Progress {
    /// Notes a slice from `start` on, in this encoder or else on the queue, which `writes` in place or not.
    pub(crate) fn add(&mut self, encoder: Option<&Arc<Hold>>, start: Cursor, writes: bool) {
        match (encoder, self.waiting.back_mut()) {
            (None, _) => self.has_written |= writes,
            (Some(encoder), Some(last)) if Arc::ptr_eq(&last.encoder, encoder) => {
                last.writes |= writes
            }
            (Some(encoder), _) => {
                self.waiting.push_back(Slices { encoder: encoder.clone(), start, writes });
            }
        }
    }

    /// Notes that the slice from `start` on reads what an earlier encoder makes.
    pub(crate) fn need(&mut self, encoder: &Arc<Hold>, start: Cursor) {
        if !self.encoders().any(|known| Arc::ptr_eq(known, encoder)) {
            self.add(Some(encoder), start, false);
        }
    }

    pub(crate) fn review(&mut self) -> Review {
        while let Some(slices) =
            self.waiting.front().filter(|it| it.fate() == Some(Fate::Submitted))
        {
            self.has_written |= slices.writes;
            self.waiting.pop_front();
        }
        let fates: smallvec::SmallVec<[_; 4]> = self.waiting.iter().map(Slices::fate).collect();
        if fates.iter().flatten().all(|&fate| fate == Fate::Submitted) {
            Review::GoOn
        } else if fates.contains(&None) {
            Review::Wait
        } else if fates.iter().all(|&fate| fate == Some(Fate::Discarded)) {
            Review::Rewind(self.waiting[0].start)
        } else {
            Review::Broken
        }
    }

    /// Forgets the slices that were dropped, which are about to be dispatched again.
    pub(crate) fn rewind(&mut self) {
        self.waiting.clear();
        self.is_complete = false;
    }

    /// Gives the slices so far as a job of their own, which has no more.
    pub(super) fn abandon(&mut self) -> Self {
        Self { is_complete: true, is_abandoned: true, ..std::mem::take(self) }
    }

    /// Whether it has written in place, or will have unless an encoder is dropped.
    pub(crate) fn may_have_written(&self) -> bool {
        self.has_written || self.waiting.iter().any(Slices::may_write)
    }

    /// Whether dropping its last encoder could leave only some of its writes made.
    pub(crate) fn may_be_left_half_done(&self) -> bool {
        let mut earlier = self.waiting.iter().rev().skip(1);
        !self.waiting.is_empty() && (self.has_written || earlier.any(Slices::may_write))
    }

    /// The first place that it may have to go back to.
    pub(crate) fn first_waiting(&self) -> Option<Cursor> {
        self.waiting.front().map(|slices| slices.start)
    }

    pub(super) fn fate(&mut self) -> Option<Fate> {
        match self.review() {
            Review::GoOn if self.is_complete && self.waiting.is_empty() => Some(Fate::Submitted),
            Review::Rewind(_) if self.is_complete && !self.has_written => Some(Fate::Discarded),
            Review::Rewind(_) if self.is_abandoned => Some(Fate::Discarded),
            Review::Broken if self.may_have_written() => Some(Fate::Spoilt),
            Review::Broken => Some(Fate::Discarded),
            Review::GoOn | Review::Wait | Review::Rewind(_) => None,
        }
    }

    /// Whether all that is left of it is in encoders that may yet be submitted.
    pub(super) fn is_encoded(&self) -> bool {
        self.is_complete
            && self.waiting.iter().all(|it| it.fate().is_none_or(|it| it == Fate::Submitted))
    }

    pub(super) fn encoders(&self) -> impl Iterator<Item = &Arc<Hold>> {
        self.waiting.iter().map(|slices| &slices.encoder)
    }

    /// The first encoder that it waits for, or that has failed it.
    pub(super) fn culprit(&self) -> Option<&Arc<Hold>> {
        self.encoders().find(|encoder| encoder.fate() != Some(Fate::Submitted))
    }
}

impl Slices {
    fn fate(&self) -> Option<Fate> {
        self.encoder.fate()
    }

    fn may_write(&self) -> bool {
        self.writes && self.fate() != Some(Fate::Discarded)
    }
}
