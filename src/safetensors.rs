//! Weights in the safetensors format.
//!
//! ```no_run
//! let file = torch::safetensors::SafeTensors::open("model.safetensors")?;
//! let embedding = file.load("wte.weight")?;
//! # Ok::<(), torch::Error>(())
//! ```

use std::collections::BTreeMap;
use std::fmt;
use std::fs::File;
use std::path::{Path, PathBuf};

use ::safetensors::Dtype;
use ::safetensors::tensor::{Metadata, TensorInfo};
use memmap2::Mmap;

use crate::{Error, MAX_RANK, Result, Tensor, bf16, f16};

/// The header's length, as a `u64`, comes before it.
const LENGTH_BYTES: usize = 8;

/// An open safetensors file. It is mapped into memory, and only the tensors that are loaded are
/// read, a chunk at a time. The file must not change while it is open.
pub struct SafeTensors {
    path: PathBuf,
    map: Mmap,
    data_start: usize,
    metadata: Metadata,
}

impl SafeTensors {
    /// Opens a file, and checks its header against its length.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        if path.is_dir() {
            return Err(Error::file(path, "it is a directory; name the .safetensors file in it"));
        }
        let file = File::open(path).map_err(|error| Error::file(path, error))?;
        #[allow(unsafe_code)]
        // SAFETY: there is no safe way to map a file, since another process could change it. The
        // type's docs forbid that, and the bytes are only ever copied out as plain numbers.
        let map = unsafe { Mmap::map(&file) }.map_err(|error| Error::file(path, error))?;
        match ::safetensors::SafeTensors::read_metadata(&map) {
            Ok((header_bytes, metadata)) => Ok(Self {
                path: path.to_owned(),
                map,
                data_start: LENGTH_BYTES + header_bytes,
                metadata,
            }),
            Err(error) => Err(Error::file(path, diagnose(&map, &error))),
        }
    }

    /// The names of its tensors, sorted.
    pub fn names(&self) -> Vec<String> {
        let mut names = self.metadata.offset_keys();
        names.sort_unstable();
        names
    }

    /// The shape of one tensor, if the file has it.
    pub fn shape(&self, name: &str) -> Option<&[usize]> {
        self.metadata.info(name).map(|info| &info.shape[..])
    }

    /// Uploads one tensor to the default device. [`Element`](crate::Element) says which dtype each
    /// stored type becomes: `F16` stays as it is, and `BF16` becomes `F32`.
    #[track_caller]
    pub fn load(&self, name: &str) -> Result<Tensor> {
        let fail = |reason: &dyn fmt::Display| {
            Error::file(&self.path, format_args!("the tensor {name:?} {reason}"))
        };
        let Some(TensorInfo { dtype, shape, data_offsets: (start, end) }) =
            self.metadata.info(name)
        else {
            return Err(fail(&"is not in the file"));
        };
        if shape.len() > MAX_RANK {
            return Err(fail(&format_args!(
                "has {} dimensions, and the limit is {MAX_RANK}",
                shape.len()
            )));
        }
        let bytes = &self.map[self.data_start + start..self.data_start + end];
        let tensor = match dtype {
            Dtype::F32 => Tensor::from_le_bytes::<f32>(bytes, shape),
            Dtype::F16 => Tensor::from_le_bytes::<f16>(bytes, shape),
            Dtype::BF16 => Tensor::from_le_bytes::<bf16>(bytes, shape),
            Dtype::F64 => Tensor::from_le_bytes::<f64>(bytes, shape),
            Dtype::I8 => Tensor::from_le_bytes::<i8>(bytes, shape),
            Dtype::I16 => Tensor::from_le_bytes::<i16>(bytes, shape),
            Dtype::I32 => Tensor::from_le_bytes::<i32>(bytes, shape),
            Dtype::I64 => Tensor::from_le_bytes::<i64>(bytes, shape),
            Dtype::U8 => Tensor::from_le_bytes::<u8>(bytes, shape),
            Dtype::U16 => Tensor::from_le_bytes::<u16>(bytes, shape),
            Dtype::U32 => Tensor::from_le_bytes::<u32>(bytes, shape),
            Dtype::U64 => Tensor::from_le_bytes::<u64>(bytes, shape),
            Dtype::BOOL => Tensor::from_le_bytes::<bool>(bytes, shape),
            other => {
                return Err(fail(&format_args!("is stored as {other}, which is not supported")));
            }
        };
        tensor.map_err(|error| match error {
            Error::OutOfRange { .. } => fail(&format_args!("cannot be loaded: {error}")),
            other => other,
        })
    }
}

impl fmt::Debug for SafeTensors {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("SafeTensors").field("path", &self.path).finish_non_exhaustive()
    }
}

/// Uploads every tensor of a file to the default device.
#[track_caller]
pub fn load(path: impl AsRef<Path>) -> Result<BTreeMap<String, Tensor>> {
    let file = SafeTensors::open(path)?;
    let mut tensors = BTreeMap::new();
    for name in file.names() {
        let tensor = file.load(&name)?;
        tensors.insert(name, tensor);
    }
    Ok(tensors)
}

/// Names the things that people most often have in place of a safetensors file.
fn diagnose(bytes: &[u8], error: &::safetensors::SafeTensorError) -> String {
    use ::safetensors::SafeTensorError::{
        HeaderTooSmall, InvalidHeaderLength, MetadataIncompleteBuffer,
    };
    match (bytes, error) {
        ([], _) => "the file is empty".to_owned(),
        _ if bytes.starts_with(b"version https://git-lfs") => {
            "it is a Git LFS pointer, not the weights; run `git lfs pull`".to_owned()
        }
        ([b'P', b'K', 3, 4, ..] | [0x80, 2, 0x8a, ..], _) => {
            "it is a pickled PyTorch checkpoint; save it with `safetensors.torch.save_file`"
                .to_owned()
        }
        (_, HeaderTooSmall | InvalidHeaderLength | MetadataIncompleteBuffer) => {
            format!(
                "its {} bytes are not the length that its header gives; it may be truncated",
                bytes.len()
            )
        }
        _ => format!("it is not a safetensors file: {error}"),
    }
}
