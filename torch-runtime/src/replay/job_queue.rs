//! The runs that a job has yet to make.

use std::panic::Location;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use torch_plan::Trace;

use crate::device::Device;
use crate::diagnostics::kernels::TimedRange;
use crate::error::Result;
use crate::execute::{CompiledPlan, Dispatched, JobWork, Placement};
use crate::memory::Hold;
use crate::util::{Instant, lock};

pub(crate) struct JobQueue {
    pub(crate) device: Device,
    pub(crate) hold: Arc<Hold>,
    /// With what each run's steps are, for profilers. `None` once all of it has been dispatched.
    work: Mutex<Option<(JobWork, Vec<Vec<TimedRange>>)>>,
}

impl JobQueue {
    pub(crate) fn new(device: Device, location: &'static Location<'static>) -> Arc<Self> {
        let hold = Hold::job(location);
        let work = Mutex::new(Some((JobWork::new(hold.clone()), Vec::new())));
        Arc::new(Self { device, hold, work })
    }

    pub(super) fn add(
        &self,
        plan: &Arc<CompiledPlan>,
        trace: &Trace,
        placement: Placement,
        steps: Vec<TimedRange>,
    ) {
        let mut work = lock(&self.work);
        let (work, timed_ranges) =
            work.as_mut().expect("a job gets its runs before it is advanced");
        self.device.executor().defer(work, plan, trace, placement);
        timed_ranges.push(steps);
    }

    pub(crate) fn abandon(&self) {
        lock(&self.work).iter().for_each(|(work, _)| work.abandon());
    }

    pub(crate) fn steps_left(&self) -> usize {
        lock(&self.work).as_ref().map_or(0, |(work, _)| work.steps_left())
    }

    /// Dispatches as much as fits in `budget`, and at least something, and takes its time off `budget`. Tells whether
    /// that was all.
    pub(crate) fn advance(&self, budget: &mut Duration) -> Result<bool> {
        let executor = self.device.executor();
        executor.learn()?;
        let mut all = lock(&self.work);
        let Some((work, timed_ranges)) = all.as_mut() else { return Ok(true) };
        let mut planned = Instant::now();
        let mut profiler = |slice: Dispatched| {
            let parts =
                slice.shares.iter().map(|&(at, share)| timed_ranges[slice.run][at].part(share));
            let (memory, planned) =
                (executor.memory.stats(), std::mem::replace(&mut planned, Instant::now()));
            self.device.sessions().add_run(
                parts.collect(),
                slice.timings,
                planned,
                (memory, memory),
                0,
            );
        };
        let profiler = self.device.sessions().detail().map(|_| &mut profiler as _);
        let mut nanos = budget.as_nanos() as f64;
        let is_complete = executor.advance(work, &mut nanos, profiler)?;
        *budget = Duration::from_nanos(nanos as u64);
        all.take_if(|_| is_complete).into_iter().for_each(|(work, _)| executor.retire(work));
        drop(all);
        if is_complete {
            executor.deliver_from_jobs(Some(&self.hold));
        }
        Ok(is_complete)
    }
}

impl Drop for JobQueue {
    fn drop(&mut self) {
        if let Some((work, _)) = lock(&self.work).take() {
            self.device.executor().settle();
            self.device.executor().retire(work);
            // The values that it was to deliver let go of their memory.
            self.device.executor().settle();
        }
    }
}
