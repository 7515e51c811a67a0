//! Values that are built of smaller ones. Rules read through `Cat` and `Pad`, and selection writes out the rest.

use torch_shaders::{Destination, Level};

use super::{Instance, Primitive};
use crate::ir::{Class, Describer};
use crate::lower::Builder;
use crate::{Shape, shapes};

/// Joins its operands end to end. None of them is empty.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Cat {
    pub axis: u8,
}

impl Cat {
    pub(crate) fn shape(parts: impl Iterator<Item = Shape>, axis: usize) -> Shape {
        shapes::cat(parts, axis).expect("the parts fit each other")
    }
}

impl Primitive for Cat {
    type Structure = ();
    type Sizes = Self;

    fn describe(&self, node: &mut Describer) -> ((), Self) {
        node.rest_shaped();
        ((), *self)
    }

    fn class((): ()) -> Class {
        Class::Opaque
    }
}

/// Operands: what is padded, which is not empty, and the constant if the padding is zeros or a number.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Pad {
    pub mode: PadMode,
    /// The last axis that is padded.
    pub last: u8,
    /// The positions that are added before and after the axis `last`, and then the same for each earlier axis.
    pub counts: [[u32; 2]; Self::MAX_AXES],
}

impl Pad {
    pub const MAX_AXES: usize = 4;

    /// Each axis that grows, from the last, with the positions before and after it.
    pub fn sides(self) -> impl Iterator<Item = (usize, [usize; 2])> {
        let sides = (0..=usize::from(self.last)).rev().zip(self.counts);
        sides
            .filter(|&(_, counts)| counts != [0; 2])
            .map(|(axis, counts)| (axis, counts.map(|it| it as usize)))
    }
}

/// What lies past an edge.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PadMode {
    Zeros,
    Number,
    /// The edge itself.
    Replicate,
    /// What lies inside the edge, mirrored.
    Reflect,
    /// What lies inside the other edge.
    Circular,
}

impl Primitive for Pad {
    type Structure = ();
    type Sizes = Self;

    fn describe(&self, node: &mut Describer) -> ((), Self) {
        node.rest_shaped();
        ((), *self)
    }

    fn class((): ()) -> Class {
        Class::Opaque
    }
}

/// A `Cat` of parts that have one shape, as one kernel. Operands: a region of an `Empty` for each part, and then the
/// parts. The result is the whole `Empty`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Stack;

impl Stack {
    pub(crate) const MAX_PARTS: usize = 8;
}

impl Primitive for Stack {
    type Structure = ();
    /// The elements of a part.
    type Sizes = u32;

    fn describe(&self, node: &mut Describer) -> ((), u32) {
        node.rest_pointwise();
        ((), node.layout(0).shape.numel() as u32)
    }

    fn class((): ()) -> Class {
        Class::Write
    }

    fn count(node: Instance<Self>) -> u32 {
        node.sizes
    }

    fn emit(node: Instance<Self>, builder: &mut Builder, level: Level) {
        let parts = node.trace.node(node.id).operands.len() / 2;
        for part in 0..parts {
            let to = Destination::Own(builder.access(node.id, part, level));
            let value = builder.operand(node.id, parts + part, level);
            builder.store_to(node.id, to, value, level);
        }
    }
}
