//! Weights in the safetensors format.
//!
//! ```no_run
//! let file = torch::safetensors::SafeTensors::open("model.safetensors")?;
//! let embedding = file.load("wte.weight")?;
//! # Ok::<(), torch::Error>(())
//! ```

use std::collections::BTreeMap;
use std::fmt;
use std::path::{Component, Path, PathBuf};

use ::safetensors::tensor::{Metadata, TensorInfo};
use serde_json::json;

use super::kind::Kind;
use super::source::{Bytes, Source};
use super::stored::{Stored, download};
use super::weights::sealed::{Encoding, InFile};
use super::weights::{self, WeightFile};
use crate::{DType, Error, MAX_RANK, Result, Tensor};

/// The header's length, as a `u64`, comes before it.
const LENGTH_BYTES: usize = 8;
/// The header's key for text that is no tensor.
const METADATA: &str = "__metadata__";
/// The most that the format allows a header, and that we allow an index.
const MAX_HEADER_BYTES: usize = 100_000_000;

/// Open safetensors weights: one file, or the shards that an index names.
///
/// Only the tensors that are loaded are read, a chunk at a time. If a file is written to while it is open, loading
/// from it is an error. One that is replaced whole, as [`save`] does it, goes on giving its old tensors.
pub struct SafeTensors {
    pub(super) path: PathBuf,
    shards: Vec<Shard>,
    /// The shard of each tensor.
    homes: BTreeMap<String, usize>,
}

struct Shard {
    source: Source,
    data_start: usize,
    header: Metadata,
}

impl SafeTensors {
    /// Opens a `.safetensors` file, a `.json` index of shards, or a directory with
    /// `model.safetensors` or `model.safetensors.index.json`. Headers are checked against lengths.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        let mut path = path.as_ref().to_owned();
        if path.is_dir() {
            let found = ["model.safetensors", "model.safetensors.index.json"]
                .iter()
                .map(|name| path.join(name))
                .find(|file| file.exists());
            path = found.ok_or_else(|| {
                Error::file(
                    &path,
                    "the directory has no model.safetensors and no model.safetensors.index.json",
                )
            })?;
        }
        if path.extension().is_none_or(|extension| extension != "json") {
            return Self::single(Source::open(&path)?);
        }
        let index = read_index(&path)?;
        let mut files: Vec<PathBuf> = index.values().cloned().collect();
        files.sort_unstable();
        files.dedup();
        let open = |file: &PathBuf| Shard::new(Source::open(file)?);
        let shards = files.iter().map(open).collect::<Result<Vec<_>>>()?;

