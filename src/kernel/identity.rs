//! Who a process is: read from a socket's peer, and taken on by the process that becomes its job.

use std::fs;
use std::os::fd::AsFd;
use std::os::unix::fs::MetadataExt;
use std::os::unix::net::UnixStream;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use nix::poll::{PollFd, PollFlags, poll};
use nix::sys::socket::{getsockopt, sockopt};
use nix::unistd::{Gid, Uid, setgid, setgroups, setuid};
use procfs::process::{Process, Status};
use rustix::thread::{self, CapabilitySet, CapabilitySets};
use serde::{Deserialize, Serialize};

use super::systemd::{self, Systemd, unit_at};

/// The kernel numbers its resource limits from 0.
const LIMIT_COUNT: u32 = 16;
/// A process that has another of any of these than systemd's own sees another host.
const VIEWS: [(&str, &str); 7] = [
    ("ns/user", "user namespace"),
    ("ns/mnt", "mount namespace"),
    ("ns/pid", "PID namespace"),
    ("ns/net", "network namespace"),
    ("ns/ipc", "IPC namespace"),
    ("ns/cgroup", "cgroup namespace"),
    ("root", "root directory"),
];

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Identity {
    pub uid: u32,
    pub gid: u32,
    pub groups: Vec<u32>,
    /// Soft and hard, by the kernel's number for each.
    pub limits: Vec<(u64, u64)>,
    pub nice: i32,
}

impl Identity {
    /// It fails for a peer in a sandbox, which a job would let it leave.
    pub fn of_peer(stream: &UnixStream) -> Result<Identity> {
        let peer = getsockopt(stream, sockopt::PeerCredentials)?;
        let pidfd = getsockopt(stream, sockopt::PeerPidfd).context("the submitter has gone")?;
        let (pid, process) = (peer.pid(), Process::new(peer.pid())?);
        // A program that is set-user-ID could raise the limits, and then change back.
        let status = || {
            let status = process.status()?;
            let is_same = [status.ruid, status.euid, status.suid] == [peer.uid(); 3]
                && [status.rgid, status.egid, status.sgid] == [peer.gid(); 3];
            ensure!(is_same, "a process that has changed its user or group cannot submit a job");
            Ok(status)
        };
        if let Some(what) = confinement(pid, &status()?)? {
            anyhow::bail!(
                "a job runs outside every sandbox, so a process with {what} cannot submit one"
            );
        }
        let cgroup = process.cgroups()?.0.into_iter().find(|it| it.hierarchy == 0);
        if let Some(rule) = cgroup.map_or(Ok(None), |it| access_rule(it.pathname.as_ref()))? {
            anyhow::bail!(
                "a job runs outside its submitter's unit, so one with {rule}= cannot submit one"
            );
        }
        let limits = limits_of(pid)?;
        let (nice, groups) = (process.stat()?.nice as i32, status()?.groups);
        let has_ended = poll(&mut [PollFd::new(pidfd.as_fd(), PollFlags::POLLIN)], 0u8)? > 0;
        ensure!(!has_ended, "the submitter has gone");
        Ok(Identity { uid: peer.uid(), gid: peer.gid(), groups, limits, nice })
    }

    /// Whether this has a group or a claim on the CPU that `other` lacks.
    pub fn exceeds(&self, other: &Identity) -> bool {
        let is_foreign = |gid: &u32| *gid != other.gid && !other.groups.contains(gid);
        let hard = |it: &Identity, resource| it.limits.get(resource as usize).map(|limit| limit.1);
        self.groups.iter().chain([&self.gid]).any(is_foreign)
            || self.nice < other.nice.min(0)
            || [libc::RLIMIT_RTPRIO, libc::RLIMIT_NICE]
                .iter()
                .any(|&it| hard(self, it) > hard(other, it))
    }

    /// Root becomes this, for good. The program that it runs next also has the `kept` capabilities.
    pub fn assume(&self, kept: CapabilitySet) -> Result<()> {
        for (resource, &(rlim_cur, rlim_max)) in (0..).zip(&self.limits) {
            // SAFETY: the pointer is to a whole rlimit.
            let result = unsafe { libc::setrlimit(resource, &libc::rlimit { rlim_cur, rlim_max }) };
            nix::Error::result(result).context("cannot set the job's limits")?;
        }
        rustix::process::setpriority_process(None, self.nice)?;
        thread::set_keep_capabilities(!kept.is_empty())?;
        setgroups(&Vec::from_iter(self.groups.iter().map(|&gid| Gid::from_raw(gid))))?;
        setgid(Gid::from_raw(self.gid))?;
        setuid(Uid::from_raw(self.uid))?;
        if self.uid != 0 {
            let sets = CapabilitySets { effective: kept, permitted: kept, inheritable: kept };
            thread::set_capabilities(None, sets)?;
            kept.iter()
                .try_for_each(|one| thread::configure_capability_in_ambient_set(one, true))?;
        }
        Ok(())
    }
}

