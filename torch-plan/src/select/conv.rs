//! Which kind of kernel a convolution gets.

use torch_shaders::{DType, ReduceOp};

use crate::graph::{Graph, Value};
use crate::ir::{Layout, NodeId};
use crate::prims::{Conv, Interleave, Method};

pub(super) fn select(graph: &mut Graph, id: NodeId, conv: Conv) -> Option<Value> {
    if let Some(composed) = interleaved(graph, id, conv).or_else(|| by_rows(graph, id, conv)) {
        return Some(composed);
    }
    let (operands, dtype) = (graph.operands(id), graph.node(id).dtype);
    let shapes = [0, 1].map(|at| operands[at].shape());
    let (name, ranked) = conv.methods(shapes, operands.len(), dtype, graph.target);
    let method = graph.choose(name, &ranked);
    if method != ranked[0] {
        graph.set_prim(id, Conv { method: Some(method), is_branch: false, ..conv });
    }
    None
}

/// A tall window with a few outputs, which would leave most of each fragment empty. Each row of the window becomes outputs
/// of its own, and their results are added up, each from as many rows further down. They take no more memory than the images.
fn by_rows(graph: &mut Graph, id: NodeId, conv: Conv) -> Option<Value> {
    let (dtype, shape) = (graph.node(id).dtype, graph.node(id).shape);
    let &[images, weight] = graph.operands(id) else { return None };
    let [outputs, inputs, rows, cols] = weight.shape()[..] else { return None };
    let is_plain =
        conv.interleave == Interleave::NONE && conv.stride == [1; 2] && conv.dilation[0] == 1;
    (is_plain && outputs <= 4 && rows >= 5 && rows * outputs <= inputs).then_some(())?;
    let flat = [rows * outputs, inputs, 1, cols];
    let (_, methods) = conv.methods([images.shape(), flat.into()], 2, dtype, graph.target);
    let sums = [shape[0], rows * outputs, shape[2] + rows - 1, shape[3]];
    (methods[0] == Method::Cooperative && graph.target.pages(sums.iter().product(), dtype) == 1)
        .then_some(())?;

    let weight = graph.reshape(weight.view(|it| it.permute(&[2, 0, 1, 3])), flat);
    let sums = graph.push(Conv { is_branch: false, ..conv }, dtype, sums, &[images, weight]);
    let own = |row: usize| sums.narrow(1, row * outputs, outputs).narrow(2, row, shape[2]);
    Some(graph.combine(ReduceOp::Sum, &(0..rows).map(own).collect::<Vec<_>>(), DType::F32))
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
                && conv.has_own_kernel([images, weight], 1, dtype, graph.target))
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
