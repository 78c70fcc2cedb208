//! Gives each container a batch cgroup of its own, and keeps the NodeManager out of batch.

use std::collections::{BTreeSet, HashMap};
use std::fs;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use giveway_api::{CLASS_ATTRIBUTE, Class};
use giveway_common::files::child_cgroups;

use super::processes::{self, Role};
use crate::attributes::{self, ignore_if_removed, set_attribute};
use crate::yarn::container::ContainerId;

/// Marks a cgroup that the link created, and must therefore remove.
const CREATED_ATTRIBUTE: &str = "trusted.giveway.link.made";
/// What the link last wrote to the hierarchy's `pids.max`. Any other limit there is an operator's.
const PIDS_ATTRIBUTE: &str = "trusted.giveway.link.pids";
/// The agent evicts masters last.
const MASTER_PRIORITY: i32 = 1_000_000;
const DEPTH_MAX: usize = 4;

/// The NodeManager's cgroup, or that of one of its pod's containers.
pub struct NodeManagerCgroup {
    pub dir: PathBuf,
    pub is_in_pod: bool,
}

/// A cgroup in which new containers may start out.
struct WatchedCgroup {
    dir: PathBuf,
    is_in_pod: bool,
    /// Its processes at the last check.
    pids: Option<Vec<i32>>,
}

pub struct Confiner {
    hierarchy: PathBuf,
    watched: Vec<WatchedCgroup>,
    /// The NodeManager's `pids.max`, which applies to containers until they are moved.
    pids_limit: Option<u64>,
    /// Whether each container is a master, once that is known.
    roles: HashMap<PathBuf, bool>,
}

pub fn cgroups_in_pod(pod: &Path) -> impl Iterator<Item = NodeManagerCgroup> + use<> {
    child_cgroups(pod).map(|dir| NodeManagerCgroup { dir, is_in_pod: true })
}

fn container_of(dir: &Path) -> Option<ContainerId> {
    ContainerId::parse(dir.file_name()?.to_str()?)
}

fn pids_max(dir: &Path) -> Option<String> {
    Some(fs::read_to_string(dir.join("pids.max")).ok()?.trim().to_owned())
}

fn create_cgroup(dir: &Path) -> Result<bool> {
    match fs::create_dir(dir) {
        Err(error) if error.kind() == ErrorKind::AlreadyExists => Ok(false),
        outcome => outcome.map(|()| true).with_context(|| format!("cannot make {dir:?}")),
    }
}

impl Confiner {
    pub fn new(hierarchy: PathBuf) -> Confiner {
        Confiner { hierarchy, watched: Vec::new(), pids_limit: None, roles: HashMap::new() }
    }

    /// Labels every container. Fails if containers could run without being batch.
    pub fn resync(&mut self, cgroups: &[NodeManagerCgroup]) -> Result<()> {
        self.watched.clear();
        let mut hierarchies = BTreeSet::from([self.hierarchy.clone()]);
        let mut outcome = create_cgroup(&self.hierarchy).map(drop);
        for cgroup in cgroups {
            self.discover(&cgroup.dir, cgroup.is_in_pod, 0, &mut hierarchies);
            outcome = outcome.and(keep_out_of_batch(&cgroup.dir));
        }
        let above = cgroups.iter().flat_map(|cgroup| cgroup.dir.ancestors());
        // While the NodeManager is away, its containers keep their limit.
        if cgroups.iter().any(|cgroup| cgroup.dir.exists()) {
            self.pids_limit = above.filter_map(|dir| pids_max(dir)?.parse().ok()).min();
            outcome = outcome.and(self.inherit_pids_limit(false));
        }
        for hierarchy in &hierarchies {
            outcome =
                outcome.and(set_attribute(hierarchy, CLASS_ATTRIBUTE, Some(Class::Batch.name())));
            for dir in child_cgroups(hierarchy) {
                outcome = outcome.and(self.reconcile_container(&dir));
            }
        }
        self.roles.retain(|dir, _| dir.exists());
        let has_node_manager = self.move_containers()?;
        outcome?;
        ensure!(has_node_manager, "no NodeManager runs where the link was told to look");
        Ok(())
    }

    /// The containers that are known not to be masters, with their cgroups.
    pub fn tasks(&self) -> Vec<(ContainerId, PathBuf)> {
        let tasks = self.roles.iter().filter(|(_, is_master)| !**is_master);
        tasks.filter_map(|(dir, _)| Some((container_of(dir)?, dir.clone()))).collect()
    }

    /// LinuxContainerExecutor in a cgroup namespace has its hierarchy below the NodeManager's.
    fn discover(
        &mut self,
        dir: &Path,
        is_in_pod: bool,
        depth: usize,
        hierarchies: &mut BTreeSet<PathBuf>,
    ) {
        if depth > 0 && dir.file_name() == self.hierarchy.file_name() {
            hierarchies.insert(dir.to_owned());
        } else if depth <= DEPTH_MAX {
            self.watched.push(WatchedCgroup { dir: dir.to_owned(), is_in_pod, pids: None });
            child_cgroups(dir)
                .for_each(|child| self.discover(&child, is_in_pod, depth + 1, hierarchies));
        }
    }

