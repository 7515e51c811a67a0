//! Qwen2 and Qwen2.5: a Llama with biases on its queries, keys and values, whose later layers may have a window.

use serde_json::json;
use torch::RotaryPairs;

use super::{Bias, Family, InDirectory, InGguf, llama};
use crate::source::{Config, Need, Parts, Settings};

pub(super) const FAMILY: Family = Family {
    block: llama::BLOCK,
    directory: DIRECTORY,
    gguf: InGguf {
        architecture: Some("qwen2"),
        pairs: RotaryPairs::Halves,
        parts: Parts { output_bias: Need::Optional, ..Parts::USUAL },
        ..llama::GGUF
    },
};

pub(super) const DIRECTORY: InDirectory = InDirectory {
    model_type: "qwen2",
    defaults: || json!({ "max_position_embeddings": 32768, "sliding_window": 4096 }),
    read,
    qkv_biases: Bias::Always,
    o_bias: Bias::Never,
    ffn_biases: Bias::Never,
    tokenizer_class: |_| Some("Qwen2Tokenizer"),
    ..llama::DIRECTORY
};

fn read(own: &mut Settings, config: &mut Config) -> Result<(), String> {
    let is_used = own.take("use_sliding_window")? == Some(true);
    let window = own.take("sliding_window")?.filter(|_| is_used);
    let first = own.take("max_window_layers")?.unwrap_or(28);
    config.read_windows(own, window, |layer| layer >= first)
}
