//! What a model's settings say of its transformer, whichever kind of file they are from.

use std::f64::consts::TAU;

use torch::RotaryPairs;

use crate::families::Family;

const MAX_LAYERS: usize = 1024;

/// The sizes of a transformer. Its widths and its vocabulary are those of its weights.
#[derive(Clone, Debug)]
pub(crate) struct Config {
    pub(crate) family: &'static Family,
    pub(crate) layers: usize,
    pub(crate) heads: usize,
    pub(crate) kv_heads: usize,
    pub(crate) eps: f64,
    /// The longest context that it was trained for.
    pub(crate) context: usize,
    pub(crate) rotary: Rotary,
    pub(crate) parts: Parts,
    /// The sizes that the weights must turn out to have, each with the key that states it.
    pub(crate) stated: Vec<(Size, String, usize)>,
}

#[derive(Clone, Copy, Debug)]
pub(crate) enum Size {
    Vocabulary,
    Width,
    FeedForward,
    Head,
}

/// The tensors that only some models have.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Parts {
    /// The biases of the queries, keys and values.
    pub(crate) qkv_biases: Need,
    /// The bias of attention's last product.
    pub(crate) o_bias: Need,
    pub(crate) ffn_biases: Need,
    /// A matrix for the scores, apart from the table of tokens.
    pub(crate) output: Need,
    pub(crate) output_bias: Need,
    /// What the rotary frequencies are divided by.
    pub(crate) divisors: Need,
}

/// Whether a file may have a tensor.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Need {
    Never,
    Optional,
    Required,
}

#[derive(Clone, Debug)]
pub(crate) struct Rotary {
    pub(super) base: f64,
    pub(super) scaling: Scaling,
    pub(crate) pairs: RotaryPairs,
    /// What queries and keys are multiplied by as they turn.
    pub(crate) magnitude: f64,
}

#[derive(Clone, Copy, Debug)]
pub(super) enum Scaling {
    /// Every frequency is divided by this.
    Linear(f64),
    /// Only those that turn fewer than `turns[1]` times in the first `context` positions, and fully under `turns[0]`.
    Llama3 { factor: f64, turns: [f64; 2], context: f64 },
}

impl Rotary {
    /// The angle that each pair of a head turns by from one position to the next.
    pub(crate) fn frequencies(&self, head: usize) -> Vec<f64> {
        let frequency = |pair: usize| {
            let plain = self.base.powf(-2.0 * pair as f64 / head as f64);
            match self.scaling {
                Scaling::Linear(factor) => plain / factor,
                Scaling::Llama3 { factor, turns: [few, many], context } => {
                    let kept = ((context * plain / TAU - few) / (many - few)).clamp(0.0, 1.0);
                    plain * (kept + (1.0 - kept) / factor)
                }
            }
        };
        (0..head / 2).map(frequency).collect()
    }
}

impl Config {
    pub(super) fn checked(self) -> Result<Self, String> {
        let Self { layers, heads, kv_heads, eps, .. } = self;
        if !(1..=MAX_LAYERS).contains(&layers) {
            return Err(format!("{layers} layers are outside the limit of 1 to {MAX_LAYERS}"));
        }
        if heads == 0 || kv_heads == 0 || heads % kv_heads != 0 {
            return Err(format!(
                "its {heads} heads cannot share {kv_heads} heads of keys and values"
            ));
        }
        if eps < 0.0 {
            return Err(format!("the epsilon of its norms is {eps}, which is below 0"));
        }
        Ok(self)
    }
}

pub(super) fn unsupported_scaling(kind: &str) -> String {
    format!("its rotary embedding is scaled by {kind:?}, and only linear and llama3 are supported")
}
