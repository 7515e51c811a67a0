//! A model, and how it is loaded.

use std::fmt;
use std::path::Path;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use torch::gguf::Gguf;
use torch::weights::Storage;
use torch::{DType, Device, Quantization, Temp, Tensor, escape, try_scope};

use crate::adapters::{Adapted, Adapters, Choice};
use crate::arithmetic::{Arithmetic, InF32};
use crate::loading::Receipts;
use crate::network::{Heads, Memory, Network, Pass, Reach};
use crate::source::Source;
use crate::text::Text;
use crate::{Adapter, Error, Loading, Result};

/// How the weights that a file has as floats are kept. Those that it has in blocks stay as they are.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Precision {
    /// `F32`, with the cache and every step in that too.
    F32,
    /// `F16`, as the cache is. Steps that would overflow a half are done in `F32`.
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

/// A language model on the GPU, with any adapters. Clones share it.
#[derive(Clone)]
pub struct Model(pub(crate) Arc<Loaded>, pub(crate) Arc<Adapters>);

pub(crate) struct Loaded {
    pub(crate) name: String,
    pub(crate) device: Device,
    pub(crate) precision: Precision,
    pub(crate) network: Network,
    pub(crate) text: Result<Text, String>,
    pub(crate) end_tokens: Vec<u32>,
    pub(crate) sampling: crate::sampler::Draw,
    /// The least that its dialogues have found it to need.
    pub(crate) in_f32: Mutex<InF32>,
    /// Those of the frames that were not yet submitted when it finished loading.
    pub(crate) receipts: Mutex<Receipts>,
}

impl Loaded {
    /// Refuses to go on if a part of its weights never reached the GPU.
    pub(crate) fn check_whole(&self) -> Result<()> {
        let lost = self.receipts.lock().unwrap_or_else(PoisonError::into_inner).first_lost();
        let reason = "an encoder that it was loaded into was dropped after `finish`; load it again";
        lost.map_or(Ok(()), |_| Err(Error::model(&self.name, reason)))
    }

    pub(crate) fn in_f32(&self) -> MutexGuard<'_, InF32> {
        self.in_f32.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Model {
    /// Loads a `.gguf` file or a Hugging Face directory onto the default device. With the feature `hub`, a name such
    /// as `HuggingFaceTB/SmolLM2-135M-Instruct` that is no path is downloaded first. `owner/model@REVISION` names a
    /// branch, a tag or a commit.
    pub fn open(model: impl AsRef<Path>) -> Result<Self> {
        Options::default().open(model)
    }

    /// The same weights with these LoRA adapters, in place of any that it had. A conversation picks one by its name.
    ///
    /// # Errors
    /// [`Error::Model`] if an adapter does not fit the model, and [`Error::Request`] if two have one name. Nothing has
    /// been uploaded then.
    pub fn with_adapters(
        &self,
        adapters: impl IntoIterator<Item = (impl Into<String>, Adapter)>,
    ) -> Result<Self> {
        let all: Vec<_> = adapters.into_iter().map(|(name, it)| (name.into(), it)).collect();
        let Loaded { device, precision, network, receipts, .. } = &*self.0;
        device.with(|| {
            let adapters = Adapters::new(network, &all, precision.in_f32().heads())?;
            receipts.lock().unwrap_or_else(PoisonError::into_inner).ask(0)?;
            Ok(Self(self.0.clone(), Arc::new(adapters)))
        })
    }

    /// The names of its adapters.
    pub fn adapters(&self) -> impl ExactSizeIterator<Item = &str> {
        self.1.names.iter().map(String::as_str)
    }

    /// The number of the adapter with this name.
    pub(crate) fn adapter(&self, name: &str) -> Result<usize> {
        self.adapters().position(|it| it == name).ok_or_else(|| {
            Error::request(format!("the model has no adapter {name:?}; it has {:?}", self.1.names))
        })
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
        self.text()?.tokenizer.encode(text, true)
    }

    /// The text of these tokens, without the special ones.
    pub fn decode(&self, ids: &[u32]) -> Result<String> {
        Ok(self.text()?.tokenizer.decode(ids))
    }

    /// The scores for the token after each of these, as `[tokens, vocabulary]`. Every step is in `F32`, with no cache.
    pub fn logits(&self, ids: &[u32]) -> Result<Tensor> {
        self.logits_through(None, ids)
    }

    /// The same with one of its adapters.
    pub fn adapted_logits(&self, adapter: &str, ids: &[u32]) -> Result<Tensor> {
        self.logits_through(Some(self.adapter(adapter)?), ids)
    }

    fn logits_through(&self, adapter: Option<usize>, ids: &[u32]) -> Result<Tensor> {
        self.check_ids(ids)?;
        self.0.check_whole()?;
        let Loaded { device, network, .. } = &*self.0;
        Ok(try_scope!(device = device, {
            let tokens = torch::tensor(ids, [ids.len()]).to_dtype(DType::I32);
            let pass = Pass {
                network,
                memory: &WholeSequence,
                positions: torch::arange(ids.len()),
                context: ids.len(),
                arithmetic: Arithmetic::F32,
                adapted: adapter.map(|it| Adapted { adapters: &self.1, choice: Choice::All(it) }),
            };
            escape!(pass.logits(pass.trunk(network.embedded(tokens), 0..network.config.layers)))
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

/// The memory of a pass that has every token, and so needs no cache.
struct WholeSequence;

impl<'s> Memory<'s> for WholeSequence {
    fn attend(&self, _: usize, heads: &Heads<'s>, reach: Reach) -> Temp<'s> {
        let query = heads.queries().transpose(0, 1);
        let [key, value] = heads.keys_and_values().map(|it| it.transpose(0, 1));
        query
            .scaled_dot_product_attention(key, value, reach.options(0, key.size(1)))
            .transpose(0, 1)
    }

    fn keep(&self, _: usize, rows: Temp<'s>) -> [Temp<'s>; 2] {
        [rows, rows.scope().arange(rows.size(0))]
    }
}

impl Precision {
    pub(crate) fn in_f32(self) -> InF32 {
        if self == Self::F32 { InF32::Everything } else { InF32::Sum }
    }

    /// How a matrix with rows of this `width` is kept.
    pub(crate) fn storage(self, width: usize, is_table: bool) -> Storage {
        match self {
            Self::Quantized(_) if !width.is_multiple_of(32) => Storage::Float(DType::F16),
            Self::Quantized(_) if is_table => Storage::Quantized(Quantization::Int8),
            Self::Quantized(quantization) => Storage::Quantized(quantization),
            Self::F16 => Storage::Float(DType::F16),
            Self::F32 => Storage::Float(DType::F32),
        }
    }
}

impl fmt::Debug for Model {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Model").field("name", &self.0.name).finish_non_exhaustive()
    }
}
