//! `config.json` and `generation_config.json`.

use std::path::Path;

use serde::Deserialize;
use serde_json::json;
use torch::RotaryPairs;

use super::settings;
use crate::families::{Bias, Family};
use crate::source::config::{Parts, Rotary, Scaling, unsupported_scaling};
use crate::source::settings::Settings;
use crate::source::{Config, Need, Size};

/// What holds for every reply, however it is drawn.
pub(super) struct Generation {
    pub(super) end_tokens: Vec<u32>,
    pub(super) suppressed: Vec<u32>,
}

/// Both files, and the class of tokenizer if `config.json` names one.
pub(super) fn read(directory: &Path) -> Result<(Config, Generation, Option<String>), String> {
    let mut own = settings(directory, "config.json")?.ok_or("the directory has no config.json")?;
    let (config, class) = (config(&mut own)?, own.take("tokenizer_class")?);
    // Older models have these among the others.
    let mut all = generation(&mut own)?;
    own.finish()?;
    if let Some(mut own) = settings(directory, "generation_config.json")? {
        let Generation { end_tokens, suppressed } = generation(&mut own)?;
        all.suppressed = suppressed;
        if !end_tokens.is_empty() {
            all.end_tokens = end_tokens;
        }
        own.finish()?;
    }
    Ok((config, all, class))
}

fn config(own: &mut Settings) -> Result<Config, String> {
    let family = Family::named(&own.need::<String>("model_type")?)?;
    if let Some(other) =
        own.take::<String>("hidden_act")?.filter(|it| it != "silu" && it != "swish")
    {
        return Err(own.unsupported("hidden_act", other));
    }
    own.only("is_causal", true)?;
    for key in [
        "is_encoder_decoder",
        "add_cross_attention",
        "rope_interleaved",
        "rope_traditional",
        "bias",
        "use_bias",
    ] {
        own.only(key, false)?;
    }
    own.only("pruned_heads", json!({}))?;
    if let Some(mut quantization) = own.table("quantization_config")? {
        let method = quantization.take::<String>("quant_method")?.unwrap_or("a method".to_owned());
        return Err(format!(
            "its quantization_config says that its weights are packed by {method}, which is not supported; \
             use the original, or a GGUF file"
        ));
    }

    let mut stated = Vec::new();
    for (size, key) in [
        (Size::Vocabulary, "vocab_size"),
        (Size::Width, "hidden_size"),
        (Size::FeedForward, "intermediate_size"),
        (Size::Head, "head_dim"),
    ] {
        stated.extend(own.take(key)?.map(|value| (size, key.to_owned(), value)));
    }
    let (layers, heads) = (own.need("num_hidden_layers")?, own.need("num_attention_heads")?);
    let context = own.take("max_position_embeddings")?.unwrap_or(family.directory.default_context);
    refuse_window(own, family, layers, context)?;
    let config = Config {
        family,
        layers,
        heads,
        kv_heads: own.take("num_key_value_heads")?.unwrap_or(heads),
        eps: own.take("rms_norm_eps")?.unwrap_or(1e-6),
        context,
        rotary: rotary(own, context)?,
        parts: parts(own, family)?,
        stated,
    };
    config.checked()
}

fn parts(own: &mut Settings, family: &Family) -> Result<Parts, String> {
    let mut flag = |key| own.take::<bool>(key).map(Option::unwrap_or_default);
    let (in_attention, in_feed) = (flag("attention_bias")?, flag("mlp_bias")?);
    let need = |bias, is_set| match (bias, is_set) {
        (Bias::Always, _) | (Bias::BySetting, true) => Need::Required,
        _ => Need::Never,
    };
    Ok(Parts {
        qkv_biases: need(family.directory.qkv_biases, in_attention),
        o_bias: need(family.directory.o_bias, in_attention),
        ffn_biases: need(family.directory.ffn_biases, in_feed),
        output: if flag("tie_word_embeddings")? { Need::Optional } else { Need::Required },
        output_bias: Need::Never,
        divisors: Need::Never,
    })
}

