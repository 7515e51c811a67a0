//! What the fuzzers share.

use std::path::PathBuf;

use torch::{Error, Result};

/// A file of this name and these contents, in a folder of this run's own.
pub fn file(name: &str, contents: impl AsRef<[u8]>) -> PathBuf {
    let folder = std::env::var_os("FUZZ_SCRATCH").expect("scripts/fuzz names a folder");
    let path = PathBuf::from(folder).join(name);
    if !std::fs::read(&path).is_ok_and(|old| old == contents.as_ref()) {
        // ext4 sends a file that is overwritten to the disk at once, and the next overwrite waits for that.
        let _ = std::fs::remove_file(&path);
        std::fs::write(&path, contents).unwrap();
    }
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
