//! The runs that a job has yet to make.

use std::collections::VecDeque;
use std::panic::Location;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use crate::device::Device;
use crate::diagnostics::kernels::TimedRange;
use crate::error::Result;
use crate::execute::JobRun;
use crate::memory::{Fate, Hold, Holder};
use crate::util::{Instant, lock};

pub(crate) struct JobQueue {
    pub(crate) device: Device,
    pub(super) hold: Arc<Hold>,
    /// Each with what its steps are, for profilers.
    runs: Mutex<VecDeque<(JobRun, Vec<TimedRange>)>>,
}

impl JobQueue {
    pub(crate) fn new(device: Device, location: &'static Location<'static>) -> Arc<Self> {
        Arc::new(Self { device, hold: Hold::new(Holder::Job, location), runs: Mutex::default() })
    }

    pub(super) fn add(&self, run: JobRun, timed_ranges: Vec<TimedRange>) {
        lock(&self.runs).push_back((run, timed_ranges));
    }

    pub(crate) fn steps_left(&self) -> usize {
        lock(&self.runs).iter().map(|(run, _)| run.steps_left()).sum()
    }

    /// Dispatches as much as fits in `budget`, and at least something. Tells whether that was all.
    pub(crate) fn advance(&self, budget: Duration) -> Result<bool> {
        let executor = self.device.executor();
        executor.learn()?;
        let (mut nanos, mut must) = (budget.as_nanos() as f64, true);
        let mut runs = lock(&self.runs);
        while let Some((run, timed_ranges)) = runs.front_mut() {
            if let Some(end) = executor.fit(run, &mut nanos, must) {
                let planned = Instant::now();
                let is_profiled = self.device.sessions().detail().is_some();
                let shares = run.shares(end).filter(|_| is_profiled);
                let parts = shares.map(|(at, share)| timed_ranges[at].part(share)).collect();
                let timings = executor.run_slice(run, end, &self.hold, is_profiled)?;
                let (timings, memory) = (timings.filter(|_| is_profiled), executor.memory.stats());
                self.device.sessions().add_run(parts, timings, planned, (memory, memory), 0);
                must = false;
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

impl Drop for JobQueue {
    fn drop(&mut self) {
        self.hold.settle(Fate::Discarded);
    }
}
