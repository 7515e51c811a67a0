//! Runs that are given memory now, and dispatched later, a few steps at a time.

use std::collections::VecDeque;
use std::hash::{Hash, Hasher};
use std::sync::Arc;

use rustc_hash::FxHasher;

use super::costs::{Costs, Work};
use super::encode::Slice;
use super::placement::Placement;
use super::{Executor, Replay, Timed, Timings};
use crate::error::Result;
use crate::graph::Trace;
use crate::memory::{Access, Block, Hold, Purpose};
use crate::util::lock;

/// The most slices whose times are awaited.
const BACKLOG: usize = 64;

/// What a device's jobs have learned, and are about to.
pub(super) struct Pace {
    costs: Costs,
    awaited: VecDeque<(Vec<Work>, Timings)>,
}

impl Pace {
    pub(super) fn new(software: bool) -> Self {
        Self { costs: Costs::new(software), awaited: VecDeque::new() }
    }
}

/// One run of a job.
pub(crate) struct Deferred {
    replay: Arc<Replay>,
    trace: Trace,
    /// It gets its arena with its first slice.
    placement: Placement,
    /// One for each step.
    work: Vec<Work>,
    /// The first step that has not been dispatched.
    next: usize,
}

impl Deferred {
    pub(crate) fn outputs(&self) -> Vec<Arc<Block>> {
        self.placement.outputs(&self.replay.plan, &self.trace)
    }

    pub(crate) fn steps_left(&self) -> usize {
        self.work.len() - self.next
    }
}

impl Executor {
    /// Makes a run, which has been compiled, part of `job`.
    pub(crate) fn defer(
        &self,
        replay: &Arc<Replay>,
        trace: &Trace,
        inputs: &[Arc<Block>],
        job: &Arc<Hold>,
    ) -> Result<Deferred> {
        let placement = Placement::new(self, &replay.plan, trace, inputs, None)?;
        let written = placement.uses().filter(|&(_, access)| access == Access::Write);
        written.for_each(|(block, access)| block.hold(job, access));

        let work = (0..replay.plan.steps.len()).map(|at| {
            let (mut kernel, mut workgroups) = (FxHasher::default(), 0);
            for (launch, pipeline) in replay.launches(at) {
                Arc::as_ptr(pipeline).hash(&mut kernel);
                workgroups += u64::from(launch.workgroups);
            }
            let (flops, bytes) = replay.plan.flops_and_bytes(at, trace);
            Work { kernel: kernel.finish(), workgroups, flops, bytes }
        });
        Ok(Deferred {
            work: work.collect(),
            replay: replay.clone(),
            trace: trace.clone(),
            placement,
            next: 0,
        })
    }

    /// Learns from the slices whose times have arrived. It never waits.
    pub(crate) fn learn(&self) -> Result<()> {
        self.gpu.tick()?;
        self.reclaim();
        let Pace { costs, awaited } = &mut *lock(&self.pace);
        awaited.retain(|(work, timings)| {
            timings.times().map(|times| costs.learn(work, &times)).is_none()
        });
        Ok(())
    }

    /// How many of a run's next steps fit in `nanos`, which is lowered by their time.
    pub(crate) fn fit(&self, run: &Deferred, nanos: &mut f64) -> usize {
        lock(&self.pace).costs.fit(&run.work[run.next..], nanos)
    }

    /// Dispatches a run's next `count` steps, each timed.
    pub(crate) fn run_slice(
        &self,
        run: &mut Deferred,
        count: usize,
        job: &Arc<Hold>,
    ) -> Result<Option<Timings>> {
        let Deferred { replay, trace, placement, work, next } = run;
        if *next == 0 {
            // It holds values from frame to frame, as a tensor does.
            placement
                .add_arena(self, &replay.plan, |bytes| self.allocate(bytes, Purpose::Tensor))?;
        }
        let steps = *next..*next + count;
        let stretches = vec![1; count];
        let uses = placement.uses().chain(placement.scratch().map(|block| (block, Access::Write)));
        self.check_order(uses.clone(), Some(job))?;
        let slice = Slice { replay, trace, placement, steps: steps.clone() };
        let timed = Timed { stretches: &stretches, may_wait: false };
        let (timings, _) = self.encode(|commands| commands.dispatch(self, &slice, timed))?;
        self.keep(uses);
        *next = steps.end;

        if let Some(timings) = &timings {
            let awaited = &mut lock(&self.pace).awaited;
            awaited.truncate(BACKLOG - 1);
            awaited.push_back((work[steps].to_vec(), timings.clone()));
        }
        Ok(timings)
    }
}
