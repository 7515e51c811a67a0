//! Fetches a model's files from the Hugging Face Hub, into the cache that its Python tools use.
//!
//! A download shows its progress, is tried again if it breaks or stalls, and goes on from where it stopped, also in
//! a later run. It honours `HF_ENDPOINT`, `HF_HOME`, `HF_HUB_CACHE`, `HF_TOKEN`, `HF_TOKEN_PATH`, `HF_HUB_OFFLINE`,
//! `HF_HUB_DOWNLOAD_TIMEOUT`, `HF_HUB_DISABLE_PROGRESS_BARS` and `HF_HUB_DISABLE_IMPLICIT_TOKEN`.
//!
//! ```no_run
//! let directory = torch_hub::fetch("openai-community/gpt2", &["config.json", "model.safetensors"])?;
//! # Ok::<(), std::io::Error>(())
//! ```

mod download;
mod settings;
#[cfg(test)]
mod tests;

use std::fs;
use std::io::{Error, ErrorKind, Result};
use std::path::PathBuf;

use self::settings::Settings;

/// The directory that holds these `files` of the model `repository`, once those that it lacks are downloaded.
///
/// # Errors
/// [`ErrorKind::NotFound`] if the model has no such file. That is remembered, so asking again needs no network.
pub fn fetch(repository: &str, files: &[&str]) -> Result<PathBuf> {
    fetch_with(&Settings::new(|name| std::env::var(name).ok()), repository, files)
}

/// Whether `text` could be the name of a model, such as `openai-community/gpt2`.
pub fn is_name(text: &str) -> bool {
    text.split('/').count() == 2 && is_plain_path(text)
}

/// Whether it is the same in a URL and on any disk, and stays inside its folder.
fn is_plain_path(path: &str) -> bool {
    let is_plain = |c: char| c.is_ascii_alphanumeric() || "-_.".contains(c);
    path.split('/')
        .all(|part| !part.is_empty() && !part.starts_with('.') && part.chars().all(is_plain))
}

fn fetch_with(settings: &Settings, repository: &str, files: &[&str]) -> Result<PathBuf> {
    if let Some(name) = files.iter().chain([&repository]).find(|name| !is_plain_path(name)) {
        return Err(Error::new(
            ErrorKind::InvalidInput,
            format!("{name:?} is no name of a model or of its file"),
        ));
    }
    let model = settings.cache.join(format!("models--{}", repository.replace('/', "--")));
    let url = |revision: &str, file: &str| {
        format!("{}/{repository}/resolve/{revision}/{file}", settings.endpoint)
    };
    let about = |file: &str, error: Error| {
        let from = if settings.is_offline {
            settings.cache.display().to_string()
        } else {
            settings.endpoint.clone()
        };
        Error::new(error.kind(), format!("cannot get {file} of {repository} from {from}: {error}"))
    };

    let main = model.join("refs/main");
    let commit = match (fs::read_to_string(&main), files.first()) {
        (Ok(commit), _) if is_plain_path(commit.trim()) => commit.trim().to_owned(),
        (_, None) => "main".to_owned(),
        (_, Some(file)) => {
            download::latest_commit(settings, &url("main", file)).map_err(|it| about(file, it))?
        }
    };
    let directory = model.join("snapshots").join(&commit);
    for file in files.iter().filter(|file| !directory.join(file).is_file()) {
        let absent = model.join(".no_exist").join(&commit).join(file);
        let partial =
            model.join("blobs").join(format!("{commit}-{}.incomplete", file.replace('/', "--")));
        let get = || {
            if absent.exists() {
                return Err(download::not_found());
            }
            let outcome =
                download::file(settings, &url(&commit, file), &partial, &directory.join(file));
            if outcome.as_ref().is_err_and(|error| error.kind() == ErrorKind::NotFound)
                && main.exists()
            {
                write(&absent, "")?;
            }
            outcome.and_then(|()| write(&main, &commit))
        };
        get().map_err(|error| about(file, error))?;
    }
    Ok(directory)
}

fn write(path: &std::path::Path, text: &str) -> Result<()> {
    download::make_parent(path)?;
    fs::write(path, text)
}
