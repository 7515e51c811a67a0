//! Kernels hold halves as `f32` anyway, so whatever reads a widened copy of halves reads the halves.
//!
//! ```text
//! gather(widen(image), at)      becomes      gather(image, at), which gives F32
//! ```

use torch_shaders::{DType, MapOp};

use crate::graph::Graph;
use crate::prims::{Map, Matmul, Prim};

pub(super) fn apply(graph: &mut Graph) {
    graph.visit(|graph, id| {
        let is_pointwise = match graph.prim(id) {
            Prim::Map(_) | Prim::Reduce(_) | Prim::Standardise(_) | Prim::Cat(_) => true,
            Prim::Matmul(Matmul { blocks: None, .. }) | Prim::Conv(_) => false,
            Prim::Gather(_) | Prim::Pool(_) | Prim::Resize(_) | Prim::Fft(_) => false,
            _ => return,
        };
        for position in 0..graph.operands(id).len() {
            let wide = graph.operands(id)[position];
            if graph.prim(wide.node) != Map(MapOp::Cast).into() || graph.dtype(wide) != DType::F32 {
                continue;
            }
            let halves = graph.operands(wide.node)[0];
            // Fusion keeps a copy with one such reader in a register.
            let is_fused = is_pointwise && graph.is_whole(wide) && graph.uses(wide.node) == 1;
            // A view of a view has a fixed offset. One of 0 is likely to stay.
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