/// What holds a process that does not hold systemd.
fn confinement(pid: i32, status: &Status) -> Result<Option<String>> {
    for (file, what) in VIEWS {
        let id = |pid| {
            let path = format!("/proc/{pid}/{file}");
            fs::metadata(&path).map(|meta| (meta.dev(), meta.ino())).context(path)
        };
        // A kernel that is built without a kind of namespace has no file for it.
        if fs::exists(format!("/proc/self/{file}"))? && id(pid)? != id(1)? {
            return Ok(Some(format!("its own {what}")));
        }
    }
    let init = Process::new(1)?.status()?;
    let label = |pid| fs::read_to_string(format!("/proc/{pid}/attr/current")).ok();
    let lacks = |own: u64, all: u64| all & !own != 0;
    let checks = [
        // Landlock cannot be seen, but it needs this.
        (status.nonewprivs > init.nonewprivs, "no_new_privs"),
        (status.seccomp > init.seccomp, "a seccomp filter"),
        (
            status.capbnd.zip(init.capbnd).is_some_and(|(own, all)| lacks(own, all)),
            "a smaller bounding set",
        ),
        (status.euid == 0 && lacks(status.capeff, init.capeff), "only some of root's capabilities"),
        (
            label(pid).is_some_and(|own| !own.contains("unconfined") && Some(own) != label(1)),
            "an SELinux or AppArmor confinement",
        ),
    ];
    Ok(checks.into_iter().find(|(is_so, _)| *is_so).map(|(_, what)| what.to_owned()))
}

/// What keeps this cgroup from a network or a device. Jobs get the rules of `user-UID.slice` too.
fn access_rule(cgroup: &Path) -> Result<Option<&'static str>> {
    let is_copied = |unit: &&str| {
        unit.starts_with("user-") && unit.ends_with(".slice") || unit.starts_with("giveway-job-")
    };
    let units = Vec::from_iter(cgroup.ancestors().filter_map(unit_at).filter(|it| !is_copied(it)));
    if units.is_empty() || !systemd::is_running() {
        return Ok(None);
    }
    let systemd = Systemd::connect()?;
    for unit in units {
        for rule in ["IPAddressDeny", "DeviceAllow"] {
            if !systemd.property(unit, rule)?.downcast_ref::<&zbus::Array>()?.is_empty() {
                return Ok(Some(rule));
            }
        }
        if systemd.property(unit, "DevicePolicy")?.downcast_ref::<&str>()? != "auto" {
            return Ok(Some("DevicePolicy"));
        }
    }
    Ok(None)
}

fn limits_of(pid: i32) -> Result<Vec<(u64, u64)>> {
    let read = |resource| {
        let mut limit = libc::rlimit { rlim_cur: 0, rlim_max: 0 };
        // SAFETY: nothing is set, and the pointer is to a whole rlimit.
        let result = unsafe { libc::prlimit(pid, resource, std::ptr::null(), &raw mut limit) };
        nix::Error::result(result).map(|_| (limit.rlim_cur, limit.rlim_max))
    };
    (0..LIMIT_COUNT)
        .map(read)
        .collect::<Result<_, _>>()
        .context("cannot read the submitter's limits")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn another_group_or_a_claim_on_the_cpu_exceeds_an_identity() {
        let plain =
            Identity { gid: 5, groups: vec![7], limits: vec![(0, 0); 16], ..Identity::default() };
        let exceeds = |change: fn(&mut Identity)| {
            let mut it = plain.clone();
            change(&mut it);
            it.exceeds(&plain)
        };
        assert!(!exceeds(
            |it| (it.gid, it.nice, it.limits[libc::RLIMIT_NPROC as usize]) = (7, 5, (9, 9))
        ));
        assert!(exceeds(|it| it.groups.push(8)) && exceeds(|it| it.nice = -1));
        assert!(exceeds(|it| it.limits[libc::RLIMIT_RTPRIO as usize].1 = 99));
    }
}
