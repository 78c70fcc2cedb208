//! Where a device's file system is mounted, as the host's first process sees it.

use std::ffi::OsString;
use std::fs::{self, File};
use std::os::fd::AsFd;
use std::os::unix::ffi::OsStringExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::stat::{major, makedev};

pub struct MountPoint {
    pub name: PathBuf,
    /// The same, from this process, which may be in a container.
    pub local_path: PathBuf,
    device: u64,
}

impl MountPoint {
    /// After an unmount, the path leads to the file system above.
    pub fn is_still_mounted(&self) -> bool {
        fs::metadata(&self.local_path).is_ok_and(|meta| meta.dev() == self.device)
    }
}

/// The host's first process, and then this one.
const PROCESSES: [&str; 2] = ["1", "self"];

fn table_of(process: &str) -> String {
    format!("/proc/{process}/mountinfo")
}

/// Says when the table is worth reading again.
pub struct MountChanges(Vec<File>);

impl MountChanges {
    pub fn watch() -> MountChanges {
        MountChanges(PROCESSES.map(table_of).iter().flat_map(File::open).collect())
    }

    /// Whether anything has been mounted or unmounted since this was last asked.
    pub fn take(&mut self) -> bool {
        let tables = self.0.iter().map(|table| PollFd::new(table.as_fd(), PollFlags::POLLPRI));
        poll(&mut Vec::from_iter(tables), PollTimeout::ZERO) != Ok(0)
    }
}

/// The mounts of each of `PROCESSES`.
pub struct MountTable(Vec<(&'static str, MountEntry)>);

impl MountTable {
    pub fn read() -> MountTable {
        let of = |process: &'static str| {
            let mut mounts = mounts_of(&fs::read(table_of(process)).unwrap_or_default());
            // A mount of its root comes first, because under a project quota a directory reports that quota.
            mounts.sort_by_key(|mount| (!mount.is_whole, mount.point.as_os_str().len()));
            mounts.into_iter().map(move |mount| (process, mount))
        };
        MountTable(PROCESSES.into_iter().flat_map(of).collect())
    }

    /// `None` unless it is one that jobs and services may share.
    pub fn find(&self, device: u64) -> Option<MountPoint> {
        let mounts = self.0.iter().filter(|(_, mount)| mount.device == device && mount.is_shared());
        mounts.into_iter().find_map(|(process, MountEntry { point, kind, .. })| {
            let local_path =
                Path::new(&format!("/proc/{process}/root")).join(point.strip_prefix("/").ok()?);
            // Another mount may hide it. Each subvolume of Btrfs has a number of its own.
            let actual = fs::metadata(&local_path).ok()?.dev();
            (kind == b"btrfs" || actual == device).then(|| MountPoint {
                name: point.clone(),
                local_path,
                device: actual,
            })
        })
    }
}

struct MountEntry {
    device: u64,
    point: PathBuf,
    is_whole: bool,
    kind: Vec<u8>,
}

impl MountEntry {
    /// A job may fill a volume of its own. The number of a tmpfs that has gone may be NFS's by now,
    /// which can hang whoever asks about it. So can a disk that a daemon or a cluster answers for.
    fn is_shared(&self) -> bool {
        let names = Vec::from_iter(self.point.iter().skip(1));
        match self.kind.as_slice() {
            b"tmpfs" => names.len() <= 2,
            b"gfs2" | b"ocfs2" => false,
            kind if kind.starts_with(b"fuse") => false,
            kind if major(self.device) == 0 && kind != b"btrfs" => false,
            _ => !names
                .windows(2)
                .any(|pair| pair[0] == "kubelet" && (pair[1] == "pods" || pair[1] == "plugins")),
        }
    }
}

fn mounts_of(table: &[u8]) -> Vec<MountEntry> {
    let mount = |line: &[u8]| {
        let fields = Vec::from_iter(line.split(|&byte| byte == b' '));
        let [_, _, numbers, root, point, rest @ ..] = fields.as_slice() else { return None };
        let (major, minor) = str::from_utf8(numbers).ok()?.split_once(':')?;
        Some(MountEntry {
            device: makedev(major.parse().ok()?, minor.parse().ok()?),
            point: unescape(point),
            is_whole: *root == b"/",
            kind: rest.iter().skip_while(|field| **field != b"-").nth(1)?.to_vec(),
        })
    };
    table.split(|&byte| byte == b'\n').filter_map(mount).collect()
}

/// The kernel writes a space, a tab, a newline and a backslash in octal.
pub fn unescape(field: &[u8]) -> PathBuf {
    let mut parts = field.split(|&byte| byte == b'\\');
    let mut path = parts.next().unwrap_or_default().to_vec();
    for part in parts {
        let (digits, rest) = part.split_at(part.len().min(3));
        path.extend(
            u8::from_str_radix(&String::from_utf8_lossy(digits), 8)
                .into_iter()
                .chain(rest.iter().copied()),
        );
    }
    OsString::from_vec(path).into()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_jobs_own_volumes_and_remote_ones_are_not_shared() {
        let table = b"1 0 8:1 / /var/lib/kubelet rw - ext4 /dev/a rw
2 1 0:40 /sub /a\\040\xff rw shared:1 - btrfs /dev/b rw
3 1 0:41 / /dev/shm rw - tmpfs none rw
4 1 0:42 / /run/containerd/sandboxes/1/shm rw - tmpfs shm rw
5 1 8:32 / /var/lib/kubelet/pods/1/volumes/pvc rw - ext4 /dev/c rw
6 1 0:43 / /home rw - nfs4 far:/ rw
7 1 8:48 / /usb rw - fuseblk.ntfs /dev/d rw
8 1 8:64 / /san rw - gfs2 /dev/e rw\n";
        let shared = mounts_of(table)
            .into_iter()
            .filter(MountEntry::is_shared)
            .map(|mount| mount.point.into_os_string().into_vec());
        assert_eq!(Vec::from_iter(shared), [&b"/var/lib/kubelet"[..], b"/a \xff", b"/dev/shm"]);
    }
}
