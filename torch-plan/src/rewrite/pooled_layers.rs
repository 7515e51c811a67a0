//! A pool over whole planes and the two small layers after it become one node, and so does spreading their result over
//! planes again. A squeeze-and-excite block then takes two dispatches, and not four.
//!
//! ```text
//! x * sigmoid(relu(mean(x) · w₁ + b₁) · w₂ + b₂)      becomes      x * pooled_mlp(x, w₁, b₁, w₂, b₂)
//! ```

use torch_shaders::{DType, MapOp, ReduceOp};

use crate::graph::{Between, Graph, Value};
use crate::ir::{NodeId, ReduceShape};
use crate::prims::{Conv, Hidden, Interleave, Matmul, PooledMlp, Prim, Reduce, Term};

pub(super) fn apply(graph: &mut Graph) {
    let from_a_sum = graph.order().iter().skip_while(|&&id| !is_sum_of_planes(graph.prim(id)));
    if from_a_sum.filter(|&&id| is_layer(graph.prim(id))).nth(1).is_none() {
        return;
    }
    let mut has_layers = false;
    graph.replace_where(|&prim| is_layer(prim), |graph, id| pooled(graph, id).inspect(|_| has_layers = true));
    if has_layers {
        graph.visit(|graph, id| {
            let count = if let Prim::Map(_) = graph.prim(id) { graph.operands(id).len() } else { 0 };
            for position in 0..count {
                if let Some(value) = spread(graph, graph.operands(id)[position]) {
                    graph.set_operand(id, position, value);
                }
            }
        });
    }
}

fn is_layer(prim: Prim) -> bool {
    matches!(prim, Prim::Matmul(_) | Prim::Conv(_))
}

fn is_sum_of_planes(prim: Prim) -> bool {
    matches!(prim, Prim::Reduce(Reduce { op: ReduceOp::Sum, shape: ReduceShape { inner: 1, .. } }))
}

/// If a node is a linear layer, or a convolution that does the same: its input `[rows, in]` and its weight `[out, in]`.
fn layer(graph: &Graph, id: NodeId) -> Option<[Value; 2]> {
    let &[x, weight] = graph.operands(id) else { return None };
    match (graph.prim(id), &x.shape()[..], &weight.shape()[..]) {
        (Prim::Matmul(Matmul::PLAIN), [_, _], _) => Some([x, weight.transpose(0, 1)]),
        (Prim::Conv(Conv { interleave: Interleave::NONE, .. }), &[rows, inputs, 1, 1], &[outputs, own, 1, 1])
            if own == inputs && graph.node(id).shape.numel() == rows * outputs =>
        {
            Some([x.reshape([rows, inputs])?, weight.reshape([outputs, inputs])?])
        }
        _ => None,
    }
}

fn sizes(matrix: Value) -> [usize; 2] {
    [matrix.shape()[0], matrix.shape()[1]]
}

/// The node `id` with the layer and the pool before it.
fn pooled(graph: &mut Graph, id: NodeId) -> Option<Value> {
    let ([hidden, second], dtype) = (layer(graph, id)?, graph.node(id).dtype);
    let between = Between::find(graph, hidden, sizes(hidden), is_layer)?;
    let [means, first] = layer(graph, between.source)?;
    let before = Between::find(graph, means, sizes(means), is_sum_of_planes)?;
    let (x, [images, channels]) = (graph.operands(before.source)[0], sizes(means));
    let planes = [images, channels, x.numel() / (images * channels)];
    let is_widened = graph.map_behind(x) == Some(MapOp::Cast) && graph.dtype(graph.operands(x.node)[0]) == DType::F16;
    let halves = is_widened.then(|| graph.operands(x.node)[0].reshape(planes)).flatten();
    let is_image = |x: &Value| !graph.prim(x.node).is_virtual() && graph.dtype(*x).is_floating_point();
    let x = halves.or(x.reshape(planes)).filter(is_image)?;
    let is_plain = sizes(hidden)[0] == images && dtype.is_floating_point() && planes[2] > 0;
    (is_plain && PooledMlp::suits(planes, sizes(hidden)[1], graph.target)).then_some(())?;

    let [(of_sums, of_x), (of_hidden, of_first)] = [before, between].map(|it| it.activation(graph));
    let operands = [&[x][..], &of_x, &[first], &of_first, &[second]].concat();
    let last = Hidden { has_bias: false, dtype, terms: vec![Term::Product] };
    push(graph, id, [of_sums, of_hidden, last], &operands, (dtype, graph.node(id).shape))
}

/// If `value` shows each result of such a node all over a plane, after any elementwise work: a node that gives all that.
fn spread(graph: &mut Graph, value: Value) -> Option<Value> {
    let (results, view) = (graph.node(value.node).numel, value.layout.merged());
    let spread = (value.numel() as u32).checked_div(results)?;
    (value.layout.offset == 0 && view.axes().eq([(results, 1), (spread, 0)])).then_some(())?;
    let (whole, dtype) = (graph.whole(value.node), graph.dtype(value));
    let source = graph.producer_of(whole).filter(|_| dtype.is_floating_point())?;
    let Prim::PooledMlp(mlp) = graph.prim(source) else { return None };
    let [of_sums, of_hidden, ref last] = <[Hidden; 3]>::try_from(graph.mlps[mlp.number as usize].to_vec()).ok()?;
    let (images, outputs) = (graph.operands(source)[0].shape()[0], graph.operands(source).last()?.shape()[0]);
    (last.terms == [Term::Product] && images * outputs == results as usize).then_some(())?;

    let after = Between::find(graph, whole, [images, outputs], |prim| matches!(prim, Prim::PooledMlp(_)))?;
    let (last, own) = after.activation(graph);
    let operands = [graph.operands(source), &own].concat();
    let spread = push(graph, value.node, [of_sums, of_hidden, last], &operands, (dtype, value.shape()))?;
    graph.pin_offset(value);
    Some(spread)
}

fn push(
    graph: &mut Graph,
    id: NodeId,
    layers: [Hidden; 3],
    operands: &[Value],
    (dtype, shape): (DType, crate::Shape),
) -> Option<Value> {
    let is_one_page = graph.target.pages(shape.numel(), dtype) == 1;
    (is_one_page && graph.spare_bindings(id, operands) >= 0).then_some(())?;
    graph.mlps.push(layers.into());
    let mlp = PooledMlp { number: graph.mlps.len() as u32 - 1 };
    Some(graph.push(mlp, dtype, shape, operands))
}
