//! Runs that are given memory now, and dispatched later, a slice at a time.

use std::collections::VecDeque;
use std::hash::{Hash, Hasher};
use std::sync::Arc;

use rustc_hash::FxHasher;

use super::costs::{Costs, Work};
use super::encode::Slice;
use super::placement::{Placement, RunMemory};
use super::{CompiledPlan, Executor, Timed, Timings};
use crate::error::Result;
use crate::memory::{CheckSite, Hold, Purpose, Use};
use crate::util::lock;
use torch_plan::{Code, NodeId, Trace};

/// The most slices whose times are awaited.
const BACKLOG: usize = 64;

/// What a device's jobs have learned, and are about to.
pub(super) struct JobTimings {
    costs: Costs,
    /// Each slice's steps, and how many of them each timed range has.
    awaited: VecDeque<(Vec<Work>, Vec<usize>, Timings)>,
}

impl JobTimings {
    pub(super) fn new(software: bool) -> Self {
        Self { costs: Costs::new(software), awaited: VecDeque::new() }
    }
}

/// One run of a job.
pub(crate) struct JobRun {
    compiled: Arc<CompiledPlan>,
    trace: Trace,
    /// It gets its arena with its first slice.
    placement: Placement,
    /// One for each step.
    work: Vec<Work>,
    /// How far it has been dispatched.
    next: Cursor,
}

/// A place in a run: a step, and a workgroup of that step's launches.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(crate) struct Cursor {
    step: usize,
    workgroup: u64,
}

impl JobRun {
    /// The steps that are left, of which one may have been begun.
    pub(crate) fn steps_left(&self) -> usize {
        self.work.len() - self.next.step
    }

    /// The steps from the next one up to `end`, each with the share of it that lies between.
    pub(crate) fn shares(&self, end: Cursor) -> impl Iterator<Item = (usize, f64)> {
        self.parts(end).map(|(at, work)| (at, work.part as f64 / work.workgroups.max(1) as f64))
    }

    fn parts(&self, end: Cursor) -> impl Iterator<Item = (usize, Work)> {
        (self.next.step..end.step + usize::from(end.workgroup > 0)).map(move |at| {
            let from = if at == self.next.step { self.next.workgroup } else { 0 };
            let to = if at == end.step { end.workgroup } else { self.work[at].workgroups };
            (at, Work { part: to - from, ..self.work[at] })
        })
    }

    /// The last place up to `end` at which a grid that begins at `start` can stop exactly.
    fn exact_end(&self, start: Cursor, mut end: Cursor, most_on_an_axis: u64) -> Cursor {
        let mut first = 0;
        for (launch, _) in self.compiled.launches(start.step) {
            let last = first + u64::from(launch.workgroups);
            let count = end.workgroup.saturating_sub(first.max(start.workgroup));
            if end.workgroup < last && count > most_on_an_axis {
                end.workgroup -= count % most_on_an_axis;
            }
            first = last;
        }
        end
    }
}

impl Executor {
    /// Makes a run, which has been compiled, part of `job`.
    pub(crate) fn defer(
        &self,
        compiled: &Arc<CompiledPlan>,
        trace: &Trace,
        memory: &mut RunMemory,
        site: &dyn Fn(NodeId) -> CheckSite,
        job: &Arc<Hold>,
    ) -> Result<JobRun> {
        let placement = Placement::new(self, &compiled.plan, trace, memory, site, None)?;
        placement.doubt_outputs(&compiled.plan, &placement.doubts(&compiled.plan, trace));
        self.faults.expect(placement.checks.as_ref(), Some(job));
        placement.give_outputs(self, &compiled.plan, memory);
        let written = placement.uses().filter(|&(_, access)| access == Use::Write);
        written.for_each(|(block, access)| block.hold(job, access));

        let work = (0..compiled.plan.steps.len()).map(|at| {
            let (mut kernel, mut workgroups) = (FxHasher::default(), 0);
            for (launch, pipeline) in compiled.launches(at) {
                Arc::as_ptr(pipeline).hash(&mut kernel);
                workgroups += u64::from(launch.workgroups);
            }
            let (flops, bytes) = compiled.plan.flops_and_bytes(at, trace);
            Work { kernel: kernel.finish(), workgroups, part: workgroups, flops, bytes }
        });
        Ok(JobRun {
            work: work.collect(),
            compiled: compiled.clone(),
            trace: trace.clone(),
            placement,
            next: Cursor::default(),
        })
    }

