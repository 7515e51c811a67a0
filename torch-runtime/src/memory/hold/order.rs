//! Whether the engine has submitted encoders that share a tensor in the order that they were recorded.
//!
//! wgpu reports submits in their order, through callbacks.

use std::hash::BuildHasher;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex, OnceLock};
use std::thread::ThreadId;
use std::time::Duration;

use rustc_hash::FxBuildHasher;

use super::{Fate, Hold};
use crate::util::{Instant, lock};

/// A thread that polls may take the news of a submit, and pass it on after another thread's later news.
const RACE: Duration = Duration::from_millis(200);

/// What wgpu has said of an encoder. `None` inside if it was dropped.
type Report = Arc<OnceLock<Option<Submit>>>;

#[derive(Clone, Copy)]
struct Submit {
    number: u64,
    thread: ThreadId,
    time: Instant,
}

impl Submit {
    fn is_before(self, other: Self) -> bool {
        self.number < other.number
            && (self.thread == other.thread || other.time.duration_since(self.time) > RACE)
    }
}

#[derive(Default)]
pub(super) struct Order {
    /// The same for each `record` into one encoder.
    pub(super) encoder: u64,
    report: Report,
    /// The encoders that must come before it.
    earlier: Mutex<Vec<(Arc<Hold>, Report)>>,
    /// Those that must come after it, since they overwrite what it uses.
    overwriters: Mutex<Vec<Report>>,
}

impl Order {
    pub(super) fn of(encoder: &wgpu::CommandEncoder) -> Self {
        Self { encoder: FxBuildHasher.hash_one(encoder), ..Self::default() }
    }

    /// The first report stands.
    pub(super) fn report(&self, is_submitted: bool) {
        static SUBMITS: AtomicU64 = AtomicU64::new(0);
        self.report.get_or_init(|| {
            is_submitted.then(|| Submit {
                number: SUBMITS.fetch_add(1, Relaxed),
                thread: std::thread::current().id(),
                time: Instant::now(),
            })
        });
    }

    /// `order` is that of `earlier`.
    pub(super) fn follow(&self, earlier: &Arc<Hold>, order: &Self, overwrites: bool) {
        let mut all = lock(&self.earlier);
        if !all.iter().any(|(known, _)| Arc::ptr_eq(known, earlier)) {
            all.push((earlier.clone(), order.report.clone()));
        }
        drop(all);
        let mut overwriters = lock(&order.overwriters);
        if overwrites && !overwriters.iter().any(|known| Arc::ptr_eq(known, &self.report)) {
            overwriters.push(self.report.clone());
        }
    }

    /// An encoder that was submitted has no fate until those that must come before it have.
    pub(super) fn fate(&self) -> Option<Fate> {
        let Some(own) = *self.report.get()? else { return Some(Fate::Discarded) };
        let submit = |report: &Report| report.get().copied().flatten();
        let mut is_spoilt =
            lock(&self.overwriters).iter().filter_map(submit).any(|it| it.is_before(own));
        for (hold, report) in lock(&self.earlier).iter() {
            // Only one that was reported first is asked for its fate, so two that need each other cannot wait for ever.
            is_spoilt |= match *report.get()? {
                Some(submit) if submit.number < own.number => hold.fate()? == Fate::Spoilt,
                Some(submit) => own.is_before(submit),
                None => false,
            };
        }
        Some(if is_spoilt { Fate::Spoilt } else { Fate::Submitted })
    }

    /// Lets go of the earlier encoders, once it has its fate.
    pub(super) fn forget(&self) {
        drop(std::mem::take(&mut *lock(&self.earlier)));
    }
}
