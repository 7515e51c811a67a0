//! Llama, and the models that have its architecture, such as SmolLM.

use torch::RotaryPairs;

use super::{Bias, Family, InDirectory, InGguf};
use crate::source::{Need, Parts};

pub(super) const FAMILY: Family = Family {
    name: "llama",
    has_qk_norms: false,
    directory: InDirectory {
        default_context: 2048,
        qkv_biases: Bias::BySetting,
        o_bias: Bias::BySetting,
        ffn_biases: Bias::BySetting,
        has_window_switch: false,
        tokenizer_class: |named| named,
    },
    gguf: InGguf {
        // The converter puts a Llama's pairs side by side.
        pairs: RotaryPairs::Interleaved,
        parts: Parts {
            qkv_biases: Need::Optional,
            o_bias: Need::Optional,
            ffn_biases: Need::Optional,
            output: Need::Optional,
            output_bias: Need::Never,
            divisors: Need::Optional,
        },
    },
};
