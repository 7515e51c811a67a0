//! Elementwise work that would take a dispatch of its own joins the convolution or the product that reads it, as its
//! prologue. Such work follows an input, a `cat`, or the statistics of a norm. Any other is the epilogue of what came before.
//!
//! ```text
//! conv(relu(cat(a, b) * scale + shift), w)      becomes      conv(cat(a, b), w, scale, shift)
//! ```

use crate::graph::{Between, Graph, Part, Value};
use crate::ir::NodeId;
use crate::prims::{Conv, Map, Matmul, Method, Prim, Prologue, Term};

/// The work is done again each time that an element is read. That pays up to this many steps for each element, which is what
/// storing and loading it costs, and beyond those this many in all, which is what a dispatch costs.
const STEPS_EACH: usize = 8;
const STEPS_IN_ALL: usize = 4 << 20;

/// The results of a tile along one side, which share the elements that it reads.
const TILE: usize = 64;

pub(super) fn apply(graph: &mut Graph) {
    graph.replace_where(|prim| matches!(prim, Prim::Conv(_) | Prim::Matmul(_)), |graph, id| match graph.prim(id) {
        Prim::Conv(conv) => convolution(graph, id, conv),
        Prim::Matmul(Matmul::PLAIN) => product(graph, id),
        _ => None,
    });
}

fn convolution(graph: &mut Graph, id: NodeId, conv: Conv) -> Option<Value> {
    let &[images, weight] = graph.operands(id) else { return None };
    graph.map_behind(images).filter(|_| !conv.is_branch)?;
    let ([outputs, inputs, rows, cols], shape) = (weight.shape()[..].try_into().ok()?, images.shape());
    let [down, across] = conv.stride.map(|it| it as usize);
    let (outputs, dtype): (usize, _) = (outputs * inputs / shape[1], graph.node(id).dtype);
    let method = conv.likeliest_method([shape, weight.shape()], 2, dtype, graph.target);
    let reads = match method {
        // Neighbouring tiles share the pixels at their edges.
        Method::Cooperative | Method::Staged => (3 * outputs).div_ceil(2 * TILE).max(2),
        Method::Small => outputs.div_ceil(4) * rows.div_ceil(down) * (cols + 3).div_ceil(4),
        Method::Product if graph.node(id).numel as usize > 16 * shape[0] * weight.shape()[0] => {
            outputs.div_ceil(TILE) * (rows * cols).div_ceil(down * across)
        }
        _ => return None,
    };
    let each_plane = |it: Value| {
        let planes = it.reshape([shape[0], shape[1], shape[2] * shape[3]])?;
        (planes.layout.strides[2] == 0).then(|| planes.view(|it| it.only(0..2)))
    };
    let (prologue, operands) = absorb(graph, id, reads, &each_plane)?;
    let conv = Conv { prologue: Some(prologue), method: Some(method), ..conv };
    Some(graph.push(conv, dtype, graph.node(id).shape, &operands))
}

fn product(graph: &mut Graph, id: NodeId) -> Option<Value> {
    let (left, right) = (&graph.operands(id)[0], &graph.operands(id)[1]);
    let (shape, rank) = (left.shape(), left.shape().len());
    // Products of few rows have a prologue of another kind, which the `combine` pass finds.
    (shape[rank - 2] > 16).then(|| graph.map_behind(*left))??;
    (!is_plain_epilogue(graph, *left, 0)).then_some(())?;
    let reads = Matmul::PLAIN.columns(right.shape()).div_ceil(TILE);
    let each_step = |it: Value| {
        let it = it.reshape(shape)?;
        (it.layout.strides[rank - 2] == 0).then(|| it.narrow(rank - 2, 0, 1))
    };
    let (prologue, operands) = absorb(graph, id, reads, &each_step)?;
    let (dtype, shape) = (graph.node(id).dtype, graph.node(id).shape);
    Some(graph.push(Matmul { prologue: Some(prologue), ..Matmul::PLAIN }, dtype, shape, &operands))
}

