//! Files of tensors, and what their formats share.

pub mod checkpoint;
pub mod gguf;
mod kind;
pub mod npy;
pub mod safetensors;
mod source;
mod stored;
pub mod weights;

use std::fs::File;
use std::io::{BufWriter, Write};
use std::path::Path;

use crate::{Error, Result};

/// Calls `contents` with a function that appends bytes. The file is replaced only once all of them
/// are on the disk, so a failure or a crash leaves the old one.
fn write_atomically(
    path: &Path,
    contents: impl FnOnce(&mut dyn FnMut(&[u8]) -> Result<()>) -> Result<()>,
) -> Result<()> {
    let fail = |error: std::io::Error| Error::file(path, error);
    // A link is written through, not replaced.
    let target = path.canonicalize().unwrap_or_else(|_| path.to_owned());
    let directory =
        target.parent().filter(|parent| !parent.as_os_str().is_empty()).unwrap_or(Path::new("."));
    let partial = tempfile::Builder::new()
        .prefix(".partial-")
        .make_in(directory, |path| File::create_new(path))
        .map_err(fail)?;
    crate::__private::copy_permissions(&target, partial.as_file()).map_err(fail)?;
    let mut writer = BufWriter::new(partial.as_file());
    contents(&mut |bytes| writer.write_all(bytes).map_err(fail))?;
    writer.into_inner().map_err(|error| fail(error.into_error()))?.sync_all().map_err(fail)?;
    let mut partial = partial.into_temp_path();
    crate::__private::replace_file(&partial, &target).map_err(fail)?;
    partial.disable_cleanup(true);
    Ok(())
}
