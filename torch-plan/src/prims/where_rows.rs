//! A choice between two values that is made for whole rows.

use torch_shaders::{Expr, Level, MapOp};

use super::{Instance, Primitive};
use crate::ir::{Class, Describer};
use crate::lower::Builder;

/// Operands of one shape: a mask that is the same all along each row, the values for where it is set, and those for
/// elsewhere. It is a `Where` that invites the rule `live_rows`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct WhereRows;

impl Primitive for WhereRows {
    type Structure = ();
    type Sizes = ();

    fn describe(&self, node: &mut Describer) -> ((), ()) {
        node.rest_pointwise();
        ((), ())
    }

    fn class((): ()) -> Class {
        Class::Pointwise { indexes: false }
    }

    fn flops(node: Instance<Self>) -> u64 {
        node.numel().into()
    }

    fn emit(node: Instance<Self>, builder: &mut Builder, level: Level) {
        let operands = (0..3).map(|at| builder.operand(node.id, at, level)).collect();
        builder.compute(node.id, Expr::Apply(MapOp::Where, operands), level);
    }
}
