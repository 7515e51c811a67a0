//! The primitives that kernels work out where they are used.

use super::Primitive;
use crate::ir::{Class, Describer};

/// A number, which is a run-time value.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Constant {
    pub bits: u32,
    pub supply: Supply,
}

/// Where a capture's replay gets a constant from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Supply {
    /// The constant's own bits.
    Fixed,
    /// A new random key. The constant's bits say which word of which key.
    Seed,
    /// A number on the host. The constant's bits say which.
    Setting,
}

impl Constant {
    pub const ZERO: Self = Self::of(0);

    #[inline]
    pub const fn of(bits: u32) -> Self {
        Self { bits, supply: Supply::Fixed }
    }
}

impl Primitive for Constant {
    type Structure = ();
    type Sizes = ();

    fn describe(&self, node: &mut Describer) -> ((), ()) {
        node.values(&[self.bits]);
        ((), ())
    }

    fn class((): ()) -> Class {
        Class::Virtual
    }
}

/// `0, 1, 2, …`
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Iota;

impl Primitive for Iota {
    type Structure = ();
    type Sizes = ();

    fn describe(&self, _: &mut Describer) -> ((), ()) {
        ((), ())
    }

    fn class((): ()) -> Class {
        Class::Virtual
    }
}
