//! The metadata of a GGUF file.

use torch::RotaryPairs;
use torch::gguf::{Gguf, Value};

use super::{
    Config, Rotary, Scaling, Source, Weights, check_family, gguf_tokenizer, unsupported_scaling,
};
use crate::{Error, Result};

fn config(file: &Gguf) -> Result<Config, String> {
    let family = check_family(file.metadata("general.architecture").and_then(Value::as_str))?;
    let get = |key: &str| file.metadata(&format!("{family}.{key}"));
    let size = |key: &str| {
        let size = get(key).and_then(|it| usize::try_from(it.as_int()?).ok());
        size.ok_or_else(|| format!("it has no {family}.{key}"))
    };
    let float = |key: &str, default| get(key).and_then(Value::as_float).unwrap_or(default);
    if size("expert_count").is_ok_and(|count| count > 0) {
        return Err("it is a mixture of experts, which is not supported".to_owned());
    }
    let scaling = match get("rope.scaling.type").and_then(Value::as_str).unwrap_or("linear") {
        "none" => Scaling::Linear(1.0),
        "linear" => Scaling::Linear(float("rope.scaling.factor", 1.0)),
        other => return Err(unsupported_scaling(other)),
    };
    // The converter puts a Llama's pairs side by side.
    let pairs = if family == "llama" { RotaryPairs::Interleaved } else { RotaryPairs::Halves };
    let heads = size("attention.head_count")?;
    let config = Config {
        layers: size("block_count")?,
        heads,
        kv_heads: size("attention.head_count_kv").unwrap_or(heads),
        eps: float("attention.layer_norm_rms_epsilon", 1e-6),
        context: size("context_length")?,
        rotary: Rotary { base: float("rope.freq_base", 1e4), scaling, pairs },
    };
    config.checked()
}

impl Source {
    pub(crate) fn gguf(name: &str, file: Gguf) -> Result<Self> {
        let config = config(&file).map_err(|reason| Error::model(name, reason))?;
        let id = |kind| {
            u32::try_from(file.metadata(&format!("tokenizer.ggml.{kind}_token_id"))?.as_int()?).ok()
        };
        let (text, end_tokens) = (
            gguf_tokenizer::text(&file),
            ["eos", "eot", "eom"].into_iter().filter_map(id).collect(),
        );
        Ok(Self { name: name.to_owned(), config, weights: Weights::Gguf(file), text, end_tokens })
    }
}
