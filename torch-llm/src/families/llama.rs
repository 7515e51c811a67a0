//! Llama, and the models that have its architecture, such as SmolLM. The other families say how they differ from it.

use serde_json::json;
use torch::RotaryPairs;

use super::{Bias, Block, Family, InDirectory, InGguf};
use crate::source::{Config, Need, Parts, Settings};

pub(super) const FAMILY: Family = Family { block: BLOCK, directory: DIRECTORY, gguf: GGUF };

pub(super) const BLOCK: Block = Block {
    has_qk_norms: false,
    has_post_norms: false,
    has_joined_matrices: false,
    may_turn_partly: false,
    scales_embeddings: false,
    activation: |gate| gate.silu(),
};

pub(super) const DIRECTORY: InDirectory = InDirectory {
    model_type: "llama",
    defaults: || json!({}),
    read: refuse_window,
    activations: &["silu", "swish"],
    qkv_biases: Bias::BySetting,
    o_bias: Bias::BySetting,
    ffn_biases: Bias::BySetting,
    renamed: &[],
    norm_shift: 0.0,
    tokenizer_class: |named| named,
};

pub(super) const GGUF: InGguf = InGguf {
    architecture: Some("llama"),
    read: |_, _| Ok(()),
    // The converter puts a Llama's pairs side by side.
    pairs: RotaryPairs::Interleaved,
    parts: Parts {
        o_bias: Need::Optional,
        ffn_biases: Need::Optional,
        divisors: Need::Optional,
        ..Parts::USUAL
    },
    renamed: &[],
};

/// In transformers, a Llama with a window has it in its cache but not in its mask, so no result is the right one.
fn refuse_window(own: &mut Settings, config: &mut Config) -> Result<(), String> {
    own.ignore("use_sliding_window max_window_layers");
    match own.take::<usize>("sliding_window")? {
        Some(window) if window < config.context => Err(own.unsupported("sliding_window", window)),
        _ => config.read_windows(own, None, |_| false),
    }
}
