//! A convolution reads through a `pad`, so that the padded image is never stored.
//!
//! ```text
//! conv(pad(x, 1, reflect), w)      becomes      conv(x, w, padding 1, reflect)
//! ```

use crate::graph::{Graph, Value, axis_of, elements_after};
use crate::ir::NodeId;
use crate::prims::{Conv, Pad, PadMode, Prim};

pub(super) fn apply(graph: &mut Graph) {
    graph.replace_each(|graph, id| {
        let Prim::Conv(conv) = graph.prim(id) else { return None };
        let mut best = absorb(graph, id, conv, graph.operands(id)[0])?;
        while let Some(better) = absorb(graph, id, best.0, best.1) {
            best = better;
        }
        let (dtype, shape, weight) = (graph.node(id).dtype, graph.node(id).shape, graph.operands(id)[1]);
        let images = graph.in_memory(best.1);
        Some(graph.push(best.0, dtype, shape, &[images, weight]))
    });
}

/// If `images` are padded in a way that `conv` could take on: `conv` with that padding, and what was padded.
fn absorb(graph: &Graph, id: NodeId, mut conv: Conv, images: Value) -> Option<(Conv, Value)> {
    let Prim::Pad(pad @ Pad { mode, .. }) = graph.prim(images.node) else { return None };
    let has_padding = [conv.padding, conv.end_padding] != [[0; 2]; 2];
    let may_join = !has_padding || (mode, conv.border) == (PadMode::Zeros, PadMode::Zeros);
    if mode == PadMode::Number || !may_join || !graph.is_whole(images) {
        return None;
    }
    let (padded, mut shape) = (graph.node(images.node).shape, images.shape());
    for (own, [before, after]) in pad.sides() {
        let axis = axis_of(images.shape(), padded[own], elements_after(padded, own))?;
        let side = axis.checked_sub(2)?;
        conv.padding[side] += before as u32;
        conv.end_padding[side] += after as u32;
        shape[axis] -= before + after;
    }
    conv.border = mode;
    let (inner, weight) = (graph.operands(images.node)[0].reshape(shape)?, graph.operands(id)[1]);
    let has_kernel = graph.spare_bindings(id, &[inner, weight]) >= 0
        && (mode == PadMode::Zeros || conv.has_own_kernel([shape, weight.shape()], 1, graph.node(id).dtype, graph.target));
    has_kernel.then_some((conv, inner))
}
