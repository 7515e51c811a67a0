//! A weight matrix in the form that `--dtype` asks for.

use std::str::FromStr;

use torch::prelude::*;
use torch::weights::Weight;
use torch::{Quantization, Quantized};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Precision {
    Float(DType),
    Quantized(Quantization),
}

impl Precision {
    /// That of activations, the cache, and every parameter that is no matrix.
    pub(crate) fn dtype(self) -> DType {
        match self {
            Self::Float(dtype) => dtype,
            Self::Quantized(_) => DType::F32,
        }
    }

    /// A matrix of the shape `[outputs, inputs]` in this precision.
    pub(crate) fn matrix(self, floats: &Tensor) -> Weight {
        match self {
            Self::Float(dtype) => Weight::Float(floats.to_dtype(dtype)),
            Self::Quantized(codes) => Weight::Blocks(Quantized::new(floats, codes)),
        }
    }

    /// The token table is also the last layer, where four bits would lose too much.
    pub(crate) fn for_tokens(self) -> Self {
        match self {
            Self::Float(_) => self,
            Self::Quantized(_) => Self::Quantized(Quantization::Int8),
        }
    }
}

impl FromStr for Precision {
    type Err = &'static str;

    fn from_str(name: &str) -> Result<Self, Self::Err> {
        match name {
            "f32" => Ok(Self::Float(DType::F32)),
            "f16" => Ok(Self::Float(DType::F16)),
            "int8" => Ok(Self::Quantized(Quantization::Int8)),
            "int4" => Ok(Self::Quantized(Quantization::Int4)),
            _ => Err("it is one of f32, f16, int8 and int4"),
        }
    }
}
