//! A LoRA adapter's files.

use std::fmt;
use std::path::Path;

use torch::safetensors::SafeTensors;

use crate::source::hugging_face::adapter::Scaling;
use crate::{Error, Result};

/// A LoRA adapter as PEFT saves it, for [`Model::with_adapters`](crate::Model::with_adapters).
pub struct Adapter {
    /// What errors call it.
    pub(crate) name: String,
    pub(crate) scaling: Scaling,
    pub(crate) file: SafeTensors,
}

impl Adapter {
    /// Reads and checks the headers in a directory with `adapter_config.json` and `adapter_model.safetensors`.
    pub fn open(directory: impl AsRef<Path>) -> Result<Self> {
        let (directory, name) = (directory.as_ref(), directory.as_ref().display().to_string());
        let scaling = Scaling::open(directory).map_err(|reason| Error::model(&name, reason))?;
        let file = SafeTensors::open(directory.join("adapter_model.safetensors"))?;
        Ok(Self { name, scaling, file })
    }

    /// The same for the contents of those two files, as a browser or an engine's assets have them. Errors call it
    /// `name`.
    pub fn from_bytes(
        name: &str,
        config: &str,
        weights: impl AsRef<[u8]> + Send + Sync + 'static,
    ) -> Result<Self> {
        let scaling = Scaling::parse(config).map_err(|reason| Error::model(name, reason))?;
        Ok(Self { name: name.to_owned(), scaling, file: SafeTensors::from_bytes(name, weights)? })
    }
}

impl fmt::Debug for Adapter {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Adapter").field("name", &self.name).finish_non_exhaustive()
    }
}
