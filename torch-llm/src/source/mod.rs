//! A model's files, in the two forms that it comes in.

mod gguf;
mod gguf_tokenizer;
pub(crate) mod hugging_face;

use std::f64::consts::TAU;
use std::path::Path;

use torch::gguf::Gguf;
use torch::safetensors::SafeTensors;
use torch::weights::WeightFile;
use torch::{BlockFormat, RotaryPairs};

use crate::Result;
use crate::text::Text;

const FAMILIES: [&str; 3] = ["llama", "qwen2", "qwen3"];
const MAX_LAYERS: usize = 1024;

pub(crate) struct Source {
    pub(crate) name: String,
    pub(crate) config: Config,
    pub(crate) weights: Weights,
    /// The tokenizer and the chat template, or why there are none. Work on ids needs neither.
    pub(crate) text: Result<Text, String>,
    /// The tokens that end a reply.
    pub(crate) end_tokens: Vec<u32>,
}

/// The sizes of a transformer. Its widths and its vocabulary are those of its weights.
#[derive(Clone, Debug)]
pub(crate) struct Config {
    pub(crate) layers: usize,
    pub(crate) heads: usize,
    pub(crate) kv_heads: usize,
    pub(crate) eps: f64,
    /// The longest context that it was trained for.
    pub(crate) context: usize,
    pub(crate) rotary: Rotary,
}

#[derive(Clone, Debug)]
pub(crate) struct Rotary {
    base: f64,
    scaling: Scaling,
    pub(crate) pairs: RotaryPairs,
}

#[derive(Clone, Copy, Debug)]
enum Scaling {
    /// Every frequency is divided by this.
    Linear(f64),
    /// Only those that turn fewer than `turns[1]` times in the first `context` positions, and fully under `turns[0]`.
    Llama3 { factor: f64, turns: [f64; 2], context: f64 },
}

impl Rotary {
    /// The angle that each pair of a head turns by from one position to the next.
    pub(crate) fn frequencies(&self, head: usize) -> Vec<f64> {
        let frequency = |pair: usize| {
            let plain = self.base.powf(-2.0 * pair as f64 / head as f64);
            match self.scaling {
                Scaling::Linear(factor) => plain / factor,
                Scaling::Llama3 { factor, turns: [few, many], context } => {
                    let kept = ((context * plain / TAU - few) / (many - few)).clamp(0.0, 1.0);
                    plain * (kept + (1.0 - kept) / factor)
                }
            }
        };
        (0..head / 2).map(frequency).collect()
    }
}

pub(crate) enum Weights {
    Gguf(Gguf),
    SafeTensors(SafeTensors),
}

impl Weights {
    pub(crate) fn file(&self) -> &dyn WeightFile {
        match self {
            Self::Gguf(file) => file,
            Self::SafeTensors(file) => file,
        }
    }

    pub(crate) fn shape(&self, name: &str) -> Option<&[usize]> {
        match self {
            Self::Gguf(file) => file.shape(name),
            Self::SafeTensors(file) => file.shape(name),
        }
    }

    pub(crate) fn format(&self, name: &str) -> Option<BlockFormat> {
        if let Self::Gguf(file) = self { file.format(name) } else { None }
    }

    /// The file's name for a part of the model, or of one layer, from GGUF's name for it.
    pub(crate) fn name(&self, layer: Option<usize>, part: &str) -> String {
        match (self, layer) {
            (Self::Gguf(_), None) => part.to_owned(),
            (Self::Gguf(_), Some(layer)) => format!("blk.{layer}.{part}"),
            (_, None) => hugging_face::name(part).to_owned(),
            (_, Some(layer)) => format!("model.layers.{layer}.{}", hugging_face::name(part)),
        }
    }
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

fn check_family(family: Option<&str>) -> Result<&str, String> {
    let known = family.filter(|family| FAMILIES.contains(family));
    known.ok_or_else(|| {
        format!(
            "its architecture is {:?}, and only {FAMILIES:?} are supported",
            family.unwrap_or("")
        )
    })
}

impl Config {
    fn checked(self) -> Result<Self, String> {
        let Self { layers, heads, kv_heads, .. } = self;
        if !(1..=MAX_LAYERS).contains(&layers) {
            return Err(format!("{layers} layers are outside the limit of 1 to {MAX_LAYERS}"));
        }
        if heads == 0 || kv_heads == 0 || heads % kv_heads != 0 {
            return Err(format!(
                "its {heads} heads cannot share {kv_heads} heads of keys and values"
            ));
        }
        Ok(self)
    }
}

fn unsupported_scaling(kind: &str) -> String {
    format!("its rotary embedding is scaled by {kind:?}, and only linear and llama3 are supported")
}
