//! Steps that multiply or divide each channel by weights become one multiplication, as a batch norm's do outside
//! training. The scale depends on weights alone, so it is computed once.
//!
//! ```text
//! (x - mean) / sqrt(variance + eps) * weight + bias      becomes      (x - mean) * scale + bias
//! ```
//!
//! Sums stay where they are. Folding the mean into the bias would lose the digits of a small `x - mean`, and would give
//! NaN where a deviation of 0 gives an infinity.

use torch_shaders::{DType, MapOp};

use crate::graph::{Graph, Value};
use crate::ir::NodeId;
use crate::prims::{Input, Map, Prim};

/// With fewer elements, the steps cost less than the dispatch that folds them.
const LEAST_ELEMENTS: u32 = 1 << 12;

/// A step of a norm, which is `x op factor`.
#[derive(Clone, Copy)]
struct Step {
    op: MapOp,
    x: Value,
    factor: Value,
}

pub(super) fn apply(graph: &mut Graph) {
    if !graph.has(|node| matches!(node.prim, Prim::Input(Input { is_weight: true, .. }))) {
        return;
    }
    let (mut is_fixed, mut is_continued) = (vec![false; graph.len()], vec![false; graph.len()]);
    for &id in graph.order() {
        is_fixed[id as usize] = match graph.prim(id) {
            Prim::Input(input) => input.is_weight,
            Prim::Constant(_) => true,
            Prim::Map(_) => graph.operands(id).iter().all(|it| is_fixed[it.node as usize]),
            _ => false,
        };
        if let Some(step) = step(graph, id, &is_fixed).filter(|step| is_inside(graph, step.x)) {
            is_continued[step.x.node as usize] = true;
        }
    }
    graph.replace_each(|graph, id| {
        let mut steps = vec![step(graph, id, &is_fixed).filter(|_| !is_continued[id as usize])?];
        while let Some(&Step { x, .. }) = steps.last().filter(|last| is_inside(graph, last.x))
            && let Some(earlier) = step(graph, x.node, &is_fixed)
        {
            steps.push(earlier);
        }
        (steps.len() > 1).then(|| fold(graph, &steps))?
    });
}

/// Whether a value is only the operand of the next step.
fn is_inside(graph: &Graph, value: Value) -> bool {
    graph.is_whole(value) && graph.uses(value.node) == 1
}

/// The step that a node is, if any. Halves are left alone, since each of their steps rounds.
fn step(graph: &Graph, id: NodeId, is_fixed: &[bool]) -> Option<Step> {
    let (node, &[a, b]) = (graph.node(id), graph.operands(id)) else { return None };
    let Prim::Map(Map(op)) = node.prim else { return None };
    let fixed = [a, b].map(|it| is_fixed.get(it.node as usize) == Some(&true));
    match (op, fixed) {
        _ if node.dtype != DType::F32 || node.numel < LEAST_ELEMENTS => None,
        (MapOp::Mul | MapOp::Div, [false, true]) => Some(Step { op, x: a, factor: b }),
        (MapOp::Mul, [true, false]) => Some(Step { op, x: b, factor: a }),
        _ => None,
    }
}

/// One multiplication in place of `steps`, which are listed from the last to the first.
fn fold(graph: &mut Graph, steps: &[Step]) -> Option<Value> {
    let (shape, x) = (steps[0].x.shape(), steps[steps.len() - 1].x);
    let (mut scale, mut vectors) = (graph.float(1.0), 0);
    for step in steps.iter().rev() {
        let factor = unrepeated(graph, step.factor.reshape(shape)?, 0)?;
        vectors += u32::from(factor.numel() > 1);
        scale = graph.map(step.op, &[scale, factor]);
    }
    // A number is an argument of the kernel, and costs no load.
    (vectors > 1 && 8 * scale.numel() <= shape.numel()).then_some(())?;
    Some(graph.map(MapOp::Mul, &[x.reshape(shape)?, scale]))
}

/// `value` with size 1 along each axis that repeats them. Elementwise work on those is done at that size.
fn unrepeated(graph: &mut Graph, value: Value, depth: u32) -> Option<Value> {
    let Some(op) = graph.map_behind(value) else { return Some(value.unrepeated()) };
    (depth < 4).then_some(())?;
    let mut operands = graph.operands_of(value.node);
    for operand in &mut operands {
        *operand = unrepeated(graph, operand.reshape(value.shape())?, depth + 1)?;
    }
    Some(graph.map_to(op, graph.dtype(value), &operands))
}
