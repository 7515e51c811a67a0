//! One file over HTTP.

use std::fs::{self, File};
use std::io::{self, Error, ErrorKind, Result, Seek};
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use indicatif::{ProgressBar, ProgressStyle};
use ureq::http::{Method, Request, Response, StatusCode};
use ureq::tls::{RootCerts, TlsConfig};

use crate::Settings;

/// How many tries in a row may bring nothing new.
const TRIES: u32 = 3;

pub(crate) fn not_found() -> Error {
    Error::new(ErrorKind::NotFound, "there is no such file")
}

pub(crate) fn make_parent(path: &Path) -> Result<()> {
    let made = path.parent().map_or(Ok(()), fs::create_dir_all);
    made.map_err(|error| Error::other(format!("{}: {error}", path.display())))
}

/// Asks for the bytes from `start` on, which then have `patience` to arrive.
fn request(
    settings: &Settings,
    method: Method,
    url: &str,
    start: u64,
    patience: Duration,
) -> Result<Response<ureq::Body>> {
    if settings.is_offline {
        return Err(Error::new(
            ErrorKind::Unsupported,
            "it is not there, and HF_HUB_OFFLINE is set",
        ));
    }
    // ring lacks post-quantum key exchange, but builds in a fraction of the default provider's time.
    #[allow(deprecated)]
    let provider = Arc::new(rustls::crypto::ring::default_provider());
    let tls = TlsConfig::builder()
        .root_certs(RootCerts::PlatformVerifier)
        .unversioned_rustls_crypto_provider(provider);
    let config = ureq::Agent::config_builder()
        .tls_config(tls.build())
        .http_status_as_error(false)
        .max_redirects(if method == Method::HEAD { 0 } else { 10 })
        .timeout_connect(Some(settings.timeout))
        .timeout_recv_response(Some(patience))
        .timeout_recv_body(Some(patience));
    let mut request = Request::builder().method(method).uri(url);
    if let Some(token) = &settings.token {
        request = request.header("Authorization", format!("Bearer {token}"));
    }
    if start > 0 {
        request = request.header("Range", format!("bytes={start}-"));
    }
    let response = config
        .build()
        .new_agent()
        .run(request.body(()).map_err(Error::other)?)
        .map_err(Error::other)?;
    match response.status().as_u16() {
        404 => Err(not_found()),
        status @ (401 | 403) => Err(Error::new(
            ErrorKind::PermissionDenied,
            format!(
                "the server refuses it ({status}); check its name, or set HF_TOKEN if it is private or gated"
            ),
        )),
        200..=399 | 416 => Ok(response),
        status => Err(Error::other(format!("the server answers with the status {status}"))),
    }
}

/// The Hub names the commit in its first answer, before any redirect. A plain mirror may not.
pub(crate) fn latest_commit(settings: &Settings, url: &str) -> Result<String> {
    let response = request(settings, Method::HEAD, url, 0, settings.timeout)?;
    let commit = response.headers().get("x-repo-commit").and_then(|commit| commit.to_str().ok());
    let is_hash =
        |commit: &&str| !commit.is_empty() && commit.chars().all(|c| c.is_ascii_hexdigit());
    Ok(commit.filter(is_hash).unwrap_or("main").to_owned())
}

/// Only a whole file gets its final name.
///
/// A stalled body looks like a slow one. So each try has a time limit, and the next goes on where it stopped.
pub(crate) fn file(settings: &Settings, url: &str, partial: &Path, whole: &Path) -> Result<()> {
    let bar =
        if settings.shows_progress { ProgressBar::no_length() } else { ProgressBar::hidden() };
    bar.set_style(
        ProgressStyle::with_template("{msg:18} {wide_bar} {bytes}/{total_bytes} {bytes_per_sec}")
            .map_err(Error::other)?,
    );
    bar.set_message(whole.file_name().unwrap_or_default().display().to_string());

    let (mut patience, mut furthest, mut failures) = (settings.timeout, 0, 0);
    let outcome = loop {
        let error = match go_on(settings, url, partial, patience, &bar) {
            Err(error) if error.kind() == ErrorKind::Other => error,
            outcome => break outcome,
        };
        failures = if bar.position() > furthest { 0 } else { failures + 1 };
        if failures == TRIES {
            break Err(error);
        }
        // A server that cannot resume needs the time to send it all.
        patience *= if failures > 0 { 2 } else { 1 };
        furthest = furthest.max(bar.position());
    };
    outcome?;
    bar.finish();
    make_parent(whole)?;
    // Another process may have fetched it at the same time.
    fs::rename(partial, whole).or_else(|error| if whole.is_file() { Ok(()) } else { Err(error) })
}

/// One try. An error of the kind `Other` is worth another.
fn go_on(
    settings: &Settings,
    url: &str,
    partial: &Path,
    patience: Duration,
    bar: &ProgressBar,
) -> Result<()> {
    let known = fs::metadata(partial).map_or(0, |it| it.len());
    let response = request(settings, Method::GET, url, known, patience)?;
    if response.body().mime_type() == Some("text/html") && response.status().is_success() {
        let reason = "the server sent a web page; the network may need signing in";
        return Err(Error::new(ErrorKind::InvalidData, reason));
    }
    make_parent(partial)?;
    let mut file = File::options().create(true).write(true).truncate(false).open(partial)?;
    let start = if response.status() == StatusCode::PARTIAL_CONTENT { known } else { 0 };
    // The file is not cut otherwise: whoever else is writing to it puts the same bytes in the same places.
    if !response.status().is_success() {
        file.set_len(0)?;
        return Err(Error::other("the server cannot go on from where the last try stopped"));
    }
    file.seek(io::SeekFrom::Start(start))?;
    bar.set_position(start);
    response.body().content_length().inspect(|rest| bar.set_length(start + rest));
    io::copy(&mut bar.wrap_read(response.into_body().into_reader()), &mut file)
        .map(drop)
        .map_err(Error::other)
}
