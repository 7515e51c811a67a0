//! Gemma 3's text models: norms before and after each part of a layer, a GELU gate, and five layers with a window for
//! each that sees the whole context. The two kinds turn at different speeds.

use serde_json::{Map, Value, json};
use torch::RotaryPairs;

use super::{Bias, Block, Family, InDirectory, InGguf, llama};
use crate::source::{Config, Parts, Rotary, Scale, Settings};

/// One layer in this many has no window.
const PERIOD: usize = 6;
const SLIDING_BASE: f64 = 1e4;

pub(super) const FAMILY: Family = Family {
    block: Block {
        has_qk_norms: true,
        has_post_norms: true,
        scales_embeddings: true,
        activation: |gate| gate.gelu_tanh(),
        ..llama::BLOCK
    },
    directory: InDirectory {
        model_type: "gemma3_text",
        defaults: || {
            json!({
                "max_position_embeddings": 131_072, "num_key_value_heads": 4, "rope_theta": 1e6,
                "sliding_window": 4096, "tie_word_embeddings": true,
            })
        },
        read,
        activations: &["gelu_pytorch_tanh"],
        ffn_biases: Bias::Never,
        renamed: &[
            ("post_attention_norm", "post_attention_layernorm"),
            ("ffn_norm", "pre_feedforward_layernorm"),
            ("post_ffw_norm", "post_feedforward_layernorm"),
        ],
        norm_shift: 1.0,
        tokenizer_class: |named| named.or(Some("GemmaTokenizer")),
        ..llama::DIRECTORY
    },
    gguf: InGguf {
        architecture: Some("gemma3"),
        read: read_gguf,
        pairs: RotaryPairs::Halves,
        parts: Parts::USUAL,
        ..llama::GGUF
    },
};

fn read(own: &mut Settings, config: &mut Config) -> Result<(), String> {
    own.only("use_bidirectional_attention", false)?;
    config.scale = Scale::Stated(own.positive("query_pre_attn_scalar", Some(256.0))?);

    // Transformers 5 saves a table for each kind of layer. That of full attention is then read as any family's.
    let mut kinds = own.table("rope_parameters")?.unwrap_or_else(|| own.empty());
    own.set("rope_parameters", kinds.take::<Map<_, _>>("full_attention")?.map(Value::Object));
    let mut sliding = kinds.table("sliding_attention")?.unwrap_or_else(|| own.empty());
    let base = own.positive("rope_local_base_freq", Some(SLIDING_BASE))?;
    config.sliding_rotary = Some(Rotary::plain(sliding.positive("rope_theta", Some(base))?));
    sliding.only("rope_type", "default")?;
    sliding.finish().and(kinds.finish())?;

    let period = own.take("sliding_window_pattern")?.unwrap_or(PERIOD);
    let window = own.take("sliding_window")?;
    config.read_windows(own, window, |layer| !(layer + 1).is_multiple_of(period))
}

fn read_gguf(own: &mut Settings, config: &mut Config) -> Result<(), String> {
    /// A file does not say that the model of 27B has another scale, so llama.cpp goes by its layers.
    const LAYERS_OF_27B: usize = 62;
    if config.layers == LAYERS_OF_27B {
        config.scale = Scale::WidthPerHead;
    }
    let base = own.positive("gemma3.rope.freq_base_swa", Some(SLIDING_BASE))?;
    config.sliding_rotary = Some(Rotary::plain(base));
    let period = own.take("gemma3.attention.sliding_window_pattern")?.unwrap_or(PERIOD);
    let window = own.take("gemma3.attention.sliding_window")?.and_then(std::num::NonZero::new);
    config.set_windows(window, |layer| !(layer + 1).is_multiple_of(period));
    Ok(())
}