    /// Learns from the slices whose times have arrived. It never waits.
    pub(crate) fn learn(&self) -> Result<()> {
        self.gpu.tick()?;
        self.reclaim();
        let JobTimings { costs, awaited } = &mut *lock(&self.job_timings);
        awaited.retain(|(work, ranges, timings)| {
            timings.times().map(|times| costs.learn(work, ranges, &times)).is_none()
        });
        Ok(())
    }

    /// How far a run gets in `nanos`, which is lowered by that time. `None` if it gets nowhere, which
    /// it does not if it `must` advance.
    pub(crate) fn fit(&self, run: &JobRun, nanos: &mut f64, must: bool) -> Option<Cursor> {
        // With fewer workgroups than this, a part takes no less time.
        let least = u64::from(self.target().profile.cores);
        let (costs, mut end) = (&mut lock(&self.job_timings).costs, run.next);
        while let Some(&work) = run.work.get(end.step) {
            let (mut rest, next_step) = (*nanos, Cursor { step: end.step + 1, workgroup: 0 });
            if end.workgroup == 0 && costs.fit(&[work], &mut rest) == 1 {
                (*nanos, end) = (rest, next_step);
                continue;
            }
            let (left, must) = (work.workgroups - end.workgroup, must && end == run.next);
            let kernel = &run.compiled.plan.steps[end.step].launches[0].kernel;
            let divides = matches!(kernel, Code::Generated(_)) && work.workgroups > least;
            let room = if divides { costs.workgroups_in(work, nanos.max(0.0)) } else { 0.0 };
            if divides && room >= left as f64 {
                // Its last wave may be nearly empty.
                *nanos *= 1.0 - ((left + least) as f64 / room).min(1.0);
                end = next_step;
                continue;
            }
            *nanos = 0.0;
            let count = if divides { (room as u64).max(least) } else { left };
            if must || room >= 2.0 * least as f64 {
                let stop = Cursor { workgroup: end.workgroup + count, ..end };
                let most = self.gpu.limits.max_compute_workgroups_per_dimension.into();
                end = if count < left { run.exact_end(end, stop, most) } else { next_step };
            }
            break;
        }
        Some(end).filter(|&end| end != run.next)
    }

    /// Dispatches a run up to `end`, and times it. For a profiler, it times `each_step` apart.
    pub(crate) fn run_slice(
        &self,
        run: &mut JobRun,
        end: Cursor,
        job: &Arc<Hold>,
        each_step: bool,
    ) -> Result<Option<Timings>> {
        let parts: Vec<_> = run.parts(end).map(|(_, work)| work).collect();
        let JobRun { compiled, trace, placement, next, .. } = run;
        if *next == Cursor::default() {
            // It holds values from frame to frame, as a tensor does.
            placement
                .add_arena(self, &compiled.plan, |bytes| self.allocate(bytes, Purpose::Tensor))?;
        }
        let steps = next.step..next.step + parts.len();
        let timed_ranges = match each_step {
            true => vec![1; parts.len()],
            false => lock(&self.job_timings).costs.timed_ranges(&parts),
        };
        let workgroups = [next.workgroup, if end.workgroup > 0 { end.workgroup } else { u64::MAX }];
        let uses = placement.uses().chain(placement.scratch().map(|block| (block, Use::Write)));
        self.check_order(uses.clone(), Some(job))?;
        let slice = Slice { compiled, trace, placement, steps, workgroups };
        let timed = Timed { timed_ranges: &timed_ranges, may_wait: false };
        let (timings, _) = self.encode(|commands| commands.dispatch(self, &slice, timed))?;
        self.keep(uses);
        *next = end;

        if let Some(timings) = &timings {
            let awaited = &mut lock(&self.job_timings).awaited;
            awaited.truncate(BACKLOG - 1);
            awaited.push_back((parts, timed_ranges, timings.clone()));
        }
        Ok(timings)
    }
}
