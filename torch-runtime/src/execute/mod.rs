//! The executor: finds a trace's plan, gives it memory, and replays it in one submission.

mod ahead;
mod arguments;
mod bind_groups;
mod commands;
mod costs;
mod custom;
mod deliveries;
mod derived;
mod encode;
mod encoder;
mod engine;
mod fallback;
mod faults;
mod jobs;
mod kernels;
mod labels;
mod late;
mod layouts;
mod pipelines;
mod placement;
mod plans;
mod readback;
mod recipe;
mod rewrites;
mod scratch;
mod slices;
#[cfg(test)]
mod subgroups;
mod texel_copies;
mod timestamps;
mod trials;

use std::sync::atomic::{AtomicBool, AtomicU16, AtomicU32};
use std::sync::{Arc, Mutex};

use smallvec::SmallVec;
use torch_shaders::MatrixUnits;

pub(crate) use self::ahead::PlanningState;
use self::bind_groups::BindGroups;
use self::commands::EncoderResourcePool;
pub(crate) use self::commands::refuse_in_a_capture;
use self::deliveries::Deliveries;
pub(crate) use self::deliveries::Delivery;
use self::encode::Slice;
use self::engine::Unsubmitted;
use self::faults::Faults;
pub(crate) use self::jobs::{Dispatched, JobWork};
pub(crate) use self::kernels::KnownKernel;
pub(crate) use self::labels::{DebugGroup, RunLabels, StepLabels};
use self::late::LateCompiles;
pub(crate) use self::late::{KernelName, Occasion, expecting_compiles};
pub use self::late::{LateCompile, LateCompilePolicy};
use self::pipelines::Pipelines;
pub(crate) use self::placement::{Placed, Placement, RunMemory};
use self::plans::Plans;
pub(crate) use self::plans::{CompiledPlan, Names, Source};
pub(crate) use self::readback::Readback;
use self::readback::Staging;
pub(crate) use self::recipe::Recipe;
use self::rewrites::Rewrite;
pub(crate) use self::scratch::Scratch;
use self::slices::JobTimings;
pub(crate) use self::timestamps::{Timed, Timings};
use self::trials::Trials;
pub(crate) use self::trials::{CORES, MATRIX_UNITS};
use crate::error::{Error, Result};
use crate::gpu::{DeviceOptions, Gpu};
use crate::memory::{Block, Hold, Memory, MemoryStats, Purpose, Route, Use};
use crate::util::lock;
use torch_plan::{ALIGNMENT, FastPath, FastPaths, PORTABLE_WORKGROUP_BYTES, Passes, Target};
use torch_plan::{NodeId, Shader, Shaped, Trace};

/// Kernels index with 32 bits, and need room past the end for partial workgroups.
const MAX_ELEMENTS: u64 = 1 << 31;

pub(crate) struct Executor {
    pub(crate) memory: Arc<Memory>,
    /// What the device offers, and the [`FastPaths`] among that which have been turned off.
    offered: Target,
    turned_off: AtomicU16,
    /// The paths that stay off until tuning has found them right and quicker on this device.
    unproven: AtomicU16,
    /// The GPU's cores, as guessed or as tuning has counted them.
    cores: AtomicU32,
    plans: Plans,
    trials: Trials,
    pipelines: Pipelines,
    staging: Arc<Staging>,
    faults: Faults,
    deliveries: Deliveries,
    bind_groups: Mutex<BindGroups>,
    encoder_resources: Mutex<EncoderResourcePool>,
    spare_derived: Mutex<Vec<derived::Derived>>,
    job_timings: Mutex<JobTimings>,
    /// The jobs that nobody will advance, and that may still have to be finished.
    orphans: Mutex<Vec<JobWork>>,
    unsubmitted: Mutex<Vec<Unsubmitted>>,
    /// The command buffers of our work in those.
    held_command_buffers: AtomicU32,
    has_unsubmitted: AtomicBool,
    pub(crate) gpu: Arc<Gpu>,
}

/// What a run gave.
pub(crate) struct Outcome {
    /// The accounts while the run held its memory, if it was timed.
    pub(crate) memory: MemoryStats,
    /// The times of its launches, if they were asked for and the device can take them.
    pub(crate) timings: Option<Timings>,
    /// A copy of each output that was to be copied out, if there was room for it.
    pub(crate) copies: SmallVec<[Option<Readback>; 1]>,
}

