//! Writes ordinary files so that a crash cannot damage them.

use std::fs::{self, File};
use std::io::Write;
use std::path::Path;

use anyhow::{Context, Result};

use crate::text::printable;

/// After a crash at any moment, the file is whole: the old one or the new.
pub fn replace(path: &Path, contents: &[u8]) -> Result<()> {
    let draft = path.with_added_extension("giveway-draft");
    let write = || {
        path.parent().map_or(Ok(()), fs::create_dir_all)?;
        let _ = fs::remove_file(&draft);
        let mut file = File::create_new(&draft)?;
        file.write_all(contents)?;
        file.sync_all()?;
        fs::rename(&draft, path)
    };
    write()
        .inspect_err(|_| _ = fs::remove_file(&draft))
        .with_context(|| format!("cannot write {}", printable(path)))
}
