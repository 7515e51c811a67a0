//! What the pool would do in a dry run: a copy of it with no buffers.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

use super::pool::{Loan, Pool};
use super::{Memory, MemoryStats, Purpose};
use crate::error::{Error, Result};
use crate::util::lock;

pub(crate) struct Forecast {
    pub(super) memory: Arc<Memory>,
    pool: Mutex<Pool<()>>,
    /// The real accounts when the copy was made. Uploads since then are real.
    start: MemoryStats,
    peaks: Mutex<Peaks>,
    is_over: AtomicBool,
}

/// The most that would have been in use.
#[derive(Clone, Copy, Default)]
pub(crate) struct Peaks {
    pub(crate) active_bytes: u64,
    /// With the unused parts of the buffers, as a device's budget counts it.
    pub(crate) bytes: u64,
}

/// Memory that a real run would have.
pub(crate) struct Promise {
    pub(super) forecast: Arc<Forecast>,
    loan: Option<Loan<()>>,
}

fn in_use(stats: &MemoryStats) -> u64 {
    stats.active_bytes + stats.slack_bytes
}

impl Forecast {
    pub(crate) fn new(memory: &Arc<Memory>) -> Arc<Self> {
        let pool = lock(&memory.pool).without_buffers();
        let start = pool.stats();
        let peaks = Mutex::new(Peaks { active_bytes: start.active_bytes, bytes: in_use(&start) });
        let is_over = AtomicBool::new(false);
        Arc::new(Self { memory: memory.clone(), pool: Mutex::new(pool), start, peaks, is_over })
    }

    /// It fails where the device's budget would refuse the request. `None` takes no memory.
    pub(crate) fn promise(self: &Arc<Self>, request: Option<(u64, Purpose)>) -> Result<Promise> {
        let (real, allowed) = {
            let pool = lock(&self.memory.pool);
            (pool.stats(), pool.budget())
        };
        // The copy has what was in use at the start. This moves a figure of its own on to now.
        let now = |own: u64, of: fn(&MemoryStats) -> u64| {
            (own + of(&real)).saturating_sub(of(&self.start))
        };
        let mut pool = lock(&self.pool);
        pool.set_budget(allowed.saturating_add(in_use(&self.start)).saturating_sub(in_use(&real)));
        let loan =
            request.map(|(bytes, purpose)| pool.lend(bytes, purpose, |_| Ok(()))).transpose();
        let loan = loan.map_err(|error| match error {
            Error::OverBudget { needed, largest, .. } => {
                Error::OverBudget { needed: now(needed, in_use), allowed, largest }
            }
            error => error,
        })?;
        let (own, peaks) = (pool.stats(), &mut *lock(&self.peaks));
        peaks.active_bytes = peaks.active_bytes.max(now(own.active_bytes, |it| it.active_bytes));
        peaks.bytes = peaks.bytes.max(now(in_use(&own), in_use));
        Ok(Promise { forecast: self.clone(), loan })
    }

    pub(crate) fn end(&self) -> Peaks {
        self.is_over.store(true, Relaxed);
        *lock(&self.peaks)
    }
}

impl Promise {
    pub(super) fn bytes(&self) -> u64 {
        self.loan.as_ref().map_or(0, |loan| loan.bytes)
    }

    pub(super) fn has_expired(&self) -> bool {
        self.forecast.is_over.load(Relaxed)
    }
}

impl Drop for Promise {
    fn drop(&mut self) {
        self.loan.iter().for_each(|loan| lock(&self.forecast.pool).take_back(loan));
    }
}
