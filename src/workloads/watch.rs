//! Keeps a `Tree` in step with the kernel, through inotify.

use std::collections::HashMap;
use std::ffi::OsStr;
use std::os::fd::{AsFd, BorrowedFd};
use std::time::Instant;

use anyhow::{Context, Result, bail};
use giveway_api::Class;
use nix::errno::Errno;
use nix::sys::inotify::{
    AddWatchFlags as Flags, InitFlags, Inotify, InotifyEvent, WatchDescriptor,
};
use tracing::{debug, warn};

use super::engines::container_at;
use crate::kernel::{Dir, Mount, is_gone};
use crate::model::{Id, IdSet, Tree};

/// Reads in one `process_events`. Far more than empty a full queue, yet endless churn cannot hold it.
const READS_MAX: usize = 1024;

/// Rescanning takes at most one part in this of the agent's time.
const RESCAN_SPACING: u32 = 10;

/// The cgroups whose files someone has written, giveway included.
#[derive(Default)]
pub struct Writes {
    pub settings: IdSet,
    /// A process may have joined these.
    pub members: IdSet,
    /// A controller may have been turned on or off for their children.
    pub controllers: IdSet,
}

pub struct Watcher {
    mount: Mount,
    tree: Tree,
    inotify: Inotify,
    by_watch: HashMap<WatchDescriptor, Id>,
    by_id: HashMap<Id, WatchDescriptor>,
    /// Some cgroup has no watch, so only a rescan sees its changes.
    has_unwatched: bool,
    may_rescan_at: Instant,
    /// Root's watches are shared with systemd and the kubelet, which must never run short.
    watches_max: usize,
    changed: bool,
    writes: Writes,
}

impl Watcher {
    pub fn start(mount: Mount) -> Result<Watcher> {
        let root = mount.root().id().with_context(|| format!("cannot read {}", mount.root()))?;
        let inotify = Inotify::init(InitFlags::IN_NONBLOCK | InitFlags::IN_CLOEXEC)
            .context("cannot watch cgroups: raise fs.inotify.max_user_instances")?;
        let mut watcher = Watcher {
            mount,
            tree: Tree::new(root),
            inotify,
            by_watch: HashMap::new(),
            by_id: HashMap::new(),
            has_unwatched: false,
            may_rescan_at: Instant::now(),
            watches_max: watch_quota() / 2,
            changed: true,
            writes: Writes::default(),
        };
        watcher.scan(root);
        Ok(watcher)
    }

    pub fn tree(&self) -> &Tree {
        &self.tree
    }

    pub fn mount(&self) -> &Mount {
        &self.mount
    }

    /// Whether the tree has changed since this was last asked.
    pub fn take_changed(&mut self) -> bool {
        std::mem::take(&mut self.changed)
    }

    /// What has been written since this was last asked.
    pub fn take_writes(&mut self) -> Writes {
        std::mem::take(&mut self.writes)
    }

    /// Applies the events that are waiting.
    pub fn process_events(&mut self) {
        for _ in 0..READS_MAX {
            let Ok(events) = self.inotify.read_events() else { return };
            for event in events {
                self.apply(&event);
            }
        }
    }

    /// As `process_events`, and also sees the cgroups that have no watch.
    pub fn sync(&mut self) {
        self.process_events();
        let start = Instant::now();
        if self.has_unwatched && start >= self.may_rescan_at {
            self.scan(self.tree.root());
            self.may_rescan_at = start + start.elapsed() * RESCAN_SPACING;
            self.has_unwatched = self.by_id.len() < self.tree.len();
        }
    }

    fn apply(&mut self, event: &InotifyEvent) {
        if event.mask.contains(Flags::IN_Q_OVERFLOW) {
            self.scan(self.tree.root());
            self.writes.settings = self.tree.iter().map(|node| node.id).collect();
            return self.writes.members.extend(&self.writes.settings);
        }
        let Some(&id) = self.by_watch.get(&event.wd) else { return };
        match &event.name {
            None if event.mask.contains(Flags::IN_ATTRIB) => self.read_label(id),
            Some(name) if event.mask.intersects(Flags::IN_CREATE | Flags::IN_DELETE) => {
                // The event may be stale, so what counts is what is there now.
                let known = self.child(id, name);
                if let Some(child) = self.check_child(id, name).filter(|&now| Some(now) != known) {
                    self.scan(child);
                }
            }
            Some(name) if event.mask.contains(Flags::IN_MODIFY) => match name.to_str() {
                Some("cgroup.procs" | "cgroup.events") => _ = self.writes.members.insert(id),
                Some("cgroup.subtree_control") => _ = self.writes.controllers.insert(id),
                Some(file) if !file.contains(".events") => _ = self.writes.settings.insert(id),
                _ => {}
            },
            _ => {}
        }
    }

