//! A directory as Hugging Face transformers saves it.

use std::path::Path;
use std::{fs, io};

use serde_json::Value;
use torch::RotaryPairs;
use torch::safetensors::SafeTensors;

use super::{Config, Rotary, Scaling, Source, Weights, check_family, unsupported_scaling};
use crate::text::Text;
use crate::{Error, Result};

/// Its name for what GGUF calls `part`.
pub(crate) fn name(part: &str) -> &str {
    match part {
        "token_embd" => "model.embed_tokens",
        "output_norm" => "model.norm",
        "output" => "lm_head",
        "attn_norm" => "input_layernorm",
        "attn_q" => "self_attn.q_proj",
        "attn_k" => "self_attn.k_proj",
        "attn_v" => "self_attn.v_proj",
        "attn_q_norm" => "self_attn.q_norm",
        "attn_k_norm" => "self_attn.k_norm",
        "attn_output" => "self_attn.o_proj",
        "ffn_norm" => "post_attention_layernorm",
        "ffn_gate" => "mlp.gate_proj",
        "ffn_up" => "mlp.up_proj",
        "ffn_down" => "mlp.down_proj",
        other => other,
    }
}

/// Downloads what [`Source::directory`] reads.
#[cfg(feature = "hub")]
pub(super) fn fetch(repository: &str) -> io::Result<std::path::PathBuf> {
    let directory = torch_hub::fetch(repository, &["config.json"])?;
    // Before gigabytes are fetched.
    json(&directory, "config.json").and_then(|it| config(&it)).map_err(io::Error::other)?;
    // Offline, a file that is not in the cache may as well not exist.
    let has = |file| match torch_hub::fetch(repository, &[file]) {
        Err(error)
            if matches!(error.kind(), io::ErrorKind::NotFound | io::ErrorKind::Unsupported) =>
        {
            Ok(false)
        }
        other => other.map(|_| true),
    };
    for file in ["generation_config.json", "tokenizer.json", "tokenizer_config.json"] {
        has(file)?;
    }
    if json(&directory, "tokenizer_config.json").is_ok_and(|it| it["chat_template"].is_null()) {
        has("chat_template.jinja")?;
    }
    const INDEX: &str = "model.safetensors.index.json";
    if has("model.safetensors")? || !has(INDEX)? {
        return torch_hub::fetch(repository, &["model.safetensors"]);
    }
    let index = json(&directory, INDEX).map_err(io::Error::other)?;
    let shards =
        index["weight_map"].as_object().into_iter().flatten().filter_map(|(_, file)| file.as_str());
    torch_hub::fetch(repository, &shards.collect::<Vec<_>>())
}

/// A file's text, if it is there.
fn read(directory: &Path, file: &str) -> Result<Option<String>, String> {
    match fs::read_to_string(directory.join(file)) {
        Ok(text) => Ok(Some(text.trim_start_matches('\u{feff}').to_owned())),
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        Err(error) => Err(format!("{file}: {error}")),
    }
}

/// `Null` if the file is not there.
fn json(directory: &Path, file: &str) -> Result<Value, String> {
    let parse =
        |text: String| serde_json::from_str(&text).map_err(|error| format!("{file}: {error}"));
    read(directory, file)?.map_or(Ok(Value::Null), parse)
}

fn config(json: &Value) -> Result<Config, String> {
    if json.is_null() {
        return Err("the directory has no config.json".to_owned());
    }
    check_family(json["model_type"].as_str())?;
    let size = |key: &str| {
        json[key].as_u64().map(|it| it as usize).ok_or_else(|| format!("config.json has no {key}"))
    };
    let is_unusual =
        |(key, usual): &(&str, Value)| json.get(key).is_some_and(|it| it != usual && !it.is_null());
    let usual = [
        ("hidden_act", "silu".into()),
        ("use_sliding_window", false.into()),
        ("quantization_config", Value::Null),
    ];
    if let Some((key, _)) = usual.iter().find(|it| is_unusual(it)) {
        return Err(format!("its {key} is {}, which is not supported", json[key]));
    }

    // Transformers 5 has moved these.
    let rope =
        json.get("rope_parameters").filter(|it| !it.is_null()).unwrap_or(&json["rope_scaling"]);
    let number =
        |key: &str| rope[key].as_f64().ok_or_else(|| format!("its rotary scaling has no {key}"));
    let scaling = match rope["rope_type"].as_str().or(rope["type"].as_str()).unwrap_or("default") {
        "default" => Scaling::Linear(1.0),
        "linear" => Scaling::Linear(number("factor")?),
        "llama3" => Scaling::Llama3 {
            factor: number("factor")?,
            turns: [number("low_freq_factor")?, number("high_freq_factor")?],
            context: number("original_max_position_embeddings")?,
        },
        other => return Err(unsupported_scaling(other)),
    };
    let base = rope["rope_theta"].as_f64().or(json["rope_theta"].as_f64()).unwrap_or(1e4);
    let heads = size("num_attention_heads")?;
    let config = Config {
        layers: size("num_hidden_layers")?,
        heads,
        kv_heads: size("num_key_value_heads").unwrap_or(heads),
        eps: json["rms_norm_eps"].as_f64().unwrap_or(1e-6),
        context: size("max_position_embeddings").unwrap_or(2048),
        rotary: Rotary { base, scaling, pairs: RotaryPairs::Halves },
    };
    config.checked()
}

fn text(directory: &Path) -> Result<Text, String> {
    let tokenizer =
        read(directory, "tokenizer.json")?.ok_or("the directory has no tokenizer.json")?;
    let settings = json(directory, "tokenizer_config.json")?;
    let template = match &settings["chat_template"] {
        Value::Array(named) => named
            .iter()
            .find(|it| it["name"] == "default")
            .map_or(&Value::Null, |it| &it["template"]),
        only => only,
    };
    let template = read(directory, "chat_template.jinja")?.or(template.as_str().map(str::to_owned));
    let token = |key: &str| {
        settings[key].as_str().or(settings[key]["content"].as_str()).unwrap_or("").to_owned()
    };
    Text::new(&tokenizer, template, [token("bos_token"), token("eos_token")])
}

impl Source {
    pub(super) fn directory(name: &str, directory: &Path) -> Result<Self> {
        let fail = |reason| Error::model(name, reason);
        let [own, generation] = ["config.json", "generation_config.json"]
            .map(|file| json(directory, file).map_err(fail));
        let (own, generation, text) = (own?, generation?, text(directory));
        let config = config(&own).map_err(fail)?;
        let ids = [&own, &generation].map(|it| &it["eos_token_id"]);
        let ids = ids
            .into_iter()
            .flat_map(|it| it.as_array().map_or(std::slice::from_ref(it), Vec::as_slice));
        let end_tokens = ids.filter_map(|id| u32::try_from(id.as_u64()?).ok()).collect();
        let weights = Weights::SafeTensors(SafeTensors::open(directory)?);
        Ok(Self { name: name.to_owned(), config, weights, text, end_tokens })
    }
}
