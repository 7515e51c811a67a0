//! Which files of a repository on the Hub a model needs.

use std::io;
use std::path::PathBuf;

use super::{ADAPTER, config, json, refuse_adapter, tokenizer};

const INDEX: &str = "model.safetensors.index.json";

/// Downloads what [`Source::directory`](super::Source::directory) reads.
pub(in crate::source) fn fetch(name: &str) -> io::Result<PathBuf> {
    // Its first fetch fixes the commit.
    let mut repository = torch_hub::Repository::new(name)?;
    let directory = repository.fetch(&["config.json"])?;
    // Offline, a file that is not in the cache may as well not exist.
    let mut has = |file: &str| match repository.fetch(&[file]) {
        Err(error)
            if matches!(error.kind(), io::ErrorKind::NotFound | io::ErrorKind::Unsupported) =>
        {
            Ok(false)
        }
        other => other.map(|_| true),
    };
    for file in ["generation_config.json", ADAPTER[0]] {
        has(file)?;
    }
    // Before gigabytes are fetched.
    refuse_adapter(&directory).and_then(|()| config::read(&directory)).map_err(io::Error::other)?;
    for file in tokenizer::FILES {
        has(file)?;
    }
    if has("model.safetensors")? || !has(INDEX)? {
        return repository.fetch(&["model.safetensors"]);
    }
    let index = json(&directory, INDEX).map_err(io::Error::other)?.unwrap_or_default();
    let homes = index.get("weight_map").and_then(|it| it.as_object()).into_iter().flatten();
    repository.fetch(&homes.filter_map(|(_, file)| file.as_str()).collect::<Vec<_>>())
}