impl Executor {
    pub(crate) fn new(gpu: Arc<Gpu>, options: &DeviceOptions) -> Self {
        let (limits, features) = (&gpu.limits, gpu.features);
        let aligned = |bytes: u64| bytes - bytes % ALIGNMENT;
        let workgroup_bytes = limits.max_compute_workgroup_storage_size;
        let emulates = options.force_matrix_units
            && features.contains(wgpu::Features::SHADER_F16 | wgpu::Features::SUBGROUP);
        let matrix_units = gpu.matrix_units.or(emulates.then_some(MatrixUnits::Emulated));
        let needs_trial = matrix_units != Some(MatrixUnits::Tiles16) && !options.force_matrix_units;
        let target = Target {
            max_bindings: (limits.max_storage_buffers_per_shader_stage
                - u32::from(options.bounds_checks))
            .min(16),
            page_bytes: aligned(limits.max_storage_buffer_binding_size.min(i32::MAX as u64)) as u32,
            buffer_bytes: aligned(limits.max_buffer_size),
            max_workgroup_bytes: workgroup_bytes,
            max_threads: (limits.max_compute_invocations_per_workgroup)
                .min(limits.max_compute_workgroup_size_x),
            max_immediate_bytes: limits.max_immediate_size.min(256),
            fast_paths: FastPaths::of([
                (FastPath::MatrixUnits, matrix_units.is_some()),
                (FastPath::FusedAttention, options.fusion),
                (FastPath::FusedTraining, options.fusion),
                (FastPath::DirectConvolution, options.fusion),
                (FastPath::TiledTransposes, true),
                (FastPath::LargeTiles, workgroup_bytes > PORTABLE_WORKGROUP_BYTES),
                (FastPath::ManyRegisters, gpu.has_many_registers()),
                (FastPath::UnrolledLoops, gpu.compiles_long_code()),
                (FastPath::Subgroups, features.contains(wgpu::Features::SUBGROUP)),
                (FastPath::NativeHalves, features.contains(wgpu::Features::SHADER_F16)),
                (
                    FastPath::LongProducts,
                    gpu.has_many_registers() && features.contains(wgpu::Features::SHADER_INT64),
                ),
                // Elsewhere the instruction is missing, or not every browser has it.
                (FastPath::IntegerProducts, gpu.has_many_registers() && gpu.compiles_long_code()),
                (FastPath::Immediates, features.contains(wgpu::Features::IMMEDIATES)),
                (FastPath::FloatAtomics, features.contains(wgpu::Features::SHADER_FLOAT32_ATOMIC)),
            ]),
            profile: gpu.profile(),
            passes: match options.fusion {
                true => Passes { rules: options.rules, ..Passes::all(true) },
                false => Passes::all(false),
            },
            bounds_checks: options.bounds_checks,
            forces_matrix_units: options.force_matrix_units,
            kind_of_matrix_units: matrix_units.unwrap_or(MatrixUnits::Tiles16),
        };
        let memory = Arc::new(Memory::new(gpu.clone(), target.buffer_bytes, options.poison));
        Self {
            plans: Plans::new(),
            trials: Trials::default(),
            pipelines: Pipelines::new(),
            staging: Arc::new(Staging::new(gpu.clone(), memory.clone())),
            faults: Faults::new(Staging::new(gpu.clone(), memory.clone())),
            deliveries: Deliveries::default(),
            bind_groups: Mutex::new(BindGroups::new()),
            encoder_resources: Mutex::default(),
            job_timings: Mutex::new(JobTimings::new(gpu.is_software())),
            spare_derived: Mutex::default(),
            orphans: Mutex::default(),
            unsubmitted: Mutex::default(),
            has_unsubmitted: AtomicBool::new(false),
            held_command_buffers: AtomicU32::new(0),
            offered: target,
            cores: AtomicU32::new(target.profile.cores),
            turned_off: AtomicU16::new(options.without.with(fallback::fatal_paths(&gpu.info)).0),
            unproven: AtomicU16::new(FastPaths::of([(FastPath::MatrixUnits, needs_trial)]).0),
            gpu,
            memory,
        }
    }

