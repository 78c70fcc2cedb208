//! The project quota of a directory.

use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::Path;

use anyhow::{Context, Result, ensure};
use linux_raw_sys::general::fsxattr;
use linux_raw_sys::ioctl::FS_IOC_FSGETXATTR;

use crate::model::Space;
use crate::text::printable;

const PROJECT_QUOTA: libc::c_int = 2;
const GET_STATE: libc::c_int = 0x5805;
const IS_ENFORCED: u16 = 1 << 5;
const BLOCK_BYTES: u64 = 1024;

/// The highest directory on this path that is on the same file system as its end.
pub fn top_of(path: &Path) -> &Path {
    let device = |dir: &Path| dir.metadata().ok().map(|meta| meta.dev());
    let own = device(path);
    path.ancestors().take_while(|dir| device(dir) == own).last().unwrap_or(path)
}

/// The start of `struct fs_quota_stat`, which no crate declares, and room for the rest.
#[derive(Default)]
#[repr(C)]
struct QuotaState {
    _version: i8,
    flags: u16,
    _rest: [u64; 15],
}

pub struct Project {
    dir: File,
    pub id: u32,
}

impl Project {
    /// The one whose top directory this is.
    pub fn of(path: &Path) -> Result<Project> {
        let open = || {
            let project = Project::at(path)?;
            let mut state = QuotaState::default();
            let is_on =
                project.control(GET_STATE, &mut state).is_ok() && state.flags & IS_ENFORCED != 0;
            ensure!(is_on, "its file system enforces no project quotas; mount it with prjquota");
            ensure!(
                project.id != 0,
                "it has no project id; give it one, as with `chattr -R +P -p 4711`"
            );
            // Its size would then read as its quota, which would follow itself down.
            ensure!(
                Project::at(top_of(path))?.id != project.id,
                "its project is its whole mount; use a directory below that"
            );
            ensure!(
                Project::at(&path.join(".."))?.id != project.id,
                "its parent is in the same project, so others' files may be; give it an id of its own"
            );
            Ok(project)
        };
        open().with_context(|| printable(path))
    }

    /// By any directory of its file system, so it needs none of its own.
    pub fn numbered(id: u32, path: &Path) -> io::Result<Project> {
        Ok(Project { id, ..Project::at(path)? })
    }

    fn at(path: &Path) -> io::Result<Project> {
        let dir = File::options().read(true).custom_flags(libc::O_DIRECTORY).open(path)?;
        // SAFETY: it is all integers.
        let mut attributes: fsxattr = unsafe { std::mem::zeroed() };
        // SAFETY: the struct is the one that the request names. If that fails, the id stays 0.
        unsafe { libc::ioctl(dir.as_raw_fd(), FS_IOC_FSGETXATTR as _, &raw mut attributes) };
        Ok(Project { dir, id: attributes.fsx_projid })
    }

    pub fn device(&self) -> io::Result<u64> {
        Ok(self.dir.metadata()?.dev())
    }

    fn control<T>(&self, command: libc::c_int, buffer: &mut T) -> io::Result<()> {
        let (fd, command) = (self.dir.as_raw_fd(), libc::QCMD(command, PROJECT_QUOTA));
        // SAFETY: each caller's buffer is as large as its command needs.
        let code = unsafe {
            libc::syscall(libc::SYS_quotactl_fd, fd, command, self.id, std::ptr::from_mut(buffer))
        };
        if code == 0 { Ok(()) } else { Err(io::Error::last_os_error()) }
    }

    fn read(&self) -> Result<libc::dqblk> {
        // SAFETY: it is all integers.
        let mut quota: libc::dqblk = unsafe { std::mem::zeroed() };
        match self.control(libc::Q_GETQUOTA, &mut quota) {
            // XFS has no record of a project that holds nothing.
            Err(error) if error.kind() != io::ErrorKind::NotFound => {
                Err(error).context("cannot read a quota")
            }
            _ => Ok(quota),
        }
    }

    pub fn used(&self) -> Result<Space> {
        self.read().map(|quota| Space { bytes: quota.dqb_curspace, inodes: quota.dqb_curinodes })
    }

    /// The hard limits, where `u64::MAX` is none.
    pub fn limits(&self) -> Result<Space> {
        let (quota, limit) = (self.read()?, |limit| if limit == 0 { u64::MAX } else { limit });
        Ok(Space {
            bytes: limit(quota.dqb_bhardlimit.saturating_mul(BLOCK_BYTES)),
            inodes: limit(quota.dqb_ihardlimit),
        })
    }

    pub fn set_limits(&self, Space { bytes, inodes }: Space) -> Result<()> {
        let (mut quota, units) =
            (
                self.read()?,
                |limit: u64, unit: u64| if limit == u64::MAX { 0 } else { (limit / unit).max(1) },
            );
        (quota.dqb_bhardlimit, quota.dqb_ihardlimit) =
            (units(bytes, BLOCK_BYTES), units(inodes, 1));
        // ext4 would otherwise start the grace of an operator's soft limit again.
        let keep = |deadline: u64, field: u32| if deadline == 0 { 0 } else { field };
        quota.dqb_valid = libc::QIF_LIMITS
            | keep(quota.dqb_btime, libc::QIF_BTIME)
            | keep(quota.dqb_itime, libc::QIF_ITIME);
        self.control(libc::Q_SETQUOTA, &mut quota).context("cannot set a quota")
    }
}
