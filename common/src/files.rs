//! Lists folders, and writes a file so that a crash cannot damage it.

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use tempfile::{NamedTempFile, TempPath};

use crate::text::printable;

/// What a folder holds, in order of name and without the hidden files.
pub fn visible_entries(dir: &Path) -> io::Result<Vec<PathBuf>> {
    let mut entries = fs::read_dir(dir)?.collect::<io::Result<Vec<_>>>()?;
    entries.retain(|entry| !entry.file_name().as_encoded_bytes().starts_with(b"."));
    entries.sort_by_key(fs::DirEntry::file_name);
    Ok(entries.iter().map(fs::DirEntry::path).collect())
}

/// A cgroup that has been removed has none.
pub fn child_cgroups(dir: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    let entries = fs::read_dir(dir).into_iter().flatten().flatten();
    entries.filter(|entry| entry.file_type().is_ok_and(|it| it.is_dir())).map(|entry| entry.path())
}

/// After a crash at any moment, the file is whole: the old one or the new.
pub fn replace(path: &Path, contents: &[u8]) -> Result<()> {
    let write = || {
        path.parent().map_or(Ok(()), fs::create_dir_all)?;
        // The name is fixed, so that a draft which a crash has left goes with the next write.
        let name = path.with_added_extension("giveway-draft");
        let _ = fs::remove_file(&name);
        let mut draft =
            NamedTempFile::from_parts(File::create_new(&name)?, TempPath::try_from_path(name)?);
        draft.write_all(contents)?;
        draft.as_file().sync_all()?;
        draft.persist(path).map(drop).map_err(|failure| failure.error)
    };
    write().with_context(|| format!("cannot write {}", printable(path)))
}
