//! What the fuzzers share.

use std::path::PathBuf;

use torch::{Error, Result};

/// A file of this name and these contents, in a folder of this run's own.
pub fn file(name: &str, contents: impl AsRef<[u8]>) -> PathBuf {
    let folder = std::env::var_os("FUZZ_SCRATCH").expect("scripts/fuzz names a folder");
    let path = PathBuf::from(folder).join(name);
    std::fs::write(&path, contents).unwrap();
    path
}

/// Bad input may be refused only as bad input, and must leave the device working.
#[track_caller]
pub fn accepted<T>(outcome: Result<T>) -> Option<T> {
    match outcome {
        Ok(value) => Some(value),
        Err(Error::File { .. } | Error::Kernel { .. }) => None,
        Err(other) => panic!("{other}"),
    }
}
