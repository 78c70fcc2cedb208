//! The cgroups as the agent knows them, and turns for reading them back.

use std::collections::BTreeMap;
use std::ops::Bound;

use anyhow::Result;

use super::{Dir, Mount};
use crate::model::{Classes, Id, Tree};

#[derive(Clone, Copy)]
pub struct View<'a> {
    pub mount: &'a Mount,
    pub tree: &'a Tree,
    pub classes: &'a Classes,
}

impl View<'_> {
    pub fn live_dir(&self, id: Id) -> Option<Dir> {
        self.mount.live_dir(self.tree, id)
    }

    /// The directories of a cgroup and all its descendants.
    pub fn subtree_dirs(&self, id: Id) -> Vec<Dir> {
        self.tree.subtree(id).map(|node| self.mount.dir(&node.path)).collect()
    }

    /// Whether a cgroup holds only batch. A plan is from a snapshot, and a label may have changed since.
    pub fn may_restrain(&self, id: Id) -> bool {
        self.classes.is_all_batch(id)
    }

    /// Undoes something in a cgroup, unless it has gone. Returns false, with a warning, on failure.
    pub fn undo(&self, id: Id, undo: impl FnOnce(&Dir) -> Result<()>) -> bool {
        let error = self.live_dir(id).and_then(|dir| undo(&dir).err());
        let error = error.filter(|_| self.live_dir(id).is_some());
        error.inspect(|error| tracing::warn!("{error:#}")).is_none()
    }
}

/// The keys that follow the last ones taken, so that all get a turn at a bounded cost.
pub fn round_robin<K: Ord + Clone, V>(
    map: &BTreeMap<K, V>,
    last: &mut Option<K>,
    count: usize,
) -> Vec<K> {
    let after =
        map.range((last.as_ref().map_or(Bound::Unbounded, Bound::Excluded), Bound::Unbounded));
    let keys: Vec<K> =
        after.chain(map).take(count.min(map.len())).map(|(key, _)| key.clone()).collect();
    *last = keys.last().cloned();
    keys
}
