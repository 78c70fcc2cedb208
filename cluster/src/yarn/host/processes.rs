//! Which of the processes in a NodeManager's cgroup belong to which container.

use std::collections::HashMap;
use std::ffi::OsStr;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use nix::sys::signal::Signal;
use nix::unistd::Pid;
use procfs::process::{Process, Stat, Status};

use crate::yarn::container::ContainerId;

const NODE_MANAGER: &str = "org.apache.hadoop.yarn.server.nodemanager.NodeManager";
const SPARK_EXECUTOR: &str = "org.apache.spark.executor.YarnCoarseGrainedExecutorBackend";
const CAP_MKNOD: u64 = 1 << 27;

#[derive(Clone, Debug, PartialEq)]
pub enum Role {
    NodeManager,
    /// The NodeManager's child that waits for a container. Frozen, it could not report its end.
    Launcher,
    Container(ContainerId),
    /// LinuxContainerExecutor puts it in this cgroup itself.
    PlacedByExecutor(PathBuf),
    Other,
}

pub fn pids_in(dir: &Path) -> Result<Vec<i32>> {
    let text = match std::fs::read_to_string(dir.join("cgroup.procs")) {
        Err(_) if !dir.exists() => String::new(),
        text => text.with_context(|| format!("cannot read the processes of {dir:?}"))?,
    };
    let pids = Vec::from_iter(text.lines().filter_map(|line| line.parse().ok()));
    ensure!(!pids.contains(&0), "the link must run in the host's PID namespace");
    Ok(pids)
}

/// Parents come before their children, so that fewer new ones are left behind by a move.
pub fn classify(pids: &[i32]) -> Vec<(i32, Role)> {
    let living = pids.iter().filter_map(|&pid| {
        let process = Process::new(pid).ok()?;
        Some((process.stat().ok()?, process))
    });
    let mut living = Vec::from_iter(living);
    living.sort_by_key(|(stat, _)| (stat.starttime, stat.pid));
    // The role that each process passes on to its children.
    let mut inherited: HashMap<i32, Role> = HashMap::new();
    let mut roles = Vec::new();
    for (stat, process) in living {
        let args = process.cmdline().unwrap_or_default();
        let (role, passed_on) = if let Some(role) = inherited.get(&stat.ppid) {
            (role.clone(), Some(role.clone()))
        } else if let Some(id) = launched_by(&args) {
            match own_cgroup(stat.pid, &args).map(Role::PlacedByExecutor) {
                Some(placed) => (placed.clone(), Some(placed)),
                None => (Role::Launcher, Some(Role::Container(id))),
            }
        } else if let Some(id) = container_of_orphan(&stat, &process) {
            (Role::Container(id.clone()), Some(Role::Container(id)))
        } else if args.iter().any(|arg| arg == NODE_MANAGER) {
            (Role::NodeManager, None)
        } else {
            (Role::Other, None)
        };
        inherited.extend(passed_on.map(|role| (stat.pid, role)));
        roles.push((stat.pid, role));
    }
    roles
}

/// Returns the container that a command line launches, under either executor. The NodeManager also
/// runs container-executor to signal containers and delete their files, and those commands must not
/// be throttled.
fn launched_by(args: &[String]) -> Option<ContainerId> {
    const LAUNCH: &str = "1";
    match args {
        [_, script] if script.ends_with("/default_container_executor.sh") => {
            ContainerId::in_path(script)
        }
        [program, _, _, command, _, id, ..] | [_, program, _, _, command, _, id, ..]
            if program.ends_with("container-executor") && command == LAUNCH =>
        {
            ContainerId::parse(id)
        }
        _ => None,
    }
}

/// The cgroup v2 directory that a launcher was given, as a path in its own mount namespace.
fn own_cgroup(pid: i32, args: &[String]) -> Option<PathBuf> {
    let files = args.iter().find_map(|arg| arg.strip_prefix("cgroups="))?.split(',');
    let is_v2 = |dir: &&Path| {
        Path::new(&format!("/proc/{pid}/root/{}/cgroup.controllers", dir.display())).exists()
    };
    files.filter_map(|file| Path::new(file).parent()).find(is_v2).map(Path::to_owned)
}

/// Finds the container of a process whose parent has been moved or has exited.
fn container_of_orphan(stat: &Stat, process: &Process) -> Option<ContainerId> {
    let claimed = || ContainerId::parse(&env_var(process, "CONTAINER_ID")?);
    [stat.ppid, stat.session].into_iter().find_map(container_of_pid).or_else(claimed)
}

fn env_var(process: &Process, name: &str) -> Option<String> {
    process.environ().ok()?.remove(OsStr::new(name))?.into_string().ok()
}

fn container_of_pid(pid: i32) -> Option<ContainerId> {
    let cgroups = Process::new(pid).ok()?.cgroups().ok()?;
    ContainerId::in_path(&cgroups.into_iter().find(|cgroup| cgroup.hierarchy == 0)?.pathname)
}

/// Whether a container is an application master. `None` until its program has started.
pub fn is_master(dir: &Path) -> Option<bool> {
    let processes = pids_in(dir).ok()?.into_iter().filter_map(|pid| Process::new(pid).ok());
    let started =
        processes.into_iter().find(|process| env_var(process, "CONTAINER_ID").is_some())?;
    Some(env_var(&started, "APPLICATION_WEB_PROXY_BASE").is_some())
}

/// The container's Spark executor, if it is set up for decommissioning. SIGPWR would kill any other.
pub fn executor_in(dir: &Path) -> Option<Pid> {
    let is_executor = |process: &Process| {
        let catches = |status: Status| status.sigcgt & 1 << (Signal::SIGPWR as u32 - 1) != 0;
        process.cmdline().is_ok_and(|args| args.iter().any(|arg| arg == SPARK_EXECUTOR))
            && process.status().is_ok_and(catches)
    };
    let mut processes = pids_in(dir).ok()?.into_iter().filter_map(|pid| Process::new(pid).ok());
    processes.find(is_executor).map(|process| Pid::from_raw(process.pid))
}

/// Whether the process may create device files. Outside its pod's cgroup, nothing would then keep
/// it from the host's disks.
pub fn has_cap_mknod(pid: i32) -> bool {
    let status = Process::new(pid).and_then(|process| process.status());
    status.is_ok_and(|status| status.capbnd.is_none_or(|set| set & CAP_MKNOD != 0))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_launch_is_a_container() {
        let id = "container_e1_17_0005_01_000002";
        for (line, is_container) in [
            (
                format!(
                    "bash /data/appcache/application_17_0005/{id}/default_container_executor.sh"
                ),
                true,
            ),
            (
                format!(
                    "/opt/bin/container-executor nobody ann 1 application_17_0005 {id} /data/{id}"
                ),
                true,
            ),
            (format!("/opt/bin/container-executor nobody ann 3 /data/{id} {id}"), false),
            (format!("rm -r /data/{id}/tmp"), false),
        ] {
            let args = Vec::from_iter(line.split(' ').map(str::to_owned));
            assert_eq!(launched_by(&args).is_some(), is_container, "{line}");
        }
    }
}
