//! The nodes that a fused training kernel could do, for a batch of some number of rows.

use smallvec::SmallVec;
use torch_shaders::{DType, MapOp, ReduceOp};

use crate::graph::{Graph, Value};
use crate::ir::{NodeId, ReduceShape};
use crate::prims::{FusedMlp, FusedTraining, Map, Matmul, Prim, Reduce};
use crate::rewrite::fused_mlp;

/// What a node does. Each value but a weight is a matrix with a row for each of the batch's.
pub(super) enum Work {
    Layer {
        input: Value,
        weight: Value,
    },
    Map(MapOp, SmallVec<[Value; 3]>),
    /// `leftᵀ · right`, or the sums of the columns of `right`, or the sum of those.
    Sum {
        left: Option<Value>,
        right: Value,
    },
}

impl Work {
    /// The operands that have the batch's rows.
    pub(super) fn inputs(&self) -> SmallVec<[Value; 3]> {
        match self {
            Self::Layer { input, .. } => [*input].into_iter().collect(),
            Self::Map(_, operands) => operands.clone(),
            Self::Sum { left, right } => left.iter().copied().chain([*right]).collect(),
        }
    }
}

/// If a node is the product of two narrow matrices over their many rows, the number of those.
pub(super) fn rows_summed_by(graph: &Graph, id: NodeId) -> Option<usize> {
    let (Prim::Matmul(Matmul::PLAIN), &[left, right]) = (graph.prim(id), graph.operands(id)) else {
        return None;
    };
    let (&[height, rows], &[_, width]) = (&left.shape()[..], &right.shape()[..]) else {
        return None;
    };
    (FusedMlp::takes([rows, height, width]) && is_all_floats(graph, id)).then_some(rows)
}

fn is_all_floats(graph: &Graph, id: NodeId) -> bool {
    let mut operands = graph.operands(id).iter();
    graph.node(id).dtype == DType::F32
        && operands.all(|&it| graph.dtype(it) == DType::F32 && !graph.prim(it.node).is_virtual())
}

pub(super) struct Batch {
    pub(super) rows: usize,
    work: Vec<Option<Work>>,
    /// The nodes that each could take a value from, or pass its own to, within a kernel.
    neighbours: Vec<SmallVec<[NodeId; 4]>>,
}

impl Batch {
    pub(super) fn of(graph: &Graph, rows: usize) -> Self {
        let work = (0..graph.len()).map(|_| None).collect();
        let mut batch = Self { rows, work, neighbours: vec![SmallVec::new(); graph.len()] };
        let mut follows_a_layer = vec![false; graph.len()];
        for &id in graph.order() {
            let Some(work) = work_of(graph, id, rows) else { continue };
            let passed = work.inputs().into_iter().filter(|&it| batch.passes(graph, it));
            let passed: SmallVec<[_; 3]> = passed.map(|it| it.node).collect();
            follows_a_layer[id as usize] = matches!(work, Work::Layer { .. })
                || passed.iter().any(|&it| follows_a_layer[it as usize]);
            // Other work that several nodes use is better done once, in the kernel that makes its operands.
            if matches!(work, Work::Map(..)) && !follows_a_layer[id as usize] && graph.uses(id) > 1
            {
                continue;
            }
            for earlier in passed {
                batch.neighbours[earlier as usize].push(id);
                batch.neighbours[id as usize].push(earlier);
            }
            batch.work[id as usize] = Some(work);
        }
        batch
    }

    pub(super) fn work(&self, id: NodeId) -> Option<&Work> {
        self.work[id as usize].as_ref()
    }

    /// Whether an input of some work could come from other work in the same kernel.
    pub(super) fn passes(&self, graph: &Graph, input: Value) -> bool {
        matches!(self.work(input.node), Some(Work::Layer { .. } | Work::Map(..)))
            && graph.is_whole(input)
    }

    /// For each node, whether values that could pass within a kernel link it to `seed`.
    pub(super) fn connected_to(&self, seed: NodeId) -> Vec<bool> {
        let (mut is_connected, mut next) = (vec![false; self.work.len()], vec![seed]);
        while let Some(id) = next.pop() {
            if !std::mem::replace(&mut is_connected[id as usize], true) {
                next.extend(&self.neighbours[id as usize]);
            }
        }
        is_connected
    }
}

fn work_of(graph: &Graph, id: NodeId, rows: usize) -> Option<Work> {
    let (node, operands) = (graph.node(id), graph.operands(id));
    let as_rows = |value: Value| {
        let width = value.numel() / rows;
        let is_narrow =
            (1..=FusedTraining::MAX_WIDTH).contains(&width) && width * rows == value.numel();
        (is_narrow && !matches!(graph.prim(value.node), Prim::Iota(_))).then_some(())?;
        value.reshape([rows, width])
    };
    match node.prim {
        Prim::Matmul(_) if rows_summed_by(graph, id) == Some(rows) => {
            Some(Work::Sum { left: Some(operands[0].transpose(0, 1)), right: operands[1] })
        }
        Prim::Matmul(_) if is_all_floats(graph, id) => {
            let [input, weight] = fused_mlp::layer(graph, id)?;
            (input.shape()[0] == rows && weight.numel() > 0)
                .then_some(Work::Layer { input, weight })
        }
        Prim::Map(Map(op)) if matches!(node.dtype, DType::F32 | DType::Bool) => {
            Some(Work::Map(op, operands.iter().map(|&it| as_rows(it)).collect::<Option<_>>()?))
        }
        Prim::Reduce(Reduce {
            op: ReduceOp::Sum,
            shape: ReduceShape { outer: 1, cols, inner },
        }) if (cols as usize == rows || inner == 1) && is_all_floats(graph, id) => {
            Some(Work::Sum { left: None, right: as_rows(operands[0])? })
        }
        _ => None,
    }
}
