//! Writes a file so that a crash cannot damage it.

use std::fs::{self, File};
use std::io::Write;
use std::path::Path;

use anyhow::{Context, Result};
use tempfile::{NamedTempFile, TempPath};

use crate::text::printable;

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
