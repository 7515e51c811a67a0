//! Standardising rows that are too long for one kernel.

use torch_shaders::{DType, MapOp, ReduceOp};

use crate::graph::{Graph, Value};
use crate::ir::NodeId;
use crate::prims::Standardise;

/// The lengths of a piece of a row that one workgroup keeps in its registers.
const PIECE: std::ops::RangeInclusive<usize> = 1024..=4096;

pub(super) fn standardise(graph: &mut Graph, id: NodeId, prim: Standardise) -> Option<Value> {
    let has_kernel = graph.target.passes.fuse && prim.shape.parts(graph.target.profile) == 1;
    (!has_kernel).then(|| spelt_out(graph, id, prim))
}

pub(crate) fn spelt_out(graph: &mut Graph, id: NodeId, prim: Standardise) -> Value {
    let (operand, eps) = (graph.operands(id)[0], graph.run_time_value(id, 0, DType::F32));
    let [rows, cols] = [prim.shape.outer, prim.shape.cols].map(|size| size as usize);
    // Each pass over the rows has a value of its own.
    let pass = |graph: &mut Graph| {
        let own = recomputed(graph, operand, 0).unwrap_or(operand);
        graph.reshape(own, [rows, cols])
    };
    let x = pass(graph);
    let piece = PIECE.rev().step_by(4).find(|&piece| piece < cols && cols.is_multiple_of(piece));
    let (centre, variance) = match piece.filter(|_| prim.centred) {
        // Each piece has its own mean and variance, so the row is read once for both.
        Some(piece) => {
            let pieces = graph.reshape(x, [rows * cols / piece, piece]);
            let (means, variances) = moments(graph, pieces);
            let [means, variances] =
                [means, variances].map(|it| graph.reshape(it, [rows, cols / piece]));
            let ((centre, between), within) = (moments(graph, means), mean(graph, variances));
            (Some(centre), graph.map(MapOp::Add, &[between, within]))
        }
        None if prim.centred => {
            let (centre, again) = (mean(graph, x), pass(graph));
            let apart = graph.map(MapOp::Sub, &[again, centre]);
            (Some(centre), mean_square(graph, apart))
        }
        None => (None, mean_square(graph, x)),
    };
    let mut result = pass(graph);
    if let Some(centre) = centre {
        result = graph.map(MapOp::Sub, &[result, centre]);
    }
    let raised = graph.map(MapOp::Add, &[variance, eps]);
    let factor = graph.map(MapOp::Rsqrt, &[raised]);
    graph.map(MapOp::Mul, &[result, factor])
}

/// What the RMS norm `id` multiplies each of its `rows` by.
pub(crate) fn inverse_rms(graph: &mut Graph, id: NodeId, rows: Value) -> Value {
    let terms = [mean_square(graph, rows), graph.run_time_value(id, 0, DType::F32)];
    let raised = graph.map(MapOp::Add, &terms);
    graph.map(MapOp::Rsqrt, &[raised])
}

fn mean(graph: &mut Graph, rows: Value) -> Value {
    let last = rows.shape().len() - 1;
    let sums = graph.reduce(ReduceOp::Sum, rows, last);
    graph.map_with(MapOp::Div, sums, rows.shape()[last] as u32)
}

fn mean_square(graph: &mut Graph, rows: Value) -> Value {
    let squares = graph.map(MapOp::Mul, &[rows, rows]);
    mean(graph, squares)
}

/// The mean and the variance of each row.
fn moments(graph: &mut Graph, rows: Value) -> (Value, Value) {
    let centre = mean(graph, rows);
    let apart = graph.map(MapOp::Sub, &[rows, centre]);
    (centre, mean_square(graph, apart))
}

/// If `value` is widened halves with a few steps after, such as a bias: the same steps again. Each pass over the rows
/// then reads the halves, and no wider copy is stored.
fn recomputed(graph: &mut Graph, value: Value, depth: u32) -> Option<Value> {
    let op = graph.map_behind(value).filter(|op| op.is_simple() && graph.uses(value.node) == 1)?;
    (depth < 4 && graph.dtype(value) == DType::F32).then_some(())?;
    let mut operands = graph.operands_of(value.node);
    let is_large = |it: &Value| it.layout.distinct() == it.numel();
    let mut large = operands.iter_mut().filter(|it| is_large(it));
    let (Some(own), None) = (large.next(), large.next()) else { return None };
    if graph.dtype(*own) != DType::F16 {
        *own = recomputed(graph, *own, depth + 1)?;
    }
    let again = graph.map_to(op, DType::F32, &operands);
    Some(graph.reshape(again, value.shape()))
}
