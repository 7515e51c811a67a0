//! Multi-head attention.

use super::{Forward, LayerName, Linear, Mode, Module, affine, pieces, uniform};
use crate::{Attention, Param, Temp, Tensor, profile_span};

/// PyTorch's `MultiheadAttention` with `batch_first`: its inputs are `[…, positions, width]`.
///
/// A mask is as [`Attention::mask`] takes it, so `true` means that a query may look.
#[derive(Clone, Debug, Module)]
#[module(crate = crate)]
pub struct MultiheadAttention {
    /// `[3 * width, width]`: the projections of queries, keys and values.
    pub in_proj_weight: Param,
    /// `[3 * width]`.
    pub in_proj_bias: Param,
    /// Mixes the heads' results.
    pub out_proj: Linear,
    /// The probability that each attention weight is dropped in training. It starts at 0.
    pub dropout: f64,
    heads: usize,
    mode: Mode,
    name: LayerName,
}

impl MultiheadAttention {
    /// # Panics
    /// If `heads` does not divide `width`.
    #[track_caller]
    pub fn new(width: usize, heads: usize) -> Self {
        assert!(
            heads > 0 && width.is_multiple_of(heads),
            "a width of {width} cannot be split into {heads} heads"
        );
        let mut out_proj = Linear::new(width, width);
        out_proj.bias = Some(Param::new(Tensor::zeros([width])));
        Self {
            in_proj_weight: uniform([3 * width, width], (1.5 / width.max(1) as f64).sqrt()),
            in_proj_bias: Param::new(Tensor::zeros([3 * width])),
            out_proj,
            dropout: 0.0,
            heads,
            mode: Mode::default(),
            name: LayerName::new("MultiheadAttention"),
        }
    }

    /// Each position of `x` attends to the others.
    #[track_caller]
    pub fn self_attention<'s>(&self, x: Temp<'s>, options: Attention<'s>) -> Temp<'s> {
        profile_span!("{}", self.name);
        let stacked = affine(x, &self.in_proj_weight, Some(&self.in_proj_bias));
        self.mix(pieces(stacked, -1), options)
    }

    /// Each position of `query` attends to those of `key` and `value`.
    #[track_caller]
    pub fn attend<'s>(
        &self,
        query: Temp<'s>,
        key: Temp<'s>,
        value: Temp<'s>,
        options: Attention<'s>,
    ) -> Temp<'s> {
        profile_span!("{}", self.name);
        let [weights, biases] = [&self.in_proj_weight, &self.in_proj_bias]
            .map(|stacked| pieces::<3>(query.scope().lift(stacked), 0));
        let mut parts = [query, key, value];
        for (at, part) in parts.iter_mut().enumerate() {
            *part = affine(*part, weights[at], Some(biases[at]));
        }
        self.mix(parts, options)
    }

    #[track_caller]
    fn mix<'s>(&self, mut parts: [Temp<'s>; 3], options: Attention<'s>) -> Temp<'s> {
        for part in &mut parts {
            *part = part.unflatten(-1, [self.heads, part.size(-1) / self.heads]).transpose(-3, -2);
        }
        let options = if self.dropout > 0.0 && self.mode.is_training() {
            options.dropout(self.dropout)
        } else {
            options
        };
        let mixed = parts[0].scaled_dot_product_attention(parts[1], parts[2], options);
        self.out_proj.forward(mixed.transpose(-3, -2).flatten(-2, -1))
    }
}

impl Forward for MultiheadAttention {
    /// Self-attention with no mask.
    fn forward<'s>(&self, x: Temp<'s>) -> Temp<'s> {
        self.self_attention(x, Attention::default())
    }
}