/// Refuses a sliding window, unless no layer has it or it spans the whole context.
fn refuse_window(
    own: &mut Settings,
    family: &Family,
    layers: usize,
    context: usize,
) -> Result<(), String> {
    let kinds: Vec<String> = own.take("layer_types")?.unwrap_or_default();
    if let Some(other) = kinds.iter().find(|&kind| kind != "full_attention") {
        return Err(own.unsupported("layer_types", json!([other])));
    }
    let window: Option<usize> = own.take("sliding_window")?;
    let (is_used, first) = (own.take("use_sliding_window")?, own.take("max_window_layers")?);
    let has_window = kinds.is_empty()
        && match family.directory.has_window_switch {
            false => window.is_some(),
            true => is_used == Some(true) && first.unwrap_or(28) < layers,
        };
    match window.unwrap_or(4096) {
        window if has_window && window < context => Err(format!(
            "it has a sliding_window of {window} tokens (use_sliding_window), which is not supported"
        )),
        _ => Ok(()),
    }
}

fn rotary(own: &mut Settings, context: usize) -> Result<Rotary, String> {
    let outer_base = own.positive("rope_theta", Some(1e4))?;
    let outer_context = own.take::<f64>("original_max_position_embeddings")?;
    own.only("partial_rotary_factor", 1)?;
    // Transformers 5 saves `rope_parameters`, and lets the older `rope_scaling` replace the whole of it.
    let (mut rope, replaced) = match (own.table("rope_scaling")?, own.table("rope_parameters")?) {
        (Some(older), newer) => (older, newer),
        (None, newer) => (newer.unwrap_or_else(|| Settings::new("config.json", [])), None),
    };
    let base = rope.positive("rope_theta", Some(outer_base))?;
    if let Some(mut replaced) = replaced
        && replaced.positive("rope_theta", Some(base))? != base
    {
        return Err(
            "its rope_scaling replaces its rope_parameters, and so loses their rope_theta; \
                    put the scaling in rope_parameters"
                .to_owned(),
        );
    }
    rope.only("partial_rotary_factor", 1)?;
    let trained = rope.positive("original_max_position_embeddings", Some(context.max(1) as f64))?;
    let kind: Option<String> = rope.take("rope_type")?.or(rope.take("type")?);
    let scaling = match kind.as_deref().unwrap_or("default") {
        "default" => rope.only("factor", 1).map(|()| Scaling::Linear(1.0))?,
        "linear" => Scaling::Linear(rope.positive("factor", None)?),
        "llama3" => Scaling::Llama3 {
            factor: rope.positive("factor", None)?,
            turns: [
                rope.positive("low_freq_factor", None)?,
                rope.positive("high_freq_factor", None)?,
            ],
            context: outer_context.unwrap_or(trained),
        },
        other => return Err(unsupported_scaling(other)),
    };
    rope.finish()?;
    Ok(Rotary { base, scaling, pairs: RotaryPairs::Halves, magnitude: 1.0 })
}

fn generation(own: &mut Settings) -> Result<Generation, String> {
    #[derive(Deserialize)]
    #[serde(untagged, expecting = "it is neither an id nor a list of ids")]
    enum Ids {
        One(u32),
        Several(Vec<u32>),
    }
    for key in ["min_length", "min_new_tokens", "no_repeat_ngram_size"] {
        own.only(key, 0)?;
    }
    for key in ["num_beams", "num_beam_groups", "guidance_scale"] {
        own.only(key, 1)?;
    }
    for key in
        ["begin_suppress_tokens", "forced_bos_token_id", "forced_eos_token_id", "stop_strings"]
    {
        own.only(key, json!([]))?;
    }
    own.only("token_healing", false)?;

    let mut suppressed: Vec<u32> = own.take("suppress_tokens")?.unwrap_or_default();
    let end_tokens = match own.take("eos_token_id")? {
        Some(Ids::One(id)) => vec![id],
        Some(Ids::Several(ids)) => ids,
        None => Vec::new(),
    };
    for word in own.take::<Vec<Vec<u32>>>("bad_words_ids")?.unwrap_or_default() {
        let [id] = word[..] else { return Err(own.unsupported("bad_words_ids", json!([word]))) };
        suppressed.extend(Some(id).filter(|id| !end_tokens.contains(id)));
    }
    Ok(Generation { end_tokens, suppressed })
}
