//! The metadata of a GGUF file, read as llama.cpp reads it.

mod splits;
pub(crate) mod tokenizer;

use serde::Deserialize;
use torch::RotaryScaling;
use torch::gguf::{Gguf, Value};

use super::config::{MAX_LAYERS, unsupported_scaling};
use super::settings::Settings;
use super::{Config, Mixer, Rotary, Size, Source, Turned, Weights};
use crate::families::Family;
use crate::{Error, Result};

/// The keys that start with `prefix`. A list is left empty, for whoever wants it to take from the file, unless it could
/// have a number for each layer.
fn settings(file: &Gguf, prefix: &str) -> Settings {
    let entry = |key: &str| {
        let value = match file.metadata(key)? {
            Value::Int(int) => (*int).into(),
            Value::Float(float) if float.is_finite() => (*float).into(),
            Value::Float(float) => float.to_string().into(),
            Value::Bool(truth) => (*truth).into(),
            Value::Text(text) => text.as_str().into(),
            Value::Array(all) if all.len() <= MAX_LAYERS => all.iter().map(Value::as_int).collect(),
            _ => serde_json::json!([]),
        };
        Some((key.to_owned(), value))
    };
    Settings::new("the file", file.keys().filter(|key| key.starts_with(prefix)).filter_map(entry))
}

/// Of the keys outside its architecture's, only those that say what the file is can change a result.
fn config(file: &Gguf) -> Result<Config, String> {
    let mut general = settings(file, "general.");
    if general.take::<String>("general.type")?.is_some_and(|it| it == "adapter") {
        return Err("it is an adapter; merge it into its model with llama-export-lora".to_owned());
    }
    let name: String = general.need("general.architecture")?;
    let (family, key) = (Family::of_gguf(&name)?, |key: &str| format!("{name}.{key}"));
    let mut own = settings(file, &key(""));
    if own.take::<usize>(&key("expert_count"))?.is_some_and(|count| count > 0) {
        return Err("it is a mixture of experts, which is not supported".to_owned());
    }
    for zero in ["expert_used_count", "expert_group_count", "expert_group_used_count"] {
        own.only(&key(zero), 0)?;
    }
    own.only(&key("attention.causal"), true)?;

    let (layers, heads) = (own.need(&key("block_count"))?, own.need(&key("attention.head_count"))?);
    let (kv_heads, convolutions) = kv_heads(&mut own, &key("attention.head_count_kv"), layers)?;
    let (heads, context) = ([heads, kv_heads.unwrap_or(heads)], own.need(&key("context_length"))?);
    let mut config = Config::new(family, layers, heads, context)?;
    convolutions.into_iter().for_each(|layer| config.mixers[layer] = Mixer::Convolution);
    (family.gguf.read)(&mut own, &mut config)?;
    if family.block.may_turn_partly {
        let count = own.take(&key("rope.dimension_count"))?;
        config.turned = count.map_or(config.turned, Turned::Elements);
    }
    for (size, name) in [
        (Size::Width, "embedding_length"),
        (Size::FeedForward, "feed_forward_length"),
        (Size::Head, "attention.key_length"),
        (Size::Head, "attention.value_length"),
        (Size::Head, "rope.dimension_count"),
    ] {
        config.read_size(&mut own, size, &key(name))?;
    }
    config.set_eps(own.need(&key("attention.layer_norm_rms_epsilon"))?)?;
    (config.pairs, config.parts) = (family.gguf.pairs, family.gguf.parts);
    config.rotary = rotary(&mut own, &key("rope"), context)?;
    let magnitude = own.positive(&key("rope.scaling.attn_factor"), Some(1.0))?;
    for rotary in config.sliding_rotary.iter_mut().chain([&mut config.rotary]) {
        rotary.magnitude *= magnitude;
    }
    own.finish()?;
    Ok(config)
}

/// The heads of keys and values, and the layers that have none, which are convolutions.
fn kv_heads(
    own: &mut Settings,
    key: &str,
    layers: usize,
) -> Result<(Option<usize>, Vec<usize>), String> {
    #[derive(Deserialize)]
    #[serde(untagged, expecting = "it is neither a count nor a list of counts")]
    enum Counts {
        All(usize),
        Each(Vec<usize>),
    }
    let each = match own.take(key)? {
        None => return Ok((None, Vec::new())),
        Some(Counts::All(count)) => return Ok((Some(count), Vec::new())),
        Some(Counts::Each(each)) => each,
    };
    let most = each.iter().copied().max();
    if each.iter().any(|&count| count != 0 && Some(count) != most) {
        return Err(own.unsupported(key, each));
    } else if each.len() != layers {
        return Err(own.miscounted(key, each.len(), layers));
    }
    Ok((most, (0..layers).filter(|&layer| each[layer] == 0).collect()))
}

fn rotary(own: &mut Settings, rope: &str, context: usize) -> Result<Rotary, String> {
    let key = |key: &str| format!("{rope}.{key}");
    let base = own.positive(&key("freq_base"), Some(1e4))?;
    // A length or a factor of 0 stands for none.
    let original = own.take(&key("scaling.original_context_length"))?.filter(|&it| it > 0);
    let factor = own.take(&key("scaling.factor"))?.or(own.take(&key("scale_linear"))?);
    let (original, factor) =
        (original.unwrap_or(context), factor.filter(|&it| it != 0.0).unwrap_or(1.0));
    // llama.cpp does not read these two.
    own.only(&key("scaling.yarn_beta_fast"), 32)?;
    own.only(&key("scaling.yarn_beta_slow"), 1)?;
    let scaling = match own.take::<String>(&key("scaling.type"))?.as_deref().unwrap_or("linear") {
        "none" => RotaryScaling::linear(1.0),
        _ if factor < 0.0 => return Err(own.unsupported(&key("scaling.factor"), factor)),
        // LongRoPE's factors are tensors.
        "linear" | "longrope" => RotaryScaling::linear(factor),
        "yarn" => RotaryScaling::yarn(factor, original),
        other => return Err(unsupported_scaling(other)),
    };
    Ok(Rotary::scaled(base, scaling, original))
}

impl Source {
    pub(crate) fn gguf(name: &str, file: Gguf) -> Result<Self> {
        let config = config(&file).map_err(|reason| Error::model(name, reason))?;
        let (text, end_tokens) = (tokenizer::text(&file), tokenizer::end_tokens(&file));
        let sampling = super::sampling::of_gguf(&file);
        let (name, weights) = (name.to_owned(), Weights::Gguf(file, config.family.gguf.renamed));
        Ok(Self { name, config, weights, text, end_tokens, suppressed: Vec::new(), sampling })
    }
}
