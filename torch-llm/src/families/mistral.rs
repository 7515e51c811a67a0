//! Mistral: a Llama whose layers may have a sliding window. Its GGUF files are a Llama's, with no window.

use serde_json::json;

use super::{Bias, Family, InDirectory, InGguf, llama};
use crate::source::{Config, Settings};

pub(super) const FAMILY: Family = Family {
    block: llama::BLOCK,
    directory: DIRECTORY,
    gguf: InGguf { architecture: None, ..llama::GGUF },
};

pub(super) const DIRECTORY: InDirectory = InDirectory {
    model_type: "mistral",
    defaults: || {
        json!({
            "max_position_embeddings": 131_072, "num_key_value_heads": 8, "sliding_window": 4096,
        })
    },
    read,
    qkv_biases: Bias::Never,
    o_bias: Bias::Never,
    ffn_biases: Bias::Never,
    // Transformers takes `tokenizer.json` as it is, whatever class the settings name.
    tokenizer_class: |_| None,
    ..llama::DIRECTORY
};

pub(super) fn read(own: &mut Settings, config: &mut Config) -> Result<(), String> {
    let window = own.take("sliding_window")?;
    config.read_windows(own, window, |_| true)
}
