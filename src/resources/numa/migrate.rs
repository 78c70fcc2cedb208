//! Moves a job's memory from one NUMA node to another. There is nothing to undo.

use anyhow::{Context, Result};
use rustix::thread::{CapabilitySet, capabilities, set_capabilities};

use crate::kernel::Dir;

const NODES_MAX: usize = 1024;

/// It takes as long as copying the memory does, and leaves the calling thread without CAP_SYS_NICE.
pub fn migrate(dirs: &[Dir], from: usize, to: usize) -> Result<()> {
    give_up_sys_nice().context("cannot drop CAP_SYS_NICE")?;
    let [from, to] = [from, to].map(|node| {
        let mut mask = [0u64; NODES_MAX / 64];
        mask.get_mut(node / 64).into_iter().for_each(|word| *word = 1 << (node % 64));
        mask
    });
    dirs.iter().flat_map(Dir::processes).try_for_each(|pid| {
        // SAFETY: each mask has as many bits as the call is told, which counts one more.
        let code = unsafe {
            libc::syscall(libc::SYS_migrate_pages, pid, NODES_MAX + 1, from.as_ptr(), to.as_ptr())
        };
        let error = std::io::Error::last_os_error();
        // It has ended, or its cpuset keeps it off that node.
        let is_harmless =
            [libc::ESRCH, libc::EINVAL, libc::EPERM].map(Some).contains(&error.raw_os_error());
        if code >= 0 || is_harmless {
            Ok(())
        } else {
            Err(error).with_context(|| format!("process {pid}"))
        }
    })
}

/// With it, the kernel would move pages that a service shares, and ignore the job's cpuset.
fn give_up_sys_nice() -> rustix::io::Result<()> {
    let mut sets = capabilities(None)?;
    sets.effective.remove(CapabilitySet::SYS_NICE);
    set_capabilities(None, sets)
}
