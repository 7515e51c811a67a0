//! Encodes a plan's launches: in one compute pass, unless timestamps or a watchdog need more.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use smallvec::SmallVec;
use torch_shaders::ArgSpace;

use super::bind_groups::{BindGroups, Page};
use super::commands::{Commands, EncoderResources};
use super::derived::Derived;
use super::pipelines::{Pipeline, Stage};
use super::placement::{Placed, Placement};
use super::plans::CompiledPlan;
use super::scratch::Scratch;
use super::timestamps::{Stamp, Stopwatch, Timed, Timings};
use super::{Executor, StepLabels};
use crate::error::Result;
use crate::gpu::{Gpu, IN_BROWSER};
use crate::memory::{BufferId, Resource};
use crate::util::lock;
use torch_plan::Trace;
use torch_plan::{ALIGNMENT, Code, Launch};

/// Metal loses the device at 4,096 unsubmitted command buffers, and a kernel that is timed in a
/// pass of its own takes two. So our own encoder is submitted when it has this many.
const COMMAND_BUFFERS_PER_SUBMIT: u32 = 512;
/// The engine's encoders cannot be submitted by us. When they have this many, timing stops.
const TIMED_COMMAND_BUFFERS: u32 = 2048;

/// An idle GPU starts on a run of this many steps while the rest of it is encoded.
const HEAD_START_STEPS: usize = 40;

/// Some of a run's steps: all of them, unless it is part of a job.
pub(super) struct Slice<'a> {
    pub(super) compiled: &'a CompiledPlan,
    pub(super) trace: &'a Trace,
    pub(super) placement: &'a Placement,
    pub(super) scratch: &'a Scratch,
    pub(super) derived: &'a Derived,
    pub(super) steps: Range<usize>,
    /// The workgroups of its first step that ran before it, and the one of its last that it stops
    /// at. They count through all of a step's launches.
    pub(super) workgroups: [u64; 2],
    /// Whether launches stop at a count where they can. A job's do not, so that their times hold for any count.
    pub(super) stops_at_counts: bool,
}

impl<'a> Slice<'a> {
    pub(super) fn whole(
        Placed { compiled, trace, placement }: Placed<'a>,
        scratch: &'a Scratch,
    ) -> Self {
        let (steps, workgroups) = (0..compiled.plan.steps.len(), [0, u64::MAX]);
        let (derived, stops_at_counts) = (Derived::none(), true);
        Self { compiled, trace, placement, scratch, derived, steps, workgroups, stops_at_counts }
    }

    /// Its launches that take their arguments from a uniform buffer, each with its first workgroup.
    pub(super) fn uniform_launches(&self) -> impl Iterator<Item = (&'a Launch, u32)> {
        let all = self.steps.clone().flat_map(|at| self.dispatches(at));
        all.filter(|(launch, ..)| launch.kernel.arg_space() == ArgSpace::Uniform)
            .map(|(launch, _, workgroups)| (launch, workgroups.start))
    }

    /// The room that those take there.
    pub(super) fn uniform_bytes(&self) -> u64 {
        let bytes =
            |launch: &Launch| (4 * launch.kernel.arg_words() as u64).next_multiple_of(ALIGNMENT);
        self.uniform_launches().map(|(launch, _)| bytes(launch)).sum()
    }

    /// Whether it is short and plain enough to share a submit with other runs.
    pub(super) fn can_be_gathered(&self) -> bool {
        let Self { compiled, placement, steps, .. } = self;
        let is_short = steps.len() < HEAD_START_STEPS && compiled.submits.starts.is_empty();
        is_short && !compiled.has_uniforms && !compiled.is_trial && placement.labels.is_none()
    }

    /// Whether any of these steps is a render pass.
    fn renders(&self, steps: Range<usize>) -> bool {
        steps
            .flat_map(|at| self.compiled.launches(at))
            .any(|it| matches!(it.1.stage, Stage::Render(_)))
    }

