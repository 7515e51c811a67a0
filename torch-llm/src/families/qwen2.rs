//! Qwen2 and Qwen2.5: a Llama with biases on its queries, keys and values.

use torch::RotaryPairs;

use super::{Bias, Family, InDirectory, InGguf};
use crate::source::{Need, Parts};

pub(super) const FAMILY: Family = Family {
    name: "qwen2",
    has_qk_norms: false,
    directory: InDirectory {
        default_context: 32768,
        qkv_biases: Bias::Always,
        o_bias: Bias::Never,
        ffn_biases: Bias::Never,
        has_window_switch: true,
        tokenizer_class: |_| Some("Qwen2Tokenizer"),
    },
    gguf: InGguf {
        pairs: RotaryPairs::Halves,
        parts: Parts {
            qkv_biases: Need::Optional,
            o_bias: Need::Never,
            ffn_biases: Need::Never,
            output: Need::Optional,
            output_bias: Need::Optional,
            divisors: Need::Never,
        },
    },
};
