//! Gives a class to processes that a `command` rule has matched, by moving them into a labelled
//! child of their own cgroup. They stay in their unit, and under its limits.

use std::collections::BTreeSet;
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Component, Path, PathBuf};

use anyhow::{Context, Result, bail};
use giveway_api::{Class, Origin};
use tracing::{info, warn};

use crate::kernel::process;
use crate::kernel::{Dir, View};
use crate::model::{MATCH_CGROUP_PREFIX, Node, Tree, is_match_cgroup};
use crate::workloads::Match;

/// Processes may fork while they are moved.
const PASSES: usize = 8;

#[derive(Default)]
pub struct MatchCgroups {
    dirs: BTreeSet<PathBuf>,
    pub problem: Option<String>,
}

impl MatchCgroups {
    /// A match cgroup is known by its name and owner, so no crash can leave one unrecorded.
    pub fn recover(&mut self, view: View) {
        let named =
            view.tree.iter().filter(|node| node.path.file_name().is_some_and(is_match_cgroup));
        let dirs = named.map(|node| view.mount.dir(&node.path).path().to_owned());
        self.dirs.extend(dirs.filter(|dir| fs::metadata(dir).is_ok_and(|meta| meta.uid() == 0)));
    }

    pub fn reconcile(&mut self, view: View, matches: Vec<Match>) {
        // The kernel refuses where processes remain.
        self.dirs.retain(|dir| fs::remove_dir(dir).is_err() && dir.exists());
        for Match { pid, cgroup, class } in matches {
            let Some(node) = find(view.tree, &cgroup) else { continue };
            // A command line is the process's own choice, so it never overrides a class.
            let is_unclassed = view.classes.of(node.id).origin == Origin::Default
                && !cgroup.iter().any(is_match_cgroup);
            let applies = is_unclassed && class != Class::Normal;
            if applies
                && let Err(error) =
                    self.move_with_descendants(&view.mount.dir(&node.path), pid, class)
            {
                let problem = format!("cannot make process {pid} {class}: {error:#}");
                if self.problem.replace(problem.clone()).is_none() {
                    warn!("{problem}");
                }
            }
        }
    }

    /// Moves a process, with those of its descendants that are in the same cgroup.
    fn move_with_descendants(&mut self, parent: &Dir, pid: i32, class: Class) -> Result<()> {
        if !parent.processes().contains(&pid) {
            return Ok(());
        }
        let child = parent.child(format!("{MATCH_CGROUP_PREFIX}{class}"));
        if !self.dirs.contains(child.path()) {
            // One that someone else has made may let them move anything into it.
            fs::create_dir(child.path()).with_context(|| format!("cannot create {child}"))?;
            self.dirs.insert(child.path().to_owned());

            child.set_label(Some(class))?;
        }

        let (mut moved, mut next) = (BTreeSet::new(), vec![pid]);
        for _ in 0..PASSES {
            next.iter().try_for_each(|&pid| move_to(&child, pid))?;
            moved.extend(next);
            next = parent.processes();
            next.retain(|&other| {
                other as u32 != std::process::id()
                    && process::parent(other).is_some_and(|p| moved.contains(&p))
            });
            if next.is_empty() {
                break;
            }
        }
        info!("process {pid} matches a rule, and is now in {child}");
        Ok(())
    }

    pub fn unlabel(&self) {
        self.dirs.iter().for_each(|dir| _ = Dir::new(dir).set_label(None));
    }

    /// Puts every process back. Returns whether that could be done.
    pub fn remove_all(&mut self) -> bool {
        let deepest_first = std::mem::take(&mut self.dirs).into_iter().rev();
        let stays = |dir: &PathBuf| empty(dir).inspect_err(|error| warn!("{error:#}")).is_err();
        (self.dirs, self.problem) = (deepest_first.filter(stays).collect(), None);
        self.dirs.is_empty()
    }
}

fn find<'a>(tree: &'a Tree, path: &Path) -> Option<&'a Node> {
    let mut names = path.components().filter(|name| *name != Component::RootDir);
    names.try_fold(tree.get(tree.root())?, |node, name| {
        tree.get(*node.children.get(name.as_os_str())?)
    })
}

fn move_to(dir: &Dir, pid: i32) -> Result<()> {
    dir.write("cgroup.procs", &pid.to_string())
        .or_else(|error| if process::exists(pid) { Err(error) } else { Ok(()) })
}

fn empty(path: &Path) -> Result<()> {
    let (child, parent) =
        (Dir::new(path), Dir::new(path.parent().context("a match cgroup has a parent")?));
    for _ in 0..PASSES {
        child.processes().into_iter().try_for_each(|pid| move_to(&parent, pid))?;
        if fs::remove_dir(path).is_ok() || !path.exists() {
            return Ok(());
        }
        std::thread::sleep(std::time::Duration::from_millis(10));
    }
    bail!("cannot remove {child}, which is still in use")
}
