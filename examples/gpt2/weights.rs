//! Where the model's parameters come from: a Hugging Face directory, or a seed.

use std::path::Path;

use torch::Error;
use torch::safetensors::SafeTensors;

use crate::matrix::Precision;
use crate::model::{Config, Gpt2};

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

fn read_config(path: &Path) -> torch::Result<Config> {
    let text = std::fs::read_to_string(path).map_err(|error| Error::file(path, error))?;
    let json: serde_json::Value = serde_json::from_str(text.trim_start_matches('\u{feff}'))
        .map_err(|error| Error::file(path, error))?;
    let size = |key: &str| {
        let size = json[key].as_u64().filter(|&size| size > 0).map(|size| size as usize);
        size.ok_or_else(|| {
            Error::file(path, format!("a GPT-2 model needs `{key}`, a number above 0"))
        })
    };
    let config = Config {
        vocabulary: size("vocab_size")?,
        positions: size("n_positions")?,
        width: size("n_embd")?,
        layers: size("n_layer")?,
        heads: size("n_head")?,
        epsilon: json["layer_norm_epsilon"].as_f64().unwrap_or(Config::SMALL.epsilon),
    };
    if !config.width.is_multiple_of(config.heads) {
        return Err(Error::file(path, "`n_head` must divide `n_embd`"));
    }
    match json["activation_function"].as_str() {
        None | Some("gelu_new" | "gelu_pytorch_tanh") => Ok(config),
        Some(other) => Err(Error::file(path, format!("the activation {other:?} is not GPT-2's"))),
    }
}
