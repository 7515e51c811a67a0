//! The Hub's environment variables.

use std::path::PathBuf;
use std::time::Duration;
use std::{env, fs};

use ureq::{Proxy, ProxyProtocol};

const LONGEST_TIMEOUT: Duration = Duration::from_secs(24 * 60 * 60);

pub(crate) struct Settings {
    pub(crate) endpoint: String,
    pub(crate) cache: PathBuf,
    pub(crate) token: Option<String>,
    /// A proxy that cannot be used is an error, since its user does not want a direct connection.
    pub(crate) http_proxy: Result<Option<Proxy>, String>,
    pub(crate) https_proxy: Result<Option<Proxy>, String>,
    pub(crate) metadata_timeout: Duration,
    pub(crate) download_timeout: Duration,
    /// The wait before the second try.
    pub(crate) first_wait: Duration,
    /// The variable that forbids requests.
    pub(crate) offline_by: Option<&'static str>,
    pub(crate) shows_progress: bool,
    pub(crate) makes_links: bool,
}

impl Settings {
    pub(crate) fn new(variable: impl Fn(&str) -> Option<String>) -> Self {
        let variable = |name: &str| {
            variable(name).map(|value| value.trim().to_owned()).filter(|value| !value.is_empty())
        };
        let is_set = |name| {
            variable(name)
                .is_some_and(|it| ["1", "on", "yes", "true"].contains(&&*it.to_lowercase()))
        };
        let user = env::home_dir().unwrap_or_default();
        let path = |name| {
            let path = PathBuf::from(variable(name)?);
            Some(path.strip_prefix("~").map_or(path.clone(), |rest| user.join(rest)))
        };
        let home = path("HF_HOME").unwrap_or_else(|| {
            path("XDG_CACHE_HOME").unwrap_or(user.join(".cache")).join("huggingface")
        });
        let saved = || {
            let text =
                fs::read_to_string(path("HF_TOKEN_PATH").unwrap_or(home.join("token"))).ok()?;
            Some(text.trim_start_matches('\u{feff}').trim().to_owned()).filter(|it| !it.is_empty())
        };
        let token =
            variable("HF_TOKEN").or_else(|| variable("HUGGING_FACE_HUB_TOKEN")).or_else(saved);
        let seconds = |name, default| {
            let given =
                variable(name).and_then(|it| Duration::try_from_secs_f64(it.parse().ok()?).ok());
            given
                .filter(|it| !it.is_zero())
                .unwrap_or(Duration::from_secs(default))
                .min(LONGEST_TIMEOUT)
        };
        let proxy = |own: [&str; 2]| {
            let mut names = own.into_iter().chain(["all_proxy", "ALL_PROXY"]);
            let Some((name, url)) = names.find_map(|name| Some((name, variable(name)?))) else {
                return Ok(None);
            };
            let exceptions = variable("no_proxy").or_else(|| variable("NO_PROXY"));
            // The URL is not quoted, since it may hold a password.
            proxy(&url, &exceptions.unwrap_or_default())
                .map(Some)
                .map_err(|_| format!("{name} is not the URL of an HTTP or a SOCKS proxy"))
        };
        let endpoint = variable("HF_ENDPOINT").unwrap_or("https://huggingface.co".to_owned());
        let cache = path("HF_HUB_CACHE").or_else(|| path("HUGGINGFACE_HUB_CACHE"));
        Self {
            endpoint: endpoint.trim_end_matches('/').to_owned(),
            cache: cache.unwrap_or(home.join("hub")),
            token: token.filter(|_| !is_set("HF_HUB_DISABLE_IMPLICIT_TOKEN")),
            http_proxy: proxy(["http_proxy", "HTTP_PROXY"]),
            https_proxy: proxy(["https_proxy", "HTTPS_PROXY"]),
            metadata_timeout: seconds("HF_HUB_ETAG_TIMEOUT", 10),
            download_timeout: seconds("HF_HUB_DOWNLOAD_TIMEOUT", 30),
            first_wait: Duration::from_millis(500),
            offline_by: ["HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE"]
                .into_iter()
                .find(|it| is_set(it)),
            shows_progress: !is_set("HF_HUB_DISABLE_PROGRESS_BARS"),
            makes_links: !is_set("HF_HUB_DISABLE_SYMLINKS"),
        }
    }
}

/// A proxy as Python reads it: it looks up the Hub's name itself, and an exception covers its subdomains.
fn proxy(url: &str, exceptions: &str) -> Result<Proxy, ureq::Error> {
    let given = Proxy::new(url)?;
    let protocol = match given.protocol() {
        ProxyProtocol::Socks5 => ProxyProtocol::Socks5h,
        other => other,
    };
    let mut proxy = Proxy::builder(protocol).host(given.host()).port(given.port());
    if let Some(username) = given.username() {
        proxy = proxy.username(username).password(given.password().unwrap_or(""));
    }
    for host in exceptions.split(',').map(str::trim).filter(|host| !host.is_empty()) {
        proxy = proxy.no_proxy(host).no_proxy(&format!(".{host}"));
    }
    proxy.build()
}