    /// Labels a container's cgroup, or removes it if the link created it and it is now empty.
    fn reconcile_container(&mut self, dir: &Path) -> Result<()> {
        let Some(id) = container_of(dir) else { return Ok(()) };
        if xattr::get(dir, CREATED_ATTRIBUTE).is_ok_and(|mark| mark.is_some())
            && fs::remove_dir(dir).is_ok()
        {
            return Ok(());
        }
        let role = self.roles.get(dir).copied().or_else(|| processes::is_master(dir));
        self.roles.extend(role.map(|is_master| (dir.to_owned(), is_master)));
        label(dir, &id, role.unwrap_or(id.is_first()))
    }

    /// Copies the NodeManager's `pids.max` to the hierarchy, so that moved containers cannot use up
    /// the host's process ids. Containers that YARN starts in the hierarchy never had that limit,
    /// so it is first set when a container is moved.
    fn inherit_pids_limit(&self, is_moving: bool) -> Result<()> {
        let Some(present) = pids_max(&self.hierarchy) else { return Ok(()) };
        let written = xattr::get(&self.hierarchy, PIDS_ATTRIBUTE).ok().flatten();
        let is_ours = written.is_some_and(|text| text == present.as_bytes());
        let wanted = self.pids_limit.map_or("max".into(), |limit| limit.to_string());
        if wanted == present || !(is_ours || is_moving && present == "max") {
            return Ok(());
        }
        ignore_if_removed(
            fs::write(self.hierarchy.join("pids.max"), &wanted),
            &self.hierarchy,
            "pids.max",
        )?;
        set_attribute(&self.hierarchy, PIDS_ATTRIBUTE, Some(&wanted))
    }

    /// Moves new containers out of the NodeManager's cgroup, and continues past failures. Returns
    /// whether it saw the NodeManager. Only cgroups whose processes have changed are examined.
    pub fn move_containers(&mut self) -> Result<bool> {
        let (mut has_node_manager, mut outcome) = (false, Ok(()));
        for index in 0..self.watched.len() {
            let pids = processes::pids_in(&self.watched[index].dir)?;
            if self.watched[index].pids.replace(pids.clone()).is_some_and(|before| before == pids) {
                continue;
            }
            let (WatchedCgroup { dir, is_in_pod, .. }, roles) =
                (&self.watched[index], processes::classify(&pids));
            // The oldest is the runtime's own child, whose capabilities no job can have changed.
            let is_risky =
                *is_in_pod && roles.first().is_some_and(|&(pid, _)| processes::has_cap_mknod(pid));
            for (pid, role) in roles {
                let is_hadoops = matches!(role, Role::NodeManager | Role::Container(_));
                ensure!(
                    !(is_risky && is_hadoops),
                    "the NodeManager's pod must drop the capability MKNOD"
                );
                has_node_manager |= role == Role::NodeManager;
                outcome = outcome.and(match role {
                    // It serves shuffle data, fetches jobs' files and deletes them.
                    Role::NodeManager => keep_out_of_batch(dir).and(attributes::set_batch_io(dir)),
                    Role::Container(id) => {
                        self.inherit_pids_limit(true).and(self.move_process(pid, &id))
                    }
                    Role::PlacedByExecutor(place) => self.check_hierarchy(&place),
                    Role::Launcher | Role::Other => Ok(()),
                });
            }
        }
        outcome.map(|()| has_node_manager)
    }

    fn check_hierarchy(&self, place: &Path) -> Result<()> {
        let theirs = place.parent().unwrap_or(place);
        ensure!(
            theirs.file_name() == self.hierarchy.file_name(),
            "YARN puts them in {theirs:?}, which --yarn-hierarchy must name"
        );
        Ok(())
    }

    fn move_process(&self, pid: i32, id: &ContainerId) -> Result<()> {
        let dir = self.hierarchy.join(id.to_string());
        if create_cgroup(&dir)? {
            set_attribute(&dir, CREATED_ATTRIBUTE, Some("1"))?;
            label(&dir, id, id.is_first())?;
        }
        match fs::write(dir.join("cgroup.procs"), pid.to_string()) {
            Err(error) if error.raw_os_error() == Some(nix::libc::ESRCH) => Ok(()),
            Err(error) if error.kind() == ErrorKind::NotFound && dir.exists() => {
                Err(error).context("the link must run in the host's cgroup namespace")
            }
            outcome => ignore_if_removed(outcome, &dir, "cgroup.procs"),
        }
    }
}

/// Labels the cgroup as normal, which overrides a batch slice, pod or rule.
fn keep_out_of_batch(dir: &Path) -> Result<()> {
    let label = xattr::get(dir, CLASS_ATTRIBUTE).ok().flatten();
    match label.and_then(|text| String::from_utf8(text).ok()?.parse().ok()) {
        None | Some(Class::Batch) => {
            set_attribute(dir, CLASS_ATTRIBUTE, Some(Class::Normal.name()))
        }
        Some(_) => Ok(()),
    }
}

fn label(dir: &Path, id: &ContainerId, is_master: bool) -> Result<()> {
    attributes::set_spared(dir, true)?;
    attributes::label(
        dir,
        &id.application(),
        Some(Class::Batch),
        if is_master { MASTER_PRIORITY } else { 0 },
    )
}
