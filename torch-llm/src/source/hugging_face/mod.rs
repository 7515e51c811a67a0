//! A directory as Hugging Face transformers saves it, read as transformers reads it.

pub(crate) mod adapter;
mod config;
#[cfg(feature = "hub")]
mod hub;
mod rotary;
pub(crate) mod tokenizer;

use std::path::Path;
use std::{fs, io};

use serde_json::{Map, Value};
use torch::safetensors::SafeTensors;

#[cfg(feature = "hub")]
pub(super) use self::hub::fetch;
use super::settings::Settings;
use super::{Config, Need, Source, Weights, renamed};
use crate::families::{Family, Renamed};
use crate::{Error, Result};

/// The files of an adapter, which transformers would apply to the weights beside it.
const ADAPTER: [&str; 3] =
    ["adapter_config.json", "adapter_model.safetensors", "adapter_model.bin"];

/// A Llama's name for what GGUF calls `part`.
pub(crate) fn name(part: &str) -> &str {
    match part {
        "token_embd" => "embed_tokens",
        "output_norm" => "norm",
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

/// How one file names its tensors.
pub(crate) struct Names {
    /// A model that was saved from its base class has none.
    prefix: &'static str,
    /// Whether the table of tokens is tied to the output's matrix, and saved only under that name.
    is_table_output: bool,
    renamed: Renamed,
}

impl Names {
    /// The names of a family's modules in transformers.
    pub(crate) fn of_modules(family: &Family) -> Self {
        Self { prefix: "model.", is_table_output: false, renamed: family.directory.renamed }
    }

    fn new(file: &SafeTensors, config: &Config) -> Self {
        let has = |names: &Self, part| file.shape(&(names.name(None, part) + ".weight")).is_some();
        let usual = Self::of_modules(config.family);
        let bare = Self { prefix: "", ..usual };
        let own = if has(&bare, "output_norm") { bare } else { usual };
        let is_tied = config.parts.output == Need::Optional;
        Self { is_table_output: is_tied && !has(&own, "token_embd") && has(&own, "output"), ..own }
    }

    pub(crate) fn name(&self, layer: Option<usize>, part: &str) -> String {
        let own = renamed(self.renamed, part).unwrap_or(name(part));
        match layer {
            Some(layer) => format!("{}layers.{layer}.{own}", self.prefix),
            None if part == "output" || (part == "token_embd" && self.is_table_output) => {
                "lm_head".to_owned()
            }
            None => format!("{}{own}", self.prefix),
        }
    }
}

/// A file's text, if it is there.
fn read(directory: &Path, file: &str) -> Result<Option<String>, String> {
    let path = directory.join(file);
    match fs::read_to_string(&path) {
        Ok(text) if text.starts_with("version https://git-lfs") => {
            Err(format!("{file} is a Git LFS pointer, and not the file; run `git lfs pull`"))
        }
        Ok(text) => Ok(Some(text.trim_start_matches('\u{feff}').to_owned())),
        Err(error) if error.kind() == io::ErrorKind::InvalidData => {
            Err(format!("{file} is not in UTF-8; save it in that encoding"))
        }
        Err(error) if error.kind() == io::ErrorKind::NotFound => match path.is_symlink() {
            true => Err(format!("{file} is a link to a file that is not there")),
            false => Ok(None),
        },
        Err(error) => Err(format!("{file}: {error}")),
    }
}

/// A file's JSON object, if it is there.
fn json(directory: &Path, file: &str) -> Result<Option<Map<String, Value>>, String> {
    read(directory, file)?.map(|text| object(file, &text)).transpose()
}

fn object(file: &str, text: &str) -> Result<Map<String, Value>, String> {
    serde_json::from_str(text)
        .map_err(|error| format!("{file} is not a valid JSON object: {error}"))
}

fn settings(directory: &Path, file: &str) -> Result<Option<Settings>, String> {
    Ok(json(directory, file)?.map(|keys| Settings::new(file, keys)))
}

fn refuse_adapter(directory: &Path) -> Result<(), String> {
    ADAPTER.iter().find(|file| directory.join(file).exists()).map_or(Ok(()), |file| {
        Err(format!(
            "it has an adapter, in {file}; give that a directory of its own and open it as an `Adapter`, or merge it \
             with PEFT's merge_and_unload"
        ))
    })
}

impl Source {
    pub(super) fn directory(name: &str, directory: &Path) -> Result<Self> {
        let all = refuse_adapter(directory).and_then(|()| config::read(directory));
        let (config, generation, class) = all.map_err(|reason| Error::model(name, reason))?;
        let file = SafeTensors::open(directory)?;
        let names = Names::new(&file, &config);
        Ok(Self {
            name: name.to_owned(),
            text: tokenizer::text(directory, config.family, class),
            config,
            weights: Weights::SafeTensors(file, names),
            end_tokens: generation.end_tokens,
            suppressed: generation.suppressed,
            sampling: super::sampling::of_directory(
                json(directory, "generation_config.json").ok().flatten(),
            ),
        })
    }
}
