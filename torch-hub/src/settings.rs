//! The Hub's environment variables.

use std::path::PathBuf;
use std::time::Duration;
use std::{env, fs};

pub(crate) struct Settings {
    pub(crate) endpoint: String,
    pub(crate) cache: PathBuf,
    pub(crate) token: Option<String>,
    pub(crate) timeout: Duration,
    pub(crate) is_offline: bool,
    pub(crate) shows_progress: bool,
}

impl Settings {
    pub(crate) fn new(variable: impl Fn(&str) -> Option<String>) -> Self {
        let variable = |name| variable(name).filter(|value| !value.is_empty());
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
        let saved = || fs::read_to_string(path("HF_TOKEN_PATH").unwrap_or(home.join("token"))).ok();
        let token = variable("HF_TOKEN")
            .or_else(saved)
            .filter(|_| !is_set("HF_HUB_DISABLE_IMPLICIT_TOKEN"));
        let seconds = variable("HF_HUB_DOWNLOAD_TIMEOUT")
            .and_then(|it| Duration::try_from_secs_f64(it.parse().ok()?).ok());
        Self {
            endpoint: variable("HF_ENDPOINT")
                .as_deref()
                .unwrap_or("https://huggingface.co")
                .trim_end_matches('/')
                .to_owned(),
            cache: path("HF_HUB_CACHE").unwrap_or(home.join("hub")),
            token: token.map(|token| token.trim().to_owned()),
            timeout: seconds.unwrap_or(Duration::from_secs(30)),
            is_offline: is_set("HF_HUB_OFFLINE"),
            shows_progress: !is_set("HF_HUB_DISABLE_PROGRESS_BARS"),
        }
    }
}
