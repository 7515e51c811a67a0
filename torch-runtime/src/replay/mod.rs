//! A prepared run, and the places that it can go: the queue or the engine's encoder, a job, a dry run,
//! or a capture.

pub(crate) mod assumptions;
mod budget;
mod captured;
mod draws;
mod job_queue;
mod rehearsal;

use std::cell::RefCell;
use std::rc::Rc;
use std::sync::Arc;

use smallvec::SmallVec;
use torch_plan::prims::Supply;
use torch_plan::{NodeId, Plan, Shape, Trace};

pub(crate) use self::budget::{Budget, Limit};
pub(crate) use self::captured::{CapturedRuns, Register};
pub(crate) use self::job_queue::JobQueue;
pub(crate) use self::rehearsal::{Fork, Rehearsal, RehearsedRun};
use crate::device::Device;
use crate::diagnostics::gpu_labels;
use crate::diagnostics::kernels::{self, Detail};
use crate::diagnostics::{KernelEvent, RunMap, ScopeInfo, Site};
use crate::error::Result;
use crate::execute::{
    CompiledPlan, Delivery, KernelName, Occasion, Outcome, Placed, Placement, Readback, RunMemory,
    Scratch, Timed,
};
use crate::memory::{Block, CheckSite, Hold};
use crate::util::Instant;

/// Where runs go.
#[derive(Clone, Default)]
pub(crate) enum Sink {
    /// To the GPU at once, or into the engine's encoder inside [`Device::record`].
    #[default]
    Queue,
    Job(Arc<JobQueue>),
    DryRun(Rc<Rehearsal>),
    Capture(Rc<RefCell<CapturedRuns>>),
}

impl Sink {
    /// Where the runs of `device` go. A job or a capture takes only those of its own.
    pub(crate) fn on(&self, device: &Device) -> Self {
        match self {
            Self::Job(job) if job.device != *device => Self::Queue,
            Self::Capture(capture) if capture.borrow().device != *device => Self::Queue,
            _ => self.clone(),
        }
    }

    pub(crate) fn is_dry_run(&self) -> bool {
        matches!(self, Self::DryRun(_))
    }

    /// Whether a write that could be made in place is to be planned as if it could not.
    pub(crate) fn rehearses_a_copy(&self) -> bool {
        matches!(self, Self::DryRun(rehearsal) if rehearsal.takes(Fork::Copy))
    }

    /// What stands for its runs on `device` until they are submitted, if they may never be.
    pub(crate) fn hold(&self, device: &Device) -> Option<Arc<Hold>> {
        match self {
            Self::Queue => device.executor().hold(),
            Self::Job(job) => Some(job.hold.clone()),
            Self::DryRun(_) | Self::Capture(_) => None,
        }
    }

    /// Sees to the delivery of a block that a run has just been sent here for.
    pub(crate) fn deliver(&self, device: &Device, block: Arc<Block>, delivery: Delivery) {
        match self {
            Self::Queue => device.executor().deliver(block, delivery, None),
            Self::Job(job) => device.executor().deliver(block, delivery, Some(&job.hold)),
            Self::Capture(capture) => capture.borrow_mut().add_delivery(&block, delivery),
            Self::DryRun(_) => {}
        }
    }

    /// Whether a scope that is opened for `self` may join one that was opened for `outer`.
    pub(crate) fn can_join(&self, outer: &Self) -> bool {
        match (self, outer) {
            (Self::DryRun(own), Self::DryRun(other)) => Rc::ptr_eq(own, other),
            _ => !self.is_dry_run() && !outer.is_dry_run(),
        }
    }
}

/// What a run is, before it has a plan.
#[derive(Clone, Copy)]
pub(crate) struct Run<'a> {
    pub(crate) device: &'a Device,
    /// The outermost scope, if the user wrote it.
    pub(crate) root: Option<&'static ScopeInfo>,
    pub(crate) label: &'a Option<Arc<str>>,
    pub(crate) trace: &'a Trace,
    pub(crate) origin: &'a dyn Fn(NodeId) -> Origin<'a>,
}

