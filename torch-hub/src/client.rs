//! One request to the Hub, with its redirects.

use std::io::ErrorKind;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use ureq::http::{Method, Request, Uri};
use ureq::tls::{RootCerts, TlsConfig};

use crate::failure::Failure;
use crate::name::is_hex;
use crate::settings::Settings;

pub(crate) type Response = ureq::http::Response<ureq::Body>;

const MAX_REDIRECTS: usize = 20;

pub(crate) struct Client {
    pub(crate) settings: Settings,
    agent: ureq::Agent,
}

impl Client {
    pub(crate) fn new(settings: Settings) -> Self {
        // ring lacks post-quantum key exchange, but builds in a fraction of the default provider's time.
        #[allow(deprecated)]
        let provider = Arc::new(rustls::crypto::ring::default_provider());
        let tls = TlsConfig::builder()
            .root_certs(RootCerts::PlatformVerifier)
            .unversioned_rustls_crypto_provider(provider);
        let config = ureq::Agent::config_builder()
            .tls_config(tls.build())
            .user_agent(concat!("torch-hub/", env!("CARGO_PKG_VERSION")))
            .http_status_as_error(false)
            .max_redirects(0);
        Self { settings, agent: config.build().new_agent() }
    }

    /// The answer that describes a file. For a large file, that is the redirect to where its bytes are.
    pub(crate) fn head(&self, url: &str) -> Result<Response, Failure> {
        self.follow(Method::HEAD, url, 0, self.settings.metadata_timeout)
    }

    /// Asks for the bytes from `start` on, which then have `patience` to arrive.
    pub(crate) fn get(
        &self,
        url: &str,
        start: u64,
        patience: Duration,
    ) -> Result<Response, Failure> {
        self.follow(Method::GET, url, start, patience)
    }

    fn follow(
        &self,
        method: Method,
        url: &str,
        start: u64,
        patience: Duration,
    ) -> Result<Response, Failure> {
        let mut url = parse(url)?;
        let home = origin(&url);
        for _ in 0..MAX_REDIRECTS {
            let mut request =
                Request::builder().method(&method).uri(&url).header("Accept-Encoding", "identity");
            if let Some(token) = self.settings.token.as_ref().filter(|_| origin(&url) == home) {
                request = request.header("Authorization", format!("Bearer {token}"));
            }
            if start > 0 {
                request = request.header("Range", format!("bytes={start}-"));
            }
            let request = request.body(()).map_err(|_| {
                Failure::Final(
                    ErrorKind::InvalidInput,
                    "the token is not one line of text".to_owned(),
                )
            })?;
            let response = accepted(self.send(request, patience)?)?;
            let is_redirect = response.status().is_redirection();
            let Some(location) = header(&response, "location").filter(|_| is_redirect) else {
                return Ok(response);
            };
            url = join(&url, location)?;
            let is_description =
                header(&response, "x-linked-etag").is_some() || origin(&url) != home;
            if method == Method::HEAD && is_description && commit(&response).is_some() {
                return Ok(response);
            }
        }
        Err(Failure::invalid(format!("the server redirects more than {MAX_REDIRECTS} times")))
    }

    fn send(&self, request: Request<()>, patience: Duration) -> Result<Response, Failure> {
        let Settings { http_proxy, https_proxy, .. } = &self.settings;
        let proxy =
            if request.uri().scheme_str() == Some("http") { http_proxy } else { https_proxy };
        let proxy =
            proxy.clone().map_err(|reason| Failure::Final(ErrorKind::InvalidInput, reason))?;
        let request = (self.agent.configure_request(request).proxy(proxy))
            .timeout_resolve(Some(patience))
            .timeout_connect(Some(patience))
            .timeout_recv_response(Some(patience))
            .timeout_recv_body(Some(patience));
        self.agent.run(request.build()).map_err(|error| Failure::Connection(error.to_string()))
    }
}

pub(crate) fn header<'a>(response: &'a Response, name: &str) -> Option<&'a str> {
    response.headers().get(name)?.to_str().ok()
}

pub(crate) fn commit(response: &Response) -> Option<String> {
    header(response, "x-repo-commit").filter(|it| is_hex(it)).map(str::to_owned)
}

fn accepted(response: Response) -> Result<Response, Failure> {
    let (status, code) = (response.status().as_u16(), header(&response, "x-error-code"));
    let refusal = |advice| {
        Failure::Final(
            ErrorKind::PermissionDenied,
            format!("the server refuses it ({status}); {advice}"),
        )
    };
    Err(match (status, code) {
        (200..=399 | 416, _) => return Ok(response),
        (_, Some("RevisionNotFound")) => Failure::NoRevision,
        (_, Some("GatedRepo")) => refusal("accept the model's terms on its page, and set HF_TOKEN"),
        (401 | 403, _) | (_, Some("RepoNotFound")) => {
            refusal("check its name, or set HF_TOKEN if it is private or gated")
        }
        (404, _) => {
            Failure::NoFile { commit: commit(&response).filter(|_| code == Some("EntryNotFound")) }
        }
        (408 | 429 | 500..=599, _) => Failure::Busy { status, wait: asked_wait(&response) },
        _ => {
            Failure::Final(ErrorKind::Other, format!("the server answers with the status {status}"))
        }
    })
}

/// The wait in `Retry-After`, as seconds or a date, or after a 429 in `RateLimit: "api";r=0;t=55`.
fn asked_wait(response: &Response) -> Option<Duration> {
    let seconds = |text: &str| text.trim().parse().ok().map(Duration::from_secs);
    let until = |text| httpdate::parse_http_date(text).ok()?.duration_since(SystemTime::now()).ok();
    let window = || {
        let limit = header(response, "ratelimit").filter(|_| response.status() == 429)?;
        seconds(limit.split(';').find_map(|part| part.trim().strip_prefix("t="))?)
    };
    header(response, "retry-after")
        .and_then(|text| seconds(text).or_else(|| until(text)))
        .or_else(window)
}

fn parse(url: &str) -> Result<Uri, Failure> {
    let parsed =
        url.parse::<Uri>().ok().filter(|it| matches!(it.scheme_str(), Some("http" | "https")));
    parsed.ok_or_else(|| {
        Failure::Final(ErrorKind::InvalidInput, format!("{url:?} is no http:// or https:// URL"))
    })
}

/// Where a `Location` leads from `base`.
fn join(base: &Uri, location: &str) -> Result<Uri, Failure> {
    let (scheme, authority) =
        (base.scheme_str().unwrap_or(""), base.authority().map_or("", |it| it.as_str()));
    let folder = base.path().rsplit_once('/').map_or("", |(folder, _)| folder);
    parse(&match location.split('/').next() {
        _ if location.starts_with("//") => format!("{scheme}:{location}"),
        Some("") => format!("{scheme}://{authority}{location}"),
        Some(first) if first.ends_with(':') => location.to_owned(),
        _ => format!("{scheme}://{authority}{folder}/{location}"),
    })
}

/// Whether it is HTTPS, its host and its port.
fn origin(url: &Uri) -> (bool, String, u16) {
    let is_secure = url.scheme_str() == Some("https");
    let host = match url.host().unwrap_or("").to_lowercase() {
        short if short == "hf.co" => "huggingface.co".to_owned(),
        host => host,
    };
    (is_secure, host, url.port_u16().unwrap_or(if is_secure { 443 } else { 80 }))
}
