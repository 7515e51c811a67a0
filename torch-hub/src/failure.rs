//! Why a try failed, and whether and when to make another.

use std::io::{self, ErrorKind};
use std::path::Path;
use std::time::Duration;
use std::{fmt, thread};

/// How many more tries follow one that brought nothing new.
const RETRIES: u32 = 5;
/// The Hub counts requests in windows of five minutes.
const LONGEST_WAIT: Duration = Duration::from_secs(6 * 60);

#[derive(Debug)]
pub(crate) enum Failure {
    /// No answer came, or it broke off.
    Connection(String),
    /// The server is overloaded or limits our rate, and may have said for how long.
    Busy { status: u16, wait: Option<Duration> },
    /// A 404. It has a commit if the Hub itself says that this commit lacks the file, and is not just any server's.
    NoFile { commit: Option<String> },
    /// The repository lacks the branch, tag or commit.
    NoRevision,
    /// Another try would give the same.
    Final(ErrorKind, String),
}

impl Failure {
    /// An error of the cache's disk. Callers take two of the kinds for a file that the model lacks.
    pub(crate) fn disk(path: &Path, error: io::Error) -> Self {
        let kind = match error.kind() {
            ErrorKind::NotFound | ErrorKind::Unsupported => ErrorKind::Other,
            kind => kind,
        };
        Self::Final(kind, format!("{}: {error}", path.display()))
    }

    pub(crate) fn invalid(reason: impl Into<String>) -> Self {
        Self::Final(ErrorKind::InvalidData, reason.into())
    }

    pub(crate) fn kind(&self) -> ErrorKind {
        match self {
            Self::Connection(_) | Self::Busy { .. } => ErrorKind::Other,
            Self::NoFile { .. } => ErrorKind::NotFound,
            Self::NoRevision => ErrorKind::InvalidInput,
            Self::Final(kind, _) => *kind,
        }
    }
}

impl fmt::Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Connection(reason) => write!(f, "the connection failed ({reason})"),
            Self::Busy { status, wait: None } => {
                write!(f, "the server answers with the status {status}")
            }
            Self::Busy { status, wait: Some(wait) } => {
                write!(
                    f,
                    "the server answers with the status {status}, and asks for a wait of {} s",
                    wait.as_secs()
                )
            }
            Self::NoFile { .. } => f.write_str("there is no such file"),
            Self::NoRevision => f.write_str("there is no such branch, tag or commit"),
            Self::Final(_, reason) => f.write_str(reason),
        }
    }
}

/// The waits between tries, each twice the last.
pub(crate) struct Backoff {
    first_wait: Duration,
    pub(crate) retries: u32,
}

impl Backoff {
    pub(crate) fn new(first_wait: Duration) -> Self {
        Self { first_wait, retries: 0 }
    }

    /// Waits for the next try, or gives the failure back if there is to be none.
    pub(crate) fn wait(&mut self, failure: Failure) -> Result<(), Failure> {
        let asked = match failure {
            Failure::Connection(_) => Duration::ZERO,
            Failure::Busy { wait, .. } => wait.unwrap_or_default(),
            _ => return Err(failure),
        };
        if self.retries == RETRIES || asked > LONGEST_WAIT {
            return Err(failure);
        }
        let wait = asked.max(self.first_wait * (1 << self.retries));
        log::warn!("{failure}; asking the Hub again in {wait:.1?}");
        thread::sleep(wait);
        self.retries += 1;
        Ok(())
    }
}
