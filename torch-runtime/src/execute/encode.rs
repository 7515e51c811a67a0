//! Encodes a plan's launches as one compute pass, and submits it.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use smallvec::SmallVec;
use torch_shaders::ArgSpace;
use wgpu::BufferUsages;

use super::Executor;
use super::bind_groups::{BindGroups, Page};
use super::plans::StepPipelines;
use super::timestamps::{Stopwatch, Timed, Timings};
use crate::error::Result;
use crate::graph::Trace;
use crate::memory::Block;
use crate::plan::{ALIGNMENT, Code, MAX_ARG_BYTES, Place, Plan};

/// The memory of one run.
pub(super) struct Placement {
    /// For each slot, its block, unless it lies in the arena.
    pub(super) blocks: Vec<Option<Arc<Block>>>,
    pub(super) arena: SmallVec<[Block; 1]>,
}

/// One dispatch, ready to encode.
pub(super) struct Command<'a> {
    pipeline: &'a wgpu::ComputePipeline,
    bind_group: wgpu::BindGroup,
    args: Args<'a>,
    grid: [u32; 3],
}

enum Args<'a> {
    Immediate(&'a [u32]),
    /// With the number of bindings that start from this offset.
    UniformAt(u32, usize),
}

impl Command<'_> {
    pub(super) fn encode(&self, pass: &mut wgpu::ComputePass) {
        pass.set_pipeline(self.pipeline);
        match self.args {
            Args::Immediate(words) => {
                pass.set_bind_group(0, &self.bind_group, &[]);
                pass.set_immediates(0, bytemuck::cast_slice(words));
            }
            Args::UniformAt(offset, count) => {
                pass.set_bind_group(0, &self.bind_group, &[offset; 2][..count])
            }
        }
        pass.dispatch_workgroups(self.grid[0], self.grid[1], self.grid[2]);
    }
}

/// What submissions share, under one lock.
pub(super) struct Encoder {
    pub(super) bind_groups: BindGroups,
    /// Rewritten for each submission, which the queue orders after the one before.
    uniform_buffer: Option<wgpu::Buffer>,
    stopwatch: Option<Stopwatch>,
    immediates: Vec<u32>,
    uniforms: Vec<u32>,
}

impl Encoder {
    pub(super) fn new() -> Self {
        Self {
            bind_groups: BindGroups::new(),
            uniform_buffer: None,
            stopwatch: None,
            immediates: Vec::new(),
            uniforms: Vec::new(),
        }
    }

    pub(super) fn submit(
        &mut self,
        executor: &Executor,
        trace: &Trace,
        plan: &Plan,
        pipelines: &[StepPipelines],
        placement: &Placement,
        timed: Timed,
    ) -> Result<Option<Timings>> {
        let gpu = &executor.gpu;
        self.write_args(executor, trace, plan)?;

        let mut commands = Vec::with_capacity(plan.steps.len());
        let (mut immediates, mut uniform_offset) = (&self.immediates[..], 0);
        for (at, (step, pipelines)) in plan.steps.iter().zip(pipelines).enumerate() {
            for (launch, pipeline) in
                step.launches.iter().zip(pipelines.get().into_iter().flatten())
            {
                let words = launch.kernel.arg_words();
                let (args, uniform_buffer) = match launch.kernel.arg_space() {
                    ArgSpace::Immediate => {
                        (Args::Immediate(immediates.split_off(..words).unwrap_or_default()), None)
                    }
                    ArgSpace::Uniform => {
                        let next =
                            uniform_offset + (4 * words as u32).next_multiple_of(ALIGNMENT as u32);
                        (
                            Args::UniformAt(
                                std::mem::replace(&mut uniform_offset, next),
                                pipeline.signature.uniforms().len(),
                            ),
                            self.uniform_buffer.as_ref(),
                        )
                    }
                };
                let page_bytes = executor.target.page_bytes.into();
                let pages: SmallVec<[Page; 8]> = launch
                    .places
                    .iter()
                    .flat_map(|&place| placement.pages(plan, at, place, page_bytes))
                    .collect();
                commands.push(Command {
                    pipeline: &pipeline.pipeline,
                    bind_group: self.bind_groups.get(gpu, pipeline, &pages, uniform_buffer),
                    args,
                    grid: match launch.kernel {
                        Code::Custom { grid, .. } => grid,
                        Code::Generated(_) => {
                            fold(launch.workgroups, gpu.limits.max_compute_workgroups_per_dimension)
                        }
                    },
                });
            }
        }

        let mut encoder = gpu.encoder();
        let timings = if !timed.stretches.is_empty()
            && gpu.features.contains(wgpu::Features::TIMESTAMP_QUERY)
        {
            let stopwatch = match &mut self.stopwatch {
                Some(stopwatch) => stopwatch,
                none => none.insert(Stopwatch::new(executor)?),
            };
            let timings = stopwatch.encode(executor, &mut encoder, &commands, timed)?;
            stopwatch.submit(executor, encoder)?;
            Some(timings)
        } else {
            let mut pass = encoder.begin_compute_pass(&wgpu::ComputePassDescriptor::default());
            commands.iter().for_each(|command| command.encode(&mut pass));
            drop(pass);
            gpu.submit(Some(encoder.finish()))?;
            None
        };
        gpu.tally.dispatches.fetch_add(commands.len() as u64, Relaxed);
        Ok(timings)
    }