    /// Its launches in the step `at`, each with the workgroups that are its own.
    pub(super) fn dispatches(
        &self,
        at: usize,
    ) -> impl Iterator<Item = (&'a Launch, &'a Arc<Pipeline>, Range<u32>)> {
        let first = if at == self.steps.start { self.workgroups[0] } else { 0 };
        let mut window =
            [first, if at + 1 == self.steps.end { self.workgroups[1] } else { u64::MAX }];
        let (plan, derived) = (&self.compiled.plan, self.derived);
        self.compiled.launches(at).enumerate().filter_map(move |(position, (launch, pipeline))| {
            let all = u64::from(launch.workgroups);
            let [start, end] = window.map(|edge| edge.min(all) as u32);
            window = window.map(|edge| edge.saturating_sub(all));
            ((start < end || all == 0) && !derived.has_done(plan, at, position)).then_some((
                launch,
                pipeline,
                start..end,
            ))
        })
    }
}

impl Commands {
    /// Only a failed device makes this fail after it has added a command.
    pub(super) fn dispatch(
        &mut self,
        executor: &Executor,
        slice: &Slice,
        timed: Timed,
    ) -> Result<Option<Timings>> {
        let is_own = !executor.gpu.is_recording();
        if !timed.timed_ranges.is_empty() && self.resources.stopwatch.is_none() {
            self.resources.stopwatch = Stopwatch::new(executor, self.resources.number)?;
        }
        let mut uniform_offset = self.resources.arguments.add(executor, slice)?;
        if (slice.steps.start, slice.workgroups[0]) == (0, 0) {
            slice.placement.copy_inputs(&mut self.encoder);
        }

        if let Some(labels) = &slice.placement.labels {
            self.encoder.pass_label = Some(labels.pass(!is_own));
        }

        let is_timed = !timed.timed_ranges.is_empty() && self.resources.stopwatch.is_some();
        let (whole, mut stamps) = ([slice.steps.len()], Vec::new());
        let (starts, count) = (&slice.compiled.submits.starts[..], slice.steps.len());
        let is_long = starts.is_empty() && count >= HEAD_START_STEPS && !is_timed;
        let early = [count / 6, count / 2].map(|steps| slice.steps.start + steps);
        let cuts = if is_long && executor.gpu.is_idle() { &early } else { starts }.iter().copied();
        let mut cuts = cuts.filter(|&cut| is_own && cut > slice.steps.start).peekable();
        let mut next = slice.steps.start;
        for &len in if is_timed { timed.timed_ranges } else { &whole } {
            let (first, end) = (next, next + len);
            let is_full = is_own && self.encoder.command_buffers >= COMMAND_BUFFERS_PER_SUBMIT;
            let is_cut = cuts.next_if_eq(&first).is_some() || is_full;
            if is_cut {
                self.submit_so_far(executor)?;
            }
            let follows = !is_cut && matches!(stamps.last(), Some(Some(_)));
            let stamp = if is_timed { self.stamp(executor, follows)? } else { None };
            // A timed range may go on across submits.
            while next < end {
                let steps = next..cuts.next_if(|&cut| cut < end).unwrap_or(end);
                if next > first {
                    self.submit_so_far(executor)?;
                }
                let ends = [next == first, steps.end == end];
                let timer = stamp.as_ref().zip(self.resources.stopwatch.as_ref());
                // A render pass ends the compute pass, so the range's last timestamp needs another.
                let ends_apart = timer.is_some() && ends[1] && slice.renders(steps.clone());
                let own_ends = [ends[0], ends[1] && !ends_apart];
                timer.inspect(|(stamp, watch)| watch.before(&mut self.encoder, stamp, own_ends));
                next = steps.end;
                self.launch(executor, slice, steps, &mut uniform_offset);
                let timer = stamp.as_ref().zip(self.resources.stopwatch.as_ref());
                timer.filter(|_| ends_apart).inspect(|(stamp, watch)| {
                    watch.before(&mut self.encoder, stamp, [false, true])
                });
                timer.inspect(|(stamp, watch)| watch.after(&mut self.encoder, stamp, ends));
            }
            stamps.extend(is_timed.then_some(stamp));
        }

        let Some(stopwatch) = self.resources.stopwatch.as_mut().filter(|_| is_timed) else {
            return Ok(None);
        };
        // An engine's encoder is closed once, when it is given back.
        if stopwatch.end_run(timed.may_wait) && is_own {
            self.send_timings(executor);
        }
        Ok(Some(Timings::new(stamps, &executor.gpu)))
    }

