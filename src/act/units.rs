//! Gives a systemd unit's new cgroup the label that its last one had.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use anyhow::Result;
use giveway_common::lock;
use giveway_common::trouble::Trouble;
use tracing::warn;

use crate::kernel::Mount;
use crate::kernel::worker::Worker;
use crate::model::{IdMap, Node, Tree};
use crate::store::units::{Label, Unit};

const STOP_PATIENCE: Duration = Duration::from_secs(5);

type Unsaved = BTreeMap<Unit, Option<Label>>;

pub struct UnitLabels {
    /// Each cgroup's label, when it was last seen.
    seen: IdMap<Option<Label>>,
    unsaved: Arc<Mutex<Unsaved>>,
    writer: Worker,
    saving: Trouble,
}

impl UnitLabels {
    pub fn new() -> Result<UnitLabels> {
        let (writer, saving) =
            (Worker::start("giveway-units", 2)?, Trouble::with("keep a unit's label"));
        Ok(UnitLabels { seen: IdMap::default(), unsaved: Arc::default(), writer, saving })
    }

    /// Returns whether it has labelled any.
    pub fn follow(&mut self, mount: &Mount, tree: &Tree) -> bool {
        self.seen.retain(|&id, _| tree.contains(id));
        let mut has_labelled = false;
        for node in tree.iter() {
            let label = node.label.map(|class| Label { class, priority: node.priority });
            let before = self.seen.insert(node.id, label);
            if let Some(unit) = (before != Some(label)).then(|| Unit::of(&node.path)).flatten() {
                let outcome = self.settle(unit, node, before.is_none(), mount, tree);
                has_labelled |= outcome.inspect_err(|error| warn!("{error:#}")).unwrap_or(false);
            }
        }
        self.save();
        has_labelled
    }

    /// It goes by the attributes as they are now. The tree may be behind `giveway label`.
    fn settle(
        &self,
        unit: Unit,
        node: &Node,
        is_new: bool,
        mount: &Mount,
        tree: &Tree,
    ) -> Result<bool> {
        let (dir, unsaved) = (mount.dir(&node.path), lock(&self.unsaved).get(&unit).copied());
        let kept = unsaved.map_or_else(|| unit.label(), Ok)?;
        // The watcher has warned of a bad value, which counts as none.
        let label = dir
            .label()
            .ok()
            .flatten()
            .map(|class| Label { class, priority: dir.priority().ok().flatten() });
        // So does a cgroup that has gone.
        if label == kept || mount.living(tree, node.id).is_none() {
            return Ok(false);
        }
        match (label, kept) {
            (None, Some(kept)) if is_new => {
                dir.set_priority(kept.priority)?;
                return dir.set_label(Some(kept.class)).map(|()| true);
            }
            // Each pod may be a slice, so only `giveway label` starts to keep a slice's.
            _ if unit.is_service() || kept.is_some() => _ = lock(&self.unsaved).insert(unit, label),
            _ => {}
        }
        Ok(false)
    }

    /// Call it each second, so that what has failed is tried again.
    pub fn save(&self) {
        if lock(&self.unsaved).is_empty() {
            return;
        }
        let (unsaved, saving) = (Arc::clone(&self.unsaved), self.saving.clone());
        self.writer.offer(move || {
            let due = lock(&unsaved).clone();
            for (unit, label) in due {
                if saving.check(unit.keep(label)).is_some() {
                    lock(&unsaved).retain(|other, newest| (other, *newest) != (&unit, label));
                }
            }
        });
    }
}

impl Drop for UnitLabels {
    fn drop(&mut self) {
        self.writer.finish(STOP_PATIENCE);
    }
}
