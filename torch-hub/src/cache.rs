//! One model's part of the cache, laid out and locked as `huggingface_hub` does it.
//!
//! ```text
//! .locks/models--owner--model/ETAG.lock
//! models--owner--model/
//!   blobs/ETAG                 a file's bytes, and ETAG.incomplete while they arrive
//!   snapshots/COMMIT/FILE      a link to the blob, or where there are no links the file itself
//!   refs/BRANCH                the commit that opens offline
//!   .no_exist/COMMIT/FILE      an empty mark: the Hub has said that there is no such file
//! ```

use std::fs::{self, File};
use std::hash::{BuildHasher, RandomState};
use std::io::{self, ErrorKind, Write};
#[cfg(unix)]
use std::os::unix::fs::symlink;
#[cfg(windows)]
use std::os::windows::fs::symlink_file as symlink;
use std::path::{Path, PathBuf};

use fs4::FileExt;

use crate::failure::Failure;
use crate::metadata::Metadata;
use crate::name::is_plain_name;
use crate::settings::Settings;

pub(crate) struct Cache {
    model: PathBuf,
    locks: PathBuf,
    makes_links: bool,
}

impl Cache {
    pub(crate) fn new(settings: &Settings, repository: &str) -> Self {
        let folder = format!("models--{}", repository.replace('/', "--"));
        Self {
            model: settings.cache.join(&folder),
            locks: settings.cache.join(".locks").join(folder),
            makes_links: settings.makes_links,
        }
    }

    pub(crate) fn snapshot(&self, commit: &str) -> PathBuf {
        self.model.join("snapshots").join(commit)
    }

    /// The commit that a branch or a tag was last seen at, if any of its files is here.
    pub(crate) fn commit_of(&self, revision: &str) -> Option<String> {
        let text = fs::read_to_string(self.model.join("refs").join(revision)).ok()?;
        let commit = text.trim();
        (is_plain_name(commit) && self.snapshot(commit).is_dir()).then(|| commit.to_owned())
    }

    pub(crate) fn set_commit_of(&self, revision: &str, commit: &str) -> io::Result<()> {
        let (path, draft) = (self.model.join("refs").join(revision), self.draft());
        make_parent(&path)?;
        make_parent(&draft)?;
        let mut file = File::create(&draft)?;
        let written = file.write_all(commit.as_bytes()).and_then(|()| file.sync_all());
        written
            .and_then(|()| fs::rename(&draft, path))
            .inspect_err(|_| drop(fs::remove_file(&draft)))
    }

    fn absence(&self, commit: &str, file: &str) -> PathBuf {
        self.model.join(".no_exist").join(commit).join(file)
    }

    pub(crate) fn is_absent(&self, commit: &str, file: &str) -> bool {
        self.absence(commit, file).is_file()
    }

    pub(crate) fn mark_absent(&self, commit: &str, file: &str) -> io::Result<()> {
        let mark = self.absence(commit, file);
        make_parent(&mark).and_then(|()| fs::write(mark, ""))
    }

    /// Whether a snapshot has the file as a blob's link, or as all that it can be on this system.
    pub(crate) fn is_settled(&self, commit: &str, file: &str) -> bool {
        let path = self.snapshot(commit).join(file);
        path.is_file() && (path.is_symlink() || !self.makes_links || !cfg!(unix))
    }

