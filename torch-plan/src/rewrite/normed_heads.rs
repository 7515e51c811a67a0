//! An RMS norm of each head between a projection and a rotary embedding, as in Qwen3 and Gemma 3, takes no dispatch for
//! one token, and one for many.
//!
//! For one token, each workgroup of the product takes whole heads, and norms them before its epilogue. Otherwise the
//! rotation finds each element's partner again from the norm's input, since a norm's kernel does not have it at hand:
//!
//! ```text
//! partner(x / rms(x) * w)      becomes      partner(x) / rms(x) * partner(w)
//! ```

use torch_shaders::{DType, MapOp};

use crate::graph::{Graph, Value};
use crate::ir::{NodeId, ReduceShape};
use crate::prims::{HeadNorm, Matmul, Prim, Standardise};
use crate::select::inverse_rms;

/// The most ops between a norm and its reader. Each is done twice.
const MAX_OPS: usize = 4;

pub(super) fn apply(graph: &mut Graph) {
    graph.replace_where(|prim| matches!(prim, Prim::Standardise(_)), in_product);
    if !graph.all_operands().iter().any(is_reversed) {
        return;
    }
    graph.visit(|graph, id| {
        let count = if let Prim::Map(_) = graph.prim(id) { graph.operands(id).len() } else { 0 };
        for position in 0..count {
            let operand = graph.operands(id)[position];
            let again = is_reversed(&operand).then(|| graph.attempt(|graph| from_input(graph, operand, MAX_OPS)));
            if let Some(again) = again.flatten() {
                graph.set_operand(id, position, again);
            }
        }
    });
}

fn rms_norm(graph: &Graph, id: NodeId) -> Option<(Standardise, Value)> {
    let Prim::Standardise(norm @ Standardise { centred: false, .. }) = graph.prim(id) else { return None };
    Some((norm, graph.operands(id)[0]))
}

fn in_product(graph: &mut Graph, id: NodeId) -> Option<Value> {
    let (Standardise { shape: ReduceShape { cols, .. }, eps, .. }, x) = rms_norm(graph, id)?;
    let Prim::Matmul(matmul @ Matmul { blocks: Some(_), head_norm: None, .. }) = graph.prim(x.node) else { return None };
    let (operands, shape) = (graph.operands_of(x.node), graph.node(x.node).shape);
    let ([left, right], head) = ([operands[0], operands[1]], u16::try_from(cols).ok()?);
    let is_plain = graph.is_whole(x) && graph.uses(x.node) == 1 && graph.dtype(x) == DType::F32;
    let is_one_row = graph.is_whole(left) && graph.dtype(left) == DType::F32 && left.numel() == right.shape()[0];
    (is_plain && is_one_row && matmul.can_norm_heads(&right.layout, head, graph.target)).then_some(())?;
    graph.pin(id, 0);
    Some(graph.push(Matmul { head_norm: Some(HeadNorm { head, eps }), ..matmul }, DType::F32, shape, &operands))
}

fn is_reversed(value: &Value) -> bool {
    value.layout.strides.iter().any(|stride| stride.cast_signed() < 0)
}

/// The elements of `value`, which reorders the rows of elementwise work on a norm, computed from the norm's input.
fn from_input(graph: &mut Graph, value: Value, ops_left: usize) -> Option<Value> {
    if let Some((norm, x)) = rms_norm(graph, value.node) {
        (x.shape().last() == Some(&(norm.shape.cols as usize))).then_some(())?;
        let factors = inverse_rms(graph, value.node, x).expand(x.shape());
        let (seen, factor) = (graph.through(value, x)?, graph.through(value, factors)?);
        let keeps_rows = (factor.layout.offset, factor.layout.merged()) == (0, factors.layout.merged());
        let is_one_kernel = norm.shape.parts(graph.target.profile) == 1;
        return (keeps_rows && is_one_kernel).then(|| graph.map_to(MapOp::Mul, DType::F32, &[seen, factor]));
    }
    let Prim::Map(map) = graph.prim(value.node) else { return None };
    let mut operands = graph.operands_of(value.node);
    let is_normed = |it: &Value| comes_from_norm(graph, *it, ops_left);
    let normed = operands.iter().position(is_normed)?;
    for (position, operand) in operands.iter_mut().enumerate() {
        let seen = graph.through(value, *operand)?;
        *operand = if position == normed { from_input(graph, seen, ops_left - 1)? } else { seen };
    }
    Some(graph.map_to(map.0, graph.dtype(value), &operands))
}

/// Whether `value` is all of a norm's result, or of fewer than `ops` elementwise steps on that.
fn comes_from_norm(graph: &Graph, value: Value, ops: usize) -> bool {
    let is_step = || graph.operands(value.node).iter().any(|&it| comes_from_norm(graph, it, ops - 1));
    ops > 0
        && graph.is_whole(value)
        && (rms_norm(graph, value.node).is_some() || (graph.map_behind(value).is_some() && is_step()))
}
