//! The systemd units of submitted jobs. A job runs in `giveway-job-ID.scope`, which is batch. Its
//! shepherd runs in `giveway-job-ID.service`, which is not, so that it is never frozen or killed with it.

use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};

use crate::kernel::systemd::{Property, Systemd, unit_at};
use crate::kernel::{Dir, Mount};

/// It holds only batch, and is at the top, where the `cpu.idle` fallback works.
pub const BATCH_SLICE: &str = "giveway.slice";
const JOIN_TIMEOUT: Duration = Duration::from_secs(60);

pub fn service_of(job: u64) -> String {
    format!("giveway-job-{job}.service")
}

pub fn scope_of(job: u64) -> String {
    format!("giveway-job-{job}.scope")
}

pub fn slice_of(user: u32) -> String {
    format!("giveway-{user}.slice")
}

pub fn dir_of(mount: &Mount, user: u32, job: u64) -> Dir {
    mount.root().child(BATCH_SLICE).child(slice_of(user)).child(scope_of(job))
}

/// The submitted job that has this cgroup.
pub fn job_at(cgroup: impl AsRef<Path>) -> Option<u64> {
    cgroup.as_ref().strip_prefix("/").ok()?.strip_prefix(BATCH_SLICE).ok()?;
    unit_at(cgroup.as_ref())?.strip_prefix("giveway-job-")?.strip_suffix(".scope")?.parse().ok()
}

/// Moves this process into a new scope that stops when `owner` does, and returns its cgroup.
pub fn join(
    systemd: &Systemd,
    scope: &str,
    owner: &str,
    mut properties: Vec<Property>,
) -> Result<Dir> {
    // The process id 0 means the caller, in whichever PID namespace it is.
    properties.extend([("PIDs", vec![0u32].into()), ("BindsTo", vec![owner.to_owned()].into())]);
    let (mount, start) = (Mount::find()?, Instant::now());
    let pause = || {
        ensure!(start.elapsed() < JOIN_TIMEOUT, "systemd has not started {scope}");
        std::thread::sleep(Duration::from_millis(5).max(start.elapsed() / 4));
        Ok(())
    };
    while !systemd.start_transient(scope, properties.clone())? {
        pause()?;
    }
    loop {
        let own = mount.own_cgroup().context("this process has no cgroup")?;
        if own.path().ends_with(scope) {
            return Ok(own);
        }
        pause()?;
    }
}

/// `systemctl restart` of a unit leaves a scope that is bound to it running, because a scope cannot be
/// restarted. A service can, so this starts one that has no process, and that stops the scope as it stops.
pub fn stop_on_restart(systemd: &Systemd, scope: &str, owner: &str) -> Result<()> {
    let stop = vec![("systemctl", vec!["systemctl", "stop", "--no-block", scope], true)];
    let properties = vec![
        ("Description", format!("Stops {scope} when {owner} restarts").into()),
        ("DefaultDependencies", false.into()),
        ("Type", "oneshot".into()),
        ("RemainAfterExit", true.into()),
        ("PartOf", vec![owner].into()),
        ("BindsTo", vec![scope].into()),
        ("ExecStop", stop.into()),
    ];
    systemd.start_transient(&scope.replace(".scope", ".service"), properties).map(drop)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_other_cgroup_can_pose_as_a_submitted_job() {
        assert_eq!(job_at("/giveway.slice/giveway-5.slice/giveway-job-7.scope"), Some(7));
        for path in [
            "/user.slice/giveway-job-7.scope",
            "/giveway.slice/a.scope/giveway-job-7.scope",
            "/giveway.slice/giveway-job-x.scope",
        ] {
            assert_eq!(job_at(path), None, "{path}");
        }
    }
}
