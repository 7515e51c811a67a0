//! Finds the op to blame when tensors take too many bindings.

use torch_plan::{NodeId, Trace};

use crate::diagnostics::Site;
use crate::error::Culprit;

/// The op whose result and operands take the most bytes together, and then those operands.
pub(super) fn widest_op<'a>(trace: &Trace, site: impl Fn(NodeId) -> &'a Site) -> Vec<Culprit> {
    let values = |id: NodeId| {
        let mut operands: Vec<_> = trace.nodes[id as usize].sources().collect();
        operands
            .retain(|&source| trace.nodes[source as usize].class() != torch_plan::Class::Virtual);
        operands.sort_unstable();
        operands.dedup();
        std::iter::once(id).chain(operands)
    };
    let computed = (0..).zip(&trace.nodes).filter(|(_, node)| node.class().is_computed());
    let widest = computed
        .map(|(id, _)| id)
        .max_by_key(|&id| values(id).map(|it| trace.bytes(it)).sum::<u64>());
    let culprit = |id| {
        let Site { op, location, label, scope, .. } = site(id);
        let variable = scope.and_then(|scope| scope.variable_at(location));
        Culprit { variable, label: label.clone(), op, location, bytes: trace.bytes(id) }
    };
    widest.into_iter().flat_map(values).map(culprit).collect()
}
