//! The executor: finds a trace's plan, gives it memory, and replays it in one submission.

mod bind_groups;
mod custom;
mod encode;
mod pipelines;
mod plans;
mod readback;
mod timestamps;

use std::sync::{Arc, Mutex};

use self::encode::{Encoder, Placement};
use self::pipelines::Pipelines;
use self::plans::Plans;
pub(crate) use self::plans::Replay;
pub(crate) use self::readback::Readback;
use self::readback::Staging;
pub(crate) use self::timestamps::{Timed, Timings};
use crate::error::{Error, Result};
use crate::gpu::{DeviceOptions, Gpu};
use crate::graph::{Shader, Trace};
use crate::memory::{Block, Memory, MemoryStats, Purpose};
use crate::plan::{ALIGNMENT, Home, Target};
use crate::util::lock;

/// Kernels index with 32 bits, and need room past the end for partial workgroups.
const MAX_ELEMENTS: u64 = 1 << 31;

pub(crate) struct Executor {
    pub(crate) memory: Arc<Memory>,
    pub(crate) target: Target,
    plans: Plans,
    pipelines: Pipelines,
    staging: Arc<Staging>,
    encoder: Mutex<Encoder>,
    pub(crate) gpu: Arc<Gpu>,
}

/// What a run gave.
pub(crate) struct Outcome {
    /// The accounts while the run held its memory, if it was timed.
    pub(crate) memory: MemoryStats,
    /// The memory of each output node, in trace order.
    pub(crate) outputs: Vec<Arc<Block>>,
    /// The times of its launches, if they were asked for and the device can take them.
    pub(crate) timings: Option<Timings>,
}

impl Executor {
    pub(crate) fn new(gpu: Gpu, options: &DeviceOptions) -> Self {
        let gpu = Arc::new(gpu);
        let (limits, features) = (&gpu.limits, gpu.features);
        let aligned = |bytes: u64| bytes - bytes % ALIGNMENT;
        let target = Target {
            max_bindings: limits.max_storage_buffers_per_shader_stage.min(16),
            page_bytes: aligned(limits.max_storage_buffer_binding_size.min(i32::MAX as u64)) as u32,
            buffer_bytes: aligned(limits.max_buffer_size),
            workgroup_bytes: limits.max_compute_workgroup_storage_size,
            immediate_bytes: if features.contains(wgpu::Features::IMMEDIATES) {
                limits.max_immediate_size.min(256)
            } else {
                0
            },
            subgroups: features.contains(wgpu::Features::SUBGROUP),
            fusion: options.fusion,
        };
        let memory = Arc::new(Memory::new(gpu.clone(), target.buffer_bytes, options.poison));
        Self {
            plans: Plans::new(),
            pipelines: Pipelines::new(),
            staging: Arc::new(Staging::new(gpu.clone(), memory.clone())),
            encoder: Mutex::new(Encoder::new()),
            gpu,
            memory,
            target,
        }
    }

    /// Refuses a tensor that no kernel could index.
    pub(crate) fn check_size(&self, numel: usize, element_bytes: usize) -> Result<()> {
        let needed = (numel as u64).saturating_mul(element_bytes as u64);
        let indexable = MAX_ELEMENTS * element_bytes as u64;
        let limit = indexable.min(self.target.buffer_bytes);
        match needed > indexable {
            true => Err(Error::TooLarge { needed, limit }),
            false => Ok(()),
        }
    }

    /// The plan of `trace`, from the cache if it is there.
    pub(crate) fn plan(&self, trace: &Trace) -> Result<Arc<Replay>> {
        self.gpu.check()?;
        self.plans.find(trace, &self.target, &self.gpu.tally)
    }

    /// Compiles the pipelines that a plan lacks.
    pub(crate) fn compile(&self, replay: &Replay) -> Result<()> {
        replay.pipelines(&self.pipelines, &self.gpu).map(drop)
    }

    /// Compiles a user's kernel ahead of its first run, to see whether the device takes it.
    pub(crate) fn compile_shader(&self, shader: &Shader) -> Result<()> {
        self.gpu.check()?;
        self.pipelines.custom(&self.gpu, shader).map(drop)
    }

    /// Runs a trace's plan. On an error nothing was dispatched and no input was touched.
    pub(crate) fn run(
        &self,
        replay: &Replay,
        trace: &Trace,
        inputs: &[Arc<Block>],
        timed: Timed,
    ) -> Result<Outcome> {
        let (plan, pipelines) = (&replay.plan, replay.pipelines(&self.pipelines, &self.gpu)?);

        // Tensors first: an arena would take any buffer, and leave them none that fits.
        let mut blocks = Vec::with_capacity(plan.schedule.slots.len());
        for slot in &plan.schedule.slots {
            blocks.push(match slot.home {
                Home::Input(at) => Some(inputs[at as usize].clone()),
                Home::Output => {
                    Some(Arc::new(self.allocate(trace.bytes(slot.node), Purpose::Tensor)?))
                }
                Home::Arena => None,
            });
        }
        let arena =
            plan.arena.buffer_bytes.iter().map(|&bytes| self.allocate(bytes, Purpose::Arena));
        let placement = Placement { arena: arena.collect::<Result<_>>()?, blocks };
        let timings =
            lock(&self.encoder).submit(self, trace, plan, pipelines, &placement, timed)?;

        let outputs =
            trace.nodes.iter().zip(&plan.schedule.slot_of).filter(|(node, _)| node.output);
        let outputs =
            outputs.filter_map(|(_, slot)| placement.blocks[(*slot)? as usize].clone()).collect();
        let memory =
            if timed.stretches.is_empty() { MemoryStats::default() } else { self.memory.stats() };
        Ok(Outcome { outputs, memory, timings })
    }

    /// Takes memory from the pool. If the driver has none, gives back all that is idle and tries again.
    pub(crate) fn allocate(&self, bytes: u64, purpose: Purpose) -> Result<Block> {
        let block = match self.memory.allocate(bytes, purpose) {
            Err(Error::OutOfMemory { .. }) => {
                self.empty_cache();
                self.synchronize()?;
                self.memory.allocate(bytes, purpose)
            }
            block => block,
        };
        self.forget_released();
        block
    }

    pub(crate) fn empty_cache(&self) {
        self.memory.release_idle();
        self.staging.release_idle();
        self.forget_released();
    }

    pub(crate) fn set_budget(&self, bytes: u64) {
        self.memory.set_budget(bytes);
        self.forget_released();
    }

    /// A cached bind group would keep a released buffer alive.
    fn forget_released(&self) {
        let released = self.memory.take_released();
        if !released.is_empty() {
            lock(&self.encoder).bind_groups.forget(&released);
        }
    }

    /// Starts to copy the first `bytes` of a block to the host.
    pub(crate) fn read(&self, block: &Block, bytes: u64) -> Result<Readback> {
        let words = bytes.max(1).next_multiple_of(wgpu::COPY_BUFFER_ALIGNMENT);
        let buffer = self.staging.take(words)?;
        let mut commands = self.gpu.encoder();
        commands.copy_buffer_to_buffer(block.buffer(), block.offset(), buffer.get(), 0, words);
        Ok(buffer.map_after(self.gpu.submit(Some(commands.finish()))?, bytes))
    }

    /// Starts the timestamps that were waiting for later runs on their way. If that fails, they are missing.
    pub(crate) fn send_timings(&self) {
        let _ = lock(&self.encoder).send_timings(self);
    }

    /// Blocks until everything submitted so far is done.
    pub(crate) fn synchronize(&self) -> Result<()> {
        self.gpu.wait(self.gpu.submit(None)?)
    }
}
