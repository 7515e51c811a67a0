//! The holds on one block, and what they allow.

use std::sync::Arc;

use smallvec::SmallVec;

use super::{Fate, Hold};
use crate::error::Result;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Use {
    Read,
    /// A write in place. If it is dropped, the block still has what it had.
    Update,
    /// The write that gives a block its contents. If it is dropped, the block has none.
    Write,
}

impl Use {
    /// Whether the block has no value after work with this fate.
    fn is_lost_by(self, fate: Fate) -> bool {
        match fate {
            Fate::Submitted => false,
            Fate::Discarded => self == Self::Write,
            Fate::Spoilt => self != Self::Read,
        }
    }
}

/// Where new work is going.
#[derive(Clone, Copy)]
pub(crate) struct Route<'a> {
    /// Into an engine's encoder, which the engine submits after those that it recorded before.
    pub(crate) recording: bool,
    /// The job that it is part of.
    pub(crate) job: Option<&'a Arc<Hold>>,
}

/// Unsubmitted work whose results some later work has used. If it is dropped, the later work runs on
/// memory that was never written.
#[derive(Clone, Default)]
pub(crate) struct Sources(SmallVec<[Arc<Hold>; 1]>);

impl Sources {
    /// The error of the first that has failed or, unless they are `trusted` to come, is not submitted.
    pub(crate) fn check(&self, trusted: bool) -> Result<()> {
        let is_missing =
            |hold: &&Arc<Hold>| hold.fate().map_or(!trusted, |it| it != Fate::Submitted);
        self.0.iter().find(is_missing).map_or(Ok(()), |hold| Err(hold.error()))
    }

    pub(crate) fn iter(&self) -> impl Iterator<Item = &Arc<Hold>> {
        self.0.iter()
    }

    pub(crate) fn contains(&self, hold: &Arc<Hold>) -> bool {
        self.0.iter().any(|known| Arc::ptr_eq(known, hold))
    }

    fn add(&mut self, hold: &Arc<Hold>) {
        if hold.fate() != Some(Fate::Submitted) && !self.contains(hold) {
            self.0.push(hold.clone());
        }
    }
}

#[derive(Default)]
pub(in crate::memory) struct Holds {
    users: SmallVec<[(Arc<Hold>, Use); 1]>,
    pub(in crate::memory) sources: Sources,
}

impl Holds {
    pub(in crate::memory) fn add(&mut self, hold: &Arc<Hold>, access: Use) {
        self.prune();
        for (earlier, held) in self.users.iter().filter(|(other, _)| !Arc::ptr_eq(other, hold)) {
            if access.max(*held) != Use::Read {
                hold.follow(earlier, access != Use::Read);
            }
        }
        match self.users.iter_mut().find(|(known, _)| Arc::ptr_eq(known, hold)) {
            Some((_, known)) => *known = access.max(*known),
            None => self.users.push((hold.clone(), access)),
        }
    }

    /// Forgets what no longer matters. A loss always does.
    fn prune(&mut self) {
        self.users.retain(|(hold, access)| hold.fate().is_none_or(|fate| access.is_lost_by(fate)));
        self.sources.0.retain(|hold| hold.fate() != Some(Fate::Submitted));
    }

    pub(in crate::memory) fn is_empty(&self) -> bool {
        self.users.is_empty() && self.sources.0.is_empty()
    }

    /// The work without which the block has no contents, unless that has been submitted.
    pub(in crate::memory) fn makers(&self) -> Sources {
        let mut makers = Sources::default();
        let writers = self.users.iter().filter(|(_, access)| *access == Use::Write);
        writers.map(|(hold, _)| hold).chain(&self.sources.0).for_each(|hold| makers.add(hold));
        makers
    }

    /// Adds the encoders, other than `own`, that a reader of the block cannot do without.
    pub(in crate::memory) fn find_sources(&self, own: Option<&Arc<Hold>>, found: &mut Sources) {
        let mut add = |hold: &Arc<Hold>| {
            if own.is_none_or(|own| !Arc::ptr_eq(own, hold)) {
                found.add(hold);
            }
        };
        self.sources.0.iter().for_each(&mut add);
        for (hold, access) in self.users.iter().filter(|(_, access)| *access != Use::Read) {
            if hold.is_encoder() {
                (*access == Use::Write).then(|| add(hold));
                continue;
            }
            let progress = hold.progress();
            if progress.is_complete && (*access == Use::Write || progress.may_be_left_half_done()) {
                progress.encoders().for_each(&mut add);
            }
        }
    }

    /// Whether work on `route` would come after all that it must.
    pub(in crate::memory) fn admit(&mut self, access: Use, route: Route) -> Result<()> {
        self.prune();
        self.sources.check(route.recording)?;
        let in_the_way = |(hold, held): &&(Arc<Hold>, Use)| match hold.fate() {
            Some(fate) => held.is_lost_by(fate),
            None => {
                let is_earlier = route.job.is_some_and(|job| Arc::ptr_eq(job, hold))
                    || (route.recording && hold.is_encoded());
                !is_earlier && access.max(*held) != Use::Read
            }
        };
        self.users.iter().find(in_the_way).map_or(Ok(()), |(hold, _)| Err(hold.error()))
    }

    /// For memory whose contents nobody wants any more: keeps only the encoders that still use it.
    /// A job owns its blocks, so it is done with one that is dropped.
    pub(in crate::memory) fn vacate(&mut self) {
        self.sources.0.clear();
        self.users.retain(|(hold, access)| {
            *access = Use::Read;
            hold.is_encoder() && hold.fate().is_none()
        });
    }

    pub(in crate::memory) fn has(&self, hold: &Arc<Hold>) -> bool {
        self.sources.contains(hold) || self.users.iter().any(|(known, _)| Arc::ptr_eq(known, hold))
    }

    pub(in crate::memory) fn is_only(&self, hold: &Arc<Hold>) -> bool {
        self.users.iter().all(|(known, _)| Arc::ptr_eq(known, hold))
    }
}
