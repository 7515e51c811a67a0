//! Steps that scale and shift each channel by weights become one multiply-add, as a batch norm's do outside training.
//! The scale and the shift depend on weights alone, so they are computed once.
//!
//! ```text
//! (x - mean) / sqrt(variance + eps) * weight + bias      becomes      x * scale + shift
//! ```

use torch_shaders::{DType, MapOp};

use crate::graph::{Graph, Value};
use crate::ir::NodeId;
use crate::prims::{Input, Map, Prim};

/// With fewer elements, the steps cost less than the dispatch that folds them.
const LEAST_ELEMENTS: u32 = 1 << 12;
/// Two steps are a multiply-add already.
const LEAST_STEPS: usize = 3;

/// A step of a norm, which is `x op other`.
#[derive(Clone, Copy)]
struct Step {
    op: MapOp,
    x: Value,
    other: Value,
}

pub(super) fn apply(graph: &mut Graph) {
    let is_weight = |&id: &NodeId| graph.prim(id) == Input { is_weight: true }.into();
    if !graph.order().iter().any(is_weight) {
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
        (steps.len() >= LEAST_STEPS).then(|| fold(graph, &steps))?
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
        (MapOp::Add | MapOp::Sub | MapOp::Mul | MapOp::Div, [false, true]) => Some(Step { op, x: a, other: b }),
        (MapOp::Add | MapOp::Mul, [true, false]) => Some(Step { op, x: b, other: a }),
        _ => None,
    }
}

/// A multiply-add in place of `steps`, which are listed from the last to the first.
fn fold(graph: &mut Graph, steps: &[Step]) -> Option<Value> {
    let (shape, x) = (steps[0].x.shape(), steps[steps.len() - 1].x);
    let (mut scale, mut shift) = (graph.float(1.0), graph.float(0.0));
    for step in steps.iter().rev() {
        let other = unrepeated(graph, step.other.reshape(shape)?, 0)?;
        shift = graph.map(step.op, &[shift, other]);
        if matches!(step.op, MapOp::Mul | MapOp::Div) {
            scale = graph.map(step.op, &[scale, other]);
        }
    }
    // The scale and the shift are both spread over the channels, so that one kernel computes them.
    let channels = shift.shape();
    (channels.numel() > 1 && 8 * channels.numel() <= shape.numel()).then_some(())?;
    let scale = graph.copy(scale.expand(channels));
    let scaled = graph.map(MapOp::Mul, &[x.reshape(shape)?, scale]);
    Some(graph.map(MapOp::Add, &[scaled, shift]))
}

/// `value` with size 1 along each axis that repeats them. Elementwise work on those is done at that size.
fn unrepeated(graph: &mut Graph, value: Value, depth: u32) -> Option<Value> {
    let Some(op) = graph.map_behind(value) else {
        let repeated = (0..value.shape().len()).filter(|&axis| value.layout.strides[axis] == 0);
        return Some(repeated.fold(value, |it, axis| it.narrow(axis, 0, 1)));
    };
    (depth < 4).then_some(())?;
    let mut operands = graph.operands_of(value.node);
    for operand in &mut operands {
        *operand = unrepeated(graph, operand.reshape(value.shape())?, depth + 1)?;
    }
    Some(graph.map_to(op, graph.dtype(value), &operands))
}
