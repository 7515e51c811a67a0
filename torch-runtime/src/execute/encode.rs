//! Encodes a plan's launches as one compute pass.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use smallvec::SmallVec;
use torch_shaders::ArgSpace;

use super::Executor;
use super::bind_groups::Page;
use super::commands::{Commands, Kit};
use super::placement::Placement;
use super::plans::Replay;
use super::timestamps::{Stopwatch, Timed, Timings};
use crate::error::Result;
use crate::graph::Trace;
use crate::plan::{ALIGNMENT, Code};
use crate::util::lock;

/// Some of a run's steps: all of them, unless it is part of a job.
pub(super) struct Slice<'a> {
    pub(super) replay: &'a Replay,
    pub(super) trace: &'a Trace,
    pub(super) placement: &'a Placement,
    pub(super) steps: Range<usize>,
}

impl Commands {
    pub(super) fn dispatch(
        &mut self,
        executor: &Executor,
        slice: &Slice,
        timed: Timed,
    ) -> Result<Option<Timings>> {
        let Self { encoder, kit: Kit { number, arguments, stopwatch, immediates, .. } } = self;
        let (gpu, plan, placement) = (&executor.gpu, &slice.replay.plan, slice.placement);
        let pipelines = slice.replay.pipelines(&executor.pipelines, gpu)?;
        let is_timed = !timed.stretches.is_empty();
        if is_timed && stopwatch.is_none() {
            *stopwatch = Stopwatch::new(executor, *number)?;
        }
        let mut uniform_offset = arguments.add(executor, slice)?;
        if slice.steps.start == 0 {
            placement.copy_inputs(encoder);
        }

        let mut launches = slice.steps.clone().flat_map(|at| {
            let pipelines = pipelines[at].get().into_iter().flatten();
            plan.steps[at].launches.iter().zip(pipelines).map(move |launch| (at, launch))
        });
        let (mut bind_groups, mut dispatches) = (lock(&executor.bind_groups), 0);
        let page_bytes = executor.target.page_bytes.into();
        let mut encode_next = |count: usize, pass: &mut wgpu::ComputePass| {
            let mut current = std::ptr::null();
            for (at, (launch, pipeline)) in launches.by_ref().take(count) {
                if current != Arc::as_ptr(pipeline) {
                    current = Arc::as_ptr(pipeline);
                    pass.set_pipeline(&pipeline.pipeline);
                }
                let mut pages = SmallVec::<[Page; 8]>::new();
                for &place in &launch.places {
                    placement.pages(plan, at, place, page_bytes).for_each(|page| pages.push(page));
                }
                match launch.kernel.arg_space() {
                    ArgSpace::Immediate => {
                        pass.set_bind_group(0, bind_groups.get(gpu, pipeline, &pages, None), &[]);
                        immediates.clear();
                        launch.write_args(slice.trace, immediates);
                        pass.set_immediates(0, bytemuck::cast_slice(immediates));
                    }
                    ArgSpace::Uniform => {
                        let group =
                            bind_groups.get(gpu, pipeline, &pages, arguments.buffer.as_ref());
                        let bindings = pipeline.signature.uniforms().len();
                        pass.set_bind_group(0, group, &[uniform_offset; 2][..bindings]);
                        let bytes = 4 * launch.kernel.arg_words() as u32;
                        uniform_offset += bytes.next_multiple_of(ALIGNMENT as u32);
                    }
                }
                let [x, y, z] = match launch.kernel {
                    Code::Custom { grid, .. } => grid,
                    Code::Generated(_) => {
                        fold(launch.workgroups, gpu.limits.max_compute_workgroups_per_dimension)
                    }
                };
                pass.dispatch_workgroups(x, y, z);
                dispatches += 1;
            }
        };

        let timings = match stopwatch.as_mut().filter(|_| is_timed) {
            Some(stopwatch) => Some(stopwatch.encode(executor, encoder, timed, encode_next)),
            None => {
                encode_next(usize::MAX, &mut encoder.begin_compute_pass(&Default::default()));
                None
            }
        };
        gpu.tally.dispatches.fetch_add(dispatches, Relaxed);
        Ok(timings)
    }
}

/// A grid of at least `workgroups`, within the limit on each axis.
fn fold(workgroups: u32, limit: u32) -> [u32; 3] {
    let rows = workgroups.div_ceil(limit);
    [workgroups.div_ceil(rows), rows, 1]
}
