//! Cuts a job's run into slices that fit a budget of GPU time.

use std::collections::VecDeque;
use std::hash::{Hash, Hasher};
use std::sync::Arc;

use rustc_hash::FxHasher;

use super::costs::{Costs, Work};
use super::encode::Slice;
use super::placement::{Placed, Placement};
use super::{CompiledPlan, Executor, Scratch, Timed, Timings};
use crate::error::Result;
use crate::memory::Cursor;
use crate::util::lock;
use torch_plan::{Code, Trace};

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
pub(super) struct JobRun {
    compiled: Arc<CompiledPlan>,
    trace: Trace,
    placement: Placement,
    /// One for each step.
    work: Vec<Work>,
    /// The first step that writes in place, if any does.
    first_write: Option<usize>,
}

impl JobRun {
    pub(super) fn new(compiled: &Arc<CompiledPlan>, trace: &Trace, placement: Placement) -> Self {
        let work = (0..compiled.plan.steps.len()).map(|at| {
            let (mut kernel, mut workgroups) = (FxHasher::default(), 0);
            for (launch, pipeline) in compiled.launches(at) {
                Arc::as_ptr(pipeline).hash(&mut kernel);
                workgroups += u64::from(launch.workgroups);
            }
            let (flops, bytes) = compiled.plan.flops_and_bytes(at, trace);
            Work { kernel: kernel.finish(), workgroups, part: workgroups, flops, bytes }
        });
        let first_write = compiled.plan.schedule.first_write_to_an_input(&trace.nodes);
        Self {
            work: work.collect(),
            compiled: compiled.clone(),
            trace: trace.clone(),
            placement,
            first_write,
        }
    }

    pub(super) fn placed(&self) -> Placed<'_> {
        Placed { compiled: &self.compiled, trace: &self.trace, placement: &self.placement }
    }

    pub(super) fn steps(&self) -> usize {
        self.work.len()
    }

    /// Whether anything before `end` writes in place.
    pub(super) fn writes_before(&self, end: Cursor) -> bool {
        self.first_write.is_some_and(|step| (step, 0) < (end.step, end.workgroup))
    }

    /// The steps from `start` up to `end`, each with the share of it that lies between.
    pub(super) fn shares(&self, start: Cursor, end: Cursor) -> impl Iterator<Item = (usize, f64)> {
        self.parts(start, end)
            .map(|(at, work)| (at, work.part as f64 / work.workgroups.max(1) as f64))
    }

    fn parts(&self, start: Cursor, end: Cursor) -> impl Iterator<Item = (usize, Work)> {
        (start.step..end.step + usize::from(end.workgroup > 0)).map(move |at| {
            let from = if at == start.step { start.workgroup } else { 0 };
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

    /// How far a run gets from `start` in `nanos`, which is lowered by that time. `None` if it gets nowhere, which
    /// it does not if it `must` advance.
    pub(super) fn fit(
        &self,
        run: &JobRun,
        start: Cursor,
        nanos: &mut f64,
        must: bool,
    ) -> Option<Cursor> {
        // With fewer workgroups than this, a part takes no less time.
        let least = u64::from(self.target().profile.cores);
        let (costs, mut end) = (&mut lock(&self.job_timings).costs, start);
        while let Some(&work) = run.work.get(end.step) {
            let (mut rest, next_step) =
                (*nanos, Cursor { step: end.step + 1, workgroup: 0, ..end });
            let launch = &run.compiled.plan.steps[end.step].launches[0];
            // Its time follows a count that the host never sees, so it shares its slice with nothing.
            if launch.is_indirect() {
                (*nanos, end) = (0.0, if must && end == start { next_step } else { end });
                break;
            }
            if end.workgroup == 0 && costs.fit(&[work], &mut rest) == 1 {
                (*nanos, end) = (rest, next_step);
                continue;
            }
            let (left, must) = (work.workgroups - end.workgroup, must && end == start);
            let divides = matches!(launch.kernel, Code::Generated(_)) && work.workgroups > least;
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
        Some(end).filter(|&end| end != start)
    }

    /// Dispatches a run from `start` up to `end`, and times it. For a profiler, it times `each_step` apart.
    pub(super) fn run_slice(
        &self,
        run: &JobRun,
        scratch: &Scratch,
        [start, end]: [Cursor; 2],
        each_step: bool,
    ) -> Result<Option<Timings>> {
        let parts: Vec<_> = run.parts(start, end).map(|(_, work)| work).collect();
        let timed_ranges = match each_step {
            true => vec![1; parts.len()],
            false => lock(&self.job_timings).costs.timed_ranges(&parts),
        };
        let slice = Slice {
            steps: start.step..start.step + parts.len(),
            workgroups: [start.workgroup, if end.workgroup > 0 { end.workgroup } else { u64::MAX }],
            stops_at_counts: false,
            ..Slice::whole(run.placed(), scratch)
        };
        let timed = Timed { timed_ranges: &timed_ranges, may_wait: false };
        let (timings, _) = self.encode(|commands| commands.dispatch(self, &slice, timed))?;

        if let Some(timings) = &timings {
            let awaited = &mut lock(&self.job_timings).awaited;
            awaited.truncate(BACKLOG - 1);
            awaited.push_back((parts, timed_ranges, timings.clone()));
        }
        Ok(timings)
    }
}
