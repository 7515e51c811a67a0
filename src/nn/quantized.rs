//! Layers whose matrix is in blocks. It does not learn, but gradients pass through it.

use super::{Forward, LayerName, Module, biased};
use crate::{Param, Quantized, Temp, profile_span};

/// [`Linear`](super::Linear) with a quantised weight.
///
/// ```
/// use torch::{Quantization, Quantized, nn};
///
/// let trained = nn::Linear::new(64, 8);
/// let small = nn::QuantizedLinear::new(Quantized::new(&trained.weight.tensor(), Quantization::Int4), trained.bias);
/// ```
#[derive(Clone, Debug, Module)]
#[module(crate = crate)]
pub struct QuantizedLinear {
    /// `[outputs, inputs]`.
    pub weight: Quantized,
    /// `[outputs]`.
    pub bias: Option<Param>,
    name: LayerName,
}

impl QuantizedLinear {
    /// A layer with this weight and bias.
    pub fn new(weight: Quantized, bias: Option<Param>) -> Self {
        Self { weight, bias, name: LayerName::new("QuantizedLinear") }
    }
}

impl Forward for QuantizedLinear {
    fn forward<'s>(&self, x: Temp<'s>) -> Temp<'s> {
        profile_span!("{}", self.name);
        let y = x.linear(&self.weight);
        match &self.bias {
            Some(bias) => biased(y, x.scope().lift(bias)),
            None => y,
        }
    }
}

/// [`Embedding`](super::Embedding) with a quantised table. It gives `F32`.
#[derive(Clone, Debug, Module)]
#[module(crate = crate)]
pub struct QuantizedEmbedding {
    /// `[count, width]`.
    pub weight: Quantized,
    name: LayerName,
}

impl QuantizedEmbedding {
    /// A layer with this table.
    pub fn new(weight: Quantized) -> Self {
        Self { weight, name: LayerName::new("QuantizedEmbedding") }
    }
}

impl Forward for QuantizedEmbedding {
    fn forward<'s>(&self, indices: Temp<'s>) -> Temp<'s> {
        profile_span!("{}", self.name);
        indices.embedding(&self.weight)
    }
}
