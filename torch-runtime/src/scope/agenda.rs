//! The runs that a job has yet to make.

use std::collections::VecDeque;
use std::panic::Location;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use super::with_stack;
use crate::device::Device;
use crate::error::Result;
use crate::execute::Deferred;
use crate::journal::kernels::Stretch;
use crate::memory::{Fate, Hold, Holder};
use crate::util::{Instant, lock};

pub(crate) struct Agenda {
    pub(crate) device: Device,
    pub(super) hold: Arc<Hold>,
    /// Each with what its remaining steps are, for profilers.
    runs: Mutex<VecDeque<(Deferred, Vec<Stretch>)>>,
}

impl Agenda {
    pub(crate) fn new(device: Device, location: &'static Location<'static>) -> Arc<Self> {
        Arc::new(Self { device, hold: Hold::new(Holder::Job, location), runs: Mutex::default() })
    }

    /// Collects the runs of the scopes that `f` begins on this thread and this device.
    pub(crate) fn collect<R>(self: &Arc<Self>, f: impl FnOnce() -> R) -> R {
        struct Restore(Option<Arc<Agenda>>);
        impl Drop for Restore {
            fn drop(&mut self) {
                with_stack(|stack| stack.agenda = self.0.take());
            }
        }
        let _restore = Restore(with_stack(|stack| stack.agenda.replace(self.clone())));
        f()
    }

    pub(super) fn add(&self, run: Deferred, stretches: Vec<Stretch>) {
        lock(&self.runs).push_back((run, stretches));
    }

    pub(crate) fn steps_left(&self) -> usize {
        lock(&self.runs).iter().map(|(run, _)| run.steps_left()).sum()
    }

    /// Dispatches as many steps as fit in `budget`, and at least one. Tells whether that was all.
    pub(crate) fn advance(&self, budget: Duration) -> Result<bool> {
        let executor = self.device.executor();
        executor.learn()?;
        let (mut nanos, mut least) = (budget.as_nanos() as f64, 1);
        let mut runs = lock(&self.runs);
        while let Some((run, stretches)) = runs.front_mut() {
            let count = executor.fit(run, &mut nanos).max(least).min(run.steps_left());
            if count > 0 {
                let planned = Instant::now();
                let timings = executor.run_slice(run, count, &self.hold)?;
                let (stretches, memory) =
                    (stretches.drain(..count).collect(), executor.memory.stats());
                self.device.sessions().add_run(stretches, timings, planned, (memory, memory), 0);
                least = 0;
            }
            if run.steps_left() > 0 {
                return Ok(false);
            }
            runs.pop_front();
        }
        self.hold.settle(Fate::Submitted);
        Ok(true)
    }
}

impl Drop for Agenda {
    fn drop(&mut self) {
        self.hold.settle(Fate::Discarded);
    }
}
