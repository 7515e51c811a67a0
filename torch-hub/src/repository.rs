//! Decides for each file between the Hub and the cache, and keeps all files to one commit.

use std::collections::BTreeSet;
use std::io::{self, ErrorKind};
use std::path::PathBuf;
use std::{fmt, thread};

use crate::cache::Cache;
use crate::client::Client;
use crate::download::Download;
use crate::failure::{Backoff, Failure};
use crate::metadata::Metadata;
use crate::name::{Name, is_commit, is_plain_path};
use crate::settings::Settings;

/// A model on the Hub, at one commit: the one that its revision names when the first file is fetched.
///
/// ```no_run
/// let mut repository = torch_hub::Repository::new("openai-community/gpt2@main")?;
/// let config = std::fs::read(repository.fetch(&["config.json"])?.join("config.json"))?;
/// let directory = repository.fetch(&["model.safetensors"])?; // of that commit, even if `main` has moved
/// # Ok::<(), std::io::Error>(())
/// ```
///
/// The cache takes a branch's new commit when this is dropped, unless a fetch has failed. So an update that breaks off
/// leaves the older files to open offline.
pub struct Repository {
    name: Name,
    client: Client,
    cache: Cache,
    commit: Option<String>,
    contact: Contact,
    fetched: BTreeSet<String>,
    has_failed: bool,
}

/// How requests have gone so far.
#[derive(PartialEq)]
enum Contact {
    Untried,
    Answered,
    /// One has failed, so the cache answers whatever it can.
    Failed,
    /// Only the cache is used, for this reason.
    Offline(String),
}

impl Repository {
    /// Takes `owner/model` or `owner/model@REVISION`, and reads the environment. It makes no request.
    ///
    /// # Errors
    /// [`ErrorKind::InvalidInput`] if `name` has another form.
    pub fn new(name: &str) -> io::Result<Self> {
        Self::with(Settings::new(|name| std::env::var(name).ok()), name)
    }

    pub(crate) fn with(settings: Settings, name: &str) -> io::Result<Self> {
        let name = Name::parse(name).ok_or_else(|| {
            let reason = format!(
                "{name:?} is no name of a model; write owner/model or owner/model@REVISION"
            );
            io::Error::new(ErrorKind::InvalidInput, reason)
        })?;
        let offline = settings.offline_by.map(|variable| format!("{variable} is set"));
        Ok(Self {
            cache: Cache::new(&settings, &name.repository),
            client: Client::new(settings),
            commit: Some(name.revision.clone()).filter(|it| is_commit(it)),
            contact: offline.map_or(Contact::Untried, Contact::Offline),
            fetched: BTreeSet::new(),
            has_failed: false,
            name,
        })
    }

    /// The directory that holds these `files`, once those that it lacks are downloaded.
    ///
    /// # Errors
    /// - [`ErrorKind::NotFound`] if the model has no such file.
    /// - [`ErrorKind::Unsupported`] if the cache lacks the file and stands in for the Hub: by a variable, or since it
    ///   has other files of the model and the Hub has not been reached.
    /// - Another kind for any other failure, which says nothing of whether the file exists.
    pub fn fetch(&mut self, files: &[&str]) -> io::Result<PathBuf> {
        if let Some(file) = files.iter().find(|file| !is_plain_path(file)) {
            let reason = format!("{file:?} is no name of a model's file");
            return Err(io::Error::new(ErrorKind::InvalidInput, reason));
        }
        for &file in files {
            if self.fetched.contains(file) {
                continue;
            }
            if let Err(failure) = self.fetch_file(file) {
                self.has_failed |= failure.kind() != ErrorKind::NotFound;
                let (Name { repository, revision }, settings) = (&self.name, &self.client.settings);
                let from = match self.contact {
                    Contact::Offline(_) => settings.cache.display().to_string(),
                    _ => settings.endpoint.clone(),
                };
                let at = if revision == "main" { String::new() } else { format!("@{revision}") };
                let reason =
                    format!("cannot get {file} of {repository}{at} from {from}: {failure}");
                return Err(io::Error::new(failure.kind(), reason));
            }
            self.fetched.insert(file.to_owned());
        }
        if self.cache.commit_of(&self.name.revision).is_none() {
            self.save_commit();
        }
        Ok(self.cache.snapshot(&self.cached_commit().unwrap_or(self.name.revision.clone())))
    }

    fn cached_commit(&self) -> Option<String> {
        self.commit.clone().or_else(|| self.cache.commit_of(&self.name.revision))
    }

