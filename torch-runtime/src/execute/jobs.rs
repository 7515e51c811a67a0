//! Runs that are given memory now, and dispatched later, a slice at a time.
//!
//! A job's writes all happen, or none does. Until one has been made in place, cancelling it costs
//! nothing. After that it is finished, even if nobody is left to advance it.

use std::collections::VecDeque;
use std::sync::Arc;

use rustc_hash::FxHashSet;
use torch_plan::Trace;

use super::slices::JobRun;
use super::{CompiledPlan, Executor, Placement, Scratch, Timings};
use crate::error::{Error, Result};
use crate::gpu::is_capturing;
use crate::memory::{Cursor, Fate, Hold, Purpose, Review, Spare, Use};
use crate::util::lock;

pub(crate) struct JobWork {
    pub(super) hold: Arc<Hold>,
    /// It comes before the runs, whose references it speaks for, so that it is dropped first.
    spares: Vec<Spare>,
    /// Those that have yet to be dispatched, or may have to be again.
    runs: VecDeque<JobRun>,
    /// The number of the first of those.
    first_run: usize,
    next: Cursor,
    /// It comes with the first slice.
    scratch: Option<Scratch>,
}

/// A slice that has been dispatched, for a profiler.
pub(crate) struct Dispatched {
    pub(crate) run: usize,
    /// Its steps, each with the share of it that was dispatched.
    pub(crate) shares: Vec<(usize, f64)>,
    pub(crate) timings: Option<Timings>,
}

impl JobWork {
    pub(crate) fn new(hold: Arc<Hold>) -> Self {
        let (spares, runs, first_run, next, scratch) = Default::default();
        Self { hold, spares, runs, first_run, next, scratch }
    }

    /// The steps that are left, of which one may have been begun.
    pub(crate) fn steps_left(&self) -> usize {
        let left = self.runs.iter().skip(self.next.run - self.first_run);
        left.map(JobRun::steps).sum::<usize>() - self.next.step
    }

    /// Leaves the rest undone. What it writes in place is still lost if one slice turns out to have run without another.
    pub(crate) fn abandon(&self) {
        let dispatched = self.hold.abandon();
        let uses = self.runs.iter().flat_map(|run| run.placed().placement.uses());
        uses.filter(|it| it.1 == Use::Update).for_each(|it| it.0.hold(&dispatched, Use::Update));
    }

    /// Lets go of the runs that are sure to have been made.
    fn release_finished(&mut self) {
        let needed = self.hold.progress().first_waiting().unwrap_or(self.next).run;
        self.runs.drain(..needed - self.first_run);
        self.first_run = needed;
    }
}

impl Executor {
    /// Adds a run, which has been compiled and placed, to a job.
    pub(crate) fn defer(
        &self,
        job: &mut JobWork,
        compiled: &Arc<CompiledPlan>,
        trace: &Trace,
        placement: Placement,
    ) {
        let plan = &compiled.plan;
        placement.commit(self, plan, &placement.doubts(plan, trace), Some(&job.hold));
        let written = placement.uses().filter(|&(_, access)| access != Use::Read);
        written.for_each(|(block, access)| block.hold(&job.hold, access));
        job.runs.push_back(JobRun::new(compiled, trace, placement));
    }

    /// Dispatches as much of a job as fits in `nanos`, and at least something, and takes its time off `nanos`. Tells
    /// whether that was all.
    pub(crate) fn advance(
        &self,
        job: &mut JobWork,
        nanos: &mut f64,
        mut profiler: Option<&mut dyn FnMut(Dispatched)>,
    ) -> Result<bool> {
        let review = job.hold.progress().review();
        match review {
            Review::GoOn => {}
            Review::Wait => return Ok(false),
            Review::Broken => return Err(job.hold.error()),
            Review::Rewind(to) => {
                job.hold.progress().rewind();
                job.next = to;
            }
        }
        // A run must not be let go while a spare reference speaks for it.
        job.spares.clear();
        let mut must = true;
        while let Some(run) = job.runs.get(job.next.run - job.first_run) {
            let start = job.next;
            if let Some(end) = self.fit(run, start, nanos, must) {
                let scratch = match &mut job.scratch {
                    Some(scratch) => scratch,
                    none => none.insert(self.admit_job(&job.runs, &job.hold)?),
                };
                let timings =
                    self.dispatch_slice(run, scratch, &job.hold, [start, end], profiler.is_some())?;
                if let Some(profiler) = &mut profiler {
                    profiler(Dispatched {
                        run: start.run,
                        shares: run.shares(start, end).collect(),
                        timings,
                    });
                }
                (job.next, must) = (end, false);
            }
            if job.next.step < run.steps() {
                job.release_finished();
                return Ok(false);
            }
            job.next = Cursor { run: start.run + 1, ..Cursor::default() };
        }
        job.hold.progress().is_complete = true;
        Ok(true)
    }

