//! `config.json` and `generation_config.json`.

use std::path::Path;

use serde::Deserialize;
use serde_json::json;

use super::{json as json_file, rotary, settings};
use crate::families::{Bias, Family};
use crate::source::config::Parts;
use crate::source::settings::Settings;
use crate::source::{Config, Need, Size};

/// What holds for every reply, however it is drawn.
pub(super) struct Generation {
    pub(super) end_tokens: Vec<u32>,
    pub(super) suppressed: Vec<u32>,
}

/// Both files, and the class of tokenizer if `config.json` names one.
pub(super) fn read(directory: &Path) -> Result<(Config, Generation, Option<String>), String> {
    let mut keys =
        json_file(directory, "config.json")?.ok_or("the directory has no config.json")?;
    let model_type = keys.remove_entry("model_type");
    let family = Settings::new("config.json", model_type).need::<String>("model_type")?;
    let family = Family::named(&family)?;
    // A key that is null has no default.
    for (key, value) in (family.directory.defaults)().as_object().into_iter().flatten() {
        keys.entry(key).or_insert(value.clone());
    }
    let mut own = Settings::new("config.json", keys);
    let (config, class) = (config(&mut own, family)?, own.take("tokenizer_class")?);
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

fn config(own: &mut Settings, family: &'static Family) -> Result<Config, String> {
    for key in ["hidden_act", "hidden_activation"] {
        let is_other = |name: &String| !family.directory.activations.contains(&name.as_str());
        if let Some(other) = own.take(key)?.filter(is_other) {
            return Err(own.unsupported(key, other));
        }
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

    let (layers, heads) = (own.need("num_hidden_layers")?, own.need("num_attention_heads")?);
    let heads = [heads, own.take("num_key_value_heads")?.unwrap_or(heads)];
    let context = own.take("max_position_embeddings")?.unwrap_or(2048);
    let mut config = Config::new(family, layers, heads, context)?;
    (family.directory.read)(own, &mut config)?;
    for (size, key) in [
        (Size::Vocabulary, "vocab_size"),
        (Size::Width, "hidden_size"),
        (Size::FeedForward, "intermediate_size"),
        (Size::Head, "head_dim"),
    ] {
        config.read_size(own, size, key)?;
    }
    config.set_eps(own.take("rms_norm_eps")?.unwrap_or(1e-6))?;
    (config.norm_shift, config.parts) = (family.directory.norm_shift, parts(own, family)?);
    rotary::read(own, &mut config)?;
    Ok(config)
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
        ..Parts::USUAL
    })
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