    /// The queries for the next timed range, if it can be timed. It `follows` one that has just ended.
    fn stamp(&mut self, executor: &Executor, follows: bool) -> Result<Option<Stamp>> {
        let gpu = &executor.gpu;
        if self.resources.stopwatch.as_ref().is_some_and(Stopwatch::is_full) {
            if gpu.metal_rules && !gpu.is_recording() {
                self.submit_so_far(executor)?;
                self.send_earlier_timings(executor);
            }
            self.send_timings(executor);
        }
        let held = executor.held_command_buffers.load(Relaxed) + self.encoder.command_buffers;
        let has_passes_left = IN_BROWSER || !gpu.is_recording() || held < TIMED_COMMAND_BUFFERS;
        let stopwatch = self.resources.stopwatch.as_mut();
        let stopwatch =
            stopwatch.filter(|it| !it.is_full() && (it.inside_passes || has_passes_left));
        Ok(stopwatch.map(|stopwatch| stopwatch.stamp(follows)))
    }

    fn launch(
        &mut self,
        executor: &Executor,
        slice: &Slice,
        steps: Range<usize>,
        uniform_offset: &mut u32,
    ) {
        let Self { encoder, resources: EncoderResources { arguments, immediates, .. } } = self;
        let Slice { compiled, trace, placement, scratch, derived, .. } = slice;
        let (gpu, plan) = (&executor.gpu, &compiled.plan);
        let most_groups = gpu.limits.max_compute_workgroups_per_dimension;
        let (mut bind_groups, mut dispatches) = (lock(&executor.bind_groups), 0);
        let (mut current, faults) = (std::ptr::null(), placement.fault_entries());
        for at in steps {
            let labels = placement.labels.as_ref().map(|labels| &labels.steps[at]);
            for (launch, pipeline, workgroups) in slice.dispatches(at) {
                let mut pages = SmallVec::<[Page; 8]>::new();
                placement.pages((scratch, derived), plan, at, launch, &mut pages);
                if matches!(&launch.kernel, Code::Generated(it) if it.features.bounds_checks) {
                    pages.push(Page::whole(gpu.receipts.buffer(), BufferId::MAX));
                }
                if let (Some(labels), Stage::Compute(_)) = (labels, &pipeline.stage) {
                    encoder.enter_groups(&labels.groups);
                    encoder.pass().push_debug_group(&labels.kernel);
                    encoder.pass().insert_debug_marker(&labels.marker);
                }
                scratch.set_apart(launch, &mut pages, |copier, both| {
                    current = Arc::as_ptr(copier);
                    copier.copy(gpu, encoder.pass(), &mut bind_groups, both);
                });
                let indirect_grid = match launch.live_grid {
                    Some(number) => slice.stops_at_counts.then(|| scratch.grids(number)),
                    None if launch.is_indirect() => pages.pop(),
                    None => None,
                };
                let (offsets, mut uniforms) = ([*uniform_offset; 2], None);
                let offsets = &offsets[..pipeline.signature.uniforms().len()];
                immediates.clear();
                if launch.kernel.arg_space() == ArgSpace::Uniform {
                    let bytes = 4 * launch.kernel.arg_words() as u32;
                    *uniform_offset += bytes.next_multiple_of(ALIGNMENT as u32);
                    uniforms = arguments.buffer.as_ref();
                } else {
                    launch.write_args(trace, faults, workgroups.start, immediates);
                }
                dispatches += 1;

                let compute = match &pipeline.stage {
                    Stage::Compute(compute) => compute,
                    Stage::Render(render) => {
                        let target =
                            pages[0].resource.and_then(Resource::texture).expect("it is a texture");
                        let label = labels.map(StepLabels::render_pass);
                        let mut pass =
                            render_pass(encoder.commands(), &target.view, label.as_deref());
                        labels.inspect(|labels| pass.insert_debug_marker(&labels.marker));
                        pass.set_pipeline(render);
                        pass.set_bind_group(
                            0,
                            bind_groups.get(gpu, pipeline, &pages[1..], uniforms),
                            offsets,
                        );
                        if !immediates.is_empty() {
                            pass.set_immediates(0, bytemuck::cast_slice(immediates));
                        }
                        let [left, top, width] = launch.rectangle(trace);
                        pass.set_scissor_rect(
                            left,
                            top + workgroups.start,
                            width,
                            workgroups.len() as u32,
                        );
                        pass.draw(0..3, 0..1);
                        current = std::ptr::null();
                        continue;
                    }
                };
                let pass = encoder.pass();
                if current != Arc::as_ptr(pipeline) {
                    current = Arc::as_ptr(pipeline);
                    pass.set_pipeline(compute);
                }
                pass.set_bind_group(0, bind_groups.get(gpu, pipeline, &pages, uniforms), offsets);
                if !immediates.is_empty() {
                    pass.set_immediates(0, bytemuck::cast_slice(immediates));
                }
                let [x, y, z] = match launch.kernel {
                    Code::Custom { grid, .. } => grid,
                    Code::Generated(_) => fold(workgroups.end - workgroups.start, most_groups),
                };
                match indirect_grid {
                    Some(grid) => pass.dispatch_workgroups_indirect(grid.buffer, grid.offset),
                    None => pass.dispatch_workgroups(x, y, z),
                }
                if labels.is_some() {
                    pass.pop_debug_group();
                }
            }
        }
        bind_groups.end_run();
        gpu.tally.dispatches.fetch_add(dispatches, Relaxed);
    }
}

