//! The labels of systemd's services and slices and of containers, whose cgroups are made anew at each start.

use std::collections::BTreeMap;
use std::fs;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use anyhow::{Context, Result, ensure};
use giveway_api::Class;
use giveway_common::syntax;
use serde::{Deserialize, Serialize};
use tracing::warn;

use super::engines::is_container_name;
use crate::kernel::Dir;
use crate::model::unit_of;
use crate::text::printable;

const DIR: &str = "/var/lib/giveway/labels";
const FORMAT_VERSION: u32 = 1;
const TEMPORARY_ATTRIBUTE: &str = "trusted.giveway.temporary";

/// The cgroup's label is for this run of its unit alone. A saved one would outlive the line of the
/// unit's file that asked for it.
pub fn mark_as_temporary(dir: &Dir) -> Result<()> {
    dir.set_attribute(TEMPORARY_ATTRIBUTE, b"1")
}

pub fn is_temporary(dir: &Dir) -> bool {
    dir.attribute(TEMPORARY_ATTRIBUTE).is_ok_and(|value| value.is_some())
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Label {
    pub class: Class,
    pub priority: Option<i32>,
}

#[derive(Serialize, Deserialize)]
struct Stored {
    version: u32,
    #[serde(flatten)]
    label: Label,
}

/// A file that is named after the unit or the container.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct LabelFile(PathBuf);

impl LabelFile {
    /// `None` unless it is a service or a slice. `systemd-run` gives its names out again.
    pub fn of(cgroup: &Path) -> Option<LabelFile> {
        let is_lasting = |name: &&str| {
            (name.ends_with(".service") || name.ends_with(".slice")) && !name.starts_with("run-")
        };
        unit_of(cgroup)?
            .to_str()
            .filter(is_lasting)
            .map(|name| LabelFile(Path::new(DIR).join(name)))
    }

    /// `None` unless an engine could give a container that name.
    pub fn of_container(name: &str) -> Option<LabelFile> {
        is_container_name(name).then(|| LabelFile(Path::new(DIR).join(format!("{name}.container"))))
    }

    /// Every unit that has a label. One that cannot be read counts as none, with a warning.
    pub fn all() -> BTreeMap<LabelFile, Label> {
        let units =
            fs::read_dir(DIR).into_iter().flatten().flatten().map(|entry| LabelFile(entry.path()));
        let read = |unit: &LabelFile| unit.label().inspect_err(|error| warn!("{error:#}")).ok()?;
        let is_whole = |unit: &LabelFile| {
            unit.0.extension().is_some_and(|end| end == "service" || end == "slice")
        };
        units.filter(is_whole).filter_map(|unit| read(&unit).map(|label| (unit, label))).collect()
    }

    /// When a label was last written or removed.
    pub fn changed_at() -> Option<SystemTime> {
        fs::metadata(DIR).and_then(|dir| dir.modified()).ok()
    }

    pub fn exists(&self) -> bool {
        self.0.exists()
    }

    pub fn is_service(&self) -> bool {
        self.0.extension().is_some_and(|kind| kind == "service")
    }

    pub fn label(&self) -> Result<Option<Label>> {
        let read = || {
            let Stored { version, label } = serde_json::from_str(&syntax::read(&self.0)?)?;
            ensure!(version == FORMAT_VERSION, "it has format {version}, from a later release");
            Ok(label)
        };
        self.0.exists().then(read).transpose().with_context(|| printable(&self.0))
    }

    pub fn keep(&self, label: Option<Label>) -> Result<()> {
        match label {
            _ if self.label().is_ok_and(|kept| kept == label) => Ok(()),
            Some(label) => crate::kernel::files::replace(
                &self.0,
                &serde_json::to_vec(&Stored { version: FORMAT_VERSION, label })?,
            ),
            None => match fs::remove_file(&self.0) {
                Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
                other => other.with_context(|| format!("cannot remove {}", printable(&self.0))),
            },
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_systemds_own_lasting_units_are_kept() {
        let is_kept = |path: &str| LabelFile::of(path.as_ref()).is_some();
        assert!(["/a.slice/b.slice/db@1.service", "/batch.slice"].into_iter().all(is_kept));
        let others = [
            "/",
            "/jobs",
            "/a.slice/run-u7.service",
            "/a.slice/b.scope",
            "/a.slice/user@1.service/db.service",
        ];
        assert!(!others.into_iter().any(is_kept));
    }

    #[test]
    fn format_1_is_read_and_written_unchanged() -> Result<()> {
        let with_priority = r#"{"version":1,"class":"batch","priority":-3}"#;
        let samples = [include_str!("../../tests/released/unit-label.json"), with_priority];
        let dir = tempfile::tempdir()?;
        let [old, new] = ["old", "more/new"].map(|name| LabelFile(dir.path().join(name)));
        for sample in samples {
            fs::write(&old.0, sample)?;
            new.keep(old.label()?)?;
            assert_eq!(fs::read_to_string(&new.0)?, sample);
        }
        new.keep(None)?;
        assert_eq!(new.label()?, None);
        Ok(())
    }
}
