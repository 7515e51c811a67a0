//! A model, and how it is loaded.

use std::fmt;
use std::path::Path;
use std::sync::Arc;

use torch::gguf::Gguf;
use torch::weights::{self, Storage};
use torch::{DType, Device, Quantization, Tensor, escape, try_scope};

use crate::network::Network;
use crate::requests::Request;
use crate::source::{Source, Weights};
use crate::text::Text;
use crate::{Error, Result};

/// How the weights that a file has as floats are kept. Those that it has in blocks stay as they are.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Precision {
    /// `F32`, with the cache and every step in that too.
    F32,
    /// `F16`, as the cache is.
    #[default]
    F16,
    /// In blocks. The table of tokens keeps 8 bits.
    Quantized(Quantization),
}

/// How a model is loaded.
#[derive(Clone, Copy, Debug, Default)]
#[must_use]
pub struct Options {
    precision: Precision,
}

impl Options {
    /// The default is [`Precision::F16`].
    pub fn precision(self, precision: Precision) -> Self {
        Self { precision }
    }

    /// As [`Model::open`].
    pub fn open(self, model: impl AsRef<Path>) -> Result<Model> {
        self.start(model)?.finish()
    }

    /// Reads and checks a model's headers and its tokenizer, and leaves its weights for [`Loading::advance`].
    pub fn start(self, model: impl AsRef<Path>) -> Result<Loading> {
        Loading::new(Source::open(model.as_ref())?, self.precision)
    }

    /// The same for the contents of a GGUF file, as a browser or an engine's assets have it. Errors call it `name`.
    pub fn start_from_bytes(
        self,
        name: &str,
        bytes: impl AsRef<[u8]> + Send + Sync + 'static,
    ) -> Result<Loading> {
        Loading::new(Source::gguf(name, Gguf::from_bytes(name, bytes)?)?, self.precision)
    }
}

/// A model on its way to the device that was the default when it started.
#[must_use]
pub struct Loading {
    model: Loaded,
    file: Weights,
    /// With the next last.
    requests: Vec<Request>,
    current: Option<weights::Loading>,
}

impl Loading {
    fn new(source: Source, precision: Precision) -> Result<Self> {
        let Source { name, config, weights, text, mut end_tokens } = source;
        let (network, mut requests) =
            Network::plan(config, &weights, precision).map_err(|why| Error::model(&name, why))?;
        requests.reverse();
        end_tokens.extend(text.iter().flat_map(Text::end_tokens));
        let model = Loaded { name, device: Device::current()?, network, text, end_tokens };
        Ok(Self { model, file: weights, requests, current: None })
    }

    /// Loads about this many `bytes` of the file, and says whether that was the last. It does not wait for the GPU.
    pub fn advance(&mut self, bytes: usize) -> Result<bool> {
        let (file, mut left) = (self.file.file(), bytes.max(1));
        self.model.device.clone().with(|| {
            while let Some(request) = self.requests.last().filter(|_| left > 0) {
                let current = match &mut self.current {
                    Some(current) => current,
                    none => none.insert(request.start(file)?),
                };
                left = left.saturating_sub(current.advance(file, left)?);
                if let Some(done) = self.current.take_if(|it| it.is_done()) {
                    self.model.network.weights.push(done.finish(file)?);
                    self.requests.pop();
                }
            }
            Ok(self.requests.is_empty())
        })
    }

    /// The share of its weights that are there, from 0 to 1.
    pub fn progress(&self) -> f32 {
        let done = self.model.network.weights.len();
        done as f32 / (done + self.requests.len()) as f32
    }

    /// Loads what is left.
    pub fn finish(mut self) -> Result<Model> {
        self.advance(usize::MAX)?;
        self.model.device.clone().with(|| self.model.network.finish())?;
        Ok(Model(Arc::new(self.model)))
    }
}

/// A Llama, a Qwen2 or a Qwen3 on the GPU. Clones share it.
#[derive(Clone)]
pub struct Model(pub(crate) Arc<Loaded>);

pub(crate) struct Loaded {
    name: String,
    pub(crate) device: Device,
    pub(crate) network: Network,
    pub(crate) text: Result<Text, String>,
    pub(crate) end_tokens: Vec<u32>,
}

impl Model {
    /// Loads a `.gguf` file or a Hugging Face directory onto the default device. With the feature `hub`, a name such
    /// as `HuggingFaceTB/SmolLM2-135M-Instruct` that is no path is downloaded first.
    pub fn open(model: impl AsRef<Path>) -> Result<Self> {
        Options::default().open(model)
    }

    /// How many tokens it has.
    pub fn vocabulary(&self) -> usize {
        self.0.network.vocabulary
    }

    /// The longest context that it was trained for.
    pub fn context(&self) -> usize {
        self.0.network.config.context
    }

    /// The tokens of a text, after any that the tokenizer starts with. Special tokens in it are taken as such.
    pub fn encode(&self, text: &str) -> Result<Vec<u32>> {
        self.text()?.encode(text, true)
    }

    /// The text of these tokens, without the special ones.
    pub fn decode(&self, ids: &[u32]) -> Result<String> {
        self.text()?.decode(ids)
    }

    /// The scores for the token after each of these, as `[tokens, vocabulary]` in `F32`. It uses no cache.
    pub fn logits(&self, ids: &[u32]) -> Result<Tensor> {
        self.check_ids(ids)?;
        let Loaded { device, network, .. } = &*self.0;
        Ok(try_scope!(device = device, {
            let tokens = torch::tensor(ids, [ids.len()]).to_dtype(DType::I32);
            let hidden = network.trunk(
                network.embedded(tokens),
                0..network.config.layers,
                torch::arange(ids.len()),
                DType::F32,
                |_, heads| {
                    let [query, key, value] = heads.each().map(|it| it.transpose(0, 1));
                    query
                        .scaled_dot_product_attention(key, value, torch::Attention::causal())
                        .transpose(0, 1)
                },
            );
            escape!(network.logits(hidden, DType::F32))
        })?)
    }

    pub(crate) fn text(&self) -> Result<&Text> {
        self.0.text.as_ref().map_err(|reason| Error::model(&self.0.name, reason))
    }

    pub(crate) fn check_ids(&self, ids: &[u32]) -> Result<()> {
        match ids.iter().find(|&&id| id as usize >= self.vocabulary()) {
            _ if ids.is_empty() => Err(Error::request("a prompt needs at least one token")),
            Some(id) => Err(Error::request(format!(
                "there is no token {id} in a vocabulary of {}",
                self.vocabulary()
            ))),
            None => Ok(()),
        }
    }
}

impl Precision {
    /// The dtype of the cache.
    pub(crate) fn dtype(self) -> DType {
        if self == Self::F32 { DType::F32 } else { DType::F16 }
    }

    /// How a matrix with rows of this `width` is kept.
    pub(crate) fn storage(self, width: usize, is_table: bool) -> Storage {
        match self {
            Self::Quantized(_) if !width.is_multiple_of(32) => Storage::Float(DType::F16),
            Self::Quantized(_) if is_table => Storage::Quantized(Quantization::Int8),
            Self::Quantized(quantization) => Storage::Quantized(quantization),
            float => Storage::Float(float.dtype()),
        }
    }
}

impl fmt::Debug for Model {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Model").field("name", &self.0.name).finish_non_exhaustive()
    }
}

impl fmt::Debug for Loading {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Loading").field("progress", &self.progress()).finish_non_exhaustive()
    }
}
