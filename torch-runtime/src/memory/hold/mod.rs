//! Work that has been given memory and has not reached the queue: in an engine's encoder, or in a job.
//!
//! Whatever is submitted meanwhile runs before it. So that must not take its memory, overwrite what
//! it reads, or read what it writes.

mod claims;
mod order;
mod progress;

use std::panic::Location;
use std::sync::{Arc, Mutex, MutexGuard, OnceLock};

pub(in crate::memory) use self::claims::Holds;
pub(crate) use self::claims::{Route, Sources, Use};
use self::order::Order;
pub(crate) use self::progress::{Cursor, Progress, Review};
use crate::error::Error;
use crate::util::lock;

pub(crate) struct Hold {
    holder: Holder,
    location: &'static Location<'static>,
    fate: OnceLock<Fate>,
}

enum Holder {
    Encoder(Order),
    Job(Mutex<Progress>),
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Fate {
    Submitted,
    /// None of its writes in place has happened, and its new results have no value.
    Discarded,
    /// It ran on memory that was not ready for it, so nothing that it wrote has a value.
    Spoilt,
}

impl Hold {
    pub(crate) fn encoder(
        encoder: &wgpu::CommandEncoder,
        location: &'static Location<'static>,
    ) -> Arc<Self> {
        Arc::new(Self {
            holder: Holder::Encoder(Order::of(encoder)),
            location,
            fate: OnceLock::new(),
        })
    }

    pub(crate) fn job(location: &'static Location<'static>) -> Arc<Self> {
        Arc::new(Self { holder: Holder::Job(Mutex::default()), location, fate: OnceLock::new() })
    }

    /// Ends a job as if none of it had run, and gives a hold for the slices that it has dispatched.
    pub(crate) fn abandon(&self) -> Arc<Self> {
        let holder = Holder::Job(Mutex::new(self.progress().abandon()));
        self.settle(Fate::Discarded);
        Arc::new(Self { holder, location: self.location, fate: OnceLock::new() })
    }

    /// `None` while the work may yet run.
    pub(crate) fn fate(&self) -> Option<Fate> {
        if self.fate.get().is_none() {
            self.settle(match &self.holder {
                Holder::Encoder(order) => order.fate(),
                Holder::Job(progress) => lock(progress).fate(),
            }?);
        }
        self.fate.get().copied()
    }

    /// The first fate given stands.
    pub(crate) fn settle(&self, fate: Fate) {
        let _ = self.fate.set(fate);
        if let Holder::Encoder(order) = &self.holder {
            order.forget();
        }
    }

    /// Notes what wgpu has said of an encoder: that it was submitted, or else dropped.
    pub(crate) fn report(&self, is_submitted: bool) {
        if let Holder::Encoder(order) = &self.holder {
            order.report(is_submitted);
        }
    }

    /// Notes that this encoder must be submitted after `earlier`. If it `overwrites` what that uses,
    /// the wrong order spoils both.
    pub(crate) fn follow(&self, earlier: &Arc<Self>, overwrites: bool) {
        if let (Holder::Encoder(own), Holder::Encoder(other)) = (&self.holder, &earlier.holder) {
            own.follow(earlier, other, overwrites);
        }
    }

    /// Whether both are in one encoder, and so are submitted or dropped together.
    pub(crate) fn shares_encoder(&self, other: &Self) -> bool {
        matches!((&self.holder, &other.holder), (Holder::Encoder(a), Holder::Encoder(b)) if a.encoder == b.encoder)
    }

    /// A job's slices in the engine's encoders.
    pub(crate) fn progress(&self) -> MutexGuard<'_, Progress> {
        match &self.holder {
            Holder::Job(progress) => lock(progress),
            Holder::Encoder(_) => unreachable!("only a job has slices"),
        }
    }

    fn is_encoder(&self) -> bool {
        matches!(self.holder, Holder::Encoder(_))
    }

    /// Whether all of its work is in the engine's encoders, so that later work in one comes after it.
    fn is_encoded(&self) -> bool {
        self.is_encoder() || self.progress().is_encoded()
    }

    /// Why its results are not there.
    pub(crate) fn error(&self) -> Error {
        let (fate, location) = (self.fate(), self.location);
        if !self.is_encoder() {
            let progress = self.progress();
            let encoder = progress.culprit().filter(|_| fate.is_some() || progress.is_encoded());
            return encoder.map(|it| it.error()).unwrap_or(match fate {
                None => Error::Unfinished { started_at: location },
                Some(_) => Error::Cancelled { started_at: location },
            });
        }
        match fate {
            None => Error::NotSubmitted { recorded_at: location },
            Some(Fate::Spoilt) => Error::OutOfOrder { recorded_at: location },
            Some(_) => Error::Discarded { recorded_at: location },
        }
    }
}
