//! Elementwise work that a convolution or a product does on its first operand, as it reads that.

use super::mlp::Rounding;
use crate::ir::{Describer, NodeId};
use crate::lower::Builder;

/// The work's own operands are the node's last. Each is a number, or has an element for each *line* of the first operand:
/// for each plane of some images, or each column of some matrices.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Prologue {
    /// The position of its terms among the trace's layers.
    pub(crate) number: u16,
    pub(crate) operands: u8,
}

impl Prologue {
    /// How many of a node's operands are its own, and not those of its prologue.
    pub(crate) fn others(prologue: Option<Self>, operands: usize) -> usize {
        operands - prologue.map_or(0, |it| it.operands.into())
    }

    /// Describes the operands that are left.
    pub(super) fn describe(self, node: &mut Describer) {
        node.rest_in_memory(|layout| layout.merged());
    }

    /// The WGSL of `activation_0`, a function of an element and its line.
    pub(super) fn wgsl(self, id: NodeId, builder: &mut Builder) -> String {
        let trace = builder.cx.trace;
        let first = Self::others(Some(self), trace.node(id).operands.len());
        trace.geometry.mlps[usize::from(self.number)][0].wgsl(
            0,
            (id, first),
            Rounding::Within,
            builder,
        )
    }
}
