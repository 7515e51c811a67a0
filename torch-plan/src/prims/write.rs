//! Writing into part of a tensor.

use std::ops::RangeInclusive;

use torch_shaders::{Destination, Level};

use super::{Alarm, Gather, Instance, Primitive, Reason};
use crate::ir::{Axis, Class, Describer, Layout, Link};
use crate::lower::Builder;

/// Operands: a region of an `Empty` or a `Claim`, what to put there, and for a scatter the indices. The result is the
/// whole tensor.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Write {
    pub writing: Writing,
    /// For a scatter, the axis that its indices pick from.
    pub picks: Gather,
}

/// How a write places its values.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Writing {
    Region,
    Scatter,
    ScatterAdd,
}

impl Write {
    pub const REGION: Self = Self {
        writing: Writing::Region,
        picks: Gather { dim: 0, axis: Axis { size: 0, stride: 0 }, is_checked: false },
    };
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Written {
    count: u32,
    axis: Axis,
}

impl Primitive for Write {
    /// The kind of write, and whether its indices are checked.
    type Structure = (Writing, bool);
    type Sizes = Written;

    fn describe(&self, node: &mut Describer) -> (Self::Structure, Written) {
        if self.writing == Writing::Region {
            node.pointwise();
            node.pointwise_or(|values| if values.is_range() { Link::Range } else { Link::Strided });
        } else {
            node.in_memory(&[node.layout(0).merged()]);
            node.rest_pointwise();
        }
        (
            (self.writing, self.picks.is_checked),
            Written { count: node.layout(0).shape.numel() as u32, axis: self.picks.axis },
        )
    }

    fn class(_: Self::Structure) -> Class {
        Class::Write
    }

    fn raises((_, is_checked): Self::Structure) -> bool {
        is_checked
    }

    fn alarm(node: Instance<Self>) -> Option<Alarm> {
        node.alarm_on_last_operand(Reason::Index(node.sizes.axis.size))
    }

    fn count(node: Instance<Self>) -> u32 {
        node.sizes.count
    }

    fn reach(&self, position: usize, view: &Layout) -> Option<RangeInclusive<i64>> {
        match self.writing {
            Writing::Region => view.addresses(),
            Writing::Scatter | Writing::ScatterAdd => self.picks.reach(position, view),
        }
    }

    fn emit(node: Instance<Self>, builder: &mut Builder, level: Level) {
        let (id, Written { count, axis }) = (node.id, node.sizes);
        // Part of a product goes straight into another tensor, such as a cache.
        if node.trace.node(id).operands[1].link == Link::Range
            && let Some(value) = builder.member(node.operand(1), level)
        {
            let (access, args) = (builder.addresses(id, 0, 0), builder.offset_arg(id, 1));
            builder.push_args(&[count]);
            return builder.store_to(id, Destination::Range { access, args }, value, level);
        }
        let to = match node.structure.0 {
            Writing::Region => Destination::Own(builder.access(id, 0, level)),
            Writing::Scatter => Destination::Scatter(builder.indexed(id, axis, level)),
            Writing::ScatterAdd => Destination::ScatterAdd(builder.indexed(id, axis, level)),
        };
        let value = builder.operand(id, 1, level);
        builder.store_to(id, to, value, level);
    }
}
