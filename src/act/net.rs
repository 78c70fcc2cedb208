//! The safety net: `cpu.idle` on batch, which holds whenever the scheduler is not loaded.

use std::collections::{BTreeSet, HashMap, HashSet};

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};
use tracing::{info, warn};

use super::undo::Record;
use crate::cgroup::{Dir, Id, Mount, Node, Tree};

const SUBTREE_CONTROL: &str = "cgroup.subtree_control";

/// giveway set `cpu.idle`, which erased this weight.
#[derive(Serialize, Deserialize)]
struct MadeIdle {
    cpu_weight: u32,
}

impl Record for MadeIdle {
    const ATTRIBUTE: &str = "trusted.giveway.undo.cpu.idle";
}

/// giveway turned on the CPU controller for this cgroup's children.
#[derive(Serialize, Deserialize)]
struct EnabledCpu {}

impl Record for EnabledCpu {
    const ATTRIBUTE: &str = "trusted.giveway.undo.cpu.controller";
}

pub struct Net {
    mount: Mount,
    /// The cgroups that giveway made idle, each with the weight that it had.
    idle: HashMap<Id, u32>,
    enabled: HashSet<Id>,
    /// Seen with processes of their own. With the controller on, they could take none again.
    inhabited: HashSet<Id>,
    /// The cgroups that have been dealt with, each with what went wrong, if anything.
    outcomes: HashMap<Id, Option<String>>,
}

impl Net {
    pub fn new(mount: Mount) -> Net {
        Net {
            mount,
            idle: HashMap::new(),
            enabled: HashSet::new(),
            inhabited: HashSet::new(),
            outcomes: HashMap::new(),
        }
    }

    /// Takes over whatever an agent that crashed has left in force.
    pub fn recover(&mut self, tree: &Tree) {
        for node in tree.iter() {
            if let Err(error) = self.adopt(node) {
                warn!("{error:#}");
            }
        }
        if !self.idle.is_empty() {
            info!(
                cgroups = self.idle.len(),
                "took over cpu.idle from an agent that did not stop cleanly"
            );
        }
    }

    fn adopt(&mut self, node: &Node) -> Result<()> {
        let dir = self.mount.dir(&node.path);
        self.idle.extend(MadeIdle::load(&dir)?.map(|record| (node.id, record.cpu_weight)));
        self.enabled.extend(EnabledCpu::load(&dir)?.map(|_| node.id));
        Ok(())
    }

    pub fn erased_weight(&self, id: Id) -> Option<u32> {
        self.idle.get(&id).copied()
    }

    pub fn problem(&self, id: Id) -> Option<&str> {
        self.outcomes.get(&id)?.as_deref()
    }

    /// Puts the net under `wanted` and takes it from all others. Returns whether all that had to
    /// be undone was.
    pub fn spread(&mut self, tree: &Tree, wanted: &BTreeSet<Id>) -> bool {
        self.inhabited.retain(|&id| tree.contains(id));
        self.outcomes.retain(|id, _| wanted.contains(id));
        for &id in wanted {
            if !self.outcomes.contains_key(&id) {
                self.check(tree, id);
            }
        }
        self.release_others(tree, wanted)
    }

    /// Restores what another manager has overwritten, and tries again what failed.
    pub fn repair(&mut self, tree: &Tree) {
        for id in self.outcomes.keys().copied().collect::<Vec<_>>() {
            self.check(tree, id);
        }
    }

    fn check(&mut self, tree: &Tree, id: Id) {
        let Some(dir) = self.living(tree, id) else { return };
        let problem = self.make_idle(tree, id, &dir).err().map(|error| format!("{error:#}"));
        if let Some(new) = &problem
            && self.problem(id) != Some(new)
            && self.living(tree, id).is_some()
        {
            warn!("{dir} has no cpu.idle to fall back on: {new}");
        }
        self.outcomes.insert(id, problem);
    }

    /// The directory, unless the cgroup has gone or another has taken its name.
    fn living(&self, tree: &Tree, id: Id) -> Option<Dir> {
        let dir = self.mount.dir(&tree.get(id)?.path);
        dir.id().is_ok_and(|actual| actual == id).then_some(dir)
    }

    fn make_idle(&mut self, tree: &Tree, id: Id, dir: &Dir) -> Result<()> {
        match dir.read("cpu.idle")?.as_deref() {
            // If it is the operator's own, there is no record and it is never undone.
            Some("1") => return Ok(()),
            Some(_) => {}
            None => self.enable_controller(tree, id)?,
        }
        let weight = dir.read("cpu.weight")?.context("the kernel has no cpu.weight")?.parse()?;
        // Whoever cleared cpu.idle has reset the weight to 100. Any other value is a new wish.
        let cpu_weight = self.erased_weight(id).filter(|_| weight == 100).unwrap_or(weight);
        MadeIdle { cpu_weight }.save(dir)?;
        self.idle.insert(id, cpu_weight);
        dir.write("cpu.idle", "1")
    }

