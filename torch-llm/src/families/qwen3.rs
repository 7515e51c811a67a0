//! Qwen3: a Llama with a norm on each head of its queries and keys.

use torch::RotaryPairs;

use super::{Bias, Family, InDirectory, InGguf};
use crate::source::{Need, Parts};

pub(super) const FAMILY: Family = Family {
    name: "qwen3",
    has_qk_norms: true,
    directory: InDirectory {
        default_context: 32768,
        qkv_biases: Bias::BySetting,
        o_bias: Bias::BySetting,
        ffn_biases: Bias::Never,
        has_window_switch: true,
        tokenizer_class: |named| named.or(Some("Qwen2Tokenizer")),
    },
    gguf: InGguf {
        pairs: RotaryPairs::Halves,
        parts: Parts {
            qkv_biases: Need::Optional,
            o_bias: Need::Never,
            ffn_biases: Need::Never,
            output: Need::Optional,
            output_bias: Need::Never,
            divisors: Need::Never,
        },
    },
};
