//! Atomic file writes, which leave either the old file or the new one if the process or the power stops.

use std::fs::{self, File, Permissions};
use std::io::{ErrorKind, Read, Write};
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::Path;

use anyhow::{Context, Result, ensure};
use tempfile::TempPath;

use crate::text::without_bom;

pub const PRIVATE: u32 = 0o600;
pub const PUBLIC: u32 = 0o644;
pub const PROGRAM: u32 = 0o755;

/// Reads a text file, without its byte-order mark.
pub fn read_text(path: &Path) -> Result<String> {
    fs::read(path).map_err(Into::into).and_then(to_text).with_context(|| format!("cannot read {}", path.display()))
}

pub fn to_text(bytes: Vec<u8>) -> Result<String> {
    let text = str::from_utf8(&bytes).ok().context(
        "it must be text in UTF-8. A binary file, such as DER, needs converting, and so does UTF-16, which PowerShell \
         writes: `iconv -f UTF-16 -t UTF-8 FILE`",
    )?;
    Ok(without_bom(text).to_owned())
}

/// Reads up to `limit` bytes, and fails if there are more.
pub fn read_at_most(from: impl Read, limit: u64) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    from.take(limit + 1).read_to_end(&mut bytes)?;
    ensure!(bytes.len() as u64 <= limit, "it may have {} MiB at most", limit >> 20);
    Ok(bytes)
}

/// Removes the temporary files that a write left in a folder, because its process was killed before the rename.
pub fn remove_unfinished(folder: &Path) {
    let is_temporary = |name: &str| name.strip_prefix(".tmp").is_some_and(|random| random.len() == 6);
    for entry in fs::read_dir(folder).into_iter().flatten().flatten() {
        if entry.file_name().to_str().is_some_and(is_temporary) {
            // This only tidies up, so it is no reason to fail.
            let _ = fs::remove_file(entry.path());
        }
    }
}

/// Replaces a file, making its folder if need be.
pub fn write(path: &Path, contents: &(impl AsRef<[u8]> + ?Sized), mode: u32) -> Result<()> {
    replace(path, |folder| write_aside(folder, contents.as_ref(), mode))
}

/// Writes a file, and fails if there is one already.
pub fn write_new(path: &Path, contents: &str, mode: u32) -> Result<()> {
    create(path, |folder| write_aside(folder, contents.as_bytes(), mode))
}

/// Writes a file unless it has these contents already, and returns whether it did.
pub fn update(path: &Path, contents: &(impl AsRef<[u8]> + ?Sized), mode: u32) -> Result<bool> {
    if fs::read(path).is_ok_and(|old| old == contents.as_ref()) {
        return Ok(false);
    }
    write(path, contents, mode).map(|()| true)
}

/// Removes a file or a link, and returns whether there was one.
pub fn remove(path: &Path) -> Result<bool> {
    match fs::remove_file(path) {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(false),
        outcome => outcome.map(|()| true).with_context(|| format!("cannot remove {}", path.display())),
    }
}

/// Replaces `path` with a symbolic link to `target`.
pub fn link(path: &Path, target: &str) -> Result<()> {
    replace(path, |folder| Ok(tempfile::Builder::new().make_in(folder, |new| symlink(target, new))?.into_temp_path()))
}

/// Moves what `make` leaves in the folder of `path` to `path`, unless something is there by then.
pub fn create(path: &Path, make: impl FnOnce(&Path) -> Result<TempPath>) -> Result<()> {
    in_folder(path, |folder| Ok(make(folder)?.persist_noclobber(path).map_err(|failure| failure.error)?))
}

fn write_aside(folder: &Path, contents: &[u8], mode: u32) -> Result<TempPath> {
    let mut file = tempfile::Builder::new().tempfile_in(folder)?;
    file.write_all(contents)?;
    file.as_file().set_permissions(Permissions::from_mode(mode))?;
    file.as_file().sync_all()?;
    Ok(file.into_temp_path())
}

fn replace(path: &Path, make: impl FnOnce(&Path) -> Result<TempPath>) -> Result<()> {
    in_folder(path, |folder| Ok(make(folder)?.persist(path).map_err(|failure| failure.error)?))
}

/// Makes the folder of `path`, runs `change` on it, and makes the change durable.
fn in_folder(path: &Path, change: impl FnOnce(&Path) -> Result<()>) -> Result<()> {
    let folder = path.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new("."));
    let steps = || -> Result<()> {
        fs::create_dir_all(folder)?;
        change(folder)?;
        Ok(File::open(folder)?.sync_all()?)
    };
    steps().with_context(|| format!("cannot write {}", path.display()))
}
