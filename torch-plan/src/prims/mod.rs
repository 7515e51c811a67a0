//! The primitives, a file for each. Every op is composed of these.
//!
//! A primitive is a struct of its arguments that implements `Primitive`. To add one, write its file
//! and name it twice here.

mod attention;
mod check;
mod conv;
mod custom;
mod dequantize;
mod draw;
mod fft;
mod gather;
mod image;
mod join;
mod linalg;
mod map;
mod matmul;
mod memory;
mod mlp;
mod numbers;
mod prologue;
mod recurrent;
mod reduce;
mod scan;
mod sort;
mod standardise;
mod training;
mod where_rows;
mod write;

use std::fmt::Debug;
use std::hash::Hash;
use std::ops::RangeInclusive;

use torch_shaders::{Expr, Level};

pub use self::check::{Alarm, Reason};
pub use self::conv::{Interleave, Method};
pub use self::image::{Pooling, Sampling};
pub use self::join::PadMode;
pub use self::linalg::{OnFailure, Problem};
pub(crate) use self::matmul::HeadNorm;
pub(crate) use self::memory::Tenure;
pub(crate) use self::mlp::{Hidden, Term};
pub use self::numbers::Supply;
pub use self::prologue::Prologue;
pub use self::recurrent::Cell;
pub(crate) use self::training::{RowProgram, RowSum, RowValue, Source};
pub use self::write::Writing;
use crate::error::Result;
use crate::ir::{Class, Describer, Layout, NodeId, Trace};
use crate::lower::{self, Builder, Context, Step};

/// A kind of node. `Self` holds its arguments as an op records them.
pub(crate) trait Primitive: Copy {
    /// The arguments that can change fusion. They are part of the plan cache's key.
    type Structure: Copy + Debug + Eq + Hash;
    /// The arguments that can change the kernel, or the words that are passed to it.
    type Sizes: Copy + Debug + Eq;

    /// Splits the primitive's arguments into structure, sizes and run-time values, and says how it uses each operand.
    /// This runs in every call of a scope, and the rest only when a plan is made.
    fn describe(&self, node: &mut Describer) -> (Self::Structure, Self::Sizes);

    fn class(structure: Self::Structure) -> Class;

    /// Whether the primitive's kernel can raise a fault, which takes one more binding.
    fn raises(_structure: Self::Structure) -> bool {
        false
    }

    /// What such a fault says.
    fn alarm(_node: Instance<Self>) -> Option<Alarm> {
        None
    }

    /// The node's arithmetic: two for each multiply-add, and one for each element of any other op.
    fn flops(_node: Instance<Self>) -> u64 {
        0
    }

    /// The elements that the node's kernel computes.
    fn count(node: Instance<Self>) -> u32 {
        node.numel()
    }

    /// The addresses that the node may touch through the view at `position`.
    fn reach(&self, _position: usize, view: &Layout) -> Option<RangeInclusive<i64>> {
        view.addresses()
    }

    /// The dispatches of a group whose anchor is this node.
    fn lower(_node: Instance<Self>, cx: Context) -> Result<Step> {
        lower::pointwise(cx)
    }

    /// Adds the node to the program of its group. By default, its value is what the kernel's body has computed.
    fn emit(node: Instance<Self>, builder: &mut Builder, level: Level) {
        builder.compute(node.id, Expr::Product, level);
    }
}

/// A node of a trace, with the types of its primitive.
#[derive(Clone, Copy)]
pub(crate) struct Instance<'a, P: Primitive> {
    trace: &'a Trace,
    id: NodeId,
    structure: P::Structure,
    sizes: P::Sizes,
}

impl<P: Primitive> Instance<'_, P> {
    fn numel(&self) -> u32 {
        self.trace.geometry.extent(self.id).numel
    }

    fn dtype(&self) -> torch_shaders::DType {
        self.trace.node(self.id).dtype
    }

    fn operand(&self, position: usize) -> NodeId {
        self.trace.node(self.id).operand(position)
    }
}

