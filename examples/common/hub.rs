//! Fetches a model's files from the Hugging Face Hub, into the cache that its Python tools use.
//!
//! It honours `HF_ENDPOINT`, `HF_HOME`, `HF_HUB_CACHE`, `HF_TOKEN`, `HF_TOKEN_PATH`,
//! `HF_HUB_OFFLINE`, `HF_HUB_DOWNLOAD_TIMEOUT` and `HF_HUB_DISABLE_PROGRESS_BARS`.

use std::error::Error;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;
use std::{env, fs, io};

use indicatif::{ProgressBar, ProgressStyle};
use ureq::http::{Method, Request};
use ureq::tls::{RootCerts, TlsConfig};

type Result<T> = std::result::Result<T, Box<dyn Error>>;

fn variable(name: &str) -> Option<String> {
    env::var(name).ok().filter(|value| !value.is_empty())
}

fn is_set(name: &str) -> bool {
    variable(name).is_some_and(|value| ["1", "on", "yes", "true"].contains(&&*value.to_lowercase()))
}

fn home() -> PathBuf {
    let user_cache = || {
        variable("XDG_CACHE_HOME")
            .map_or_else(|| env::home_dir().unwrap_or_default().join(".cache"), PathBuf::from)
    };
    variable("HF_HOME").map_or_else(|| user_cache().join("huggingface"), PathBuf::from)
}

/// The directory that holds `files` of the model `repository`, downloading those that it lacks.
pub(crate) fn fetch(repository: &str, files: &[&str]) -> Result<PathBuf> {
    let cache = variable("HF_HUB_CACHE").map_or_else(|| home().join("hub"), PathBuf::from);
    let model = cache.join(format!("models--{}", repository.replace('/', "--")));
    let endpoint = variable("HF_ENDPOINT").unwrap_or_else(|| "https://huggingface.co".to_owned());
    let url = |revision: &str, file: &str| {
        format!("{}/{repository}/resolve/{revision}/{file}", endpoint.trim_end_matches('/'))
    };

    let main = model.join("refs/main");
    let known = fs::read_to_string(&main).ok().map(|commit| commit.trim().to_owned());
    let snapshot = |commit: &str| model.join("snapshots").join(commit);
    if let Some(directory) = known
        .as_deref()
        .map(snapshot)
        .filter(|directory| files.iter().all(|file| directory.join(file).is_file()))
    {
        return Ok(directory);
    }
    if is_set("HF_HUB_OFFLINE") {
        return Err(format!(
            "{repository} is not in {}, and HF_HUB_OFFLINE is set; unset it, or pass --model DIR",
            cache.display()
        )
        .into());
    }

    let hint = |error| {
        format!(
            "cannot fetch {repository} from {endpoint}: {error}; to use a local copy, pass --model DIR"
        )
    };
    let commit = known.map_or_else(|| latest_commit(&url("main", files[0])).map_err(hint), Ok)?;
    let directory = snapshot(&commit);
    for directory in [&directory, &model.join("refs")] {
        fs::create_dir_all(directory)
            .map_err(|error| format!("{}: {error}", directory.display()))?;
    }
    for file in files.iter().filter(|file| !directory.join(file).is_file()) {
        download(&url(&commit, file), &directory, file).map_err(hint)?;
    }
    fs::write(main, commit)?;
    Ok(directory)
}

fn request(method: Method, url: &str, redirects: u32) -> Result<ureq::http::Response<ureq::Body>> {
    let seconds =
        variable("HF_HUB_DOWNLOAD_TIMEOUT").and_then(|seconds| seconds.parse().ok()).unwrap_or(30);
    // ring lacks post-quantum key exchange, but builds in a fraction of the default provider's time.
    #[allow(deprecated)]
    let provider = Arc::new(rustls::crypto::ring::default_provider());
    let tls = TlsConfig::builder()
        .root_certs(RootCerts::PlatformVerifier)
        .unversioned_rustls_crypto_provider(provider)
        .build();
    let config = ureq::Agent::config_builder()
        .tls_config(tls)
        .max_redirects(redirects)
        .timeout_connect(Some(Duration::from_secs(seconds)))
        .timeout_recv_response(Some(Duration::from_secs(seconds)));
    let mut request = Request::builder().method(method).uri(url);
    let saved_token = || {
        fs::read_to_string(
            variable("HF_TOKEN_PATH").map_or_else(|| home().join("token"), PathBuf::from),
        )
        .ok()
    };
    if let Some(token) = variable("HF_TOKEN").or_else(saved_token) {
        request = request.header("Authorization", format!("Bearer {}", token.trim()));
    }
    Ok(config.build().new_agent().run(request.body(())?)?)
}

/// The Hub names the commit in its first answer, before any redirect. A plain mirror may not.
fn latest_commit(url: &str) -> Result<String> {
    let response = request(Method::HEAD, url, 0)?;
    let commit = response.headers().get("x-repo-commit").and_then(|commit| commit.to_str().ok());
    let is_hash =
        |commit: &&str| !commit.is_empty() && commit.chars().all(|c| c.is_ascii_hexdigit());
    Ok(commit.filter(is_hash).unwrap_or("main").to_owned())
}

/// Only a whole file gets its final name.
fn download(url: &str, directory: &Path, file: &str) -> Result<()> {
    let body = request(Method::GET, url, 10)?.into_body();
    let bar = match body.content_length() {
        _ if is_set("HF_HUB_DISABLE_PROGRESS_BARS") => ProgressBar::hidden(),
        Some(bytes) => ProgressBar::new(bytes),
        None => ProgressBar::no_length(),
    };
    bar.set_style(ProgressStyle::with_template(
        "{msg:18} {wide_bar} {bytes}/{total_bytes} {bytes_per_sec}",
    )?);
    bar.set_message(file.to_owned());
    if bar.is_hidden() {
        eprintln!("Downloading {file}");
    }
    let mut partial = tempfile::NamedTempFile::new_in(directory)?;
    io::copy(&mut bar.wrap_read(body.into_reader()), &mut partial)?;
    partial.persist(directory.join(file))?;
    bar.finish();
    Ok(())
}
