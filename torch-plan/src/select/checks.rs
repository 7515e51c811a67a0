//! Checks on a device that has no binding to spare for the table of faults. Such checks get a kernel of their own.

use torch_shaders::{DType, MapOp};

use crate::graph::{Graph, Value};
use crate::ir::NodeId;
use crate::prims::{Check, Gather, Reason, Write};

fn has_room(graph: &Graph, id: NodeId) -> bool {
    graph.spare_bindings(id, graph.operands(id)) > 0
}

/// Splits a check into a kernel that checks and another that passes the values on.
pub(super) fn check(graph: &mut Graph, id: NodeId, check: Check) -> Option<Value> {
    let (false, &[values, is_wrong, reported]) = (has_room(graph, id), graph.operands(id)) else {
        return None;
    };
    let checked = graph.push(check, DType::Bool, values.shape(), &[is_wrong, is_wrong, reported]);
    Some(graph.map_to(MapOp::Where, graph.node(id).dtype, &[checked, values, values]))
}

pub(super) fn gather(graph: &mut Graph, id: NodeId, picks: Gather) -> Option<Value> {
    (picks.is_checked && !has_room(graph, id))
        .then(|| unchecked(graph, id, picks, |picks| picks.into()))
}

/// The memory that a scatter writes is its first operand, and so is counted once.
pub(super) fn scatter(graph: &mut Graph, id: NodeId, write: Write) -> Option<Value> {
    let operands = graph.operands(id);
    (write.picks.is_checked && graph.spare_bindings(operands[0].node, operands) <= 0)
        .then(|| unchecked(graph, id, write.picks, |picks| Write { picks, ..write }.into()))
}

/// The node `id`, with its last operand checked before it is broadcast.
fn unchecked(
    graph: &mut Graph,
    id: NodeId,
    picks: Gather,
    prim: impl FnOnce(Gather) -> crate::Prim,
) -> Value {
    let mut operands = graph.operands_of(id);
    let index = operands.pop().expect("it has indices");
    let once = index.unrepeated();
    // A negative index is a large one without its sign.
    let (unsigned, size) =
        (graph.cast(once, DType::U32), graph.constant(picks.axis.size, DType::U32));
    let is_past = graph.map(MapOp::Le, &[size, unsigned]);
    let check = Check(Reason::Index(picks.axis.size));
    operands.push(
        graph
            .push(check, graph.dtype(once), once.shape(), &[once, is_past, once])
            .expand(index.shape()),
    );
    let (dtype, shape) = (graph.node(id).dtype, graph.node(id).shape);
    graph.push(prim(Gather { is_checked: false, ..picks }), dtype, shape, &operands)
}
