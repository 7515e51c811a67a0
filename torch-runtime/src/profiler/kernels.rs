//! Says what each dispatch of a run did, and for whom.

use std::sync::Arc;

use super::KernelEvent;
use super::span::SpanNode;
use crate::graph::{NodeId, Sizes, Trace};
use crate::plan::{Place, Plan};
use crate::scope::Site;

/// A kernel that was submitted, with the span that pays for it.
pub(crate) struct Launched {
    pub(super) event: KernelEvent,
    pub(super) span: Option<Arc<SpanNode>>,
    /// A long reduction takes two dispatches, which count as one kernel.
    pub(super) dispatches: usize,
}

/// One entry for each step of `plan`. A fused kernel is charged to the site of its matrix product
/// or first reduction, or else to that of its last op.
pub(crate) fn describe<'a>(
    plan: &Plan,
    trace: &Trace,
    site: impl Fn(NodeId) -> &'a Site,
) -> Vec<Launched> {
    let steps = plan.schedule.groups.iter().zip(&plan.steps);
    let launched = steps.map(|(group, step)| {
        let mut ops: Vec<&str> = Vec::new();
        for op in group.nodes.iter().map(|&id| site(id).op) {
            if !ops.contains(&op) {
                ops.push(op);
            }
        }
        let bytes =
            step.launches.iter().flat_map(|launch| &launch.places).map(|place| match place {
                Place::Slot(slot) => trace.bytes(plan.schedule.slots[*slot as usize].node),
                Place::Scratch => step.scratch_bytes,
            });
        let flops = group.nodes.iter().map(|&id| match trace.geometry.extent(id).sizes {
            Sizes::Matmul(sizes) => 2 * u64::from(trace.geometry.count(id)) * u64::from(sizes.k),
            Sizes::Reduce(frame) => u64::from(frame.rows()) * u64::from(frame.cols),
            Sizes::None => trace.geometry.count(id).into(),
            Sizes::Gather(_) | Sizes::Write { .. } => 0,
        });
        let anchor = site(group.anchor);
        let event = KernelEvent {
            name: ops.join("+") + if anchor.backward { " (backward)" } else { "" },
            backward: anchor.backward,
            span: None,
            location: anchor.location,
            gpu: None,
            bytes: bytes.sum(),
            flops: flops.sum(),
        };
        Launched { event, span: anchor.span.clone(), dispatches: step.launches.len() }
    });
    launched.collect()
}
