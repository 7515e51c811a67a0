//! Operands in an op's options, such as attention's mask.

use crate::tensor::operand::{Arg, Scalar};
use crate::tensor::{Operand, Param, Temp, Tensor};

/// An operand, kept until the op is called.
#[derive(Clone, Debug)]
pub(super) enum Kept<'a> {
    InScope(Temp<'a>),
    Owned(Tensor),
    Learnt(Param),
    Number(Scalar),
}

impl<'a> Kept<'a> {
    pub(super) fn new(operand: impl Operand<'a>) -> Self {
        match operand.arg() {
            Arg::Temp(temp) => Self::InScope(Temp::new(temp.handle)),
            Arg::Tensor(tensor) => Self::Owned(tensor.clone()),
            Arg::Param(param) => Self::Learnt(param.clone()),
            Arg::Number(number) => Self::Number(number),
        }
    }

    pub(super) fn arg(&self) -> Arg<'_> {
        match self {
            Self::InScope(temp) => Arg::Temp(*temp),
            Self::Owned(tensor) => Arg::Tensor(tensor),
            Self::Learnt(param) => Arg::Param(param),
            Self::Number(number) => Arg::Number(*number),
        }
    }

    /// The operand, if it is a whole number that is not negative.
    pub(super) fn as_count(&self) -> Option<usize> {
        match *self {
            Self::Number(Scalar::Int(count @ 0..)) => Some(count.try_into().unwrap_or(usize::MAX)),
            _ => None,
        }
    }
}
