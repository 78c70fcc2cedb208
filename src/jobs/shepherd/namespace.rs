//! A job that may be checkpointed has a PID namespace of its own, so that its process ids are free
//! wherever it is restored. Its shepherd is the first process there, and is not dumped.

use std::os::unix::process::CommandExt;
use std::process::Command;

use anyhow::{Context, Result, ensure};
use nix::mount::{MsFlags, mount};
use nix::sched::{CloneFlags, unshare};
use nix::unistd::Pid;

use super::children::Children;
use crate::jobs::spool::Ending;

/// Ids wrap around to this, so those below it stay free for the shepherd's own threads.
const RESERVED_PIDS: i32 = 300;
const NONE: Option<&str> = None;

/// This process stays outside, and passes requests on.
pub fn run_again_inside(mut children: Children) -> Result<()> {
    unshare(CloneFlags::CLONE_NEWPID).context("cannot make a PID namespace")?;
    let inner =
        Command::new("/proc/self/exe").arg0("giveway").args(std::env::args_os().skip(1)).spawn()?;
    children.follow(Pid::from_raw(inner.id() as i32));
    while let Some(request) = children.wait_or_request(None) {
        children.signal_followed(request);
    }
    ensure!(children.ending() == Some(Ending::Exited(0)), "the job's shepherd has failed");
    Ok(())
}

/// From now on, the host does not see what this thread and its children mount. They still see its mounts.
pub fn unshare_mounts() -> Result<()> {
    unshare(CloneFlags::CLONE_NEWNS)
        .and_then(|()| mount(NONE, "/", NONE, MsFlags::MS_REC | MsFlags::MS_SLAVE, NONE))
        .context("cannot make a mount namespace")
}

/// Gives the namespace its own /proc.
pub fn set_up() -> Result<()> {
    unshare_mounts()?;
    let flags = MsFlags::MS_NOSUID | MsFlags::MS_NODEV | MsFlags::MS_NOEXEC;
    mount(Some("proc"), "/proc", Some("proc"), flags, NONE)
        .context("cannot mount /proc for the job")?;
    skip_pids(RESERVED_PIDS)
}

/// A restore reopens the job's files by their paths. Its user could point one of them at CRIU's memory,
/// and so borrow CRIU's capabilities. The mounts go with this process.
pub fn hide_own_memory() -> Result<()> {
    let hide = |path| mount(Some("/dev/null"), path, NONE, MsFlags::MS_BIND, NONE);
    ["/proc/self/mem", "/proc/thread-self/mem"]
        .into_iter()
        .try_for_each(hide)
        .context("cannot hide CRIU's memory")
}

/// New processes get ids above this one.
pub fn skip_pids(last: i32) -> Result<()> {
    std::fs::write("/proc/sys/kernel/ns_last_pid", last.to_string())
        .context("checkpoints need a kernel with CONFIG_CHECKPOINT_RESTORE")
}