    fn fetch_file(&mut self, file: &str) -> Result<(), Failure> {
        if self.commit.as_ref().is_some_and(|it| is_commit(it) && self.cache.is_settled(it, file)) {
            return Ok(());
        }
        let cached = self.cached_commit();
        let has_snapshot = cached.as_ref().is_some_and(|it| self.cache.snapshot(it).is_dir());
        let is_here =
            cached.as_ref().is_some_and(|it| self.cache.snapshot(it).join(file).is_file());
        let is_absent = cached.as_ref().is_some_and(|it| self.cache.is_absent(it, file));
        let cache_knows = is_here || is_absent;

        if matches!(self.contact, Contact::Untried | Contact::Answered)
            || (self.contact == Contact::Failed && !cache_knows)
        {
            // With a snapshot and no sign of a network, a player should not sit through every try.
            let may_go_offline = has_snapshot && self.contact != Contact::Answered;
            let gives_up = |failure: &Failure, retries| {
                cache_knows
                    || (may_go_offline && retries > 0 && matches!(failure, Failure::Connection(_)))
            };
            match self.describe(file, gives_up) {
                Ok(metadata) => return self.download(file, &metadata),
                Err(Failure::NoFile { commit: Some(commit) }) => {
                    return Err(self.note_absence(file, commit));
                }
                Err(failure @ Failure::NoRevision) if self.commit.is_none() => return Err(failure),
                Err(failure) if cache_knows => {
                    log::info!(
                        "the cache answers for {file} of {}: {failure}",
                        self.name.repository
                    );
                    if self.contact == Contact::Untried {
                        self.contact = Contact::Failed;
                    }
                }
                Err(failure @ Failure::Connection(_)) if may_go_offline => {
                    self.contact = Contact::Offline(failure.to_string());
                }
                Err(failure) => return Err(failure),
            }
        }
        self.commit = cached;
        match &self.contact {
            _ if is_here => Ok(()),
            Contact::Offline(reason) if !is_absent => Err(Failure::Final(
                ErrorKind::Unsupported,
                format!("it is not there, and {reason}"),
            )),
            _ => Err(Failure::NoFile { commit: None }),
        }
    }

    fn url(&self, file: &str) -> String {
        let revision = self.commit.as_ref().unwrap_or(&self.name.revision).replace('/', "%2F");
        format!(
            "{}/{}/resolve/{revision}/{file}",
            self.client.settings.endpoint, self.name.repository
        )
    }

    /// Asks the Hub about a file. `gives_up` takes a failure and the number of retries so far.
    fn describe(
        &self,
        file: &str,
        gives_up: impl Fn(&Failure, u32) -> bool,
    ) -> Result<Metadata, Failure> {
        let mut backoff = Backoff::new(self.client.settings.first_wait);
        loop {
            match self.client.head(&self.url(file)) {
                Ok(response) => return Metadata::new(file, &response),
                Err(failure) if gives_up(&failure, backoff.retries) => return Err(failure),
                Err(failure) => backoff.wait(failure)?,
            }
        }
    }

    /// Keeps to the commit that the Hub has named, and refuses a second one.
    fn keep_to(&mut self, commit: &str) -> Result<(), Failure> {
        self.contact = Contact::Answered;
        match self.commit.get_or_insert_with(|| commit.to_owned()) {
            own if own == commit => Ok(()),
            own => Err(Failure::invalid(format!(
                "the server answers for the commit {commit}, and not for {own}"
            ))),
        }
    }

    fn note_absence(&mut self, file: &str, commit: String) -> Failure {
        if let Err(failure) = self.keep_to(&commit) {
            return failure;
        }
        // The mark serves only offline, and the cache may be read-only.
        drop(self.cache.mark_absent(&commit, file));
        Failure::NoFile { commit: Some(commit) }
    }

    fn download(&mut self, file: &str, metadata: &Metadata) -> Result<(), Failure> {
        // The files of a server that names no commits go in a snapshot with the revision's own name.
        let commit =
            metadata.commit.clone().unwrap_or_else(|| self.name.revision.replace('/', "%2F"));
        self.keep_to(&commit)?;
        let (client, url) = (&self.client, &self.url(file));
        self.cache.store(&commit, file, metadata, |partial| {
            Download { client, url, metadata, partial }.run(file)
        })
    }

    /// Makes this commit the one that opens offline.
    fn save_commit(&self) {
        let revision = &self.name.revision;
        if let Some(commit) = &self.commit
            && self.contact == Contact::Answered
            && !is_commit(revision)
            && !self.fetched.is_empty()
            && self.cache.commit_of(revision).as_ref() != Some(commit)
            && let Err(error) = self.cache.set_commit_of(revision, commit)
        {
            log::warn!("the cache cannot note the commit of {}: {error}", self.name.repository);
        }
    }
}

impl Drop for Repository {
    fn drop(&mut self) {
        if !self.has_failed && !thread::panicking() {
            self.save_commit();
        }
    }
}

impl fmt::Debug for Repository {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        (f.debug_struct("Repository").field("name", &self.name.repository))
            .field("revision", &self.name.revision)
            .field("commit", &self.commit)
            .finish_non_exhaustive()
    }
}
