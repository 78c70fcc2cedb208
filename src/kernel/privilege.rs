//! Whether this process may do what it is about to.

use std::fs;
use std::os::unix::fs::MetadataExt;

use anyhow::{Context, Result, ensure};
use rustix::thread::{CapabilitySet, capabilities};

/// The inode number that the kernel gives the first user namespace.
const HOST_USER_NAMESPACE: u64 = 0xEFFF_FFFD;

/// `action` completes "... needs root", as in "labelling a cgroup".
pub fn require(action: &str) -> Result<()> {
    let sets = capabilities(None).context("cannot read this process's capabilities")?;
    // This one covers BPF, tracing and trusted attributes.
    ensure!(
        sets.effective.contains(CapabilitySet::SYS_ADMIN),
        "{action} needs root with CAP_SYS_ADMIN: use sudo, or a privileged container"
    );
    ensure!(
        fs::metadata("/proc/self/ns/user").map_or(true, |meta| meta.ino() == HOST_USER_NAMESPACE),
        "{action} needs the host's root, and this is root only in a user namespace"
    );
    Ok(())
}

/// The agent is needed most when memory runs out, so it must be neither killed nor paged out then.
pub fn protect_from_oom() {
    use nix::sys::mman::{MlockAllFlags as Flags, mlockall};
    let on_fault = Flags::from_bits_retain(libc::MCL_ONFAULT);
    let locked = mlockall(Flags::MCL_CURRENT | on_fault).map_err(std::io::Error::from);
    if let Err(error) = locked.and(std::fs::write("/proc/self/oom_score_adj", "-999")) {
        tracing::warn!("the agent may be paged out or killed when memory is short: {error}");
    }
}
