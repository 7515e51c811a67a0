//! Horizontal fusion. Small matmuls of one input, as attention's queries, keys and values are, each leave most of the
//! GPU idle. This rule marks the later ones, and [`combine`](crate::passes) puts those in the dispatch of the first.

use std::collections::VecDeque;

use crate::graph::Graph;
use crate::prims::{Matmul, Prim};

/// A matmul is marked if one of this many small ones before it has the same left operand.
const RECENT: usize = 4;

pub(super) fn apply(graph: &mut Graph) {
    let mut recent = VecDeque::new();
    graph.visit(|graph, id| {
        let Prim::Matmul(matmul) = graph.prim(id) else { return };
        let (input, weight) = (graph.operands(id)[0], &graph.operands(id)[1]);
        let [batch, rows, _] = matmul.left_sizes(input.shape());
        let is_small = batch == 1
            && match rows {
                // A dispatch and a prologue are worth saving beside a weight of any size.
                1 => true,
                ..=16 => weight.numel() <= 1 << 22,
                // The larger tiles of threads take too long to compile three times over.
                _ if graph.target.has_matrix_units_for(graph.node(id).dtype) => {
                    graph.node(id).numel <= 1 << 20 && weight.numel() <= 1 << 20
                }
                _ => rows <= 256 && weight.numel() <= 1 << 19,
            };
        if !is_small || !graph.is_whole(input) {
            return;
        }
        if recent.contains(&input.node) {
            graph.set_prim(id, Matmul { follows: true, ..matmul });
        }
        recent.truncate(RECENT - 1);
        recent.push_front(input.node);
    });
}
