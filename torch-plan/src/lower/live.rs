//! Launches whose results are needed only in the first rows of a batch, up to a count that is on the GPU.
//!
//! The step that computes the count ends with a kernel that writes a grid for each such launch, and they are dispatched
//! from those. A launch can always be dispatched whole in place of that, as it is in a job.

use std::sync::Arc;

use torch_shaders::{Binding, DType, Space, Template, Vars, Width, wgsl};

use super::{Builder, Context, Launch, Place, Step, params};
use crate::error::Result;
use crate::ir::{NodeId, Trace};
use crate::{Choices, Schedule, Target};

/// The room for each grid.
pub const GRID_BYTES: u64 = 16;
/// The most grids that one kernel has the arguments for.
const GRIDS_AT_ONCE: usize = 32;

/// Nodes that are needed only in their first rows.
#[derive(Clone, PartialEq, Eq)]
pub(crate) struct LiveRows {
    /// The rows that their shapes have.
    pub(crate) rows: u32,
    /// The node whose last element says how many are needed.
    pub(crate) count: NodeId,
    /// In order.
    pub(crate) nodes: Vec<NodeId>,
}

/// Says that a launch goes through its `items` in order, so that the first of them need only its first workgroups.
#[derive(Clone, Copy, PartialEq)]
pub(crate) struct Bands {
    pub(crate) items: u32,
    /// Each band of this many items takes this many workgroups.
    pub(crate) per_band: u32,
    pub(crate) workgroups: u32,
}

impl Launch {
    /// Says that the launch goes through its `items` in order, with `workgroups` for each `per_band` of them.
    pub(crate) fn in_bands(self, items: u32, per_band: u32, workgroups: u32) -> Self {
        Self { bands: Some(Bands { items, per_band, workgroups }), ..self }
    }
}

/// Gives a grid to each launch that can stop at a count, and says how many grids there are.
pub(crate) fn limit(
    steps: &mut [Arc<Step>],
    schedule: &Schedule,
    trace: &Trace,
    target: &Target,
) -> Result<u32> {
    let mut grids = 0;
    for live in &trace.geometry.live_rows {
        // Work on weights alone may be left out of a run, or serve later ones.
        let counting = schedule.groups.iter().position(|group| group.contains(live.count));
        let Some(counting) = counting.filter(|&at| !schedule.is_fixed(at)) else { continue };
        let mut limited = Vec::new();
        for (at, group) in schedule.groups.iter().enumerate().skip(counting + 1) {
            let is_live = group.nodes.iter().all(|id| live.nodes.binary_search(id).is_ok());
            if !is_live || group.parts().len() > 1 || schedule.is_fixed(at) {
                continue;
            }
            for launch in &mut Arc::make_mut(&mut steps[at]).launches {
                if let Some(bands) = launch.bands.filter(|it| it.items.is_multiple_of(live.rows)) {
                    launch.live_grid = Some(grids + limited.len() as u32);
                    limited.push([
                        bands.items / live.rows,
                        bands.per_band,
                        bands.workgroups,
                        launch.workgroups,
                    ]);
                }
            }
        }
        let choices = Choices::default();
        let cx = Context::new(&schedule.groups[counting], schedule, trace, target, &choices);
        for launches in limited.chunks(GRIDS_AT_ONCE) {
            Arc::make_mut(&mut steps[counting])
                .launches
                .push(write_grids(cx, live, grids, launches)?);
            grids += launches.len() as u32;
        }
    }
    Ok(grids)
}

/// Each of the `launches` has the words that `grids.wgsl` names.
fn write_grids(cx: Context, live: &LiveRows, first: u32, launches: &[[u32; 4]]) -> Result<Launch> {
    let mut builder = Builder::new(cx);
    builder.start_program(cx.group, Width::Quad);
    builder.push_args(launches.as_flattened());
    let grids = builder.bind(Place::Grids, Binding { dtype: DType::U32, space: Space::Pages(1) });
    let vars = Vars::default().set_each(["GRIDS", "COUNT"], [grids, builder.bind_node(live.count)]);
    let template = Template::new(wgsl::live::GRIDS, vars.set("LAUNCHES", launches.len()));
    let rows = live.rows;
    builder.finish_template(template.with_quads(&[grids]), &params![rows, first], 1)
}
