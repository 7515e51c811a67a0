//! LFM2 and LFM2.5: a Qwen3 in which most layers have a short gated convolution in place of attention.

use serde_json::json;
use torch::RotaryPairs;

use super::{Bias, Block, Family, InDirectory, InGguf, llama};
use crate::source::{Config, Mixer, Parts, Settings, Size};

pub(super) const FAMILY: Family = Family {
    block: Block { has_qk_norms: true, ..llama::BLOCK },
    directory: InDirectory {
        model_type: "lfm2",
        defaults: || {
            json!({
                "max_position_embeddings": 128_000, "num_key_value_heads": 8, "rope_theta": 1e6,
                "norm_eps": 1e-5, "tie_word_embeddings": true,
            })
        },
        read,
        qkv_biases: Bias::Never,
        o_bias: Bias::Never,
        ffn_biases: Bias::Never,
        renamed: &[
            ("output_norm", "embedding_norm"),
            ("attn_norm", "operator_norm"),
            ("attn_q_norm", "self_attn.q_layernorm"),
            ("attn_k_norm", "self_attn.k_layernorm"),
            ("attn_output", "self_attn.out_proj"),
            ("shortconv.in_proj", "conv.in_proj"),
            ("shortconv.conv", "conv.conv"),
            ("shortconv.out_proj", "conv.out_proj"),
            ("ffn_norm", "ffn_norm"),
            ("ffn_gate", "feed_forward.w1"),
            ("ffn_up", "feed_forward.w3"),
            ("ffn_down", "feed_forward.w2"),
        ],
        ..llama::DIRECTORY
    },
    gguf: InGguf {
        architecture: Some("lfm2"),
        read: |own, config| {
            let window = own.take("lfm2.attention.sliding_window")?;
            config.set_windows(window.and_then(std::num::NonZero::new), |_| true);
            config.read_size(own, Size::Taps, "lfm2.shortconv.l_cache")
        },
        pairs: RotaryPairs::Halves,
        parts: Parts::USUAL,
        renamed: &[("output_norm", "token_embd_norm")],
    },
};

fn read(own: &mut Settings, config: &mut Config) -> Result<(), String> {
    own.rename("norm_eps", "rms_norm_eps");
    own.rename("tie_embedding", "tie_word_embeddings");
    own.only("conv_bias", false)?;
    own.only("block_use_swiglu", true)?;
    own.only("use_pos_enc", true)?;
    // The feed-forward network's width is that of its weights. The rest repeat other keys, or are for training.
    own.ignore("intermediate_size block_* conv_dim* conv_use_xavier_init num_heads");
    own.ignore("ffn_te_autocast ffn_use_quantized_params sequence_parallel_norm_across_tp");
    config.read_size(own, Size::Taps, "conv_L_cache")?;

    let attending: Option<Vec<usize>> = own.take("full_attn_idxs")?;
    let kinds = own.for_each_layer::<String>("layer_types", config.layers)?;
    for (layer, mixer) in config.mixers.iter_mut().enumerate() {
        match kinds.as_ref().map(|all| all[layer].as_str()) {
            Some("full_attention") => {}
            None if attending.as_ref().is_none_or(|all| all.contains(&layer)) => {}
            Some("conv") | None => *mixer = Mixer::Convolution,
            Some(other) => return Err(own.unsupported("layer_types", json!([other]))),
        }
    }
    Ok(())
}
