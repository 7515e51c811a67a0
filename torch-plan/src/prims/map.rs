//! Elementwise functions.

use torch_shaders::{Expr, Level, MapOp};

use super::{Instance, Primitive};
use crate::ir::{Class, Describer};
use crate::lower::Builder;

/// A function of operands that have one shape.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Map(pub MapOp);

impl Primitive for Map {
    type Structure = MapOp;
    type Sizes = ();

    #[inline]
    fn describe(&self, node: &mut Describer) -> (MapOp, ()) {
        node.rest_pointwise();
        (self.0, ())
    }

    fn class(_: MapOp) -> Class {
        Class::Pointwise { indexes: false }
    }

    fn flops(node: Instance<Self>) -> u64 {
        node.numel().into()
    }

    fn emit(node: Instance<Self>, builder: &mut Builder, level: Level) {
        let positions = 0..node.trace.node(node.id).operands.len();
        let operands = positions.map(|at| builder.operand(node.id, at, level)).collect();
        builder.compute(node.id, Expr::Apply(node.structure, operands), level);
    }
}
