//! Where a file's bytes are: in memory, or on a disk, from which only what is asked for is read.
//!
//! A file is not mapped, since a mapping ends the process if another program cuts the file short.

use std::borrow::Cow;
use std::ops::Range;
use std::path::{Path, PathBuf};

use super::kind::{self, Kind};
use crate::__private::{FileVersion, UnchangedFile};
use crate::{Error, Result};

/// An open file.
pub(super) struct Source {
    /// What errors call it.
    pub(super) path: PathBuf,
    contents: Contents,
}

enum Contents {
    Memory(Box<dyn AsRef<[u8]> + Send + Sync>),
    Disk(UnchangedFile, usize),
}

impl Source {
    pub(super) fn open(path: &Path) -> Result<Self> {
        if path.is_dir() {
            return Err(Error::file(path, "it is a directory"));
        }
        let file = UnchangedFile::open(path).map_err(|error| Error::file(path, error))?;
        let len = usize::try_from(file.version().len)
            .map_err(|_| Error::file(path, "it is too large for a 32-bit program"))?;
        Ok(Self { path: path.to_owned(), contents: Contents::Disk(file, len) })
    }

    pub(super) fn in_memory(
        path: PathBuf,
        bytes: impl AsRef<[u8]> + Send + Sync + 'static,
    ) -> Self {
        Self { path, contents: Contents::Memory(Box::new(bytes)) }
    }

    pub(super) fn bytes(&self) -> Bytes<'_> {
        match &self.contents {
            Contents::Memory(bytes) => Bytes::in_memory(&self.path, (**bytes).as_ref()),
            Contents::Disk(file, len) => {
                Bytes { path: &self.path, place: Place::Disk { file, start: 0, len: *len } }
            }
        }
    }
}

/// A stretch of a file, which has not been read yet.
#[derive(Clone, Copy)]
#[allow(unreachable_pub, reason = "a sealed trait names it")]
pub struct Bytes<'a> {
    pub(super) path: &'a Path,
    place: Place<'a>,
}

#[derive(Clone, Copy)]
enum Place<'a> {
    Memory(&'a [u8]),
    Disk { file: &'a UnchangedFile, start: usize, len: usize },
}

impl<'a> Bytes<'a> {
    pub(super) fn in_memory(path: &'a Path, bytes: &'a [u8]) -> Self {
        Self { path, place: Place::Memory(bytes) }
    }

    pub(super) fn len(self) -> usize {
        match self.place {
            Place::Memory(bytes) => bytes.len(),
            Place::Disk { len, .. } => len,
        }
    }

    /// Which contents of its path these are, if they are on a disk.
    pub(super) fn version(self) -> Option<FileVersion> {
        if let Place::Disk { file, .. } = self.place { Some(file.version()) } else { None }
    }

    /// As much of `range` as there is.
    pub(super) fn slice(self, range: Range<usize>) -> Self {
        let end = range.end.min(self.len());
        let range = range.start.min(end)..end;
        let place = match self.place {
            Place::Memory(bytes) => Place::Memory(&bytes[range]),
            Place::Disk { file, start, .. } => {
                Place::Disk { file, start: start + range.start, len: range.len() }
            }
        };
        Self { place, ..self }
    }

    /// The bytes as they were when the file was opened, or an error.
    pub(super) fn read(self) -> Result<Cow<'a, [u8]>> {
        match self.place {
            Place::Memory(bytes) => Ok(Cow::Borrowed(bytes)),
            Place::Disk { file, start, len } => {
                let mut bytes = vec![0; len];
                file.read_at(start as u64, &mut bytes).map_err(|error| self.error(error))?;
                Ok(Cow::Owned(bytes))
            }
        }
    }

    /// What kind of file starts like this.
    pub(super) fn kind(self) -> Result<Option<Kind>> {
        Ok(Kind::of(&self.slice(0..kind::TELLING_BYTES).read()?))
    }

    pub(super) fn error(self, reason: impl std::fmt::Display) -> Error {
        Error::file(self.path, reason)
    }
}
