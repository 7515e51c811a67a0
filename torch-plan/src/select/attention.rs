//! Attention and its gradients where flash attention has no kernel. These compositions store their scores.

use rustc_hash::FxHashMap;
use torch_shaders::{DType, MapOp, ReduceOp};

use super::join::cat;
use crate::graph::{Graph, Value};
use crate::ir::NodeId;
use crate::prims::{Attention, AttentionGradient, Empty, Write};
use crate::{Shape, ShapeEdits};

/// The weights of the keys and the slopes of the scores, by the node of the queries' gradient that has computed them.
pub(super) type Slopes = FxHashMap<NodeId, [Value; 2]>;

pub(super) fn forward(graph: &mut Graph, id: NodeId, prim: Attention) -> Option<Value> {
    let operands = graph.operands_of(id);
    let [.., queries, size] = operands[0].shape()[..] else { return None };
    let has_kernel =
        Attention::suits([queries, size], graph.target) && graph.spare_bindings(id, &operands) >= 0;
    if has_kernel && !is_quicker_by_scores(graph, &operands) {
        return None;
    }
    let heads = Heads::of(graph, id, prim, &operands);
    let (weights, values) = (heads.weights(graph), heads.written_values(graph));
    let mixed = graph.matmul(weights, values);
    let (mixed, rank) = (graph.reshape(mixed, operands[0].shape()), operands[0].shape().len());
    Some(mixed.transpose(rank.saturating_sub(3), rank - 2))
}

/// Whether tuning prefers the composition. Decoding never does, since its number of keys grows with every call.
fn is_quicker_by_scores(graph: &mut Graph, operands: &[Value]) -> bool {
    /// Tuning must not make an arena much larger.
    const MAX_SCORES: usize = 1 << 20;
    let (&[.., queries, size], &[.., keys, _]) =
        (&operands[0].shape()[..], &operands[1].shape()[..])
    else {
        return false;
    };
    let (dtype, heads) = (graph.dtype(operands[0]), operands[0].numel() / (queries * size));
    let name = || format!("attend-{dtype}-{heads}x{queries}x{keys}x{size}");
    !Attention::takes_positions(queries)
        && (heads * queries).saturating_mul(keys) <= MAX_SCORES
        && graph.choose(name, &["flash", "scores"]) == "scores"
}

/// A gradient of attention, laid out as its kernel would give it. The queries' statistics are neither read nor written.
pub(super) fn gradient(
    graph: &mut Graph,
    id: NodeId,
    prim: AttentionGradient,
    known: &mut Slopes,
) -> Option<Value> {
    let operands = graph.operands_of(id);
    let [ref forward @ .., grad, statistics] = operands[..] else { return None };
    let (&[.., queries, size], keys) =
        (&grad.shape()[..], forward[1].shape()[forward[1].shape().len() - 2])
    else {
        return None;
    };
    // The two gradients must decide alike, so each counts the results of both.
    let results = [grad.numel() / size * (size + 4), 2 * forward[1].numel()];
    let pages = graph.pages(forward.iter().map(|it| it.node).chain([grad.node]))
        + results.iter().map(|&numel| graph.target.pages(numel, DType::F32)).sum::<u64>();
    let follows_scores = prim.of_keys && known.contains_key(&statistics.node);
    if !follows_scores && AttentionGradient::suits([queries, keys, size], pages, graph.target) {
        return None;
    }

    let heads = Heads::of(graph, id, prim.of, forward);
    let (grad, last) = (heads.batched(graph, grad), heads.query.shape().len() - 1);
    let shared = known.get(&statistics.node).filter(|_| prim.of_keys).copied();
    let [weights, slopes] = shared.unwrap_or_else(|| heads.slopes(graph, grad));
    let turned = |matrices: Value| matrices.transpose(last - 1, last);
    if prim.of_keys {
        let both = [[slopes, heads.query], [weights, grad]].map(|[left, right]| {
            let product = graph.matmul(turned(left), right);
            graph.reshape(product, [product.numel()])
        });
        return Some(cat(graph, &both, 0, DType::F32));
    }
    known.insert(id, [weights, slopes]);
    let (of_queries, mut wider) = (graph.matmul(slopes, heads.key), grad.shape());
    wider[last] += 4;
    let memory = graph.push(Empty, DType::F32, wider, &[]);
    Some(graph.push(Write::REGION, DType::F32, wider, &[memory.narrow(last, 0, size), of_queries]))
}

/// The operands of attention, with one batch shape.
struct Heads {
    query: Value,
    key: Value,
    value: Value,
    /// Truth values, what to add to the scores, or each sequence's position.
    mask: Option<Value>,
    scale: Value,
    /// How many keys come before the first query.
    position: Value,
    /// How many of the keys up to its own a query sees, if not all.
    window: Option<Value>,
}

