//! What `linear` and `embedding` take as a weight: floats, or a quantised matrix.

use torch_shaders::DType;

pub(crate) use self::sealed::{AsWeight, WeightArg};
use super::Quantized;
use crate::autocast::Floats;
use crate::shape::Shape;
use crate::tensor::operand::Arg;
use crate::tensor::{Operand, Scope, Tensor};

/// A weight for [`linear`](crate::Temp::linear) or [`embedding`](crate::Temp::embedding): any [`Operand`], a
/// [`Quantized`], or the `weights::Weight` that loading gives.
#[diagnostic::on_unimplemented(
    message = "`{Self}` is not a weight",
    label = "expected a `Temp`, `Tensor`, `Param`, `Quantized` or `Weight`, or a reference to one"
)]
pub trait WeightOperand<'s>: AsWeight<'s> {}

mod sealed {
    use super::{Arg, Quantized, Tensor};

    #[derive(Clone, Copy)]
    pub enum WeightArg<'a> {
        Plain(Arg<'a>),
        /// The floats of a [`Weight`](super::Weight), whose dtype the caller need not know.
        Loaded(&'a Tensor),
        Quantized(&'a Quantized),
    }

    pub trait AsWeight<'s> {
        fn weight_arg(&self) -> WeightArg<'_>;
    }
}

/// A weight that is floats or quantised, as its file or a setting decides.
///
/// [`linear`](crate::Temp::linear) and [`embedding`](crate::Temp::embedding) take either kind, so one model serves
/// for both. With floats, `linear` first converts its input to their dtype. `embedding` always gives `F32`.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum Weight {
    /// Floats.
    Float(Tensor),
    /// A quantised matrix.
    Blocks(Quantized),
}

impl Weight {
    /// Its shape.
    pub fn shape(&self) -> Shape {
        match self {
            Self::Float(tensor) => tensor.shape(),
            Self::Blocks(quantized) => quantized.shape(),
        }
    }
}

#[diagnostic::do_not_recommend]
impl<'s, T: Operand<'s>> WeightOperand<'s> for T {}
impl<'s, T: Operand<'s>> AsWeight<'s> for T {
    fn weight_arg(&self) -> WeightArg<'_> {
        WeightArg::Plain(self.arg())
    }
}

macro_rules! weights {
    ($($($type:ty),+ => |$own:ident| $arg:expr;)*) => {$($(
        impl WeightOperand<'_> for $type {}
        impl AsWeight<'_> for $type {
            fn weight_arg(&self) -> WeightArg<'_> {
                let $own = self;
                $arg
            }
        }
    )+)*};
}

weights! {
    Quantized, &Quantized => |quantized| WeightArg::Quantized(quantized);
    Weight, &Weight => |weight| match weight {
        Weight::Float(tensor) => WeightArg::Loaded(tensor),
        Weight::Blocks(quantized) => WeightArg::Quantized(quantized),
    };
}

#[doc(hidden)]
impl WeightOperand<'_> for WeightArg<'_> {}
impl AsWeight<'_> for WeightArg<'_> {
    fn weight_arg(&self) -> WeightArg<'_> {
        *self
    }
}

impl<'a> WeightArg<'a> {
    /// The weight as `autocast` passes it on: floats are converted, and a quantised matrix stays as it is.
    #[track_caller]
    pub(crate) fn floats_as(self, scope: Scope<'a>, dtype: DType) -> Self {
        let floats = match self {
            Self::Plain(floats) => floats,
            Self::Loaded(floats) => Arg::Tensor(floats),
            Self::Quantized(_) => return self,
        };
        Self::Plain(scope.innermost(&[floats]).bring(floats).floats_as(dtype).into())
    }
}