    /// Reads a subtree. Each directory is watched before it is read, so no change falls between.
    fn scan(&mut self, top: Id) {
        let mut stack = vec![top];
        while let Some(id) = stack.pop() {
            let Some(node) = self.tree.get(id) else { continue };
            let dir = self.mount.dir(&node.path);
            let mut names: Vec<_> = node.children.keys().cloned().collect();
            self.watch(id, &dir);
            self.read_label(id);
            names.extend(dir.children().unwrap_or_default());
            names.sort_unstable();
            names.dedup();
            stack.extend(names.iter().filter_map(|name| self.check_child(id, name)));
        }
    }

    fn child(&self, parent: Id, name: &OsStr) -> Option<Id> {
        self.tree.get(parent)?.children.get(name).copied()
    }

    /// Makes the tree agree with the kernel on which cgroup has this name, and returns it.
    fn check_child(&mut self, parent: Id, name: &OsStr) -> Option<Id> {
        let dir = self.dir(parent)?.child(name);
        let actual = dir.id().inspect_err(|error| {
            if !is_gone(error) {
                debug!("{dir} counts as part of its parent: {error}");
            }
        });
        let actual = actual.ok();
        if actual != self.child(parent, name) {
            self.changed = true;
            for gone in self.tree.remove(parent, name) {
                self.unwatch(gone);
            }
            let id = actual?;
            // Its parent may have been replaced too, in which case an event will come for that.
            if self.tree.contains(id) {
                return None;
            }
            self.tree.add(parent, name, id);
            self.writes.members.insert(id);
        }
        actual
    }

    fn read_label(&mut self, id: Id) {
        let Some(dir) = self.dir(id) else { return };
        let is_host = id == self.tree.root() && self.mount.is_whole();
        let label = dir.label().and_then(|label| match label {
            Some(Class::Batch) if is_host => bail!("the root cgroup cannot be batch"),
            other => Ok(other),
        });
        let label = label.unwrap_or_else(|error| {
            if !self.has_unwatched {
                warn!("{error:#}; it counts as unlabelled");
            }
            None
        });
        let priority = dir.priority().unwrap_or_else(|error| {
            if !self.has_unwatched {
                warn!("{error:#}; it counts as unset");
            }
            None
        });
        self.tree.set_name(id, dir.name());
        self.changed |= self.tree.set_marks(id, dir.marks());
        let container = container_at(&self.mount.path_of(&dir)).and_then(|_| dir.container());
        self.changed |= self.tree.set_container(id, container);
        self.changed |= self.tree.set_label(id, label) | self.tree.set_priority(id, priority);
    }

    fn watch(&mut self, id: Id, dir: &Dir) {
        if self.by_id.contains_key(&id) {
            return;
        }
        let events = Flags::IN_CREATE
            | Flags::IN_DELETE
            | Flags::IN_ATTRIB
            | Flags::IN_MODIFY
            | Flags::IN_ONLYDIR;
        let has_room = self.by_id.len() < self.watches_max;
        let add = || self.inotify.add_watch(dir.path(), events);
        match has_room.then(add).unwrap_or(Err(Errno::ENOSPC)) {
            Ok(watch) => {
                // The directory was replaced between the look at its id and the watch.
                if let Some(stale) = self.by_watch.insert(watch, id) {
                    self.by_id.remove(&stale);
                }
                self.by_id.insert(id, watch);
            }
            Err(Errno::ENOENT | Errno::ENODEV) => {}
            Err(error) => {
                if !std::mem::replace(&mut self.has_unwatched, true) {
                    warn!(
                        "cannot watch {dir} ({error}), so its labels take a second or more to apply: \
                         raise fs.inotify.max_user_watches"
                    );
                }
            }
        }
    }

    /// The kernel keeps the watch of a removed cgroup, and with it the inode.
    fn unwatch(&mut self, id: Id) {
        if let Some(watch) = self.by_id.remove(&id) {
            self.by_watch.remove(&watch);
            let _ = self.inotify.rm_watch(watch);
        }
    }

    fn dir(&self, id: Id) -> Option<Dir> {
        Some(self.mount.dir(&self.tree.get(id)?.path))
    }
}

fn watch_quota() -> usize {
    let text = std::fs::read_to_string("/proc/sys/fs/inotify/max_user_watches").unwrap_or_default();
    text.trim().parse().unwrap_or(8192)
}

impl AsFd for Watcher {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.inotify.as_fd()
    }
}
