//! Project quotas on batch's scratch directories. An operator's own is never loosened.
//!
//! A quota outlasts a reboot and its directory, so its undo record is on the top of the mount. The
//! root cgroup lists those mounts, for a start whose config no longer names them.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};

use super::quota::{Project, top_of};
use crate::kernel::Dir;
use crate::kernel::reconciler::Reconciler;
use crate::kernel::undo::{self, Overwrite};
use crate::model::Space;

/// The project's id follows it.
const RECORD_PREFIX: &str = "quota.";
const LIST_RECORD: &str = "quotas";
/// The kernel keeps a limit in blocks, of at most this size.
const BLOCK_BYTES_MAX: u64 = 64 << 10;

#[derive(Default, PartialEq, Serialize, Deserialize)]
struct MountList {
    paths: BTreeSet<String>,
}

/// Setting one waits for the journal of a disk that batch may have flooded.
pub struct Quotas {
    mounts: Reconciler<RecordedMounts>,
    may_be_any: bool,
}

impl Quotas {
    pub fn new() -> Result<Quotas> {
        let mounts = Reconciler::start("giveway-quotas", RecordedMounts::default())?;
        Ok(Quotas { mounts, may_be_any: false })
    }

    pub fn recover(&mut self, root: &Dir, configured: &[PathBuf]) -> Result<()> {
        let mut mounts = self.mounts.state().context("quotas are already being set")?;
        mounts.recover(root, configured).map(|()| self.may_be_any = !mounts.0.paths.is_empty())
    }

    /// Puts these in force, and undoes all others. With no `timeout`, the outcome is an earlier call's.
    pub fn reconcile(
        &mut self,
        root: &Dir,
        wanted: &BTreeMap<String, Space>,
        timeout: Duration,
    ) -> Result<()> {
        self.may_be_any |= !wanted.is_empty();
        if !self.may_be_any {
            return Ok(());
        }
        let (root, wanted) = (root.clone(), wanted.clone());
        self.mounts.reconcile(timeout, move |mounts| mounts.reconcile(&root, &wanted))
    }
}

#[derive(Default)]
struct RecordedMounts(MountList);

impl RecordedMounts {
    fn recover(&mut self, root: &Dir, configured: &[PathBuf]) -> Result<()> {
        self.0 = undo::load(root, LIST_RECORD)?.unwrap_or_default();
        let above = configured.iter().flat_map(|path| path.ancestors());
        let tops = above.filter(|dir| !recorded_projects(dir).is_empty());
        self.0.paths.extend(tops.filter_map(|top| top.to_str().map(str::to_owned)));
        Ok(())
    }

    fn reconcile(&mut self, root: &Dir, wanted: &BTreeMap<String, Space>) -> Result<()> {
        // By mount and project.
        let (mut limits, mut outcome) = (BTreeMap::new(), Ok(()));
        for (path, &limit) in wanted {
            let path = Path::new(path);
            let top = top_of(path).to_string_lossy().into_owned();
            let found = Project::of(path).map(|project| limits.insert((top, project.id), limit));
            outcome = outcome.and(found.map(drop));
        }
        let mut tops = BTreeSet::from_iter(limits.keys().map(|(top, _)| top.clone()));
        if !tops.is_subset(&self.0.paths) {
            let list = MountList { paths: &tops | &self.0.paths };
            undo::save(root, LIST_RECORD, &list)?;
            self.0 = list;
        }
        // These go first, as a project that is still wanted may now be reached by another mount.
        let recorded = self.0.paths.iter().flat_map(|top| {
            recorded_projects(Path::new(top)).into_iter().map(|id| (top.clone(), id))
        });
        let unwanted = Vec::from_iter(recorded.filter(|key| !limits.contains_key(key)));
        for key @ (top, id) in unwanted.iter().chain(limits.keys()) {
            let result = reconcile_one(&Dir::new(top), *id, limits.get(key))
                .with_context(|| format!("the quota of project {id} on {top:?}"));
            tops.extend(result.is_err().then(|| top.clone()));
            outcome = outcome.and(result);
        }
        if tops.is_empty() && !self.0.paths.is_empty() {
            undo::forget(root, LIST_RECORD)?;
        }
        self.0.paths = tops;
        outcome
    }
}

fn recorded_projects(top: &Path) -> Vec<u32> {
    let names = undo::names(&Dir::new(top));
    names.iter().filter_map(|name| name.strip_prefix(RECORD_PREFIX)?.parse().ok()).collect()
}

fn reconcile_one(dir: &Dir, id: u32, wanted: Option<&Space>) -> Result<()> {
    let record = format!("{RECORD_PREFIX}{id}");
    let change: Option<Overwrite<Space>> = undo::load(dir, &record)?;
    let project = Project::numbered(id, dir.path())?;
    let actual = project.limits()?;
    let original = change.map_or(actual, |change| {
        Space::from_fn(|kind| change.original_of(actual, |space| space[kind]))
    });
    let whole = |limit: u64, unit: u64| {
        if limit == u64::MAX { limit } else { (limit / unit).max(1) * unit }
    };
    let target = wanted.map_or(original, |wanted| Space {
        bytes: whole(wanted.bytes, BLOCK_BYTES_MAX).min(original.bytes),
        inodes: whole(wanted.inodes, 1).min(original.inodes),
    });
    if target != original && !change.is_some_and(|old| old.covers(original, target)) {
        undo::save(dir, &record, &Overwrite { original, written: [target, actual] })?;
    }
    if target != actual {
        project.set_limits(target)?;
    }
    if target == original && change.is_some() {
        undo::forget(dir, &record)?;
    }
    Ok(())
}