/// How a node was recorded.
#[derive(Clone, Copy)]
pub(crate) struct Origin<'a> {
    pub(crate) site: &'a Site,
    pub(crate) shape: &'a Shape,
    /// For a constant, where a capture's replay gets it from.
    pub(crate) supply: Supply,
}

/// A run whose plan fits its budget, and has been compiled if it is ever to be dispatched.
pub(crate) struct Prepared<'a> {
    run: Run<'a>,
    pub(crate) plan: Arc<CompiledPlan>,
}

/// A copy of each output that was to be read, if there was room for it.
type Copies = SmallVec<[Option<Readback>; 1]>;

impl<'a> Run<'a> {
    /// `known` is its plan from an earlier time, which saves looking that up.
    pub(crate) fn prepare(
        self,
        known: Option<&Arc<CompiledPlan>>,
        sink: &Sink,
        budget: &mut Budget,
    ) -> Result<Prepared<'a>> {
        let executor = self.device.executor();
        let known = known.filter(|plan| executor.is_current(plan)).cloned();
        let mut prepared =
            Prepared { run: self, plan: known.map_or_else(|| executor.plan(self.trace), Ok)? };
        if !matches!(sink, Sink::DryRun(rehearsal) if rehearsal.ignores_budgets()) {
            prepared.blame(budget.admit(prepared.plan.plan.needed_bytes()))?;
        }
        if !sink.is_dry_run() {
            let is_captured = matches!(sink, Sink::Capture(_));
            let occasion = if is_captured { Occasion::Ahead } else { Occasion::of_a_run() };
            let names = |plan: &Plan| self.names(plan);
            prepared.plan = executor.compile(prepared.plan, self.trace, &names, occasion)?;
            // A portable twin may need more than the kernel that it replaced.
            prepared.blame(budget.admit(prepared.plan.plan.needed_bytes()))?;
        }
        Ok(prepared)
    }

    fn names(&self, plan: &Plan) -> Vec<KernelName> {
        kernel_names(plan, self.trace, |id| (self.origin)(id).site)
    }
}

/// What the profiler calls each step of `plan`.
fn kernel_names<'a>(
    plan: &Plan,
    trace: &Trace,
    site: impl Fn(NodeId) -> &'a Site,
) -> Vec<KernelName> {
    let kernels = kernels::describe(plan, trace, Detail::Kernels, site).into_iter();
    let name =
        |it: KernelEvent| KernelName { name: it.name, location: it.location, label: it.label };
    kernels.filter_map(|range| range.kernel).map(name).collect()
}

/// The arena of some runs that are about to be dispatched. A job gets its own with its first slice.
fn admit<'a>(
    device: &Device,
    sink: &Sink,
    runs: impl Iterator<Item = Placed<'a>> + Clone,
) -> Result<Option<Scratch>> {
    matches!(sink, Sink::Queue).then(|| device.executor().admit(runs)).transpose()
}

