//! Reading by index.

use std::ops::RangeInclusive;

use torch_shaders::{Expr, Level};

use super::{Alarm, Instance, Primitive, Reason};
use crate::ir::{Axis, Class, Describer, Layout};
use crate::lower::Builder;

/// Operands: a table as [`Layout::indexed`] gives it, and indices of the same shape.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Gather {
    /// The position of the picked axis in the table.
    pub dim: u8,
    pub axis: Axis,
    /// Whether an index out of range is a fault. Either way, it reads as 0 and writes nothing.
    pub is_checked: bool,
}

impl Primitive for Gather {
    /// Whether the indices are checked.
    type Structure = bool;
    type Sizes = Axis;

    fn describe(&self, node: &mut Describer) -> (bool, Axis) {
        node.in_memory(&[node.layout(0).merged()]);
        node.pointwise();
        (self.is_checked, self.axis)
    }

    fn class(_: bool) -> Class {
        Class::Pointwise { indexes: true }
    }

    fn raises(is_checked: bool) -> bool {
        is_checked
    }

    fn alarm(node: Instance<Self>) -> Option<Alarm> {
        node.alarm_on_last_operand(Reason::Index(node.sizes.size))
    }

    fn reach(&self, position: usize, view: &Layout) -> Option<RangeInclusive<i64>> {
        if position == 0 { view.restore(self.dim.into(), self.axis) } else { *view }.addresses()
    }

    fn emit(node: Instance<Self>, builder: &mut Builder, level: Level) {
        let table = builder.bind_node(node.operand(0));
        let element = Expr::Gather(table, builder.indexed(node.id, node.sizes, level));
        builder.compute(node.id, element, level);
    }
}
