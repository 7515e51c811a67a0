//! Takes a trace that has been extracted through the planner's rewrites, and on to its sink.

use std::sync::Arc;

use smallvec::SmallVec;
use torch_plan::prims::Supply;
use torch_plan::{Layout, NodeId, Prim, Shape, Shaped, Trace};

use super::reads::take_expected;
use super::recording::{Lists, Recorded, Recording, View};
use super::value::Value;
use super::widest::widest_op;
use crate::error::Result;
use crate::execute::Source;
use crate::replay::{Origin, Run, Sink};
use crate::util::lock;

/// The recorded node behind each node of a trace.
struct Origins<'a> {
    nodes: &'a [Recorded],
    views: &'a [View],
    recorded: &'a [u32],
}

impl<'a> Origins<'a> {
    fn node(&self, id: NodeId) -> &'a Recorded {
        &self.nodes[self.recorded[id as usize] as usize]
    }

    fn shape_of(&self, id: NodeId) -> &'a Shape {
        &self.views[self.node(id).view as usize].layout.shape
    }
}

impl Shaped for Origins<'_> {
    fn prim(&self, id: NodeId) -> Prim {
        self.node(id).prim
    }

    fn shape(&self, id: NodeId) -> Shape {
        *self.shape_of(id)
    }

    fn layout(&self, id: NodeId, position: usize) -> Layout {
        self.views[self.node(id).operands[position] as usize].layout
    }

    fn is_backward(&self, id: NodeId) -> bool {
        self.node(id).site.backward
    }
}

/// The trace's outputs, in order.
fn outputs(trace: &Trace) -> impl Iterator<Item = NodeId> + Clone {
    (0..).zip(&trace.nodes).filter(|(_, node)| node.output).map(|(id, _)| id)
}

impl Recording {
    /// Runs the extracted trace, and gives each of its outputs its memory. `live` are the escapes among those.
    pub(super) fn send(&mut self, live: &[(Arc<Value>, u32)]) -> Result<()> {
        let Self { device, root, label, sink, budget, lists, .. } = self;
        let Lists { nodes, views, invocations, extraction, stored, .. } = &mut **lists;
        let (executor, recorded) = (device.executor(), extraction.builder.trace());
        let origins = Origins { nodes, views, recorded: &extraction.recorded };
        loop {
            let target = executor.target();
            let source = Source { recorded, shaped: &origins, invocations };
            let widest = || widest_op(recorded, |id| &origins.node(id).site);
            let (plan, rewrite) = (executor.plan_recorded(source, &target, budget.room_to_fit()))
                .map_err(|error| error.blaming_op(target.page_bytes, widest))?;
            let following = rewrite.as_ref().map(|it| it.following(recorded));
            let trace = following.as_deref().unwrap_or(recorded);
            let made_for = |id: NodeId| match &rewrite {
                Some(it) => {
                    (it.rewritten.origins[id as usize].0, &it.rewritten.origins[id as usize].1)
                }
                None => (id, origins.shape_of(id)),
            };
            let origin = |id: NodeId| {
                let (source, shape) = made_for(id);
                let node = origins.node(source);
                let supply =
                    if let Prim::Constant(it) = node.prim { it.supply } else { Supply::Fixed };
                Origin { site: &node.site, shape, supply }
            };
            let run = Run { device, root: *root, label, trace, origin: &origin };
            let prepared = match run.prepare(Some(&plan), sink, budget) {
                // A compiler has refused a kernel whose twin is other nodes.
                Err(_) if executor.target().fast_paths != target.fast_paths => continue,
                prepared => prepared?,
            };

            let recorded_as = |id: NodeId| extraction.recorded[made_for(id).0 as usize];
            let expected = match sink {
                Sink::Queue => {
                    take_expected(device, live, outputs(trace).map(|id| (recorded_as(id), id)))
                }
                _ => SmallVec::new(),
            };
            let to_read: SmallVec<[_; 1]> = expected.iter().map(|&(_, node)| node).collect();
            let copies = prepared.send(sink, &mut extraction.memory, budget, &to_read)?;
            expected.iter().zip(copies).for_each(|((value, _), copy)| *lock(&value.copy) = copy);
            for (id, block) in outputs(trace).zip(extraction.memory.outputs.drain(..)) {
                stored.push((recorded_as(id), block));
            }
            break;
        }

        extraction
            .merged
            .iter()
            .chain(&extraction.recorded)
            .for_each(|&at| nodes[at as usize].ran = true);
        stored.drain(..).for_each(|(at, block)| nodes[at as usize].stored = block);
        Ok(())
    }
}
