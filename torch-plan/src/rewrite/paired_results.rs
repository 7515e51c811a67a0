//! A thread of a product's kernel has both results of each neighbouring pair. So work that combines the two, as
//! SwiGLU's gate and a rotary embedding do, joins that kernel. A bias or a scale may come between.
//!
//! ```text
//! y = x · w + b;  silu(y[even]) * y[odd]      becomes      silu(first + b[even]) * (second + b[odd])
//! ```

use torch_shaders::MapOp;

use crate::graph::{Graph, Value};
use crate::ir::{NodeId, Pairing};
use crate::prims::Prim;

/// The most ops between a product and its reader. Each op is repeated for the other result of the pair.
const MAX_OPS: usize = 4;

pub(super) fn apply(graph: &mut Graph) {
    if !graph.all_operands().iter().any(may_be_paired) {
        return;
    }
    let (mut halved, mut has_pairs) = (vec![0; graph.len()], false);
    for &operand in graph.order().iter().flat_map(|&id| graph.operands(id)) {
        if let Some(pairing) = pairing(graph, operand) {
            halved[operand.node as usize] += u32::from(pairing != Pairing::Partner);
            has_pairs = true;
        }
    }
    if !has_pairs {
        return;
    }
    graph.visit(|graph, id| {
        if !matches!(graph.prim(id), Prim::Map(_) | Prim::Cat(_) | Prim::Write(_)) {
            return;
        }
        for position in 0..graph.operands(id).len() {
            let operand = graph.operands(id)[position];
            let Some(pairing) = pairing(graph, operand) else { continue };
            // A result that is also needed whole is stored, and is best read from memory.
            let is_stored = pairing != Pairing::Partner && halved[operand.node as usize] < graph.uses(operand.node);
            if let Some(paired) = (!is_stored).then(|| from_product(graph, operand, pairing, &mut 0)).flatten() {
                graph.set_operand(id, position, paired);
            }
        }
    });
}

#[inline]
fn may_be_paired(value: &Value) -> bool {
    value.layout.offset <= 1 && value.layout.strides.contains(&2)
}

/// The product that a node is, or is elementwise work on.
fn product_of(graph: &Graph, id: NodeId) -> Option<NodeId> {
    match graph.prim(id) {
        Prim::Matmul(_) => Some(id),
        Prim::Map(_) => graph.operands(id).iter().find_map(|&it| graph.producer_of(it)),
        _ => None,
    }
}

/// Which result of each pair a value shows, if it views the results of a product whose rows are whole octets.
#[inline]
fn pairing(graph: &Graph, value: Value) -> Option<Pairing> {
    may_be_paired(&value).then_some(())?;
    let (view, pairs) = (value.layout.merged(), (graph.node(value.node).numel / 2, 2));
    let pairing = match value.layout.offset {
        0 if view.axes().eq([pairs]) => Pairing::First,
        1 if view.axes().eq([pairs]) => Pairing::Second,
        1 if view.axes().eq([pairs, (2, u32::MAX)]) => Pairing::Partner,
        _ => return None,
    };
    let product = product_of(graph, value.node)?;
    let Prim::Matmul(matmul) = graph.prim(product) else { return None };
    matmul.columns(graph.operands(product)[1].shape()).is_multiple_of(8).then_some(pairing)
}

/// The elements of `value`, computed again from the results of the product that `pairing` picks.
fn from_product(graph: &mut Graph, value: Value, pairing: Pairing, ops: &mut usize) -> Option<Value> {
    let op: MapOp = match graph.prim(value.node) {
        Prim::Matmul(_) => return Some(value.paired(pairing)),
        Prim::Map(map) => map.0,
        _ => return None,
    };
    *ops += 1;
    (*ops <= MAX_OPS).then_some(())?;
    let mut operands = graph.operands_of(value.node);
    for operand in &mut operands {
        let (is_from_product, seen) = (graph.producer_of(*operand).is_some(), graph.through(value, *operand)?);
        *operand = match is_from_product {
            true => from_product(graph, seen, self::pairing(graph, seen)?, ops)?,
            false => seen,
        };
    }
    Some(graph.map_to(op, graph.dtype(value), &operands))
}
