//! Qwen3: a Qwen2 with a norm on each head of its queries and keys, in place of their biases.

use torch::RotaryPairs;

use super::{Bias, Block, Family, InDirectory, InGguf, llama, qwen2};
use crate::source::Parts;

pub(super) const FAMILY: Family = Family {
    block: Block { has_qk_norms: true, ..llama::BLOCK },
    directory: InDirectory {
        model_type: "qwen3",
        qkv_biases: Bias::BySetting,
        o_bias: Bias::BySetting,
        tokenizer_class: |named| named.or(Some("Qwen2Tokenizer")),
        ..qwen2::DIRECTORY
    },
    gguf: InGguf {
        architecture: Some("qwen3"),
        pairs: RotaryPairs::Halves,
        parts: Parts::USUAL,
        ..llama::GGUF
    },
};
