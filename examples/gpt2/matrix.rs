//! A weight matrix in the form that `--dtype` asks for.

use std::str::FromStr;

use torch::prelude::*;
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

/// `[outputs, inputs]`.
pub(crate) enum Matrix {
    Float(Tensor),
    Quantized(Quantized),
}

impl Matrix {
    pub(crate) fn new(weight: &Tensor, precision: Precision) -> Self {
        match precision {
            Precision::Float(dtype) => Self::Float(weight.to_dtype(dtype)),
            Precision::Quantized(codes) => Self::Quantized(Quantized::new(weight, codes)),
        }
    }

    pub(crate) fn apply<'s>(&self, x: Temp<'s>) -> Temp<'s> {
        match self {
            Self::Float(weight) => x.linear(weight),
            Self::Quantized(weight) => x.linear_quantized(weight),
        }
    }

    pub(crate) fn rows<'s>(&self, indices: Temp<'s>) -> Temp<'s> {
        match self {
            Self::Float(weight) => indices.embedding(weight),
            Self::Quantized(weight) => indices.embedding_quantized(weight),
        }
    }
}
