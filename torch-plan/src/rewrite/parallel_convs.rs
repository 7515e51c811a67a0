//! Horizontal fusion. Small convolutions in branches that do not wait for each other each leave most of the GPU idle, and
//! spend most of their time in starting and finishing. This rule marks them, and [`combine`](crate::passes) lets those of
//! one kind share a dispatch.

use crate::graph::Graph;
use crate::ir::NodeId;
use crate::prims::{Conv, Interleave, Method, Prim};

/// Branches that run side by side keep their values alive together, so those must be small.
const MAX_RESULTS: u32 = 1 << 21;
const MAX_PRODUCTS: u64 = 1 << 30;

pub(super) fn apply(graph: &mut Graph) {
    if graph.target.can_share_dispatches() && has_branches(graph) {
        graph.visit(|graph, id| {
            if let Some(conv) = marked(graph, id) {
                graph.set_prim(id, conv);
            }
        });
    }
}

/// Whether two small convolutions have as many convolutions before them.
fn has_branches(graph: &Graph) -> bool {
    let (mut depths, mut is_taken) = (vec![0; graph.len()], vec![false; graph.len() + 1]);
    graph.order().iter().any(|&id| {
        let before = graph.operands(id).iter().map(|it| depths[it.node as usize]).max().unwrap_or(0);
        depths[id as usize] = before + usize::from(matches!(graph.prim(id), Prim::Conv(_)));
        marked(graph, id).is_some() && std::mem::replace(&mut is_taken[before], true)
    })
}

fn marked(graph: &Graph, id: NodeId) -> Option<Conv> {
    let (Prim::Conv(conv), node, operands) = (graph.prim(id), graph.node(id), graph.operands(id)) else {
        return None;
    };
    let shapes = [0, 1].map(|at| operands[at].shape());
    let products = u64::from(node.numel) * (shapes[1].numel() / shapes[1][0]) as u64;
    (node.numel <= MAX_RESULTS && products <= MAX_PRODUCTS).then_some(())?;
    let method = *conv.methods(shapes, operands.len(), node.dtype, graph.target).1.first()?;
    let can_share = method == Method::Cooperative || (method == Method::Product && conv.interleave == Interleave::NONE);
    can_share.then_some(Conv { method: Some(method), is_branch: true, ..conv })
}