    /// Does all that could fail for any of a job's runs, so that one which has begun can finish.
    fn admit_job(&self, runs: &VecDeque<JobRun>, job: &Arc<Hold>) -> Result<Scratch> {
        let runs = runs.iter().map(JobRun::placed);
        self.check_order(runs.clone().flat_map(|run| run.placement.uses()), Some(job))?;
        // It holds values from frame to frame, as a tensor does.
        Scratch::new(self, runs, |bytes| self.allocate(bytes, Purpose::Tensor))
    }

    fn dispatch_slice(
        &self,
        run: &JobRun,
        scratch: &Scratch,
        job: &Arc<Hold>,
        [start, end]: [Cursor; 2],
        each_step: bool,
    ) -> Result<Option<Timings>> {
        // The job's own hold says whether its results have a value, since a dropped slice is made again.
        let uses =
            run.placed().placement.uses().map(|(block, access)| (block, access.min(Use::Update)));
        let uses = uses.chain(scratch.blocks().map(|block| (block, Use::Update)));
        self.check_order(uses.clone(), Some(job))?;
        let timings = self.run_slice(run, scratch, [start, end], each_step)?;

        let encoder = self.hold();
        if let Some(encoder) = &encoder {
            for earlier in self.sources(uses.clone().map(|(block, _)| block)).iter() {
                encoder.follow(earlier, false);
                job.progress().need(earlier, start);
            }
            uses.for_each(|(block, access)| block.hold(encoder, access));
        }
        job.progress().add(encoder.as_ref(), start, run.writes_before(end));
        Ok(timings)
    }

    /// Takes a job that nobody will advance any more, because it is complete or cancelled.
    pub(crate) fn retire(&self, job: JobWork) {
        self.finish_orphan(job);
        self.memory.review();
    }

    /// Finishes the jobs that have begun to write in place, and were then cancelled or lost their last slices.
    pub(super) fn finish_orphans(&self) {
        let orphans = std::mem::take(&mut *lock(&self.orphans));
        orphans.into_iter().for_each(|job| self.retire(job));
    }

    fn finish_orphan(&self, mut job: JobWork) {
        if job.hold.fate().is_some() {
            return;
        }
        let mut progress = job.hold.progress();
        let review = progress.review();
        let (is_encoded, has_written) =
            (progress.is_complete && matches!(review, Review::GoOn), progress.may_have_written());
        // Its next slice must come after those in encoders, so it can go only into a later one.
        let can_go_on = matches!(review, Review::Rewind(_))
            || progress.first_waiting().is_none()
            || self.gpu.is_recording();
        drop(progress);
        if !is_encoded && !has_written {
            return job.hold.settle(Fate::Discarded);
        }
        if !is_encoded && can_go_on && !is_capturing() {
            let mut unlimited = f64::MAX;
            match self.advance(&mut job, &mut unlimited, None) {
                Ok(_)
                | Err(
                    Error::OutOfMemory { .. }
                    | Error::NotSubmitted { .. }
                    // A later job was begun on top of it, and has yet to be cancelled.
                    | Error::Unfinished { .. }
                    | Error::EncoderFull { .. },
                ) => {}
                Err(_) => job.hold.settle(Fate::Spoilt),
            }
        }
        let progress = job.hold.progress();
        let (is_complete, may_go_on) = (progress.is_complete, progress.may_be_left_half_done());
        drop(progress);
        if job.hold.fate().is_some() || (is_complete && !may_go_on) {
            return;
        }
        job.spares.clear();
        job.release_finished();
        if is_complete {
            let blocks = job.runs.iter().flat_map(|run| run.placed().placement.blocks());
            let written = blocks.clone().filter(|(_, access)| *access != Use::Read);
            let written: FxHashSet<_> = written.map(|(block, _)| Arc::as_ptr(block)).collect();
            let spare = blocks.filter(|(block, _)| written.contains(&Arc::as_ptr(block)));
            job.spares = spare.map(|(block, _)| Spare::new(block)).collect();
        }
        lock(&self.orphans).push(job);
    }
}
