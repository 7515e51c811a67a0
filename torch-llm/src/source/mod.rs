//! A model's files, in the two forms that it comes in.

mod config;
pub(crate) mod gguf;
pub(crate) mod harmless;
pub(crate) mod hugging_face;
pub(crate) mod sampling;
mod settings;

use std::path::Path;

use torch::BlockFormat;
use torch::gguf::Gguf;
use torch::safetensors::SafeTensors;
use torch::weights::WeightFile;

pub(crate) use self::config::{Config, Mixer, Need, Parts, Rotary, Scale, Size, Turned};
pub(crate) use self::settings::Settings;
use crate::Result;
use crate::families::Renamed;
use crate::text::Text;

pub(crate) struct Source {
    pub(crate) name: String,
    pub(crate) config: Config,
    pub(crate) weights: Weights,
    /// The tokenizer and the chat template, or why there are none. Work on ids needs neither.
    pub(crate) text: Result<Text, String>,
    /// The tokens that end a reply, beside the text's.
    pub(crate) end_tokens: Vec<u32>,
    /// The tokens that are never drawn.
    pub(crate) suppressed: Vec<u32>,
    /// How its replies are drawn by default.
    pub(crate) sampling: crate::sampler::Draw,
}

pub(crate) enum Weights {
    Gguf(Gguf, Renamed),
    SafeTensors(SafeTensors, hugging_face::Names),
}

impl Weights {
    pub(crate) fn file(&self) -> &dyn WeightFile {
        match self {
            Self::Gguf(file, _) => file,
            Self::SafeTensors(file, _) => file,
        }
    }

    pub(crate) fn names(&self) -> Vec<&str> {
        match self {
            Self::Gguf(file, _) => file.names().collect(),
            Self::SafeTensors(file, _) => file.names().collect(),
        }
    }

    pub(crate) fn shape(&self, name: &str) -> Option<&[usize]> {
        match self {
            Self::Gguf(file, _) => file.shape(name),
            Self::SafeTensors(file, _) => file.shape(name),
        }
    }

    pub(crate) fn format(&self, name: &str) -> Option<BlockFormat> {
        if let Self::Gguf(file, _) = self { file.format(name) } else { None }
    }

    /// The file's name for a part of the model, or of one layer, from GGUF's name for it.
    pub(crate) fn name(&self, layer: Option<usize>, part: &str) -> String {
        match (self, layer) {
            (Self::Gguf(_, own), None) => renamed(own, part).unwrap_or(part).to_owned(),
            (Self::Gguf(_, own), Some(layer)) => {
                format!("blk.{layer}.{}", renamed(own, part).unwrap_or(part))
            }
            (Self::SafeTensors(_, names), _) => names.name(layer, part),
        }
    }
}

fn renamed(all: Renamed, part: &str) -> Option<&'static str> {
    all.iter().find(|it| it.0 == part).map(|it| it.1)
}

impl Source {
    /// From a file, a directory, or with the feature `hub`, a name.
    pub(crate) fn open(path: &Path) -> Result<Self> {
        let name = path.display().to_string();
        #[cfg(feature = "hub")]
        if !path.exists() && torch_hub::is_name(&name) && !name.ends_with(".gguf") {
            let directory =
                hugging_face::fetch(&name).map_err(|error| crate::Error::model(&name, error))?;
            return Self::directory(&name, &directory);
        }
        if path.is_dir() {
            Self::directory(&name, path)
        } else {
            Self::gguf(&name, Gguf::open(path)?)
        }
    }
}
