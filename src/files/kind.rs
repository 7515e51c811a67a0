//! Tells what a file is by its first bytes, for a loader that was given another kind than its own.

/// How many of a file's first bytes tell its kind.
pub(super) const TELLING_BYTES: usize = 1024;

/// What people have in place of the file that a loader wants.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Kind {
    Empty,
    SafeTensors,
    Npy,
    Npz,
    Pickle,
    Onnx,
    Gguf,
    Hdf5,
    Archive,
    LfsPointer,
    WebPage,
}

impl Kind {
    pub(super) fn of(bytes: &[u8]) -> Option<Self> {
        let start = &bytes[..bytes.len().min(TELLING_BYTES)];
        let has = |text: &str| start.windows(text.len()).any(|it| it == text.as_bytes());
        let text = start.strip_prefix("\u{feff}".as_bytes()).unwrap_or(start).trim_ascii_start();
        Some(match start {
            [] => Self::Empty,
            [_, _, _, _, 0, 0, 0, 0, b'{', ..] => Self::SafeTensors,
            [0x93, b'N', b'U', b'M', b'P', b'Y', ..] => Self::Npy,
            // A zip archive starts with the name of its first file.
            [b'P', b'K', 3, 4, ..] if has(".pkl") || has("/data/") => Self::Pickle,
            [b'P', b'K', 3, 4, ..] if has(".npy") => Self::Npz,
            [b'P', b'K', 3, 4, ..] | [0x1f, 0x8b, ..] => Self::Archive,
            [0x80, 2..=5, ..] => Self::Pickle,
            [b'G', b'G', b'U', b'F', ..] => Self::Gguf,
            [0x89, b'H', b'D', b'F', ..] => Self::Hdf5,
            // Protocol buffers: the field `ir_version`, and the tag of another field of a model.
            [0x08, 1..=32, 0x12 | 0x1a | 0x22 | 0x28 | 0x32 | 0x3a | 0x42, ..] => Self::Onnx,
            _ if text.starts_with(b"version https://git-lfs") => Self::LfsPointer,
            _ if text.starts_with(b"<") => Self::WebPage,
            _ => return None,
        })
    }

    /// What it is, and what to do with it.
    pub(super) fn advice(self) -> &'static str {
        match self {
            Self::Empty => "the file is empty",
            Self::SafeTensors => "it is a safetensors file; open it with `torch::safetensors`",
            Self::Npy => "it is a .npy file; load it with `torch::npy`",
            Self::Npz => "it is a .npz archive; unzip it, and load its files with `torch::npy`",
            Self::Pickle => {
                "it is a pickled PyTorch checkpoint; load it in Python, and save its tensors with \
                 `safetensors.torch.save_file`"
            }
            Self::Onnx => "it is an ONNX model; open it with the package `torch-onnx`",
            Self::Gguf => "it is a GGUF model; open it with `torch::gguf`",
            Self::Hdf5 => {
                "it is an HDF5 file; in Python, save its arrays with `safetensors.numpy.save_file`"
            }
            Self::Archive => "it is a compressed archive; unpack it",
            Self::LfsPointer => "it is a Git LFS pointer, not the weights; run `git lfs pull`",
            Self::WebPage => {
                "it is a web page; download the file itself, which may take signing in, and not the \
                 page about it"
            }
        }
    }
}
