//! giveway's group in resctrl, and the threads in it. It takes none from another's group.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io::{ErrorKind, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};

use super::resctrl::{GROUP, Resctrl};
use crate::kernel::{Dir, undo};
use crate::model::CacheLimit;

const RECORD: &str = "resctrl";

#[derive(Serialize, Deserialize)]
struct UndoRecord {
    path: PathBuf,
}

#[derive(Default)]
pub struct CacheGroup {
    /// Where resctrl is, while the group may exist.
    root: Option<PathBuf>,
    schemata: String,
}

fn threads_in(file: &Path) -> BTreeSet<u32> {
    let text = fs::read_to_string(file).unwrap_or_default();
    text.lines().filter_map(|line| line.parse().ok()).filter(|&thread| thread != 0).collect()
}

impl CacheGroup {
    pub fn recover(&mut self, cgroups: &Dir) -> Result<()> {
        self.root = undo::load(cgroups, RECORD)?.map(|UndoRecord { path }| path);
        Ok(())
    }

    /// Call it each second: a new thread starts in its parent's group, and one that has been moved does not.
    pub fn reconcile(
        &mut self,
        cgroups: &Dir,
        wanted: Option<&CacheLimit>,
        batch: impl FnOnce() -> BTreeSet<u32>,
    ) -> Result<()> {
        let found =
            wanted.map(|wanted| Resctrl::read(&wanted.path).map(|it| (wanted, it))).transpose();
        let is_kept = |root: &Path| matches!(&found, Ok(Some((wanted, _))) if wanted.path == root);
        if let Some(root) = self.root.as_ref().filter(|root| !is_kept(root)) {
            remove(&root.join(GROUP))?;
            undo::forget(cgroups, RECORD)?;
            *self = CacheGroup::default();
        }
        let Some((CacheLimit { path, percent, bandwidth_bytes }, resctrl)) = found? else {
            return Ok(());
        };
        let group = path.join(GROUP);
        if self.root.is_none() {
            undo::save(cgroups, RECORD, &UndoRecord { path: path.clone() })?;
            self.root = Some(path.clone());
        }
        let explained = |what: &str| {
            let status = fs::read_to_string(path.join("info/last_cmd_status")).unwrap_or_default();
            format!("cannot {what} {group:?} (resctrl says {:?})", status.trim())
        };
        if !group.exists() {
            fs::create_dir(&group).with_context(|| explained("make"))?;
            self.schemata.clear();
        }
        let schemata = resctrl.schemata(*percent, *bandwidth_bytes);
        if schemata != self.schemata {
            fs::write(group.join("schemata"), &schemata).with_context(|| explained("narrow"))?;
            self.schemata = schemata;
        }
        let (batch, members) = (batch(), threads_in(&group.join("tasks")));
        let mut newcomers = &batch - &members;
        if !newcomers.is_empty() {
            let others = [path.clone(), path.join("mon_groups")]
                .into_iter()
                .flat_map(fs::read_dir)
                .flatten()
                .flatten();
            others.for_each(|other| {
                newcomers = &newcomers - &threads_in(&other.path().join("tasks"))
            });
        }
        assign_threads(path, &(&members - &batch))
            .and(assign_threads(&group, &newcomers))
            .with_context(|| explained("move threads to or from"))
    }
}

fn assign_threads(group: &Path, threads: &BTreeSet<u32>) -> std::io::Result<()> {
    if threads.is_empty() {
        return Ok(());
    }
    let mut tasks = File::options().append(true).create(true).open(group.join("tasks"))?;
    threads.iter().try_for_each(|thread| match tasks.write_all(format!("{thread}\n").as_bytes()) {
        Err(error) if error.raw_os_error() == Some(libc::ESRCH) => Ok(()),
        outcome => outcome,
    })
}

/// Its threads go back to the default group.
fn remove(group: &Path) -> Result<()> {
    let outcome = match fs::remove_dir(group) {
        // Only resctrl removes a group with its files. Anywhere else, these two are giveway's own.
        Err(error) if error.kind() == ErrorKind::DirectoryNotEmpty => {
            ["schemata", "tasks"].iter().for_each(|file| _ = fs::remove_file(group.join(file)));
            fs::remove_dir(group)
        }
        outcome => outcome,
    };
    outcome
        .or_else(|error| if group.exists() { Err(error) } else { Ok(()) })
        .with_context(|| format!("cannot remove {group:?}"))
}