impl Pipeline {
    /// Has the copier copy one page to another of the same size.
    pub(super) fn copy(
        &self,
        gpu: &Gpu,
        pass: &mut wgpu::ComputePass,
        bind_groups: &mut BindGroups,
        pages: [Page; 2],
    ) {
        let Stage::Compute(copier) = &self.stage else {
            unreachable!("the copier is a compute shader")
        };
        pass.set_pipeline(copier);
        pass.set_bind_group(0, bind_groups.get(gpu, self, &pages, None), &[]);
        let most_groups = gpu.limits.max_compute_workgroups_per_dimension;
        let [x, y, z] = fold(pages[1].bytes.div_ceil(16 * 256) as u32, most_groups);
        pass.dispatch_workgroups(x, y, z);
    }
}

/// A pass that keeps the texels which it does not draw.
fn render_pass<'a>(
    encoder: &'a mut wgpu::CommandEncoder,
    view: &wgpu::TextureView,
    label: Option<&str>,
) -> wgpu::RenderPass<'a> {
    let ops = wgpu::Operations { load: wgpu::LoadOp::Load, store: wgpu::StoreOp::Store };
    let target =
        wgpu::RenderPassColorAttachment { view, depth_slice: None, resolve_target: None, ops };
    encoder.begin_render_pass(&wgpu::RenderPassDescriptor {
        label,
        color_attachments: &[Some(target)],
        ..Default::default()
    })
}

/// A grid of at least `workgroups`, within the limit on each axis. It is exact up to that limit, and
/// for its multiples.
fn fold(workgroups: u32, limit: u32) -> [u32; 3] {
    let rows = workgroups.div_ceil(limit);
    [workgroups.div_ceil(rows), rows, 1]
}
