//! Reads a file that another program may overwrite, and gives an error in place of a mix of old and new bytes.

use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom};
use std::path::Path;
use std::sync::{Mutex, PoisonError};
use std::time::{Duration, SystemTime};

/// An open file whose reads fail once it has been written to. Renaming another over it leaves this one whole.
#[derive(Debug)]
pub struct UnchangedFile {
    file: Mutex<File>,
    version: FileVersion,
}

/// A file's length and the time of its last write.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct FileVersion {
    /// In bytes.
    pub len: u64,
    modified: Option<SystemTime>,
}

impl FileVersion {
    fn of(file: &File) -> io::Result<Self> {
        let metadata = file.metadata()?;
        // A pipe's time moves as it is fed.
        Ok(Self {
            len: metadata.len(),
            modified: metadata.modified().ok().filter(|_| metadata.is_file()),
        })
    }

    /// How much longer a write could still get this same time, since a file system's clock moves in ticks.
    fn rest_of_tick(&self) -> Option<Duration> {
        let modified = self.modified?;
        let has_whole_seconds =
            modified.duration_since(SystemTime::UNIX_EPOCH).ok()?.subsec_nanos() == 0;
        let tick = Duration::from_millis(if has_whole_seconds { 2000 } else { 20 });
        tick.checked_sub(modified.elapsed().ok()?)
    }
}

impl UnchangedFile {
    /// Opens a file. If it was written within the last tick of its file system's clock, this waits the tick out.
    pub fn open(path: &Path) -> io::Result<Self> {
        let file = File::open(path)?;
        let version = FileVersion::of(&file)?;
        version.rest_of_tick().into_iter().for_each(std::thread::sleep);
        Ok(Self { file: Mutex::new(file), version })
    }

    /// The version that was opened.
    pub fn version(&self) -> FileVersion {
        self.version
    }

    /// Fills `bytes` from `offset` on.
    pub fn read_at(&self, offset: u64, bytes: &mut [u8]) -> io::Result<()> {
        self.checked(|file| file.seek(SeekFrom::Start(offset)).and_then(|_| file.read_exact(bytes)))
    }

    /// A write moves the file's time before its bytes, so the check comes after the read.
    fn checked<T>(&self, read: impl FnOnce(&mut File) -> io::Result<T>) -> io::Result<T> {
        let mut file = self.file.lock().unwrap_or_else(PoisonError::into_inner);
        let outcome = read(&mut file);
        if FileVersion::of(&file)? != self.version {
            return Err(io::Error::other(
                "it has changed since it was opened; open it again once it is whole",
            ));
        }
        outcome
    }
}

/// Like [`std::fs::read`], but an error if the file is written to meanwhile.
pub fn read_file(path: &Path) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    UnchangedFile::open(path)?.checked(|file| file.read_to_end(&mut bytes))?;
    Ok(bytes)
}
