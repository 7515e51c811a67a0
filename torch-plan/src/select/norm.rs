//! Standardising rows that are too long for one kernel.

use torch_shaders::{DType, MapOp, ReduceOp};

use crate::graph::{Graph, Value};
use crate::ir::NodeId;
use crate::prims::Standardise;

pub(super) fn standardise(graph: &mut Graph, id: NodeId, prim: Standardise) -> Option<Value> {
    if graph.target.passes.fuse && prim.shape.parts(graph.target.profile) == 1 {
        return None;
    }
    let (rows, cols) = (prim.shape.outer, prim.shape.cols);
    let mean = |graph: &mut Graph, x: Value| {
        let sum = graph.reduce(ReduceOp::Sum, x, 1);
        graph.map_with(MapOp::Div, sum, cols)
    };
    let mut x = graph.reshape(graph.operands(id)[0], [rows as usize, cols as usize]);
    if prim.centred {
        let mean = mean(graph, x);
        x = graph.map(MapOp::Sub, &[x, mean]);
    }
    let squares = graph.map(MapOp::Mul, &[x, x]);
    let (variance, eps) = (mean(graph, squares), graph.run_time_value(id, 0, DType::F32));
    let raised = graph.map(MapOp::Add, &[variance, eps]);
    let factor = graph.map(MapOp::Rsqrt, &[raised]);
    Some(graph.map(MapOp::Mul, &[x, factor]))
}
