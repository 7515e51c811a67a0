//! Which kind of kernel a convolution gets.

use crate::graph::{Graph, Value};
use crate::ir::{Layout, NodeId};
use crate::prims::{Conv, Interleave};

pub(super) fn select(graph: &mut Graph, id: NodeId, conv: Conv) -> Option<Value> {
    if let Some(copied) = interleaved(graph, id, conv) {
        return Some(copied);
    }
    let (operands, dtype) = (graph.operands(id), graph.node(id).dtype);
    let shapes = [0, 1].map(|at| operands[at].shape());
    let (name, ranked) = conv.methods(shapes, operands.len(), dtype, graph.target);
    let method = graph.choose(name, &ranked);
    if method != ranked[0] {
        graph.set_prim(id, Conv { method: Some(method), ..conv });
    }
    None
}

/// A transposed convolution whose kernel cannot put each phase's results in their places. The phases are stored as
/// channels, and then copied into order.
fn interleaved(graph: &mut Graph, id: NodeId, conv: Conv) -> Option<Value> {
    let (dtype, shape, operands) =
        (graph.node(id).dtype, graph.node(id).shape, graph.operands_of(id));
    let [images, weight] = [0, 1].map(|at| operands[at].shape());
    // A convolution reads parts only if a rule has found that it has its own kernel.
    let has_kernel = || {
        conv.has_parts(operands.len())
            || (images[1] == weight[1]
                && graph.spare_bindings(id, &operands) >= 0
                && conv.has_own_kernel(images, weight, dtype, graph.target))
    };
    if conv.interleave == Interleave::NONE || has_kernel() {
        return None;
    }
    let Interleave { steps, crop: [before, after] } = conv.interleave;
    let [down, across] = steps.map(usize::from);
    let [height, width] = [0, 1].map(|axis| {
        (shape[2 + axis] + usize::from(before[axis]) + usize::from(after[axis]))
            / usize::from(steps[axis])
    });
    let plain = Conv { interleave: Interleave::NONE, ..conv };
    let phases = graph.push(plain, dtype, [shape[0], weight[0], height, width], &operands);
    let apart = Layout::contiguous([shape[0], shape[1], down, across, height, width].into());
    let in_order = phases.view(|_| apart.permute(&[0, 1, 4, 2, 5, 3]));
    let whole = graph.reshape(in_order, [shape[0], shape[1], height * down, width * across]);
    Some(whole.narrow(2, before[0].into(), shape[2]).narrow(3, before[1].into(), shape[3]))
}
