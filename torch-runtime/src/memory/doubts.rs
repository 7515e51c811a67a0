//! The checks that a block's contents were computed through, for as long as any may have raised a fault.
//!
//! The host follows which results depend on which checks, so kernels need not pass faults on.

use std::ops::Range;
use std::sync::Arc;

use rustc_hash::FxHashMap;
use smallvec::SmallVec;
use torch_plan::{Schedule, Trace};

use super::{Checks, Fate, Hold};
use crate::error::{Error, Fault, Result};

/// In the order that the checks ran. Results with the same doubts share them.
#[derive(Clone, Default)]
pub(crate) struct Doubts(Option<Arc<[Doubt]>>);

/// Some neighbouring checks of one run.
#[derive(Clone)]
struct Doubt {
    checks: Arc<Checks>,
    numbers: Range<u32>,
}

impl Doubt {
    /// `None` until the run has its verdict.
    fn fault(&self) -> Option<Option<&(u32, Fault)>> {
        Some(self.checks.verdict()?.iter().find(|(number, _)| self.numbers.contains(number)))
    }

    fn is_cleared(&self) -> bool {
        matches!(self.fault(), Some(None))
    }
}

impl Doubts {
    fn all(&self) -> &[Doubt] {
        self.0.as_deref().unwrap_or_default()
    }

    fn new(mut all: Vec<Doubt>) -> Self {
        all.retain(|doubt| !doubt.is_cleared());
        all.sort_by_key(|doubt| (doubt.checks.number, doubt.numbers.start));
        // One fault is enough, so the doubts of a spoilt tensor do not grow.
        if let Some(raised) = all.iter().find(|doubt| matches!(doubt.fault(), Some(Some(_)))) {
            return Self(Some([raised.clone()].into()));
        }
        all.dedup_by(|next, kept| {
            let joins =
                Arc::ptr_eq(&next.checks, &kept.checks) && next.numbers.start <= kept.numbers.end;
            if joins {
                kept.numbers.end = kept.numbers.end.max(next.numbers.end);
            }
            joins
        });
        Self((!all.is_empty()).then(|| all.into()))
    }

    /// Whether every check is known to have passed.
    fn are_cleared(&self) -> bool {
        self.all().iter().rev().all(Doubt::is_cleared)
    }

    /// The runs that have no verdict yet.
    pub(crate) fn unjudged(&self) -> impl Iterator<Item = &Arc<Checks>> {
        self.all().iter().map(|doubt| &doubt.checks).filter(|checks| checks.verdict().is_none())
    }

    pub(crate) fn first_fault(&self) -> Option<Fault> {
        self.all().iter().find_map(|doubt| Some(doubt.fault()??.1.clone()))
    }

    /// The first fault, as the error of a read.
    pub(crate) fn check(&self) -> Result<()> {
        let first = self.all().iter().find_map(|it| Some(it.checks.deliver(it.fault()??)));
        first.map_or(Ok(()), |fault| Err(Error::Fault(Box::new(fault))))
    }

    /// Those of each output of a run, or an empty list if none has any. `inputs` has those of each
    /// input, with its position.
    pub(crate) fn of_outputs(
        schedule: &Schedule,
        trace: &Trace,
        inputs: impl Iterator<Item = (usize, Self)>,
        own: Option<&Arc<Checks>>,
    ) -> Vec<Self> {
        let mut inputs: Vec<_> = inputs.filter_map(|(at, it)| Some((it.0?, at))).collect();
        if inputs.is_empty() && own.is_none() {
            return Vec::new();
        }
        let address = |(doubts, _): &(Arc<[Doubt]>, usize)| Arc::as_ptr(doubts).addr();
        inputs.sort_by_key(address);
        let inherited: Vec<_> = inputs.chunk_by(|a, b| address(a) == address(b)).collect();

        // For each output, the numbers of its sources: first the inherited doubts, and then the run's own checks.
        let mut sources = vec![SmallVec::<[usize; 4]>::new(); schedule.outputs.len()];
        let reach = schedule.reach(&trace.nodes);
        for (source, group) in inherited.iter().enumerate() {
            let positions: Vec<_> = group.iter().map(|&(_, at)| at).collect();
            reach.of_inputs(&positions).for_each(|output| sources[output].push(source));
        }
        for check in 0..schedule.checks.len() {
            reach.of_check(check).for_each(|output| sources[output].push(inherited.len() + check));
        }

        let union = |sources: &[usize]| {
            let mut all = Vec::new();
            for &source in sources {
                match inherited.get(source) {
                    Some(group) if sources.len() == 1 => return Self(Some(group[0].0.clone())),
                    Some(group) => all.extend_from_slice(&group[0].0),
                    None => all.extend(own.map(|checks| {
                        let number = (source - inherited.len()) as u32;
                        Doubt { checks: checks.clone(), numbers: number..number + 1 }
                    })),
                }
            }
            Self::new(all)
        };
        let mut made = FxHashMap::default();
        sources.iter().map(|it| made.entry(it).or_insert_with(|| union(it)).clone()).collect()
    }
}

/// A block's doubts, and those that it goes back to if a write in place is dropped.
#[derive(Default)]
pub(super) struct History {
    now: Doubts,
    /// Each write's hold, with the doubts from before it. The latest is last.
    before: Vec<(Arc<Hold>, Doubts)>,
}

impl History {
    pub(super) fn current(&mut self) -> Doubts {
        while let Some(fate) = self.before.last().and_then(|(hold, _)| hold.fate()) {
            match (self.before.pop(), fate) {
                (Some((_, doubts)), Fate::Discarded) => self.now = doubts,
                _ => self.before.clear(),
            }
        }
        if self.now.are_cleared() {
            self.now = Doubts::default();
        }
        self.now.clone()
    }

    pub(super) fn replace(&mut self, doubts: Doubts, updating: Option<&Arc<Hold>>) {
        let old = self.current();
        // Nothing can go back past a write that has been submitted.
        let past = self.before.iter().rposition(|(hold, _)| hold.fate() == Some(Fate::Submitted));
        self.before.drain(..past.map_or(0, |at| at + 1));
        match (updating, self.before.last()) {
            (Some(hold), Some((last, _))) if Arc::ptr_eq(hold, last) => {}
            (Some(hold), _) => self.before.push((hold.clone(), old)),
            (None, _) => self.before.clear(),
        }
        self.now = doubts;
    }

    pub(super) fn is_empty(&self) -> bool {
        self.now.0.is_none() && self.before.is_empty()
    }
}
