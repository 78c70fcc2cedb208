//! Where cgroup v2 is mounted, and how a user's argument names a cgroup.

use std::ffi::OsStr;
use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};

use super::Dir;
use crate::model::{Id, Tree, id_in_path};
use crate::text::printable;

/// The id of the kernel's root cgroup.
const ROOT_ID: Id = 1;
const USUAL_PLACE: &str = "/sys/fs/cgroup";

#[derive(Clone, Debug)]
pub struct Mount {
    root: Dir,
}

impl Mount {
    /// Prefers a mount of the whole hierarchy to one of a container's part of it.
    pub fn find() -> Result<Mount> {
        let table = fs::read("/proc/self/mounts").context("cannot read /proc/self/mounts")?;
        let mounts = cgroup2_mount_points(&table).map(|point| Mount { root: Dir::new(point) });
        mounts
            .filter(|mount| mount.root.path().join("cgroup.controllers").exists())
            .min_by_key(|mount| (!mount.is_whole(), mount.root.path() != Path::new(USUAL_PLACE)))
            .context("cgroup v2 is not mounted: run `mount -t cgroup2 none /sys/fs/cgroup`")
    }

    #[cfg(test)]
    pub fn at(root: &Path) -> Mount {
        Mount { root: Dir::new(root) }
    }

    pub fn root(&self) -> &Dir {
        &self.root
    }

    /// False inside a cgroup namespace, or where only a subtree is mounted.
    pub fn is_whole(&self) -> bool {
        self.root.id().is_ok_and(|id| id == ROOT_ID)
    }

    /// The directory of a cgroup path such as `/system.slice/db.service`.
    pub fn dir(&self, path: &Path) -> Dir {
        if let Some(dir) = id_in_path(path).and_then(|id| self.root.relative_with_id(id).ok()) {
            return dir;
        }
        match path.strip_prefix("/").unwrap_or(path) {
            relative if relative.as_os_str().is_empty() => self.root.clone(),
            relative => self.root.child(relative),
        }
    }

    /// The reverse.
    pub fn path_of(&self, dir: &Dir) -> PathBuf {
        Path::new("/").join(dir.path().strip_prefix(self.root.path()).unwrap_or(dir.path()))
    }

    /// A cgroup's directory, unless it has gone or another has taken its name.
    pub fn live_dir(&self, tree: &Tree, id: Id) -> Option<Dir> {
        let dir = self.dir(&tree.get(id)?.path);
        dir.id().is_ok_and(|actual| actual == id).then_some(dir)
    }

    /// Takes a directory's path, a cgroup path, or a whole line of /proc/PID/cgroup.
    pub fn resolve(&self, argument: &OsStr) -> Result<Dir> {
        let device = fs::metadata(self.root.path())?.dev();
        for bytes in [argument.as_bytes(), argument.as_bytes().trim_ascii()] {
            let path = Path::new(OsStr::from_bytes(bytes.strip_prefix(b"0::").unwrap_or(bytes)));
            if path.as_os_str().is_empty() {
                bail!("the cgroup's path is empty");
            }
            for candidate in [path, self.dir(path).path()] {
                if fs::metadata(candidate).is_ok_and(|meta| meta.is_dir() && meta.dev() == device) {
                    return Ok(Dir::new(fs::canonicalize(candidate)?));
                }
            }
        }
        bail!("there is no cgroup {} under {}", printable(argument), self.root)
    }

    /// The cgroup of this process.
    pub fn own_cgroup(&self) -> Option<Dir> {
        let table = fs::read("/proc/self/cgroup").ok()?;
        let line = table.split(|&byte| byte == b'\n').find(|line| line.starts_with(b"0::"))?;
        self.resolve(OsStr::from_bytes(line)).ok()
    }
}

/// Works on bytes, because one mount point that is not UTF-8 must not hide the others.
fn cgroup2_mount_points(table: &[u8]) -> impl Iterator<Item = PathBuf> {
    table.split(|&byte| byte == b'\n').filter_map(|line| {
        let mut fields = line.split(|&byte| byte == b' ').skip(1);
        let (point, kind) = (fields.next()?, fields.next()?);
        (kind == b"cgroup2").then(|| crate::kernel::mounts::unescape(point))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_cgroup2_mounts_are_found() {
        let table =
            b"x /mnt/\xff ext4 rw 0 0\ncgroup /v1 cgroup rw 0 0\nnone /my\\040cg cgroup2 rw 0 0\n";
        assert_eq!(cgroup2_mount_points(table).collect::<Vec<_>>(), [Path::new("/my cg")]);
    }
}
