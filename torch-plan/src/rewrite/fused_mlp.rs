//! Narrow linear layers over many rows become one kernel, which keeps what passes between them out of memory. Any
//! elementwise work on a layer's result, on numbers and on vectors of its width may stand between two layers.
//!
//! ```text
//! relu(bias + x · w₁) · w₂      becomes      mlp(x, w₁, bias, w₂)
//! ```

use crate::graph::{Between, Graph, Node, Value};
use crate::ir::NodeId;
use crate::prims::{FusedMlp, Matmul, Prim};

pub(super) fn apply(graph: &mut Graph) {
    let is_tall = |node: &Node| matches!(node.prim, Prim::Matmul(_)) && node.numel as usize >= FusedMlp::MIN_ROWS;
    if !FusedMlp::suits(graph.target) || !graph.has(is_tall) {
        return;
    }
    graph.replace_each(|graph, id| {
        let [x, weight] = layer(graph, id)?;
        let is_layer = |prim| matches!(prim, Prim::Matmul(_) | Prim::FusedMlp(_));
        let between = Between::find(graph, x, [x.shape()[0], x.shape()[1]], is_layer)?;
        let (first, dtype) = (between.source, graph.node(id).dtype);
        (graph.node(first).dtype == dtype && graph.dtype(x) == dtype).then_some(())?;

        let (mut hidden, mut operands) = match graph.prim(first) {
            Prim::FusedMlp(mlp) => (graph.mlps[mlp.number as usize].to_vec(), graph.operands(first).to_vec()),
            _ => (Vec::new(), layer(graph, first)?.to_vec()),
        };
        let has_same_rows = operands[0].shape()[0] == x.shape()[0];
        let (own, own_operands) = between.bias_and_activation(graph);
        hidden.push(own);
        operands.extend(own_operands.into_iter().chain([weight]));
        (has_same_rows && hidden.len() <= FusedMlp::MAX_HIDDEN && graph.spare_bindings(id, &operands) >= 0).then_some(())?;

        operands[1..].iter().for_each(|it| graph.mark_weight(it.node));
        graph.mlps.push(hidden.into());
        let mlp = FusedMlp { number: graph.mlps.len() as u32 - 1 };
        Some(graph.push(mlp, dtype, graph.node(id).shape, &operands))
    });
}

/// If a node is a narrow product of many rows: those rows, and its weight as `[in, out]`.
pub(super) fn layer(graph: &Graph, id: NodeId) -> Option<[Value; 2]> {
    let (Prim::Matmul(Matmul::PLAIN), &[left, right]) = (graph.prim(id), graph.operands(id)) else {
        return None;
    };
    let [x, weight] = match left.shape()[..] {
        // A product with one column is recorded transposed.
        [1, _] => [right, left].map(|it| it.transpose(0, 1)),
        [_, _] => [left, right],
        _ => return None,
    };
    FusedMlp::takes([x.shape()[0], x.shape()[1], weight.shape()[1]]).then_some([x, weight])
}
