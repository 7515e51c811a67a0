//! Where the model's parameters come from: a Hugging Face directory, or a seed.

use std::path::Path;

use torch::Error;
use torch::safetensors::SafeTensors;

use crate::matrix::Precision;
use crate::model::{Config, Gpt2};

/// The settings of config.json that change what the model computes, each with the value that GPT-2 has.
const SWITCHES: [(&str, bool); 3] = [
    ("scale_attn_weights", true),
    ("scale_attn_by_inverse_layer_idx", false),
    ("tie_word_embeddings", true),
];

pub(crate) fn from_directory(directory: &Path, precision: Precision) -> torch::Result<Gpt2> {
    let config = read_config(&directory.join("config.json"))?;
    if matches!(precision, Precision::Quantized(_)) && config.width % 32 != 0 {
        let reason = "`n_embd` must be a multiple of 32 for int8 and int4";
        return Err(Error::file(directory.join("config.json"), reason));
    }
    let path = directory.join("model.safetensors");
    let file = SafeTensors::open(&path)?;
    // `save_pretrained` puts this before every name, and the published file does not.
    let prefix = if file.shape("transformer.wte.weight").is_some() { "transformer." } else { "" };
    Gpt2::load(config, precision, &|name, shape| {
        let tensor = file.load(&format!("{prefix}{name}"))?;
        if tensor.shape() != shape {
            return Err(Error::file(
                &path,
                format!("{name} is {}, but config.json makes it {shape:?}", tensor.shape()),
            ));
        }
        Ok(tensor)
    })
}

/// Random parameters, for measuring speed without a download.
pub(crate) fn seeded(config: Config, precision: Precision) -> torch::Result<Gpt2> {
    Gpt2::load(config, precision, &|name, shape| {
        let centre = if name.contains("ln_") && name.ends_with("weight") { 1.0 } else { 0.0 };
        torch::try_scope!({ torch::escape!(torch::randn(shape) * 0.02 + centre) })
    })
}

/// A JSON file's text, without the byte order mark that an editor may have added.
pub(crate) fn read_text(path: &Path) -> torch::Result<String> {
    let text = std::fs::read_to_string(path).map_err(|error| Error::file(path, error))?;
    if text.starts_with("version https://git-lfs") {
        return Err(Error::file(path, "it is a Git LFS pointer; run `git lfs pull`"));
    }
    Ok(text.trim_start_matches('\u{feff}').to_owned())
}

pub(crate) fn read_config(path: &Path) -> torch::Result<Config> {
    let json: serde_json::Value =
        serde_json::from_str(&read_text(path)?).map_err(|error| Error::file(path, error))?;
    for (key, implemented) in SWITCHES {
        if let Some(value) = json.get(key).filter(|value| **value != implemented) {
            return Err(Error::file(
                path,
                format!("`{key}` is {value}, and only {implemented} is implemented"),
            ));
        }
    }
    let epsilon =
        json.get("layer_norm_epsilon").map_or(Some(Config::SMALL.epsilon), |it| it.as_f64());
    let size = |key: &str| {
        let size = json[key].as_u64().filter(|&size| size > 0).map(|size| size as usize);
        size.ok_or_else(|| {
            Error::file(
                path,
                format!(
                    "a GPT-2 model needs `{key}` to be a whole number above 0, and it is {}",
                    json[key]
                ),
            )
        })
    };
    let config = Config {
        vocabulary: size("vocab_size")?,
        positions: size("n_positions")?,
        width: size("n_embd")?,
        layers: size("n_layer")?,
        heads: size("n_head")?,
        epsilon: epsilon
            .ok_or_else(|| Error::file(path, "`layer_norm_epsilon` must be a number"))?,
    };
    if !config.width.is_multiple_of(config.heads) {
        return Err(Error::file(path, "`n_head` must divide `n_embd`"));
    }
    match json["activation_function"].as_str() {
        None | Some("gelu_new" | "gelu_pytorch_tanh") => Ok(config),
        Some(other) => Err(Error::file(path, format!("the activation {other:?} is not GPT-2's"))),
    }
}