    fn enable_controller(&mut self, tree: &Tree, id: Id) -> Result<()> {
        ensure!(
            self.mount.root().lists("cgroup.controllers", "cpu")?,
            "cgroup v2 has no CPU controller here; `giveway doctor` has the remedy"
        );
        let mut missing = Vec::new();
        for node in tree.ancestry(id).skip(1) {
            let dir = self.mount.dir(&node.path);
            if dir.lists(SUBTREE_CONTROL, "cpu")? {
                break;
            }
            // The kernel would make it a thread root, whose children can no longer take processes.
            let is_true_root = node.parent.is_none() && self.mount.is_whole();
            if !is_true_root && dir.read("cgroup.threads")?.is_some_and(|tasks| !tasks.is_empty()) {
                self.inhabited.insert(node.id);
            }
            ensure!(
                !self.inhabited.contains(&node.id),
                "{dir} takes processes of its own, so its children cannot have the CPU controller"
            );
            // Its owner could then no longer put a process in it.
            ensure!(
                node.parent.is_none() || !is_delegated(&dir)?,
                "{dir} is delegated, so only its owner should turn the CPU controller on"
            );
            missing.push((node.id, dir));
        }
        for (id, dir) in missing.into_iter().rev() {
            EnabledCpu {}.save(&dir)?;
            self.enabled.insert(id);
            dir.write(SUBTREE_CONTROL, "+cpu")?;
        }
        Ok(())
    }

    fn release_others(&mut self, tree: &Tree, wanted: &BTreeSet<Id>) -> bool {
        let mut clean = true;
        // What fails stays on the books, and is tried again.
        let mut failed = |outcome: Result<()>| {
            clean &= outcome.is_ok();
            outcome.inspect_err(|error| warn!("{error:#}")).is_err()
        };
        let released: Vec<_> = self.idle.extract_if(|id, _| !wanted.contains(id)).collect();
        for (id, weight) in released {
            if failed(self.living(tree, id).map_or(Ok(()), |dir| restore_weight(&dir, weight))) {
                self.idle.insert(id, weight);
            }
        }

        let needed: HashSet<Id> =
            wanted.iter().flat_map(|&id| tree.ancestry(id).skip(1)).map(|n| n.id).collect();
        let mut spare: Vec<Id> = self.enabled.extract_if(|id| !needed.contains(id)).collect();
        spare.sort_by_key(|&id| std::cmp::Reverse(tree.ancestry(id).count()));
        for id in spare {
            if failed(self.living(tree, id).map_or(Ok(()), |dir| disable_controller(&dir))) {
                self.enabled.insert(id);
            }
        }
        clean
    }
}

/// systemd marks the cgroups whose insides it has handed over.
fn is_delegated(dir: &Dir) -> Result<bool> {
    Ok(dir.attribute("trusted.delegate")?.is_some())
}

/// Clearing cpu.idle resets the weight to 100. Any other weight is someone's newer wish.
fn restore_weight(dir: &Dir, weight: u32) -> Result<()> {
    if dir.read("cpu.idle")?.as_deref() == Some("1") {
        dir.write("cpu.idle", "0")?;
    }
    if dir.read("cpu.weight")?.as_deref() == Some("100") {
        dir.write("cpu.weight", &weight.to_string())?;
    }
    MadeIdle::forget(dir)
}

/// Turning the controller off erases its settings, so it stays on if anyone has made any.
fn disable_controller(dir: &Dir) -> Result<()> {
    let mut in_use = false;
    for child in dir.children()?.iter().map(|name| dir.child(name)) {
        let differs = |file, default: &str| {
            anyhow::Ok(
                child.read(file)?.is_some_and(|value| value.split(' ').next() != Some(default)),
            )
        };
        in_use |= child.lists(SUBTREE_CONTROL, "cpu")?
            || is_delegated(&child)?
            || differs("cpu.weight", "100")?
            || differs("cpu.max", "max")?
            || differs("cpu.uclamp.min", "0.00")?
            || differs("cpu.uclamp.max", "max")?;
    }
    if in_use {
        info!("the CPU controller stays on under {dir}, because others now use it");
    } else {
        dir.write(SUBTREE_CONTROL, "-cpu")?;
    }
    EnabledCpu::forget(dir)
}
