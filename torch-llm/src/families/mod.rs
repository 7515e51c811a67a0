//! What sets each family of models apart. All of them run the layers in `network`.
//!
//! A new family is a file here, which says how it differs from Llama, and an entry in [`ALL`].

mod gemma3;
mod lfm2;
mod llama;
mod mistral;
mod phi3;
mod qwen2;
mod qwen3;
mod smollm3;

use serde_json::Value;
use torch::{RotaryPairs, Temp};

use crate::source::{Config, Parts, Settings};

const ALL: [&Family; 8] = [
    &gemma3::FAMILY,
    &lfm2::FAMILY,
    &llama::FAMILY,
    &mistral::FAMILY,
    &phi3::FAMILY,
    &qwen2::FAMILY,
    &qwen3::FAMILY,
    &smollm3::FAMILY,
];

/// Reads the settings that only some families have, before the common ones. Every layer starts as full attention.
type Read = fn(&mut Settings, &mut Config) -> Result<(), String>;
/// The parts whose tensors have other names than a Llama's, each with that name. Parts go by GGUF's usual names.
pub(crate) type Renamed = &'static [(&'static str, &'static str)];

#[derive(Debug)]
pub(crate) struct Family {
    pub(crate) block: Block,
    pub(crate) directory: InDirectory,
    pub(crate) gguf: InGguf,
}

/// What a family's layers are made of.
#[derive(Debug)]
pub(crate) struct Block {
    /// Whether each head of the queries and keys has an RMS norm before it is turned.
    pub(crate) has_qk_norms: bool,
    /// Whether what attention and the feed-forward network add to the sum has an RMS norm too.
    pub(crate) has_post_norms: bool,
    /// Whether files have one matrix for the queries, keys and values, and one for the gate and the up projection.
    pub(crate) has_joined_matrices: bool,
    /// Whether the settings may leave the end of each head unturned.
    pub(crate) may_turn_partly: bool,
    /// Whether embeddings are multiplied by the root of their width.
    pub(crate) scales_embeddings: bool,
    /// The gate's activation.
    pub(crate) activation: for<'s> fn(Temp<'s>) -> Temp<'s>,
}

/// How transformers reads a family's directory.
#[derive(Debug)]
pub(crate) struct InDirectory {
    model_type: &'static str,
    /// The settings that hold where `config.json` lacks them, and that are not a Llama's.
    pub(crate) defaults: fn() -> Value,
    pub(crate) read: Read,
    /// What the settings may call [`Block::activation`].
    pub(crate) activations: &'static [&'static str],
    pub(crate) qkv_biases: Bias,
    pub(crate) o_bias: Bias,
    pub(crate) ffn_biases: Bias,
    pub(crate) renamed: Renamed,
    /// What is added to the weights of each norm. A GGUF file has them with this added.
    pub(crate) norm_shift: f32,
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
    /// Its `general.architecture`, unless its files are another family's.
    architecture: Option<&'static str>,
    pub(crate) read: Read,
    pub(crate) pairs: RotaryPairs,
    pub(crate) parts: Parts,
    pub(crate) renamed: Renamed,
}

impl Family {
    /// The family with this `model_type` in `config.json`.
    pub(crate) fn named(model_type: &str) -> Result<&'static Self, String> {
        Self::find(model_type, |family| Some(family.directory.model_type))
    }

    pub(crate) fn of_gguf(architecture: &str) -> Result<&'static Self, String> {
        Self::find(architecture, |family| family.gguf.architecture)
    }

    fn find(name: &str, own: fn(&Self) -> Option<&str>) -> Result<&'static Self, String> {
        ALL.into_iter().find(|family| own(family) == Some(name)).ok_or_else(|| {
            let all: Vec<_> = ALL.into_iter().filter_map(own).collect();
            format!(
                "its architecture is {name:?}, and only these are supported: {}",
                all.join(", ")
            )
        })
    }
}