    /// Refuses a tensor that no kernel could index.
    #[inline]
    pub(crate) fn check_size(&self, numel: usize, element_bytes: usize) -> Result<()> {
        let needed = (numel as u64).saturating_mul(element_bytes as u64);
        let indexable = MAX_ELEMENTS * element_bytes as u64;
        let limit = indexable.min(self.offered.buffer_bytes);
        match needed > indexable {
            true => Err(Error::TooLarge { needed, limit }),
            false => Ok(()),
        }
    }

    /// The plan of what a scope has recorded. If that is rewritten first, it is the plan of what comes with it.
    /// With a `limit`, the plan is made to need no more, if it can be.
    pub(crate) fn plan_recorded(
        &self,
        source: Source<impl Shaped>,
        target: &Target,
        limit: Option<u64>,
    ) -> Result<(Arc<CompiledPlan>, Option<Arc<Rewrite>>)> {
        self.gpu.check()?;
        self.plans.find_recorded(source, target, &self.gpu, limit.unwrap_or(u64::MAX))
    }

    /// The plan of a trace that is ready to run, from the cache if it is there.
    pub(crate) fn plan(&self, trace: &Trace) -> Result<Arc<CompiledPlan>> {
        self.gpu.check()?;
        self.plans.find(trace, &self.target(), &self.gpu)
    }

    /// Whether [`Self::plan`] would still choose the same kernels.
    pub(crate) fn is_current(&self, plan: &CompiledPlan) -> bool {
        self.plans.is_current(plan, &self.target())
    }

    /// Compiles a user's kernel ahead of its first run, to see whether the device takes it.
    pub(crate) fn compile_shader(&self, shader: &Shader) -> Result<()> {
        self.gpu.check()?;
        self.pipelines.custom(&self.gpu, shader)?;
        // Any run of it may have to copy a read-only input, or an indirect grid.
        self.pipelines.copier(&self.gpu).map(drop)
    }

    pub(crate) fn late_compiles(&self) -> &LateCompiles {
        &self.pipelines.late
    }

