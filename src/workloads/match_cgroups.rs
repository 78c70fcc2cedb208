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
use crate::model::{NEST_PREFIX, Node, Tree, is_nest};
use crate::workloads::Match;

/// Processes may fork while they are moved.
const PASSES: usize = 8;

#[derive(Default)]
pub struct Nests {
    dirs: BTreeSet<PathBuf>,
    pub problem: Option<String>,
}

impl Nests {
    /// A nest is known by its name and owner, so no crash can leave one unrecorded.
    pub fn adopt(&mut self, dir: &Dir) {
        let is_roots = || fs::metadata(dir.path()).is_ok_and(|meta| meta.uid() == 0);
        if dir.path().file_name().is_some_and(is_nest) && is_roots() {
            self.dirs.insert(dir.path().to_owned());
        }
    }

    pub fn settle(&mut self, view: View, matches: Vec<Match>) {
        // The kernel refuses where processes remain.
        self.dirs.retain(|dir| fs::remove_dir(dir).is_err() && dir.exists());
        for Match { pid, cgroup, class } in matches {
            let Some(node) = find(view.tree, &cgroup) else { continue };
            // A command line is the process's own choice, so it never overrides a class.
            let is_unclassed =
                view.classes.of(node.id).origin == Origin::Default && !cgroup.iter().any(is_nest);
            let applies = is_unclassed && class != Class::Normal;
            if applies && let Err(error) = self.take_in(&view.mount.dir(&node.path), pid, class) {
                let problem = format!("cannot make process {pid} {class}: {error:#}");
                if self.problem.replace(problem.clone()).is_none() {
                    warn!("{problem}");
                }
            }
        }
    }

    /// Moves a process, with those of its descendants that are in the same cgroup.
    fn take_in(&mut self, home: &Dir, pid: i32, class: Class) -> Result<()> {
        if !home.processes().contains(&pid) {
            return Ok(());
        }
        let nest = home.child(format!("{NEST_PREFIX}{class}"));
        if !self.dirs.contains(nest.path()) {
            // One that someone else has made may let them move anything into it.
            fs::create_dir(nest.path()).with_context(|| format!("cannot create {nest}"))?;
            self.dirs.insert(nest.path().to_owned());

            nest.set_label(Some(class))?;
        }

        let (mut family, mut next) = (BTreeSet::new(), vec![pid]);
        for _ in 0..PASSES {
            next.iter().try_for_each(|&pid| move_to(&nest, pid))?;
            family.extend(next);
            next = home.processes();
            next.retain(|&other| {
                other as u32 != std::process::id()
                    && process::parent(other).is_some_and(|p| family.contains(&p))
            });
            if next.is_empty() {
                break;
            }
        }
        info!("process {pid} matches a rule, and is now in {nest}");
        Ok(())
    }

    pub fn unlabel(&self) {
        self.dirs.iter().for_each(|dir| _ = Dir::new(dir).set_label(None));
    }

    /// Puts every process back. Returns whether that could be done.
    pub fn dissolve(&mut self) -> bool {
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
    let (nest, home) = (Dir::new(path), Dir::new(path.parent().context("a nest has a parent")?));
    for _ in 0..PASSES {
        nest.processes().into_iter().try_for_each(|pid| move_to(&home, pid))?;
        if fs::remove_dir(path).is_ok() || !path.exists() {
            return Ok(());
        }
        std::thread::sleep(std::time::Duration::from_millis(10));
    }
    bail!("cannot remove {nest}, which is still in use")
}
