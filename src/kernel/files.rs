//! Writes ordinary files so that a crash cannot damage them.

use std::fs::{self, Permissions};
use std::io::Write;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use anyhow::{Context, Result};

use crate::text::printable;

/// After a crash at any moment, the file is whole: the old one or the new.
pub fn replace(path: &Path, contents: &[u8]) -> Result<()> {
    let write = || {
        let dir = path.parent().unwrap_or(path);
        fs::create_dir_all(dir)?;
        let mut builder = tempfile::Builder::new();
        builder.suffix(".giveway-draft").permissions(Permissions::from_mode(0o666));
        let mut draft = builder.tempfile_in(dir)?;
        draft.write_all(contents)?;
        draft.as_file().sync_all()?;
        draft.persist(path).map(drop).map_err(|failure| failure.error)
    };
    write().with_context(|| format!("cannot write {}", printable(path)))
}
