//! What the predictor has learned, kept across restarts.

use std::fs::File;
use std::io::{ErrorKind, Read};
use std::path::Path;

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};
use tracing::warn;

use crate::engine::DemandHistory;
use crate::text::printable;

const FORMAT_VERSION: u32 = 1;
const NAME: &str = "history.json";
const BYTES_MAX: u64 = 1 << 20;

#[derive(Serialize, Deserialize)]
struct Stored<T> {
    version: u32,
    history: T,
}

/// A file that cannot be used is set aside, so that the next save does not destroy it.
pub fn load(dir: &Path) -> DemandHistory {
    let path = dir.join(NAME);
    let file = match File::open(&path) {
        Err(error) if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory) => {
            return DemandHistory::default();
        }
        other => other,
    };
    file.map_err(Into::into).and_then(read).unwrap_or_else(|error| {
        let fate = crate::kernel::files::set_aside(&path);
        warn!(
            "starting with no daily pattern, because {} is of no use: {error:#}; {fate}",
            printable(&path)
        );
        DemandHistory::default()
    })
}

fn read(file: File) -> Result<DemandHistory> {
    let mut json = Vec::new();
    file.take(BYTES_MAX).read_to_end(&mut json)?;
    let Stored::<serde_json::Value> { version, history } =
        serde_json::from_slice(&json).context("it is damaged")?;
    ensure!(version == FORMAT_VERSION, "it has format {version}, from a later release");
    serde_json::from_value(history).context("it is damaged")
}

pub fn save(dir: &Path, history: &DemandHistory) -> Result<()> {
    crate::kernel::files::replace(
        &dir.join(NAME),
        &serde_json::to_vec(&Stored { version: FORMAT_VERSION, history })?,
    )
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    /// As the first release wrote it. Every later one must read it whole.
    const FORMAT_1: &str = include_str!("../../../tests/released/history.json");

    #[test]
    fn format_1_is_read_and_written_unchanged() {
        let dir = tempfile::tempdir().unwrap();
        fs::write(dir.path().join(NAME), FORMAT_1).unwrap();
        let elsewhere = dir.path().join("new");
        save(&elsewhere, &load(dir.path())).unwrap();
        let parse = |text: &str| serde_json::from_str::<serde_json::Value>(text).unwrap();
        let again = parse(&fs::read_to_string(elsewhere.join(NAME)).unwrap());
        assert_eq!(giveway_lab::released::lost_values(&parse(FORMAT_1), &again), [""; 0]);
    }

    #[test]
    fn a_file_that_cannot_be_used_is_set_aside_whole() {
        for text in
            ["", &FORMAT_1[..90], r#"{"version":2,"history":[]}"#, r#"{"version":1,"history":{}}"#]
        {
            let dir = tempfile::tempdir().unwrap();
            fs::write(dir.path().join(NAME), text).unwrap();
            assert_eq!(load(dir.path()), DemandHistory::default());
            let left = fs::read_dir(&dir).unwrap().next().unwrap().unwrap().path();
            assert_eq!(
                (left.extension().unwrap().to_str(), &*fs::read_to_string(&left).unwrap()),
                (Some("bad"), text)
            );
        }
    }
}