        let home = |(name, file): (String, PathBuf)| match files.binary_search(&file) {
            Ok(at) if shards[at].header.info(&name).is_some() => Ok((name, at)),
            _ => Err(Error::file(
                file,
                format!("it lacks the tensor {name:?}, which the index puts there"),
            )),
        };
        let homes = index.into_iter().map(home).collect::<Result<_>>()?;
        Ok(Self { path, shards, homes })
    }

    /// Opens the contents of a `.safetensors` file: an engine's asset, a download or `include_bytes!`.
    /// Errors call it `name`.
    pub fn from_bytes(
        name: impl Into<PathBuf>,
        bytes: impl AsRef<[u8]> + Send + Sync + 'static,
    ) -> Result<Self> {
        Self::single(Source::in_memory(name.into(), bytes))
    }

    fn single(source: Source) -> Result<Self> {
        let shard = Shard::new(source)?;
        let homes = shard.header.offset_keys().into_iter().map(|name| (name, 0)).collect();
        Ok(Self { path: shard.source.path.clone(), shards: vec![shard], homes })
    }

    /// The names of its tensors, sorted.
    pub fn names(&self) -> impl ExactSizeIterator<Item = &str> {
        self.homes.keys().map(String::as_str)
    }

    /// The text that was saved with it.
    pub fn metadata(&self) -> BTreeMap<String, String> {
        self.shards
            .iter()
            .flat_map(|shard| shard.header.metadata().clone().unwrap_or_default())
            .collect()
    }

    /// The shape of one tensor, if there is one of that name.
    pub fn shape(&self, name: &str) -> Option<&[usize]> {
        self.find(name).map(|(_, info)| &info.shape[..])
    }

    /// The dtype that one tensor is loaded as, if there is one of that name and its type is supported.
    /// [`Element`](crate::Element) has the table: `F16` stays as it is, and `BF16` becomes `F32`.
    pub fn dtype(&self, name: &str) -> Option<DType> {
        stored(self.find(name)?.1).map(|stored| stored.dtype)
    }

    /// Uploads one tensor to the default device.
    pub fn load(&self, name: &str) -> Result<Tensor> {
        let fail = |path: &Path, reason: &dyn fmt::Display| {
            Error::file(path, format_args!("the tensor {name:?} {reason}"))
        };
        let (shard, info) =
            self.find(name).ok_or_else(|| fail(&self.path, &"is not in the file"))?;
        let TensorInfo { dtype, shape, .. } = info;
        let stored = stored(info).ok_or_else(|| {
            fail(&shard.source.path, &format_args!("is stored as {dtype}, which is not supported"))
        })?;
        if shape.len() > MAX_RANK {
            return Err(fail(
                &shard.source.path,
                &format_args!("has {} dimensions, and the limit is {MAX_RANK}", shape.len()),
            ));
        }
        if let Some(value) = stored.first_overflow(shard.bytes_of(info))? {
            return Err(fail(
                &shard.source.path,
                &format_args!("holds {value:?}, which {} cannot", stored.dtype),
            ));
        }
        stored.upload(shard.bytes_of(info), shape).map_err(|error| match error {
            Error::OutOfRange { .. } => {
                fail(&shard.source.path, &format_args!("cannot be loaded: {error}"))
            }
            other => other,
        })
    }

    /// The first finite value of a tensor that `dtype` cannot hold. If the tensor cannot be read, loading it says so.
    pub(super) fn first_misfit(&self, name: &str, dtype: DType) -> Option<f64> {
        let (shard, info) = self.find(name)?;
        stored(info)?.first_misfit(shard.bytes_of(info), dtype).ok()?
    }

    fn find(&self, name: &str) -> Option<(&Shard, &TensorInfo)> {
        let shard = &self.shards[*self.homes.get(name)?];
        Some((shard, shard.header.info(name)?))
    }
}

impl WeightFile for SafeTensors {}

impl weights::sealed::File for SafeTensors {
    fn tensor(&self, name: &str) -> Result<InFile<'_>> {
        let fail = |reason: &dyn fmt::Display| {
            Error::file(&self.path, format_args!("the tensor {name:?} {reason}"))
        };
        let (shard, info) = self.find(name).ok_or_else(|| fail(&"is not in the file"))?;
        let stored = stored(info).ok_or_else(|| {
            fail(&format_args!("is stored as {}, which is not supported", info.dtype))
        })?;
        Ok(InFile {
            shape: &info.shape,
            encoding: Encoding::Plain(stored),
            bytes: shard.bytes_of(info),
        })
    }
}

fn stored(info: &TensorInfo) -> Option<&'static Stored> {
    let name = info.dtype.to_string();
    Stored::find(|stored| stored.safetensors == name)
}

impl Shard {
    fn new(source: Source) -> Result<Self> {
        let file = source.bytes();
        let fail = |reason: String| match file.kind() {
            Ok(Some(kind)) if kind != Kind::SafeTensors => file.error(kind.advice()),
            Ok(_) => file.error(reason),
            Err(error) => error,
        };
        let truncated = || {
            fail(format!(
                "its {} bytes are not the length that its header gives; it may be truncated",
                file.len()
            ))
        };
        let foreign =
            |reason: &dyn fmt::Display| fail(format!("it is not a safetensors file: {reason}"));

        let length = file.slice(0..LENGTH_BYTES).read()?.first_chunk().copied();
        let length = u64::from_le_bytes(length.ok_or_else(truncated)?);
        if length > MAX_HEADER_BYTES as u64 {
            return Err(foreign(&format_args!(
                "its header would be past the limit of {MAX_HEADER_BYTES} bytes"
            )));
        }
        let data_start = LENGTH_BYTES + length as usize;
        let data_len = file.len().checked_sub(data_start).ok_or_else(truncated)?;
        // Reading a header checks that its tensors lie end to end, and fit their shapes.
        let header: Metadata =
            serde_json::from_slice(&file.slice(LENGTH_BYTES..data_start).read()?)
                .map_err(|error| foreign(&error))?;
        if header.data_len() != data_len {
            return Err(truncated());
        }
        Ok(Self { source, data_start, header })
    }

