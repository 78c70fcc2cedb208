//! Turns cgroup controllers on where batch needs them, and off again.

use std::collections::HashSet;
use std::hash::{Hash, Hasher};
use std::path::Path;

use anyhow::{Result, ensure};
use tracing::info;

use super::undo::{self, Marker};
use super::{Dir, View};
use crate::model::{Id, IdMap, IdSet, is_match_cgroup};

const SUBTREE_CONTROL: &str = "cgroup.subtree_control";

#[derive(Clone, Copy, Debug, Eq)]
pub struct CgroupController {
    pub name: &'static str,
    /// Each of its settings, with what that file holds until someone changes it.
    pub defaults: &'static [(&'static str, &'static str)],
}

impl PartialEq for CgroupController {
    fn eq(&self, other: &Self) -> bool {
        self.name == other.name
    }
}

impl Hash for CgroupController {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.name.hash(state);
    }
}

impl CgroupController {
    pub const CPU: Self = CgroupController {
        name: "cpu",
        defaults: &[
            ("cpu.weight", "100"),
            ("cpu.max", "max"),
            ("cpu.uclamp.min", "0.00"),
            ("cpu.uclamp.max", "max"),
        ],
    };
    pub const MEMORY: Self = CgroupController {
        name: "memory",
        defaults: &[
            ("memory.min", "0"),
            ("memory.low", "0"),
            ("memory.high", "max"),
            ("memory.max", "max"),
            ("memory.swap.high", "max"),
            ("memory.swap.max", "max"),
            ("memory.zswap.max", "max"),
            ("memory.zswap.writeback", "1"),
            ("memory.oom.group", "0"),
        ],
    };
    pub const IO: Self = CgroupController {
        name: "io",
        defaults: &[
            ("io.max", ""),
            ("io.latency", ""),
            ("io.prio.class", "no-change"),
            ("io.weight", "default 100"),
            ("io.bfq.weight", "default 100"),
        ],
    };
    pub const CPUSET: Self =
        CgroupController { name: "cpuset", defaults: &[("cpuset.cpus", ""), ("cpuset.mems", "")] };

    pub(super) fn record(self) -> String {
        format!("{}.controller", self.name)
    }
}

#[derive(Default)]
pub struct Controllers {
    /// Where giveway has turned one on, for the children.
    enabled: HashSet<(Id, CgroupController)>,
    /// Seen with processes of their own. With a controller on, they could take none again.
    with_processes: IdSet,
    /// What each cgroup passed down, when it was last written.
    passed_down: IdMap<Option<String>>,
}

impl Controllers {
    pub(super) fn recover(&mut self, controller: CgroupController, enabled_in: Vec<Id>) {
        self.enabled.extend(enabled_in.into_iter().map(|id| (id, controller)));
    }

    /// Container runtimes write the same controllers again for each container.
    pub fn has_changed(&mut self, view: View, id: Id) -> bool {
        let now = view.live_dir(id).and_then(|dir| dir.read(SUBTREE_CONTROL).ok()?);

        self.passed_down.insert(id, now.clone()) != Some(now)
    }

    /// Gives a cgroup a controller, by turning it on in the ancestors that lack it.
    pub fn provide(&mut self, view: View, id: Id, controller: CgroupController) -> Result<()> {
        let name = controller.name;
        ensure!(
            view.mount.root().lists("cgroup.controllers", name)?,
            "cgroup v2 has no {name} controller here; `giveway doctor` has the remedy"
        );
        let mut missing = Vec::new();
        for node in view.tree.ancestry(id).skip(1) {
            let dir = view.mount.dir(&node.path);
            if dir.lists(SUBTREE_CONTROL, name)? {
                break;
            }
            // The kernel would refuse, or make it a thread root, whose children take no processes.
            let is_true_root = node.parent.is_none() && view.mount.is_whole();
            let has_tasks =
                || anyhow::Ok(dir.read("cgroup.threads")?.is_some_and(|tasks| !tasks.is_empty()));
            if !is_true_root
                && (node.children.keys().any(|name| is_match_cgroup(name)) || has_tasks()?)
            {
                self.with_processes.insert(node.id);
            }
            ensure!(
                !self.with_processes.contains(&node.id),
                "{dir} takes processes of its own, so its children cannot have the {name} controller"
            );
            // Its owner could then no longer put a process in it.
            ensure!(
                node.parent.is_none() || !is_delegated(&dir)?,
                "{dir} is delegated, so only its owner should turn the {name} controller on"
            );
            missing.push((node.id, dir));
        }
        for (id, dir) in missing.into_iter().rev() {
            undo::save(&dir, &controller.record(), &Marker {})?;
            self.enabled.insert((id, controller));
            dir.write(SUBTREE_CONTROL, &format!("+{name}"))?;
        }
        Ok(())
    }

    /// Turns off what none of `users` needs. Returns whether all of that could be done.
    pub fn release(
        &mut self,
        view: View,
        users: impl Iterator<Item = (Id, CgroupController)>,
    ) -> bool {
        self.with_processes.retain(|&id| view.tree.contains(id));
        self.passed_down.retain(|&id, _| view.tree.contains(id));
        if self.enabled.is_empty() {
            return true;
        }
        let above = |(id, controller)| {
            view.tree.ancestry(id).skip(1).map(move |node| (node.id, controller))
        };
        let needed: rustc_hash::FxHashSet<_> = users.flat_map(above).collect();
        let mut spare: Vec<_> = self.enabled.extract_if(|key| !needed.contains(key)).collect();
        spare.sort_by_key(|&(id, _)| std::cmp::Reverse(view.tree.ancestry(id).count()));
        // What fails stays on the books, and is tried again.
        spare.retain(|&(id, controller)| !view.undo(id, |dir| disable(dir, controller)));
        self.enabled.extend(&spare);
        spare.is_empty()
    }
}

/// As a cpuset, this is as good as none.
pub fn every_cpu() -> String {
    std::fs::read_to_string("/sys/devices/system/cpu/possible")
        .unwrap_or_default()
        .trim()
        .to_owned()
}

/// systemd marks the cgroups whose insides it has handed over.
fn is_delegated(dir: &Dir) -> Result<bool> {
    Ok(dir.attribute("trusted.delegate")?.is_some())
}

/// Turning a controller off erases its settings, so it stays on if anyone has made any.
fn disable(dir: &Dir, controller: CgroupController) -> Result<()> {
    // systemd may have come to count on it, for accounting alone, and would not notice.
    let is_systemds = dir.id().is_ok_and(|id| id == 1)
        || dir.path().extension().is_some_and(|end| end == "slice");
    let mut in_use = [CgroupController::MEMORY, CgroupController::IO].contains(&controller)
        && is_systemds
        && Path::new("/run/systemd/system").exists();
    let name = controller.name;
    for child in dir.children()?.iter().map(|name| dir.child(name)) {
        in_use |= child.lists(SUBTREE_CONTROL, name)? || is_delegated(&child)?;
        for &(file, default) in controller.defaults {
            let is_default = |value: String| {
                value == default
                    || file == "cpu.max" && value.starts_with(default)
                    || file == "cpuset.cpus" && value == every_cpu()
            };
            in_use = in_use || !child.read(file)?.is_none_or(is_default);
        }
    }
    if in_use {
        info!("the {name} controller stays on under {dir}, because others now use it");
    } else {
        dir.write(SUBTREE_CONTROL, &format!("-{name}"))?;
    }
    undo::forget(dir, &controller.record())
}
