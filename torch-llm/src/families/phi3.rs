//! Phi-3, Phi-3.5 and Phi-4: a Mistral with joined matrices and LongRoPE, which may turn only a part of each head.

use serde_json::json;
use torch::RotaryPairs;

use super::{Block, Family, InDirectory, InGguf, llama, mistral};
use crate::source::{Config, Need, Parts, Settings};

pub(super) const FAMILY: Family = Family {
    block: Block { has_joined_matrices: true, may_turn_partly: true, ..llama::BLOCK },
    directory: InDirectory {
        model_type: "phi3",
        defaults: || {
            json!({
                "max_position_embeddings": 4096, "original_max_position_embeddings": 4096, "rms_norm_eps": 1e-5,
            })
        },
        read,
        renamed: &[("attn_qkv", "self_attn.qkv_proj"), ("ffn_up", "mlp.gate_up_proj")],
        ..mistral::DIRECTORY
    },
    // llama.cpp leaves out the window that a file states, since older converters wrote a wrong one.
    gguf: InGguf {
        architecture: Some("phi3"),
        pairs: RotaryPairs::Halves,
        parts: Parts { long_rope: Need::Optional, ..Parts::USUAL },
        ..llama::GGUF
    },
};

fn read(own: &mut Settings, config: &mut Config) -> Result<(), String> {
    own.only("full_attn_mod", 1)?;
    own.only("interpolate_factor", 1)?;
    own.only("lm_head_bias", false)?;
    mistral::read(own, config)
}