    fn bytes_of(&self, info: &TensorInfo) -> Bytes<'_> {
        let (start, end) = info.data_offsets;
        self.source.bytes().slice(self.data_start + start..self.data_start + end)
    }
}

/// The file of each tensor.
fn read_index(path: &Path) -> Result<BTreeMap<String, PathBuf>> {
    let source = Source::open(path)?;
    let text = source.bytes();
    if text.len() > MAX_HEADER_BYTES {
        return Err(Error::file(
            path,
            format!("an index of {} bytes is past the limit of {MAX_HEADER_BYTES}", text.len()),
        ));
    }
    let text = text.read()?;
    let json = serde_json::from_slice::<serde_json::Value>(
        text.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&text),
    );
    let json = json.map_err(|error| match Kind::of(&text) {
        Some(kind) => Error::file(path, kind.advice()),
        None => Error::file(path, format!("it is not a JSON index of shards: {error}")),
    })?;
    let files = json["weight_map"]
        .as_object()
        .ok_or_else(|| Error::file(path, "an index of shards needs a `weight_map`"))?;
    let beside = |(name, file): (&String, &serde_json::Value)| {
        let file = file.as_str().filter(|file| {
            matches!(Path::new(file).components().collect::<Vec<_>>()[..], [Component::Normal(_)])
        });
        let file = file.ok_or_else(|| {
            Error::file(
                path,
                format!("the shard of {name:?} is not the name of a file beside the index"),
            )
        })?;
        Ok((name.clone(), path.with_file_name(file)))
    };
    files.iter().map(beside).collect()
}

impl fmt::Debug for SafeTensors {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("SafeTensors").field("path", &self.path).finish_non_exhaustive()
    }
}

/// Uploads every tensor that [`SafeTensors::open`] finds to the default device.
pub fn load(path: impl AsRef<Path>) -> Result<BTreeMap<String, Tensor>> {
    let file = SafeTensors::open(path)?;
    file.names().map(|name| Ok((name.to_owned(), file.load(name)?))).collect()
}

/// Saves tensors under their names. It blocks, and replaces the file only once the new one is whole.
pub fn save<'a>(
    path: impl AsRef<Path>,
    tensors: impl IntoIterator<Item = (impl AsRef<str>, &'a Tensor)>,
) -> Result<()> {
    let named =
        tensors.into_iter().map(|(name, tensor)| (name.as_ref().to_owned(), tensor.clone()));
    write(path.as_ref(), named.collect(), BTreeMap::new())
}

/// One tensor at a time is held on the host.
pub(super) fn write(
    path: &Path,
    mut tensors: Vec<(String, Tensor)>,
    mut metadata: BTreeMap<String, String>,
) -> Result<()> {
    // With the widest types first, every tensor is aligned.
    tensors.sort_by_key(|(_, tensor)| std::cmp::Reverse(Stored::of(tensor).bytes));
    // Hugging Face's loaders look for this.
    metadata.insert("format".to_owned(), "pt".to_owned());
    let (mut header, mut end) =
        (serde_json::Map::from_iter([(METADATA.to_owned(), json!(metadata))]), 0);
    for (name, tensor) in &tensors {
        let (stored, start) = (Stored::of(tensor), end);
        end += tensor.numel() * stored.bytes;
        let entry = json!({ "dtype": stored.safetensors, "shape": &tensor.shape()[..], "data_offsets": [start, end] });
        if header.insert(name.clone(), entry).is_some() {
            return Err(Error::file(
                path,
                format!("the name {name:?} is reserved, or is given to two tensors"),
            ));
        }
    }
    let mut header = serde_json::Value::from(header).to_string().into_bytes();
    header.resize(header.len().next_multiple_of(LENGTH_BYTES), b' ');
    if header.len() > MAX_HEADER_BYTES {
        return Err(Error::file(
            path,
            format!(
                "a header of {} bytes is past the format's limit of {MAX_HEADER_BYTES}",
                header.len()
            ),
        ));
    }
    super::write_atomically(path, |append| {
        append(&(header.len() as u64).to_le_bytes())?;
        append(&header)?;
        tensors.iter().try_for_each(|(_, tensor)| append(&download(tensor)?))
    })
}
