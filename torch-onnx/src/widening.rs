//! Finds the products whose halves overflow, and remembers to make those in `F32`.
//!
//! A product with no bound is made in halves, and raises a fault if its result is not finite. That costs no dispatch.
//! A [watched](Pass::Watched) run waits to hear of that fault, and then starts again as a [survey](Pass::Survey).
//! A run that cannot wait goes by the faults that earlier runs have raised.

use std::collections::HashSet;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use torch::__private::{blocking_reads, faults_seen, labels_of_faults};
use torch::{DType, Device, Temp};

/// The reason of the fault.
pub(crate) const OVERFLOW: &str =
    "a product of halves is not finite; later runs and new captures make it in F32";

/// A product that comes this near to the largest half may pass it with the next input.
const TOO_NEAR: f64 = 65_504.0 / 4.0;

/// How a run treats the products that have no bound.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Pass {
    /// It does not wait, so an overflow is an error when an output is read.
    Unwatched,
    /// It waits until it knows that none has overflowed.
    Watched,
    /// It makes them all in `F32`, and measures them.
    Survey,
}

impl Pass {
    pub(crate) fn watched_if(waits: bool) -> Self {
        if waits { Self::Watched } else { Self::Unwatched }
    }
}

/// Which of the products that have no bound are made in `F32`.
#[derive(Clone)]
pub(crate) enum Widened {
    /// Those of the nodes that have these labels.
    Nodes(Arc<HashSet<Arc<str>>>),
    All,
}

/// What a model has learnt from its runs.
#[derive(Default)]
pub(crate) struct Widening(Mutex<Learnt>);

#[derive(Default)]
struct Learnt {
    nodes: Arc<HashSet<Arc<str>>>,
    /// The device's counts at the end of the last run that was watched.
    last_watch: Option<Counts>,
    /// How many faults the device had seen at the start of the last run.
    faults_heard: Option<u64>,
}

#[derive(Clone, Copy)]
struct Counts {
    blocking_reads: u64,
    faults: u64,
}

impl Counts {
    fn of(device: &Device) -> Self {
        Self { blocking_reads: blocking_reads(device), faults: faults_seen(device) }
    }
}

impl Widening {
    fn learnt(&self) -> MutexGuard<'_, Learnt> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(crate) fn widened(&self) -> Widened {
        Widened::Nodes(self.learnt().nodes.clone())
    }

    /// Whether a run is worth blocking for. The first is, and so is one after a fault. Others are only in a program
    /// that blocks anyway, and not inside a scope, which a read would cut in two.
    pub(crate) fn is_worth_blocking(&self, device: &Device) -> bool {
        let (now, last_watch) = (Counts::of(device), self.learnt().last_watch);
        last_watch.is_none_or(|then| {
            now.faults != then.faults
                || (now.blocking_reads != then.blocking_reads && !device.is_in_scope())
        })
    }

    pub(crate) fn note_watch(&self, device: &Device) {
        self.learnt().last_watch = Some(Counts::of(device));
    }

    /// Starts a run, and tells whether any node is to be widened. If the run `cannot_wait`, those are the nodes that
    /// have overflowed since the last one, and the later ones that their infinities reached.
    pub(crate) fn hear(&self, device: &Device, cannot_wait: bool) -> bool {
        let now = faults_seen(device);
        let earlier =
            self.learnt().faults_heard.replace(now).filter(|&then| cannot_wait && then != now);
        earlier.is_some_and(|then| {
            let (labels, known) =
                (labels_of_faults(device, OVERFLOW, then), self.learnt().nodes.clone());
            self.learn(
                labels.into_iter().filter(|it| !known.contains(it)).map(|it| (it, f64::INFINITY)),
            )
        })
    }

    /// Takes in a survey: each node's label, with its [`peak`]. It tells whether any node is to be widened.
    pub(crate) fn learn(&self, peaks: impl Iterator<Item = (Arc<str>, f64)>) -> bool {
        let nodes: Vec<_> = peaks.filter(|it| it.1 > TOO_NEAR).map(|(label, _)| label).collect();
        if nodes.is_empty() {
            return false;
        }
        log::warn!(target: "torch", "the nodes {nodes:?} overflow halves or nearly do, so they now work in F32");
        Arc::make_mut(&mut self.learnt().nodes).extend(nodes);
        true
    }
}

/// The largest finite magnitude in a product's factors and its result. `F32` would be no help to any other.
pub(crate) fn peak<'s>(factors: &[Temp<'s>], result: Temp<'s>) -> Temp<'s> {
    let own = |values: Temp<'s>| {
        let values = values.detach().to_dtype(DType::F32);
        values.isfinite().where_cond(values.abs(), 0).max()
    };
    factors.iter().fold(own(result), |all, &factor| all.maximum(own(factor)))
}

/// One number that has the faults of all of `values`, none of which is empty.
pub(crate) fn witness<'s>(values: impl Iterator<Item = Temp<'s>>) -> Option<Temp<'s>> {
    let first = |values: Temp<'s>| {
        (0..values.dim()).fold(values.detach(), |rest, _| rest.select(0, 0)).to_dtype(DType::F32)
    };
    values.map(first).reduce(|all, next| all + next)
}

pub(crate) fn is_overflow(error: &torch::Error) -> bool {
    matches!(error, torch::Error::Fault(fault) if fault.to_string().contains(OVERFLOW))
}
