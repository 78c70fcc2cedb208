//! Writes ordinary files so that a crash cannot damage them.

use std::fs::{self, File};
use std::io::ErrorKind;
use std::path::Path;

use anyhow::{Context, Result, ensure};
pub use giveway_common::files::replace;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::text::printable;

#[derive(Serialize, Deserialize)]
struct Versioned<T> {
    version: u32,
    content: T,
}

/// Writes a value as JSON, with its format's version. It is on the disk when this returns.
pub fn store(path: &Path, version: u32, content: &impl Serialize) -> Result<()> {
    replace(path, &serde_json::to_vec(&Versioned { version, content })?)?;
    // Some file systems cannot flush a folder.
    let _ = path.parent().map(|dir| File::open(dir)?.sync_all());
    Ok(())
}

/// The reverse. `None` if there is no such file.
pub fn load<T: DeserializeOwned>(path: &Path, version: u32) -> Result<Option<T>> {
    let read = || {
        let json = match fs::read(path) {
            Err(error)
                if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory) =>
            {
                return Ok(None);
            }
            other => other?,
        };
        let stored: Versioned<serde_json::Value> =
            serde_json::from_slice(&json).context("it is damaged")?;
        ensure!(
            stored.version == version,
            "it has format {}, from a later release",
            stored.version
        );
        serde_json::from_value(stored.content).map(Some).context("it is damaged")
    };
    read().with_context(|| format!("cannot read {}", printable(path)))
}

/// As `load`, for what giveway can do without. A file that cannot be used is set aside, so that the
/// next write does not destroy it.
pub fn load_or_default<T: DeserializeOwned + Default>(path: &Path, version: u32) -> T {
    load(path, version)
        .unwrap_or_else(|error| {
            // A log macro's arguments are not evaluated at a level that is off.
            let fate = set_aside(path);
            tracing::warn!("{error:#}; {fate}");
            None
        })
        .unwrap_or_default()
}

/// Returns what became of the file, in words.
pub fn set_aside(path: &Path) -> String {
    let aside = path.with_added_extension(format!("{}.bad", jiff::Timestamp::now().as_second()));
    match fs::rename(path, &aside) {
        Ok(()) => format!("it is now {}", printable(aside)),
        Err(error) => format!("it cannot be set aside either ({error})"),
    }
}