/// Declares an enum for each of a primitive's three forms, and passes calls on to its own code.
macro_rules! primitives {
    ($($module:ident::$name:ident,)*) => {
        $(pub use self::$module::$name;)*

        /// Any primitive, with its arguments.
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub enum Prim { $($name($name),)* }

        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        pub(crate) enum Op { $($name(<$name as Primitive>::Structure),)* }

        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub(crate) enum Sizes { $($name(<$name as Primitive>::Sizes),)* }

        /// A primitive without its arguments.
        #[derive(Clone, Copy)]
        pub(crate) enum Kind { $($name,)* }

        $(impl From<$name> for Prim {
            #[inline]
            fn from(prim: $name) -> Self {
                Self::$name(prim)
            }
        })*

        impl Prim {
            pub const NAMES: &[&str] = &[$(stringify!($name),)*];

            #[inline]
            pub(crate) fn kind(&self) -> Kind {
                match self { $(Self::$name(_) => Kind::$name,)* }
            }

            #[inline]
            pub(crate) fn describe(&self, node: &mut Describer) -> (Op, Sizes) {
                match self {
                    $(Self::$name(prim) => {
                        let (structure, sizes) = prim.describe(node);
                        (Op::$name(structure), Sizes::$name(sizes))
                    })*
                }
            }

            pub(crate) fn reach(&self, position: usize, view: &Layout) -> Option<RangeInclusive<i64>> {
                match self { $(Self::$name(prim) => prim.reach(position, view),)* }
            }
        }

        impl Op {
            #[inline]
            pub(crate) fn class(self) -> Class {
                match self { $(Self::$name(structure) => $name::class(structure),)* }
            }

            pub(crate) fn raises(self) -> bool {
                match self { $(Self::$name(structure) => $name::raises(structure),)* }
            }

            pub(crate) fn name(self) -> &'static str {
                match self { $(Self::$name(_) => stringify!($name),)* }
            }
        }

        primitives!(@forward [$($name)*] alarm() -> Option<Alarm>);
        primitives!(@forward [$($name)*] flops() -> u64);
        primitives!(@forward [$($name)*] count() -> u32);
        primitives!(@forward [$($name)*] lower(cx: Context) -> Result<Step>);
        primitives!(@forward [$($name)*] emit(builder: &mut Builder, level: Level) -> ());
    };
    (@forward $names:tt $method:ident($($argument:ident: $type:ty),*) -> $result:ty) => {
        impl Trace {
            pub(crate) fn $method(&self, id: NodeId, $($argument: $type),*) -> $result {
                primitives!(@each $names self id $method ($($argument),*))
            }
        }
    };
    (@each [$($name:ident)*] $trace:ident $id:ident $method:ident $arguments:tt) => {
        match ($trace.node($id).op, $trace.geometry.extent($id).sizes) {
            $((Op::$name(structure), Sizes::$name(sizes)) => {
                let node = Instance::<$name> { trace: $trace, id: $id, structure, sizes };
                primitives!(@call $name $method node $arguments)
            })*
            _ => unreachable!("a node's structure and sizes come from one primitive"),
        }
    };
    (@call $name:ident $method:ident $node:ident ($($argument:ident),*)) => {
        $name::$method($node, $($argument),*)
    };
}

primitives! {
    attention::Attention,
    attention::AttentionGradient,
    check::Check,
    conv::Conv,
    custom::Custom,
    dequantize::Dequantize,
    draw::Draw,
    fft::Fft,
    gather::Gather,
    image::Pool,
    image::Resize,
    join::Cat,
    join::Pad,
    join::Stack,
    linalg::Linalg,
    map::Map,
    matmul::Matmul,
    memory::Claim,
    memory::Empty,
    memory::Input,
    memory::ResultOf,
    mlp::FusedMlp,
    mlp::PooledMlp,
    numbers::Constant,
    numbers::Iota,
    recurrent::Recurrent,
    reduce::Reduce,
    scan::Scan,
    sort::Sort,
    standardise::Standardise,
    training::FusedTraining,
    where_rows::WhereRows,
    write::Write,
}

/// A set of primitives.
#[derive(Clone, Copy, Default)]
pub(crate) struct Kinds(u64);

impl Kinds {
    pub(crate) const fn of(kinds: &[Kind]) -> Self {
        match kinds {
            [first, rest @ ..] => Self::of(rest).with(*first),
            [] => Self(0),
        }
    }

    pub(crate) const fn with(self, kind: Kind) -> Self {
        Self(self.0 | 1 << kind as u8)
    }

    pub(crate) fn meets(self, other: Self) -> bool {
        self.0 & other.0 != 0
    }
}

impl Prim {
    /// Whether kernels compute the node where it is used, so that it never has memory.
    #[inline]
    pub fn is_virtual(&self) -> bool {
        matches!(self, Self::Constant(_) | Self::Iota(_))
    }

    /// Whether the node's kernel can go on to do elementwise work on its results.
    pub(crate) fn has_epilogue(&self) -> bool {
        use Prim::{
            Attention, AttentionGradient, Conv, Fft, FusedMlp, Linalg, Matmul, Pool, PooledMlp,
            Recurrent, Resize, Scan,
        };
        matches!(
            self,
            Attention(_) | AttentionGradient(_) | Conv(_) | Fft(_) | FusedMlp(_) | Matmul(_)
        ) || matches!(self, Linalg(_) | Pool(_) | PooledMlp(_) | Recurrent(_) | Resize(_) | Scan(_))
    }
}
