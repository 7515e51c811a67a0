//! The metadata of a GGUF file, read as llama.cpp reads it.

mod splits;
pub(crate) mod tokenizer;

use torch::gguf::{Gguf, Value};

use super::config::{Rotary, Scaling, unsupported_scaling};
use super::settings::Settings;
use super::{Config, Size, Source, Weights};
use crate::families::Family;
use crate::{Error, Result};

/// The keys that start with `prefix`. A list is left empty, for whoever wants it to take from the file.
fn settings(file: &Gguf, prefix: &str) -> Settings {
    let entry = |key: &str| {
        let value = match file.metadata(key)? {
            Value::Int(int) => (*int).into(),
            Value::Float(float) if float.is_finite() => (*float).into(),
            Value::Float(float) => float.to_string().into(),
            Value::Bool(truth) => (*truth).into(),
            Value::Text(text) => text.as_str().into(),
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
    let (family, key) = (Family::named(&name)?, |key: &str| format!("{name}.{key}"));
    let mut own = settings(file, &key(""));
    if own.take::<usize>(&key("expert_count"))?.is_some_and(|count| count > 0) {
        return Err("it is a mixture of experts, which is not supported".to_owned());
    }
    for zero in ["expert_used_count", "expert_group_count", "expert_group_used_count"] {
        own.only(&key(zero), 0)?;
    }
    own.only(&key("attention.causal"), true)?;

    let mut stated = Vec::new();
    for (size, name) in [
        (Size::Width, "embedding_length"),
        (Size::FeedForward, "feed_forward_length"),
        (Size::Head, "attention.key_length"),
        (Size::Head, "attention.value_length"),
        (Size::Head, "rope.dimension_count"),
    ] {
        stated.extend(own.take(&key(name))?.map(|value| (size, key(name), value)));
    }
    let heads = own.need(&key("attention.head_count"))?;
    let config = Config {
        family,
        layers: own.need(&key("block_count"))?,
        heads,
        kv_heads: own.take(&key("attention.head_count_kv"))?.unwrap_or(heads),
        eps: own.need(&key("attention.layer_norm_rms_epsilon"))?,
        context: own.need(&key("context_length"))?,
        rotary: Rotary {
            base: own.positive(&key("rope.freq_base"), Some(1e4))?,
            scaling: scaling(&mut own, &key("rope"))?,
            pairs: family.gguf.pairs,
            magnitude: own.positive(&key("rope.scaling.attn_factor"), Some(1.0))?,
        },
        parts: family.gguf.parts,
        stated,
    };
    own.finish()?;
    config.checked()
}

fn scaling(own: &mut Settings, rope: &str) -> Result<Scaling, String> {
    let [kind, factor, older] =
        ["scaling.type", "scaling.factor", "scale_linear"].map(|key| format!("{rope}.{key}"));
    let value: f64 = own.take(&factor)?.or(own.take(&older)?).unwrap_or(1.0);
    match own.take::<String>(&kind)?.as_deref().unwrap_or("linear") {
        "none" => Ok(Scaling::Linear(1.0)),
        "linear" if value < 0.0 => Err(own.unsupported(&factor, value)),
        // A factor of 0 stands for none.
        "linear" => Ok(Scaling::Linear(if value == 0.0 { 1.0 } else { value })),
        other => Err(unsupported_scaling(other)),
    }
}

impl Source {
    pub(crate) fn gguf(name: &str, file: Gguf) -> Result<Self> {
        let config = config(&file).map_err(|reason| Error::model(name, reason))?;
        let (text, end_tokens) = (tokenizer::text(&file), tokenizer::end_tokens(&file));
        let (name, weights) = (name.to_owned(), Weights::Gguf(file));
        Ok(Self { name, config, weights, text, end_tokens, suppressed: Vec::new() })
    }
}
