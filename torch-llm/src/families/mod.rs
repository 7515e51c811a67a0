//! What sets each family of models apart. All of them run the transformer in `network`.
//!
//! A new family is a file here and an entry in [`ALL`].

mod llama;
mod qwen2;
mod qwen3;

use torch::RotaryPairs;

use crate::source::Parts;

const ALL: [&Family; 3] = [&llama::FAMILY, &qwen2::FAMILY, &qwen3::FAMILY];

#[derive(Debug)]
pub(crate) struct Family {
    /// Its `model_type` in `config.json`, and its `general.architecture` in a GGUF file.
    name: &'static str,
    /// Whether each head of the queries and keys has an RMS norm before it is turned.
    pub(crate) has_qk_norms: bool,
    pub(crate) directory: InDirectory,
    pub(crate) gguf: InGguf,
}

/// How transformers reads a family's directory.
#[derive(Debug)]
pub(crate) struct InDirectory {
    /// The context, where `config.json` gives none.
    pub(crate) default_context: usize,
    pub(crate) qkv_biases: Bias,
    pub(crate) o_bias: Bias,
    pub(crate) ffn_biases: Bias,
    /// Whether a `sliding_window` counts only with `use_sliding_window`.
    pub(crate) has_window_switch: bool,
    /// The class of tokenizer to use, given the one that the settings name.
    pub(crate) tokenizer_class: fn(Option<&str>) -> Option<&str>,
}

/// Whether a projection has a bias.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Bias {
    Never,
    Always,
    /// As `attention_bias` or `mlp_bias` says.
    BySetting,
}

/// How llama.cpp reads a family's GGUF file.
#[derive(Debug)]
pub(crate) struct InGguf {
    pub(crate) pairs: RotaryPairs,
    pub(crate) parts: Parts,
}

impl Family {
    pub(crate) fn named(name: &str) -> Result<&'static Self, String> {
        ALL.into_iter().find(|family| family.name == name).ok_or_else(|| {
            let [others @ .., last] = ALL.map(|family| family.name);
            format!(
                "its architecture is {name:?}, and only {} and {last} are supported",
                others.join(", ")
            )
        })
    }
}