    pub(super) fn send_timings(&mut self, executor: &Executor) -> Result<()> {
        let Some(stopwatch) =
            self.stopwatch.as_mut().filter(|stopwatch| stopwatch.has_waiting_results())
        else {
            return Ok(());
        };
        let mut encoder = executor.gpu.encoder();
        stopwatch.close(executor, &mut encoder)?;
        stopwatch.submit(executor, encoder)
    }

    /// Gathers this run's arguments, and uploads in one write those that are not immediate.
    fn write_args(&mut self, executor: &Executor, trace: &Trace, plan: &Plan) -> Result<()> {
        self.immediates.clear();
        self.uniforms.clear();
        for launch in plan.steps.iter().flat_map(|step| &step.launches) {
            match launch.kernel.arg_space() {
                ArgSpace::Immediate => launch.write_args(trace, &mut self.immediates),
                ArgSpace::Uniform => {
                    launch.write_args(trace, &mut self.uniforms);
                    self.uniforms
                        .resize(self.uniforms.len().next_multiple_of(ALIGNMENT as usize / 4), 0);
                }
            }
        }
        if self.uniforms.is_empty() {
            return Ok(());
        }
        let needed = 4 * self.uniforms.len() as u64 + MAX_ARG_BYTES;
        let buffer = match &mut self.uniform_buffer {
            Some(buffer) if buffer.size() >= needed => buffer,
            slot => {
                let size = needed.next_power_of_two().max(64 << 10);
                let usage = BufferUsages::UNIFORM | BufferUsages::COPY_DST;
                let buffer = executor.gpu.create_buffer("torch-scope arguments", size, usage)?;
                executor
                    .memory
                    .transfer_bytes
                    .fetch_add(size - slot.as_ref().map_or(0, wgpu::Buffer::size), Relaxed);
                self.bind_groups.forget_args();
                slot.insert(buffer)
            }
        };
        executor.gpu.write(buffer, 0, bytemuck::cast_slice(&self.uniforms))
    }
}

impl Placement {
    fn pages(
        &self,
        plan: &Plan,
        step: usize,
        place: Place,
        page_bytes: u64,
    ) -> impl Iterator<Item = Page<'_>> {
        let own = match place {
            Place::Slot(slot) => self.blocks[slot as usize].as_deref(),
            Place::Scratch => None,
        };
        let (block, start, bytes) =
            own.map(|block| (block, 0, block.bytes())).unwrap_or_else(|| {
                let (spot, bytes) = plan.spot(step, place);
                (&self.arena[spot.buffer as usize], spot.offset, bytes)
            });
        (0..bytes).step_by(page_bytes as usize).map(move |at| Page {
            buffer: block.buffer(),
            id: block.buffer_id(),
            offset: block.offset() + start + at,
            bytes: page_bytes.min(bytes - at),
        })
    }
}

/// A grid of at least `workgroups`, within the limit on each axis.
fn fold(workgroups: u32, limit: u32) -> [u32; 3] {
    let rows = workgroups.div_ceil(limit);
    [workgroups.div_ceil(rows), rows, 1]
}