impl Heads {
    fn of(graph: &mut Graph, id: NodeId, prim: Attention, operands: &[Value]) -> Self {
        // The number of keys is a run-time value to the kernels, but this composition's shapes depend on it.
        graph.pin(id, Attention::KEYS);
        let scale = graph.run_time_value(id, Attention::SCALE, DType::F32);
        let position = graph.run_time_value(id, Attention::POSITION, DType::I32);
        let window =
            prim.has_window().then(|| graph.run_time_value(id, Attention::WINDOW, DType::I32));
        // Keys or values that heads share have an axis for each group.
        let batch =
            [operands[1], operands[2]].map(|it| it.shape()).into_iter().max_by_key(|it| it.len());
        let batched = |graph: &mut Graph, rows| with_batch(graph, rows, batch.unwrap_or_default());
        let [query, key, value] = [0, 1, 2].map(|at| batched(graph, operands[at]));
        Self {
            query,
            key,
            value,
            mask: operands.get(3).map(|&it| batched(graph, it)),
            scale,
            position,
            window,
        }
    }

    fn batched(&self, graph: &mut Graph, matrices: Value) -> Value {
        with_batch(graph, matrices, self.query.shape())
    }

    /// The softmax of the scores. A query that may see no key gives each a weight of 0.
    fn weights(&self, graph: &mut Graph) -> Value {
        let last = self.query.shape().len() - 1;
        let products = graph.matmul(self.query, self.key.transpose(last - 1, last));
        let mut scores = graph.map(MapOp::Mul, &[products, self.scale]);
        let places = [last, last - 1].map(|axis| graph.positions(scores.shape(), axis, DType::I32));
        let ahead = graph.map(MapOp::Sub, &places);
        let mut is_seen = graph.map(MapOp::Le, &[ahead, self.position]);
        let mut own = self.position;
        match self.mask.map(|mask| (mask, graph.dtype(mask))) {
            Some((mask, DType::Bool)) => is_seen = graph.map(MapOp::And, &[is_seen, mask]),
            Some((positions, DType::I32)) => {
                let is_written = graph.map(MapOp::Le, &[ahead, positions]);
                is_seen = graph.map(MapOp::And, &[is_seen, is_written]);
                own = positions;
            }
            Some((bias, _)) => scores = graph.map(MapOp::Add, &[scores, bias]),
            None => {}
        }
        if let Some(window) = self.window {
            let behind = graph.map(MapOp::Sub, &[own, ahead]);
            let is_recent = graph.map(MapOp::Lt, &[behind, window]);
            is_seen = graph.map(MapOp::And, &[is_seen, is_recent]);
        }
        let hidden = graph.float(f32::NEG_INFINITY);
        let scores = graph.map(MapOp::Where, &[is_seen, scores, hidden]);
        let highest = graph.reduce(ReduceOp::Max, scores, last);
        let highest = graph.map_with(MapOp::Maximum, highest, f32::MIN);
        let below = graph.map(MapOp::Sub, &[scores, highest]);
        let weights = graph.map(MapOp::Exp, &[below]);
        // A sum is at least 1, unless its whole row is hidden.
        let sums = graph.reduce(ReduceOp::Sum, weights, last);
        let sums = graph.map_with(MapOp::ClampMin, sums, 0.5);
        graph.map(MapOp::Div, &[weights, sums])
    }

    /// A cache may hold anything past its position, and a weight of 0 does not hide a NaN.
    fn written_values(&self, graph: &mut Graph) -> Value {
        let Some(positions) = self.mask.filter(|&mask| graph.dtype(mask) == DType::I32) else {
            return self.value;
        };
        let (shape, last) = (self.value.shape(), self.value.shape().len() - 1);
        let positions = positions.narrow(last - 1, 0, 1).narrow(last, 0, 1).expand(shape);
        let end = graph.map_with(MapOp::Add, positions, self.query.shape()[last - 1] as u32);
        let (keys, zero) = (graph.positions(shape, last - 1, DType::I32), graph.float(0.0));
        let is_written = graph.map(MapOp::Lt, &[keys, end]);
        graph.map_to(MapOp::Where, graph.dtype(self.value), &[is_written, self.value, zero])
    }

    /// The weights, and the gradients of the products of queries and keys.
    fn slopes(&self, graph: &mut Graph, grad: Value) -> [Value; 2] {
        let (weights, values, last) =
            (self.weights(graph), self.written_values(graph), grad.shape().len() - 1);
        let of_weights = graph.matmul(grad, values.transpose(last - 1, last));
        let terms = graph.map(MapOp::Mul, &[weights, of_weights]);
        let mean = graph.reduce(ReduceOp::Sum, terms, last);
        let centred = graph.map(MapOp::Sub, &[of_weights, mean]);
        let of_scores = graph.map(MapOp::Mul, &[weights, centred]);
        [weights, graph.map(MapOp::Mul, &[of_scores, self.scale])]
    }
}

/// `matrices` with the batch shape of `like`.
fn with_batch(graph: &mut Graph, matrices: Value, like: Shape) -> Value {
    let mut shape = Shape::from(&like[..like.len() - 2]);
    matrices.shape()[matrices.shape().len() - 2..].iter().for_each(|&size| shape.push(size));
    graph.reshape(matrices, shape)
}
