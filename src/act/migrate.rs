//! Moves a job's memory from one NUMA node to another. There is nothing to undo.

use anyhow::{Context, Result};

use crate::kernel::Dir;

const NODES_MAX: usize = 1024;
const CAP_SYS_NICE: u32 = 23;
const CAPABILITY_VERSION: u32 = 0x2008_0522;

/// It takes as long as copying the memory does, and leaves the calling thread without CAP_SYS_NICE.
pub fn migrate(dirs: &[Dir], from: usize, to: usize) -> Result<()> {
    give_up_sys_nice()?;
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
        let is_excused =
            [libc::ESRCH, libc::EINVAL, libc::EPERM].map(Some).contains(&error.raw_os_error());
        if code >= 0 || is_excused {
            Ok(())
        } else {
            Err(error).with_context(|| format!("process {pid}"))
        }
    })
}

/// With it, the kernel would move pages that a service shares, and ignore the job's cpuset.
fn give_up_sys_nice() -> Result<()> {
    let (mut header, mut sets) = ([CAPABILITY_VERSION, 0], [0u32; 6]);
    // SAFETY: they have the sizes of the kernel's structs in this version. It affects this thread alone.
    let has_failed = unsafe {
        libc::syscall(libc::SYS_capget, header.as_mut_ptr(), sets.as_mut_ptr()) != 0 || {
            sets[0] &= !(1 << CAP_SYS_NICE);
            libc::syscall(libc::SYS_capset, header.as_mut_ptr(), sets.as_ptr()) != 0
        }
    };
    if has_failed {
        Err(std::io::Error::last_os_error()).context("cannot drop CAP_SYS_NICE")
    } else {
        Ok(())
    }
}
