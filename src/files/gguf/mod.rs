//! Models in the GGUF format, as llama.cpp has them.
//!
//! Tensors may be `F32`, `F16`, `BF16` or in a [`BlockFormat`]. [`weights`](crate::weights) loads one in its own size.
//!
//! ```no_run
//! let file = torch::gguf::Gguf::open("model.gguf")?;
//! let family = file.metadata("general.architecture").and_then(|value| value.as_str());
//! let norm = file.load("output_norm.weight")?;
//! # Ok::<(), torch::Error>(())
//! ```

mod header;

use std::collections::BTreeMap;
use std::fmt;
use std::path::{Path, PathBuf};

pub use self::header::Value;
use self::header::{Entry, Header};
use super::source::Source;
use super::weights::WeightFile;
use super::weights::sealed::{Encoding, File, InFile};
use crate::{BlockFormat, Error, Quantized, Result, Tensor, escape, lift, try_scope};

/// An open GGUF file, or all the parts of a split one.
///
/// Only the tensors that are loaded are read. If a file is written to while it is open, loading from it is an error.
pub struct Gguf {
    parts: Vec<Source>,
    metadata: BTreeMap<String, Value>,
    /// Each with the position of its part.
    tensors: BTreeMap<String, (usize, Entry)>,
}

impl Gguf {
    /// Opens a file, or by the name of any part, such as `model-00001-of-00003.gguf`, all the parts of one.
    /// Headers are checked against lengths.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        Self::from_sources(
            all_parts(path.as_ref()).map(|path| Source::open(&path)).collect::<Result<_>>()?,
        )
    }

    /// Opens the contents of a file: an engine's asset or a download. Errors call it `name`.
    pub fn from_bytes(
        name: impl Into<PathBuf>,
        bytes: impl AsRef<[u8]> + Send + Sync + 'static,
    ) -> Result<Self> {
        Self::from_parts([(name, bytes)])
    }

    /// Like [`from_bytes`](Self::from_bytes), for all the parts of a split file, in order.
    pub fn from_parts(
        parts: impl IntoIterator<Item = (impl Into<PathBuf>, impl AsRef<[u8]> + Send + Sync + 'static)>,
    ) -> Result<Self> {
        Self::from_sources(
            parts.into_iter().map(|(path, bytes)| Source::in_memory(path.into(), bytes)).collect(),
        )
    }

    fn from_sources(parts: Vec<Source>) -> Result<Self> {
        let mut file =
            Self { parts: Vec::new(), metadata: BTreeMap::new(), tensors: BTreeMap::new() };
        for (at, part) in parts.into_iter().enumerate() {
            let Header { metadata, tensors } = Header::read(part.bytes())?;
            for (name, entry) in tensors {
                if file.tensors.insert(name.clone(), (at, entry)).is_some() {
                    return Err(Error::file(
                        part.path,
                        format!("the tensor {name:?} is there twice"),
                    ));
                }
            }
            if at == 0 {
                file.metadata = metadata;
            }
            file.parts.push(part);
        }
        let count = file.metadata("split.count").and_then(Value::as_int).unwrap_or(1).max(1);
        if count != file.parts.len() as i64 {
            let reason = format!(
                "the model has {count} parts, and {} are here; keep them together, with names that end as \
                 `-00001-of-{count:05}.gguf` does",
                file.parts.len()
            );
            return Err(Error::file(
                file.parts.first().map_or(Path::new(""), |it| &it.path),
                reason,
            ));
        }
        Ok(file)
    }

    /// The value of a key, such as `general.architecture`.
    pub fn metadata(&self, key: &str) -> Option<&Value> {
        self.metadata.get(key)
    }

    /// The keys of its metadata, sorted.
    pub fn keys(&self) -> impl ExactSizeIterator<Item = &str> {
        self.metadata.keys().map(String::as_str)
    }

    /// The names of its tensors, sorted.
    pub fn names(&self) -> impl ExactSizeIterator<Item = &str> {
        self.tensors.keys().map(String::as_str)
    }

    /// The shape of one tensor in PyTorch's order, which is the reverse of the file's.
    pub fn shape(&self, name: &str) -> Option<&[usize]> {
        Some(&self.tensors.get(name)?.1.shape)
    }

    /// The format of one tensor, if it is in blocks.
    pub fn format(&self, name: &str) -> Option<BlockFormat> {
        match self.tensors.get(name)?.1.encoding {
            Encoding::Blocks(format) => Some(format),
            Encoding::Plain(_) => None,
        }
    }

    /// Uploads the values of one tensor to the default device. `F16` stays as it is, and the others become `F32`.
    pub fn load(&self, name: &str) -> Result<Tensor> {
        let InFile { shape, encoding, bytes } = self.tensor(name)?;
        let format = match encoding {
            Encoding::Plain(stored) => return stored.upload(bytes, shape),
            Encoding::Blocks(format) => format,
        };
        let blocks = [bytes.len() / format.block_bytes(), format.block_len()];
        let weight = Quantized::from_bytes(format, blocks, &bytes.read()?)?;
        try_scope!(crate = crate, { escape!(lift!(weight.dequantize()).reshape(shape)) })
    }
}

/// The paths of all the parts, if this one's name says that it is one of several.
fn all_parts(path: &Path) -> impl Iterator<Item = PathBuf> {
    let split = path.file_name().and_then(|name| {
        let (start, count) = name.to_str()?.strip_suffix(".gguf")?.rsplit_once("-of-")?;
        let (stem, own) = start.rsplit_once('-')?;
        let [own, count] =
            [own, count].map(|digits| digits.parse::<u16>().ok().filter(|_| digits.len() == 5));
        Some((stem, count.filter(|&count| own.is_some_and(|own| (1..=count).contains(&own)))?))
    });
    (1..=split.map_or(1, |(_, count)| count)).map(move |part| match split {
        Some((stem, count)) => path.with_file_name(format!("{stem}-{part:05}-of-{count:05}.gguf")),
        None => path.to_owned(),
    })
}

impl WeightFile for Gguf {}

impl File for Gguf {
    fn tensor(&self, name: &str) -> Result<InFile<'_>> {
        let missing =
            || Error::file(&self.parts[0].path, format!("the tensor {name:?} is not in the file"));
        let (part, Entry { shape, encoding, bytes }) =
            self.tensors.get(name).ok_or_else(missing)?;
        Ok(InFile {
            shape,
            encoding: *encoding,
            bytes: self.parts[*part].bytes().slice(bytes.clone()),
        })
    }
}

impl fmt::Debug for Gguf {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Gguf").field("path", &self.parts[0].path).finish_non_exhaustive()
    }
}