    /// Does all that could fail for some runs that follow one another, so that either all of them are
    /// made or none is. On an error nothing was dispatched and no input was touched.
    pub(crate) fn admit<'a>(
        &self,
        runs: impl Iterator<Item = Placed<'a>> + Clone,
    ) -> Result<Scratch> {
        let scratch =
            Scratch::new(self, runs.clone(), |bytes| self.reuse(bytes, Purpose::Arena, None))?;
        self.check_order(runs.clone().flat_map(|run| run.placement.uses()), None)?;
        // The first run can still fail for its arguments.
        if runs.clone().skip(1).any(|run| run.compiled.has_uniforms) {
            self.reserve_arguments(
                runs.map(|run| Slice::whole(run, &scratch).uniform_bytes()).sum(),
            )?;
        }
        Ok(scratch)
    }

    /// Dispatches a run that has been admitted, and copies out the outputs `to_read` in the same submission.
    pub(crate) fn run(
        &self,
        run @ Placed { compiled, trace, placement }: Placed,
        scratch: &Scratch,
        to_read: impl Iterator<Item = NodeId>,
        timed: Timed,
    ) -> Result<Outcome> {
        let (plan, doubts) = (&compiled.plan, placement.doubts(&compiled.plan, trace));
        let derived = self.recall(run);
        let slice = Slice { derived: &derived, ..Slice::whole(run, scratch) };
        let mut to_read = to_read.peekable();
        let is_awaited = to_read.peek().is_some() || !timed.timed_ranges.is_empty();
        let can_wait = !is_awaited && !self.gpu.is_recording() && slice.can_be_gathered();
        let encode = |commands: &mut commands::Commands| {
            let timings = match compiled.is_trial {
                true => self.trials.dispatch(self, commands, &slice).map(|()| None)?,
                false => commands.dispatch(self, &slice, timed)?,
            };
            let copy = |node| {
                let (at, block) = placement.output(plan, node)?;
                let doubts = doubts.get(at).cloned().unwrap_or_default();
                let mut copy = self.staging.take_doubted(trace.bytes(node), doubts).ok()?;
                copy.copy(&mut commands.encoder, block.buffer(), block.offset());
                Some(copy)
            };
            Ok((timings, to_read.map(copy).collect::<SmallVec<[Option<Readback>; 1]>>()))
        };
        let ((timings, mut copies), submission) = match can_wait && self.gpu.should_gather() {
            true => self.gather(&slice).map(|()| Default::default())?,
            false => self.encode(encode)?,
        };
        placement.commit(self, plan, &doubts, self.hold().as_ref());
        // Nothing in an arena outlives the run, so it does not matter whether it was written.
        let arena = scratch.blocks().map(|block| (block, Use::Read));
        let sources = self.keep(placement.uses().chain(arena).chain(derived.uses()));
        self.retain(run, derived);
        for copy in copies.iter_mut().flatten() {
            (copy.submission, copy.sources) = (submission.clone(), sources.clone());
        }

        let stats = if timed.timed_ranges.is_empty() {
            MemoryStats::default()
        } else {
            self.memory.stats()
        };
        Ok(Outcome { memory: stats, timings, copies })
    }

    /// Takes memory from the pool. If the driver has none, gives back all that is idle and tries again.
    pub(crate) fn allocate(&self, bytes: u64, purpose: Purpose) -> Result<Block> {
        let block = match self.memory.allocate(bytes, purpose) {
            Err(Error::OutOfMemory { .. }) => {
                self.empty_cache();
                if self.gpu.is_recording() { self.gpu.tick() } else { self.synchronize() }?;
                self.memory.allocate(bytes, purpose)
            }
            Err(Error::OverBudget { .. }) if self.memory.release_derived() => {
                self.memory.allocate(bytes, purpose)
            }
            block => block,
        };
        self.forget_released();
        block
    }

    /// Like [`Self::allocate`], for memory that only kernels will fill.
    fn reuse(&self, bytes: u64, purpose: Purpose, encoder: Option<&Arc<Hold>>) -> Result<Block> {
        let may_be_parked = encoder.is_some() || purpose != Purpose::Tensor;
        let parked = may_be_parked.then(|| self.memory.reuse(bytes, purpose, encoder)).flatten();
        parked.map_or_else(|| self.allocate(bytes, purpose), Ok)
    }

    pub(crate) fn empty_cache(&self) {
        self.memory.release_derived();
        self.settle();
        self.memory.release_idle();
        self.staging.release_idle();
        self.faults.release_idle();
        self.forget_released();
    }

    pub(crate) fn set_budget(&self, bytes: u64) {
        self.memory.release_derived();
        self.memory.set_budget(bytes);
        self.forget_released();
    }

    /// A cached bind group would keep a released buffer alive.
    fn forget_released(&self) {
        let released = self.memory.take_released();
        if !released.is_empty() {
            lock(&self.bind_groups).forget(&released);
        }
    }

    /// Starts to copy the first `bytes` of a block to the host.
    pub(crate) fn read(&self, block: &Block, bytes: u64) -> Result<Readback> {
        commands::refuse_in_a_capture()?;
        let uses = std::iter::once((block, Use::Read));
        self.check_order(uses.clone(), None)?;
        let (mut copy, hold) = (self.staging.take_doubted(bytes, block.doubts())?, self.hold());
        let (mut copy, submission) = self.encode(|commands| {
            copy.copy(&mut commands.encoder, block.buffer(), block.offset());
            Ok(copy.fetch_after(commands.encoder.raw(), hold))
        })?;
        (copy.submission, copy.sources) = (submission, self.keep(uses));
        Ok(copy)
    }

    /// Whether a block's contents have yet to come from an engine's encoder or a job.
    pub(crate) fn is_awaited(&self, block: &Block) -> bool {
        self.settle();
        let route = Route { recording: self.gpu.is_recording(), job: None };
        self.gpu.check().is_ok()
            && matches!(
                block.admit(Use::Read, route),
                Err(Error::NotSubmitted { .. } | Error::Unfinished { .. })
            )
    }

    /// Checks that a block is fit for the engine's next commands, and keeps it for them if they are
    /// going into the encoder that we have.
    pub(crate) fn admit_export(&self, block: &Block) -> Result<()> {
        commands::refuse_in_a_capture()?;
        block.admit(Use::Read, Route { recording: true, job: None })?;
        if self.gpu.is_recording() {
            self.encode(|_| Ok(()))?;
            self.keep(std::iter::once((block, Use::Read)));
        }
        Ok(())
    }

    /// Blocks until everything submitted so far is done.
    pub(crate) fn synchronize(&self) -> Result<()> {
        self.finish()?;
        self.reclaim();
        Ok(())
    }
}
