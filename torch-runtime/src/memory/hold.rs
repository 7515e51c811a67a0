//! Work that has been given memory and has not reached the queue: in an engine's encoder, or in a job.
//!
//! Whatever is submitted meanwhile runs before it. So that must not take its memory, overwrite what
//! it reads, or read what it writes.

use std::panic::Location;
use std::sync::{Arc, OnceLock};

use smallvec::SmallVec;

use crate::error::{Error, Result};

pub(crate) struct Hold {
    holder: Holder,
    location: &'static Location<'static>,
    fate: OnceLock<Fate>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Holder {
    Encoder,
    Job,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Fate {
    Submitted,
    Discarded,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Use {
    Read,
    Write,
}

/// Where new work is going.
#[derive(Clone, Copy)]
pub(crate) struct Route<'a> {
    /// Into an engine's encoder, which the engine submits after those that it recorded before.
    pub(crate) recording: bool,
    /// The job that it is part of.
    pub(crate) job: Option<&'a Arc<Hold>>,
}

impl Hold {
    pub(crate) fn new(holder: Holder, location: &'static Location<'static>) -> Arc<Self> {
        Arc::new(Self { holder, location, fate: OnceLock::new() })
    }

    pub(crate) fn fate(&self) -> Option<Fate> {
        self.fate.get().copied()
    }

    /// The first fate given stands.
    pub(crate) fn settle(&self, fate: Fate) {
        let _ = self.fate.set(fate);
    }

    /// Why its results are not there.
    pub(crate) fn error(&self) -> Error {
        match (self.holder, self.fate()) {
            (Holder::Encoder, None) => Error::NotSubmitted { recorded_at: self.location },
            (Holder::Encoder, Some(_)) => Error::Discarded { recorded_at: self.location },
            (Holder::Job, None) => Error::Unfinished { started_at: self.location },
            (Holder::Job, Some(_)) => Error::Cancelled { started_at: self.location },
        }
    }
}

/// The encoders whose results some work in a later encoder has used. If one is dropped, that work
/// runs on memory that was never written.
#[derive(Clone, Default)]
pub(crate) struct Sources(SmallVec<[Arc<Hold>; 1]>);

impl Sources {
    /// The error of the first that was dropped or, unless they are `trusted` to come, is not submitted.
    pub(crate) fn check(&self, trusted: bool) -> Result<()> {
        let is_missing =
            |hold: &&Arc<Hold>| hold.fate().map_or(!trusted, |it| it == Fate::Discarded);
        self.0.iter().find(is_missing).map_or(Ok(()), |hold| Err(hold.error()))
    }
}

/// The holds on one block.
#[derive(Default)]
pub(super) struct Holds {
    users: SmallVec<[(Arc<Hold>, Use); 1]>,
    pub(super) sources: Sources,
}

impl Holds {
    pub(super) fn add(&mut self, hold: &Arc<Hold>, access: Use) {
        self.prune();
        match self.users.iter_mut().find(|(known, _)| Arc::ptr_eq(known, hold)) {
            Some((_, known)) => *known = access.max(*known),
            None => self.users.push((hold.clone(), access)),
        }
    }

    /// Forgets what no longer matters. A write that never happened always does.
    fn prune(&mut self) {
        self.users.retain(|(hold, access)| match hold.fate() {
            Some(Fate::Submitted) => false,
            Some(Fate::Discarded) => *access == Use::Write,
            None => true,
        });
        self.sources.0.retain(|hold| hold.fate() != Some(Fate::Submitted));
    }

    pub(super) fn is_empty(&self) -> bool {
        self.users.is_empty() && self.sources.0.is_empty()
    }

    pub(super) fn find_sources(&self, own: &Arc<Hold>, found: &mut Sources) {
        let writers = self.users.iter().filter(|(_, access)| *access == Use::Write);
        for hold in writers.map(|(hold, _)| hold).chain(&self.sources.0) {
            let is_known = found.0.iter().chain([own]).any(|known| Arc::ptr_eq(known, hold));
            if hold.holder == Holder::Encoder && hold.fate() != Some(Fate::Submitted) && !is_known {
                found.0.push(hold.clone());
            }
        }
    }

    /// Whether work on `route` would come after all that it must.
    pub(super) fn admit(&mut self, access: Use, route: Route) -> Result<()> {
        self.prune();
        self.sources.check(route.recording)?;
        let in_the_way = |(hold, held): &&(Arc<Hold>, Use)| {
            let earlier = match hold.holder {
                Holder::Encoder => route.recording,
                Holder::Job => route.job.is_some_and(|job| Arc::ptr_eq(job, hold)),
            };
            match hold.fate() {
                Some(Fate::Submitted) => false,
                Some(Fate::Discarded) => *held == Use::Write,
                None => !earlier && access.max(*held) == Use::Write,
            }
        };
        self.users.iter().find(in_the_way).map_or(Ok(()), |(hold, _)| Err(hold.error()))
    }

    /// For memory whose contents nobody wants any more: keeps only the encoders that still use it.
    /// A job owns its blocks, so it is done with one that is dropped.
    pub(super) fn vacate(&mut self) {
        self.sources.0.clear();
        self.users.retain(|(hold, access)| {
            *access = Use::Read;
            hold.holder == Holder::Encoder && hold.fate().is_none()
        });
    }

    pub(super) fn is_only(&self, hold: &Arc<Hold>) -> bool {
        self.users.iter().all(|(known, _)| Arc::ptr_eq(known, hold))
    }
}
