//! Kernels hold halves as `f32` anyway, so whatever reads a widened copy of halves reads the halves.
//!
//! ```text
//! gather(widen(image), at)      becomes      gather(image, at), which gives F32
//! narrow(widen(x)) · w          becomes      x · w
//! ```

use torch_shaders::{DType, MapOp};

use crate::graph::{Graph, Value};
use crate::ir::NodeId;
use crate::prims::{Gather, Map, Matmul, Prim};

pub(super) fn apply(graph: &mut Graph) {
    if !graph.has(|node| node.dtype == DType::F32 && matches!(node.prim, Prim::Map(Map(MapOp::Cast)))) {
        return;
    }
    graph.visit(|graph, id| {
        // The operand of such a node has to be memory of its own.
        if !matches!(graph.prim(id), Prim::Claim(_) | Prim::Custom(_) | Prim::Sort(_) | Prim::ResultOf(_)) {
            for position in 0..graph.operands(id).len() {
                let narrow = graph.operands(id)[position];
                if let Some(value) = before_round_trip(graph, narrow).and_then(|it| graph.through(narrow, it)) {
                    graph.set_operand(id, position, value);
                }
            }
        }
        let is_pointwise = match graph.prim(id) {
            Prim::Map(_) | Prim::Reduce(_) | Prim::Standardise(_) | Prim::Cat(_) => true,
            Prim::Matmul(Matmul { blocks: None, .. }) | Prim::Conv(_) => false,
            Prim::Gather(_) | Prim::Pool(_) | Prim::PooledMlp(_) | Prim::Resize(_) | Prim::Fft(_) => false,
            _ => return,
        };
        // A round trip from halves to `F32` and back is left whole, so that its readers can skip both casts.
        let is_cast = graph.prim(id) == Map(MapOp::Cast).into();
        if is_cast && graph.node(id).dtype == DType::F16 && graph.is_whole(graph.operands(id)[0]) {
            return;
        }
        for position in 0..graph.operands(id).len() {
            let wide = graph.operands(id)[position];
            if graph.prim(wide.node) != Map(MapOp::Cast).into() || graph.dtype(wide) != DType::F32 {
                continue;
            }
            let halves = graph.operands(wide.node)[0];
            if let (Prim::Gather(gather), 0, DType::F16) = (graph.prim(id), position, graph.dtype(halves))
                && !graph.is_whole(halves)
            {
                gather_through(graph, id, gather, halves);
                continue;
            }
            // A copy with a single pointwise reader is never stored, since fusion keeps it in a register.
            let is_fused = is_pointwise && graph.is_whole(wide) && graph.uses(wide.node) == 1;
            // Reading through two views pins the outer view's offset. An offset of 0 is likely to stay as it is.
            let can_be_read = graph.is_whole(halves) || (is_pointwise && wide.layout.offset == 0);
            if graph.dtype(halves) == DType::F16
                && !is_fused
                && can_be_read
                && let Some(value) = graph.through(wide, halves)
            {
                graph.set_operand(id, position, value);
            }
        }
    });
}

/// Has a gather pick from a strided view of halves, in place of their widened copy, if strides can express that.
fn gather_through(graph: &mut Graph, id: NodeId, gather: Gather, halves: Value) -> Option<()> {
    let (table, dim) = (graph.operands(id)[0], usize::from(gather.dim));
    (table.layout.strides[dim] == 0 && table.layout.offset == 0).then_some(())?;
    let seen = graph.through(table.view(|it| it.restore(dim, gather.axis)), halves)?;
    let (layout, axis) = seen.layout.indexed(dim, table.shape());
    graph.set_prim(id, Gather { axis, ..gather });
    graph.set_operand(id, 0, seen.view(|_| layout));
    Some(())
}

/// If a value views halves that were widened and then narrowed again, the whole of the original halves.
fn before_round_trip(graph: &Graph, narrow: Value) -> Option<Value> {
    let source = |value: Value, dtype: DType| {
        let is_cast = graph.prim(value.node) == Map(MapOp::Cast).into() && graph.dtype(value) == dtype;
        is_cast.then(|| graph.operands(value.node)[0]).filter(|&it| graph.is_whole(it))
    };
    source(source(narrow, DType::F16)?, DType::F32).filter(|&halves| graph.dtype(halves) == DType::F16)
}
