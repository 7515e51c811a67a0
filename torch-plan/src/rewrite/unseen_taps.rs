//! A window drops the rows and columns that only ever lie in the padding, as those of a wide dilation on a small picture do.
//!
//! ```text
//! conv(x[32, 32], w[3, 3], dilation 36, padding 36)      becomes      conv(x, w[1..2, 1..2])
//! ```

use crate::graph::Graph;
use crate::prims::{Interleave, PadMode, Prim};

pub(super) fn apply(graph: &mut Graph) {
    graph.visit(|graph, id| {
        let (Prim::Conv(mut conv), &[images, whole]) = (graph.prim(id), graph.operands(id)) else { return };
        if (conv.border, conv.interleave, conv.growth[0]) != (PadMode::Zeros, Interleave::NONE, [0; 2]) {
            return;
        }
        let mut weight = whole;
        for axis in 0..2 {
            let [size, taps, results] = [images.shape(), whole.shape(), graph.node(id).shape].map(|it| it[2 + axis] as u32);
            let (before, after, dilation) = (conv.padding[axis], conv.end_padding[axis], conv.dilation[axis]);
            let travel = (results - 1) * conv.stride[axis];
            // The first tap of the last window, and the last tap of the first, come nearest to the image.
            let early = before.saturating_sub(travel).div_ceil(dilation).min(before / dilation);
            let late = ((taps - 1) * dilation + 1).saturating_sub(before + size).div_ceil(dilation).min(after / dilation);
            if early + late < taps {
                (conv.padding[axis], conv.end_padding[axis]) = (before - early * dilation, after - late * dilation);
                weight = weight.narrow(2 + axis, early as usize, (taps - early - late) as usize);
            }
        }
        if weight != whole {
            // A copy is made once, and can be read in whole quads.
            let weight = graph.copy(weight);
            graph.set_operand(id, 1, weight);
            graph.set_prim(id, conv);
        }
    });
}