/// The work before the first operand of `id` as a prologue, and the node's operands with it. The node reads each element
/// about `reads` times. `narrowed` gives an operand of the work as the prologue would read it, if it can.
fn absorb(
    graph: &mut Graph,
    id: NodeId,
    reads: usize,
    narrowed: &dyn Fn(Value) -> Option<Value>,
) -> Option<(Prologue, Vec<Value>)> {
    let (input, weight) = (graph.operands(id)[0], graph.operands(id)[1]);
    let classify = |it: Value| match graph.prim(it.node) {
        Prim::Iota(_) => None,
        Prim::Map(_) if graph.is_whole(it) && !is_stored_anyway(graph, it.node, input) => Some(Part::Work),
        _ => narrowed(it).map(Part::Operand).or_else(|| it.reshape(input.shape()).map(Part::Stored)),
    };
    let work = Between::find_by(graph, input, &classify)?;
    let source = work.stored?;
    let (hidden, own) = work.activation(graph);
    let is_epilogue = graph.producer_of(source).is_some() || graph.map_behind(source).is_some();
    let is_alone = match graph.prim(source.node) {
        Prim::Input(input) => !input.is_weight,
        Prim::Write(_) => true,
        _ => is_epilogue && own.iter().any(|it| follows_a_reduction(graph, it.node, 0)),
    };
    let steps = hidden.terms.iter().filter(|&&it| it != Term::Product).count() * reads * input.numel();
    let pays = steps <= STEPS_EACH * input.numel() + STEPS_IN_ALL;
    // The kernel keeps its loads as they are, which takes elements of its own dtype in their own order.
    let is_alike = graph.dtype(source) == graph.dtype(input) && source.layout.strides[source.shape().len() - 1] == 1;

    let operands = [&[source, weight][..], &own].concat();
    // Scratch memory and the epilogue need bindings too.
    (is_alone && pays && is_alike && graph.spare_bindings(id, &operands) >= 3).then_some(())?;
    let number = u16::try_from(graph.mlps.len()).ok()?;
    graph.mlps.push([hidden].into());
    Some((Prologue { number, operands: own.len() as u8 }, operands))
}

/// Whether a value is a layer's result after a bias and an activation or the like, which that layer's kernel does.
fn is_plain_epilogue(graph: &Graph, value: Value, depth: u32) -> bool {
    let mut computed = graph.operands(value.node).iter().filter(|it| !matches!(graph.prim(it.node), Prim::Input(_) | Prim::Constant(_)));
    match (graph.prim(value.node), computed.next(), computed.next()) {
        _ if !graph.is_whole(value) => false,
        (Prim::Map(_), Some(&only), None) => depth < 4 && is_plain_epilogue(graph, only, depth + 1),
        (prim, ..) => prim.has_epilogue(),
    }
}

/// Whether other work than that which gives `input` needs an elementwise node. An activation may use its own input twice.
fn is_stored_anyway(graph: &Graph, id: NodeId, input: Value) -> bool {
    fn uses_below(graph: &Graph, top: NodeId, id: NodeId, depth: u32) -> u32 {
        let below = |it: &Value| match graph.prim(it.node) {
            _ if it.node == id => 1,
            Prim::Map(Map(_)) if depth < 3 && graph.uses(it.node) == 1 => uses_below(graph, it.node, id, depth + 1),
            _ => 0,
        };
        graph.operands(top).iter().map(below).sum()
    }
    graph.uses(id) > 1 && uses_below(graph, input.node, id, 0) < graph.uses(id)
}

fn follows_a_reduction(graph: &Graph, id: NodeId, depth: u32) -> bool {
    match graph.prim(id) {
        Prim::Reduce(_) | Prim::Matmul(_) | Prim::Conv(_) | Prim::PooledMlp(_) => true,
        Prim::Map(_) if depth < 6 => graph.operands(id).iter().any(|it| follows_a_reduction(graph, it.node, depth + 1)),
        _ => false,
    }
}