    /// Puts the file that `metadata` describes in a snapshot. If its blob is missing, `download` fills the given path.
    pub(crate) fn store(
        &self,
        commit: &str,
        file: &str,
        metadata: &Metadata,
        download: impl FnOnce(&Path) -> Result<(), Failure>,
    ) -> Result<(), Failure> {
        let (path, blob) =
            (self.snapshot(commit).join(file), self.model.join("blobs").join(&metadata.blob));
        // Without a commit, a snapshot's name does not say what its files hold.
        let is_there = || {
            metadata.commit.is_some()
                && self.is_settled(commit, file)
                && metadata.has_size_of(&path)
        };
        if is_there() {
            return Ok(());
        }
        let disk = |error| Failure::disk(&self.model, error);
        let lock = match self.lock(&metadata.blob) {
            // A cache that cannot be written can still be read.
            Err(_) if metadata.has_size_of(&path) => return Ok(()),
            lock => lock.map_err(|error| Failure::disk(&self.locks, error))?,
        };
        if is_there() {
            return Ok(());
        }
        make_parent(&blob).map_err(disk)?;
        let is_new = !metadata.has_size_of(&blob);
        if is_new
            && metadata.commit.is_some()
            && !path.is_symlink()
            && metadata.describes(&path).map_err(disk)?
        {
            // The snapshot holds the right bytes as a plain file. They become the blob, where links allow that.
            if fs::hard_link(&path, &blob).is_err() {
                return Ok(());
            }
        } else if is_new {
            let partial = match lock {
                Some(_) => blob.with_file_name(format!("{}.incomplete", metadata.blob)),
                None => self.draft(),
            };
            download(&partial).inspect_err(|_| {
                if lock.is_none() || partial.metadata().is_ok_and(|it| it.len() == 0) {
                    drop(fs::remove_file(&partial));
                }
            })?;
            fs::rename(&partial, &blob).map_err(disk)?;
        }
        // Another snapshot may link to an older blob, and a plain server's file is known only by its blob.
        self.link(&blob, &path, file, is_new && metadata.commit.is_some()).map_err(disk)?;
        drop(fs::remove_file(self.absence(commit, file)));
        Ok(())
    }

    /// Waits for a blob's lock, which lasts until the file is closed or its process ends. Some file systems have none.
    fn lock(&self, blob: &str) -> io::Result<Option<File>> {
        let path = self.locks.join(format!("{blob}.lock"));
        loop {
            make_parent(&path)?;
            let file = match File::options().create(true).write(true).truncate(false).open(&path) {
                // Another user's, in a cache that several share.
                Err(error) if error.kind() == ErrorKind::PermissionDenied => {
                    File::open(&path).or(Err(error))
                }
                opened => opened,
            }?;
            match FileExt::lock(&file) {
                Err(error) if error.kind() == ErrorKind::Interrupted => {}
                Err(_) => return Ok(None),
                // Some versions of Python's `filelock` delete the file as they let go, and the next makes another.
                #[cfg(unix)]
                Ok(()) if std::os::unix::fs::MetadataExt::nlink(&file.metadata()?) == 0 => {}
                Ok(()) => return Ok(Some(file)),
            }
        }
    }

    /// Makes `path`, which is `file` in a snapshot, give the blob's bytes, in one step.
    fn link(&self, blob: &Path, path: &Path, file: &str, may_move: bool) -> io::Result<()> {
        let up: PathBuf = std::iter::repeat_n("..", file.split('/').count() + 1).collect();
        let (target, draft) =
            (up.join("blobs").join(blob.file_name().unwrap_or_default()), self.draft());
        make_parent(path)?;
        let made = if self.makes_links && symlink(&target, &draft).is_ok() {
            Ok(())
        } else if may_move {
            return fs::rename(blob, path);
        } else {
            fs::hard_link(blob, &draft).or_else(|_| fs::copy(blob, &draft).map(drop))
        };
        let placed = made.and_then(|()| fs::rename(&draft, path));
        // A rename also leaves the draft if both are links to one file.
        drop(fs::remove_file(&draft));
        placed
    }

    /// A name that nobody else has, for a file that is not yet in its place.
    fn draft(&self) -> PathBuf {
        let unique = RandomState::new().hash_one(std::process::id());
        self.model.join("blobs").join(format!("{unique:016x}.incomplete"))
    }
}

fn make_parent(path: &Path) -> io::Result<()> {
    path.parent().map_or(Ok(()), fs::create_dir_all)
}
