//! Fetches a model's files from the Hugging Face Hub, into the cache that its Python tools use.
//!
//! ```no_run
//! let directory = torch_hub::fetch("openai-community/gpt2", &["config.json", "model.safetensors"])?;
//! # Ok::<(), std::io::Error>(())
//! ```
//!
//! `owner/model` follows the branch `main`, and `owner/model@REVISION` names a branch, a tag or a commit. When the Hub
//! cannot be reached, the cache answers. The cached files of a commit need no request at all.
//!
//! A download takes the same lock as `huggingface_hub`, so that each file is fetched once however many processes ask
//! for it. It enters the cache only with the size and the checksum that the Hub gave. If it breaks or stalls, it goes
//! on from where it stopped, also in a later run. A busy server is asked again five times, after waits that double or
//! that it names. The token follows a redirect only within the endpoint's own origin.
//!
//! | Variable | Sets |
//! |---|---|
//! | `HF_ENDPOINT` | The Hub, or a mirror of it |
//! | `HF_HUB_CACHE`, `HUGGINGFACE_HUB_CACHE`, `HF_HOME`, `XDG_CACHE_HOME` | Where the cache is. The first that is set counts |
//! | `HF_TOKEN`, `HUGGING_FACE_HUB_TOKEN`, `HF_TOKEN_PATH` | The token, in place of the one that `hf auth login` saved |
//! | `HF_HUB_DISABLE_IMPLICIT_TOKEN` | That no token is sent |
//! | `HF_HUB_OFFLINE`, `TRANSFORMERS_OFFLINE` | That only the cache is used |
//! | `HF_HUB_ETAG_TIMEOUT`, `HF_HUB_DOWNLOAD_TIMEOUT` | The seconds to wait for a file's details (10) and for its bytes (30) |
//! | `HF_HUB_DISABLE_PROGRESS_BARS` | That no progress is shown |
//! | `HF_HUB_DISABLE_SYMLINKS` | That a snapshot holds files, as it does where links cannot be made |
//! | `HTTPS_PROXY`, `HTTP_PROXY`, `ALL_PROXY`, `NO_PROXY` | An HTTP or SOCKS proxy. Lower case works too |
//!
//! The crate `hf-hub` is not used because it needs Tokio, even behind its blocking interface.

mod cache;
mod client;
mod download;
mod failure;
mod metadata;
mod name;
mod repository;
mod settings;
#[cfg(test)]
mod tests;

use std::io::Result;
use std::path::PathBuf;

pub use self::repository::Repository;

/// The directory that holds these `files` of the model `repository`, once those that it lacks are downloaded.
///
/// Each call looks the revision up anew. To fetch files of one commit in several steps, keep a [`Repository`].
///
/// # Errors
/// As for [`Repository::fetch`].
pub fn fetch(repository: &str, files: &[&str]) -> Result<PathBuf> {
    Repository::new(repository)?.fetch(files)
}

/// Whether `text` could be the name of a model, such as `openai-community/gpt2` or `owner/model@v2`.
pub fn is_name(text: &str) -> bool {
    name::Name::parse(text).is_some_and(|name| name.repository.contains('/'))
}
