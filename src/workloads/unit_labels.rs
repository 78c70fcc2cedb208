//! Gives a systemd unit's new cgroup the label that its last one had.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};
use std::time::{Duration, SystemTime};

use anyhow::Result;
use giveway_common::fault::FaultLatch;
use giveway_common::lock;
use tracing::warn;

use crate::kernel::Mount;
use crate::kernel::worker::{DISK_TIMEOUT, Worker};
use crate::model::{IdMap, Node, Tree};
use crate::workloads::label_store::{Label, LabelFile, is_temporary};

const STOP_TIMEOUT: Duration = Duration::from_secs(5);

/// The store as the loop sees it, so that the loop never reads a file.
#[derive(Default)]
struct Cache {
    saved: BTreeMap<LabelFile, Label>,
    changed_at: Option<SystemTime>,
    unsaved: BTreeMap<LabelFile, Option<Label>>,
}

/// Writes what is unsaved, and reads what `giveway label` has written.
fn sync(cache: &Mutex<Cache>, saving: &FaultLatch) {
    let mut written = lock(cache).unsaved.clone();
    written.retain(|unit, label| saving.check(unit.keep(*label)).is_some());
    let changed_at = LabelFile::changed_at();
    // Two changes within one tick of the clock leave the same time.
    let is_recent =
        changed_at.is_some_and(|time| time.elapsed().is_ok_and(|age| age.as_secs() < 2));
    if is_recent || !written.is_empty() || changed_at != lock(cache).changed_at {
        let saved = LabelFile::all();
        let mut cache = lock(cache);
        (cache.saved, cache.changed_at) = (saved, changed_at);
        cache.unsaved.retain(|unit, newest| written.get(unit) != Some(newest));
    }
}

pub struct UnitLabels {
    /// Each cgroup's label, when it was last seen.
    seen: IdMap<Option<Label>>,
    cache: Arc<Mutex<Cache>>,
    writer: Worker,
    saving: FaultLatch,
}

impl UnitLabels {
    pub fn new() -> Result<UnitLabels> {
        let (writer, saving) = (
            Worker::start("giveway-units", 2, DISK_TIMEOUT)?,
            FaultLatch::new("keep a unit's label"),
        );
        let cache = Arc::default();
        sync(&cache, &saving);
        Ok(UnitLabels { seen: IdMap::default(), cache, writer, saving })
    }

    /// Returns whether it has labelled any.
    pub fn reconcile(&mut self, mount: &Mount, tree: &Tree) -> bool {
        self.seen.retain(|&id, _| tree.contains(id));
        let mut has_labelled = false;
        for node in tree.iter() {
            let label = node.label.map(|class| Label { class, priority: node.priority });
            let before = self.seen.insert(node.id, label);
            if let Some(unit) = (before != Some(label)).then(|| LabelFile::of(&node.path)).flatten()
            {
                let outcome = self.reconcile_unit(unit, node, before.is_none(), mount, tree);
                has_labelled |= outcome.inspect_err(|error| warn!("{error:#}")).unwrap_or(false);
            }
        }
        if !lock(&self.cache).unsaved.is_empty() {
            self.sync();
        }
        has_labelled
    }

    /// It goes by the attributes as they are now. The tree may be behind `giveway label`.
    fn reconcile_unit(
        &self,
        unit: LabelFile,
        node: &Node,
        is_new: bool,
        mount: &Mount,
        tree: &Tree,
    ) -> Result<bool> {
        let (dir, mut cache) = (mount.dir(&node.path), lock(&self.cache));
        let kept = cache.unsaved.get(&unit).copied().unwrap_or(cache.saved.get(&unit).copied());
        // The watcher has warned of a bad value, which counts as none.
        let label = dir
            .label()
            .ok()
            .flatten()
            .map(|class| Label { class, priority: dir.priority().ok().flatten() });
        // So does a cgroup that has gone.
        if label == kept || mount.live_dir(tree, node.id).is_none() || is_temporary(&dir) {
            return Ok(false);
        }
        match (label, kept) {
            (None, Some(kept)) if is_new => {
                dir.set_priority(kept.priority)?;
                return dir.set_label(Some(kept.class)).map(|()| true);
            }
            // Each pod may be a slice, so only `giveway label` starts to keep a slice's.
            _ if unit.is_service() || kept.is_some() => _ = cache.unsaved.insert(unit, label),
            _ => {}
        }
        Ok(false)
    }

    /// Call it each second, so that what has failed is tried again.
    pub fn sync(&self) {
        self.sync_then(|| ());
    }

    /// It drops `done` at once if the store's file system is behind.
    pub fn sync_then(&self, done: impl FnOnce() + Send + 'static) {
        let (cache, saving) = (Arc::clone(&self.cache), self.saving.clone());
        self.writer.try_submit(move || {
            sync(&cache, &saving);
            done();
        });
    }
}

impl Drop for UnitLabels {
    fn drop(&mut self) {
        self.writer.wait_idle(STOP_TIMEOUT);
    }
}
