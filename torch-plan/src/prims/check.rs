//! Raising a fault: something that only a kernel can see, such as an index out of range.

use torch_shaders::{DType, Expr, Level, MapOp};

use super::{Instance, Primitive};
use crate::ir::{Class, Describer};
use crate::lower::Builder;

/// Operands: the values to pass on, a truth value that is set where they are wrong, and what to report there. All have
/// one shape.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Check(pub Reason);

/// What is wrong with the value that a fault reports.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reason {
    /// The value is no position in a dimension of this size.
    Index(u32),
    Other(&'static str),
}

/// What a node can raise.
#[derive(Clone, Copy, Debug)]
pub struct Alarm {
    pub reason: Reason,
    /// The dtype of the value that the fault reports.
    pub dtype: DType,
}

impl<P: Primitive> Instance<'_, P> {
    /// An alarm that reports the node's last operand.
    pub(super) fn alarm_on_last_operand(&self, reason: Reason) -> Option<Alarm> {
        let reported = self.trace.node(self.id).sources().last()?;
        Some(Alarm { reason, dtype: self.trace.node(reported).dtype })
    }
}

impl Primitive for Check {
    type Structure = ();
    type Sizes = Reason;

    fn describe(&self, node: &mut Describer) -> ((), Reason) {
        node.rest_pointwise();
        ((), self.0)
    }

    fn class((): ()) -> Class {
        Class::Pointwise { indexes: false }
    }

    fn raises((): ()) -> bool {
        true
    }

    fn alarm(node: Instance<Self>) -> Option<Alarm> {
        node.alarm_on_last_operand(node.sizes)
    }

    fn emit(node: Instance<Self>, builder: &mut Builder, level: Level) {
        let [value, is_wrong, reported] = [0, 1, 2].map(|at| builder.operand(node.id, at, level));
        builder.raise(node.id, is_wrong, reported, level);
        builder.compute(node.id, Expr::Apply(MapOp::Cast, vec![value]), level);
    }
}
