//! Layers that are one matrix.

use super::{Forward, LayerName, Module, affine, scaled_for};
use crate::{Param, Temp, Tensor, profile_span};

/// `x · weightᵀ + bias`.
#[derive(Clone, Debug, Module)]
#[module(crate = crate)]
pub struct Linear {
    /// `[outputs, inputs]`.
    pub weight: Param,
    /// `[outputs]`.
    pub bias: Option<Param>,
    name: LayerName,
}

impl Linear {
    /// A layer with a bias.
    #[track_caller]
    pub fn new(inputs: usize, outputs: usize) -> Self {
        Self {
            weight: scaled_for([outputs, inputs], inputs),
            bias: Some(scaled_for([outputs], inputs)),
            name: LayerName::new("Linear"),
        }
    }

    /// Drops the bias.
    #[must_use]
    pub fn no_bias(self) -> Self {
        Self { bias: None, ..self }
    }
}

impl Forward for Linear {
    fn forward<'s>(&self, x: Temp<'s>) -> Temp<'s> {
        profile_span!("{}", self.name);
        affine(x, &self.weight, self.bias.as_ref())
    }
}

/// A table with a row for each index.
#[derive(Clone, Debug, Module)]
#[module(crate = crate)]
pub struct Embedding {
    /// `[count, width]`.
    pub weight: Param,
    name: LayerName,
}

impl Embedding {
    /// A table of standard normal numbers.
    #[track_caller]
    pub fn new(count: usize, width: usize) -> Self {
        Self {
            weight: Param::new(Tensor::randn([count, width])),
            name: LayerName::new("Embedding"),
        }
    }
}

impl Forward for Embedding {
    fn forward<'s>(&self, indices: Temp<'s>) -> Temp<'s> {
        profile_span!("{}", self.name);
        indices.embedding(&self.weight)
    }
}
