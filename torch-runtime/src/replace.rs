//! Puts a finished file in the place of another.

use std::fs::File;
use std::io::{self, Write};
use std::path::Path;

/// Writes a file, such that a crash, a full disk or another writer leaves the old contents or some whole new ones.
pub(crate) fn write_whole(path: &Path, bytes: &[u8]) -> io::Result<()> {
    let mut count = 0;
    let (draft, file) = loop {
        let mut draft = path.as_os_str().to_owned();
        draft.push(format!(".part{count}"));
        match File::create_new(&draft) {
            Err(error) if error.kind() == io::ErrorKind::AlreadyExists => count += 1,
            file => break (draft, file?),
        }
    };
    let fill_and_close = |mut file: File| {
        copy_permissions(path, &file)?;
        file.write_all(bytes)?;
        file.sync_all()
    };
    let saved = fill_and_close(file).and_then(|()| replace_file(draft.as_ref(), path));
    saved.inspect_err(|_| drop(std::fs::remove_file(&draft)))
}

/// Gives `new`, before anything is written to it, the mode of the `target` that it is to replace.
pub fn copy_permissions(target: &Path, new: &File) -> io::Result<()> {
    // On Windows, a read-only draft could not be removed.
    match cfg!(unix).then(|| target.metadata()) {
        Some(Ok(old)) => new.set_permissions(old.permissions()),
        _ => Ok(()),
    }
}

/// Renames `new` to `target`, so that a crash leaves the old file or the new one.
#[cfg(not(windows))]
pub fn replace_file(new: &Path, target: &Path) -> io::Result<()> {
    std::fs::rename(new, target)
}

/// Renames `new` to `target`. Windows cannot replace a file that is open or mapped, but it can move
/// one aside, and delete it when its last user lets go.
#[cfg(windows)]
pub fn replace_file(new: &Path, target: &Path) -> io::Result<()> {
    use std::fs::rename;
    use std::os::windows::fs::OpenOptionsExt;

    const ACCESS_DELETE: u32 = 0x0001_0000;
    const FILE_FLAG_DELETE_ON_CLOSE: u32 = 0x0400_0000;

    // A rename has its files open, so a second one at the same time would be refused.
    static TURN: std::sync::Mutex<()> = std::sync::Mutex::new(());
    let _turn = crate::util::lock(&TURN);
    let Err(refusal) = rename(new, target) else { return Ok(()) };
    let is_writable_file =
        target.metadata().is_ok_and(|it| it.is_file() && !it.permissions().readonly());
    // A file that is waiting to be deleted keeps its name, so each needs another.
    let names = (0..).map(|count| {
        let mut name = target.as_os_str().to_owned();
        name.push(format!(".old{count}"));
        std::path::PathBuf::from(name)
    });
    let is_free = |name: &std::path::PathBuf| matches!(name.try_exists(), Ok(false));
    let aside = names.take(1000).find(is_free);
    let Some(aside) = aside.filter(|aside| is_writable_file && rename(target, aside).is_ok())
    else {
        return Err(refusal);
    };
    rename(new, target).inspect_err(|_| drop(rename(&aside, target)))?;
    let mut doomed = File::options();
    drop(doomed.access_mode(ACCESS_DELETE).custom_flags(FILE_FLAG_DELETE_ON_CLOSE).open(aside));
    Ok(())
}
