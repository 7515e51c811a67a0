//! The primitives that stand for memory.

use torch_shaders::{Level, Texels};

use super::{Instance, Primitive};
use crate::ir::{Class, Describer};
use crate::lower::Builder;

/// Memory that exists already.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Input {
    /// Whether the input is a parameter, or an op takes it as its weight.
    pub is_weight: bool,
    /// Set if the input is a texture.
    pub texels: Option<Texels>,
}

impl Input {
    /// A buffer that may change from run to run.
    pub const PLAIN: Self = Self { is_weight: false, texels: None };
}

/// What a run may do with an input.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Tenure {
    Read,
    /// Read the input, and keep what is computed from weights alone.
    Weight,
    /// Overwrite the input.
    Donated,
    /// Read or write a texture.
    Texture(Texels),
}

impl Primitive for Input {
    type Structure = Tenure;
    type Sizes = ();

    fn describe(&self, _: &mut Describer) -> (Tenure, ()) {
        let plain = if self.is_weight { Tenure::Weight } else { Tenure::Read };
        (self.texels.map_or(plain, Tenure::Texture), ())
    }

    fn class(tenure: Tenure) -> Class {
        Class::Input { donated: tenure == Tenure::Donated }
    }
}

/// Memory with no contents yet, for one write.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Empty;

impl Primitive for Empty {
    type Structure = ();
    type Sizes = ();

    fn describe(&self, _: &mut Describer) -> ((), ()) {
        ((), ())
    }

    fn class((): ()) -> Class {
        Class::Empty
    }
}

/// The operand's memory, or failing that new memory, for one write.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Claim {
    /// Whether the old contents are needed.
    pub keep: bool,
}

impl Primitive for Claim {
    type Structure = bool;
    type Sizes = ();

    fn describe(&self, node: &mut Describer) -> (bool, ()) {
        node.whole();
        (self.keep, ())
    }

    fn class(keep: bool) -> Class {
        Class::Claim { keep }
    }

    fn flops(node: Instance<Self>) -> u64 {
        node.numel().into()
    }

    /// A claim is in a kernel only if it has to be a copy.
    fn emit(node: Instance<Self>, builder: &mut Builder, level: Level) {
        let old = builder.operand(node.id, 0, level);
        builder.define(node.id, old, level);
    }
}

/// A result of a node that has several. Operands: an [`Empty`] or a [`Claim`], and the node that writes it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ResultOf;

impl Primitive for ResultOf {
    type Structure = ();
    type Sizes = ();

    fn describe(&self, node: &mut Describer) -> ((), ()) {
        node.whole();
        node.whole();
        ((), ())
    }

    fn class((): ()) -> Class {
        Class::ResultOf
    }
}
