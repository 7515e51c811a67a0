//! A product that sums a large batch down to a small result, as a weight's gradient does, runs as soon as its operands
//! exist, and in a kernel of its own.
//!
//! Joined to the optimiser's step, it would wait until the old weight has had its last use, and keep the batch alive.
//! Run first, it lets the gradient of a layer's input take the memory of that input.

use crate::graph::Graph;
use crate::ir::{NodeId, Pairing};
use crate::prims::Prim;

/// The least number of terms in each sum, and of elements in an operand, that are worth another dispatch.
const TERMS: usize = 1 << 16;
const ELEMENTS: usize = 1 << 22;
/// The result, which is now stored, is at most this fraction of that operand.
const SHRINKAGE: usize = 256;

pub(super) fn apply(graph: &mut Graph) {
    let mut is_long = vec![false; graph.len()];
    graph.order().iter().for_each(|&id| is_long[id as usize] = sums_a_batch(graph, id));
    if !is_long.contains(&true) {
        return;
    }
    graph.visit(|graph, id| {
        for (position, operand) in graph.operands_of(id).into_iter().enumerate() {
            if is_long[operand.node as usize] && matches!(graph.prim(id), Prim::Map(_)) {
                graph.set_operand(id, position, operand.paired(Pairing::Apart));
            }
        }
    });

    // The sort is stable, so a product comes just after the operand whose rank it takes.
    let (mut order, mut ranks) = (graph.order().to_vec(), vec![0; graph.len()]);
    for (rank, &id) in order.iter().enumerate() {
        let last_operand = graph.operands(id).iter().map(|it| ranks[it.node as usize]).max();
        ranks[id as usize] = last_operand.filter(|_| is_long[id as usize]).unwrap_or(rank);
    }
    order.sort_by_key(|&id| ranks[id as usize]);
    graph.reorder(order);
}

fn sums_a_batch(graph: &Graph, id: NodeId) -> bool {
    let (Prim::Matmul(matmul), operands) = (graph.prim(id), graph.operands(id)) else {
        return false;
    };
    let least = ELEMENTS.max((graph.node(id).numel as usize).saturating_mul(SHRINKAGE));
    let [.., terms] = matmul.left_sizes(operands[0].shape());
    terms >= TERMS && operands.iter().any(|it| graph.bytes(it.node) > 0 && it.numel() >= least)
}
