//! Other processes. None of this waits for their memory.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

use procfs::process::Process;

pub fn exists(pid: i32) -> bool {
    std::fs::exists(format!("/proc/{pid}")).unwrap_or(false)
}

/// From `status`, because reading `stat` waits while the process is in an exec.
pub fn parent(pid: i32) -> Option<i32> {
    let status = std::fs::read(format!("/proc/{pid}/status")).ok()?;
    let status = String::from_utf8_lossy(&status);
    let parent = status.lines().find_map(|line| line.strip_prefix("PPid:"))?;
    parent.trim().parse().ok().filter(|&parent| parent != 0)
}

/// Its resident memory that no file backs.
pub fn private_bytes(pid: i32) -> Option<u64> {
    let pages = Process::new(pid).ok()?.statm().ok()?;
    Some(pages.resident.saturating_sub(pages.shared) * procfs::page_size())
}

pub fn cgroup(pid: i32) -> Option<PathBuf> {
    let table = std::fs::read(format!("/proc/{pid}/cgroup")).ok()?;
    let path = table.split(|&byte| byte == b'\n').find_map(|line| line.strip_prefix(b"0::"))?;
    Some(OsStr::from_bytes(path).into())
}