impl Prepared<'_> {
    /// Hands it to `sink`, and puts the memory of its outputs in `memory`. On the queue, the outputs
    /// `to_read` are copied out in the same submit.
    pub(crate) fn send(
        &self,
        sink: &Sink,
        memory: &mut RunMemory,
        budget: &mut Budget,
        to_read: &[NodeId],
    ) -> Result<Copies> {
        let Some(placement) = self.place(sink, memory, budget)? else { return Ok(Copies::new()) };
        let scratch =
            self.blame(admit(self.run.device, sink, std::iter::once(self.placed(&placement))))?;
        self.launch(sink, placement, scratch.as_ref(), memory, to_read)
    }

    /// Gives its outputs their memory. A run that is only planned gets stand-ins, and is then done with.
    fn place(
        &self,
        sink: &Sink,
        memory: &mut RunMemory,
        budget: &mut Budget,
    ) -> Result<Option<Placement>> {
        let Run { device, trace, .. } = self.run;
        let mut placement = None;
        match sink {
            Sink::Queue | Sink::Job(_) => {
                let (site, is_for_a_job) = (|id| self.site(id), matches!(sink, Sink::Job(_)));
                let placed =
                    device.executor().place(&self.plan.plan, trace, memory, &site, is_for_a_job);
                placement = Some(self.blame(placed)?);
            }
            Sink::DryRun(rehearsal) => {
                self.blame(rehearsal.place(device, &self.plan.plan, trace, memory))?;
                rehearsal.add(self)?;
            }
            Sink::Capture(capture) => {
                self.give_stand_ins(memory);
                capture.borrow_mut().add(self, memory);
            }
        }
        budget.charge(memory.outputs.iter().flatten(), &memory.inputs);
        Ok(placement)
    }

    fn placed<'b>(&'b self, placement: &'b Placement) -> Placed<'b> {
        Placed { compiled: &self.plan, trace: self.run.trace, placement }
    }

    /// Dispatches it with the `scratch` that it was admitted with, or adds it to its job.
    fn launch(
        &self,
        sink: &Sink,
        mut placement: Placement,
        scratch: Option<&Scratch>,
        memory: &mut RunMemory,
        to_read: &[NodeId],
    ) -> Result<Copies> {
        let Run { device, root, trace, origin, .. } = self.run;
        if device.debugging().has_labels() {
            let origin = |id| (origin(id).site, *origin(id).shape);
            placement.labels =
                Some(gpu_labels::of_run(&self.plan.plan, trace, root, origin).into());
        }
        if let Sink::Job(job) = sink {
            job.add(&self.plan, self.run.trace, placement, self.describe(Detail::Kernels));
            return Ok(Copies::new());
        }
        let copies = self.dispatch(&placement, scratch.expect("it has been admitted"), to_read);
        placement.recycle(memory);
        self.blame(copies)
    }

    fn dispatch(
        &self,
        placement: &Placement,
        scratch: &Scratch,
        to_read: &[NodeId],
    ) -> Result<Copies> {
        let Run { device, root, label, .. } = self.run;
        let (executor, detail) = (device.executor(), device.sessions().detail());
        let launched = detail.map(|detail| (self.describe(detail), Instant::now()));
        let timed_ranges: Vec<usize> =
            launched.iter().flat_map(|(all, _)| all).map(|it| it.steps).collect();
        let timed = Timed { timed_ranges: &timed_ranges, may_wait: detail == Some(Detail::Spans) };
        let Outcome { memory: during, timings, copies } =
            executor.run(self.placed(placement), scratch, to_read.iter().copied(), timed)?;
        if let Some((launched, planned)) = launched {
            let (stats, needed) =
                ((during, executor.memory.stats()), self.plan.plan.needed_bytes());
            device.sessions().add_run(launched, timings, planned, stats, needed);
        }
        device.arena_log().record(root, label, &self.plan, || self.map());
        Ok(copies)
    }

    fn give_stand_ins(&self, memory: &mut RunMemory) {
        let stand_in = |_| Some(Block::stand_in(&self.run.device.executor().memory));
        memory.outputs.extend(self.plan.plan.schedule.outputs.iter().map(stand_in));
    }

    fn site(&self, check: NodeId) -> CheckSite {
        let Site { op, location, label, backward, .. } = (self.run.origin)(check).site;
        CheckSite { op, location, label: label.clone(), backward: *backward }
    }

    fn describe(&self, detail: Detail) -> Vec<kernels::TimedRange> {
        kernels::describe(&self.plan.plan, self.run.trace, detail, |id| (self.run.origin)(id).site)
    }

    fn map(&self) -> RunMap {
        let Run { root, label, trace, origin, .. } = self.run;
        RunMap::new(root, label, &self.plan, trace, |id| (origin(id).site, *origin(id).shape))
    }

    /// Names the run's largest values in an error about memory.
    fn blame<T>(&self, outcome: Result<T>) -> Result<T> {
        outcome.map_err(|error| error.blaming(|| self.map().largest()))
    }
}
