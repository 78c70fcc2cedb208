//! debugfs, mounted for this process alone. A container has none, and a host need not have one.

use std::fs::File;
use std::io;
use std::os::fd::OwnedFd;

use rustix::fs::{Mode, OFlags, openat};
use rustix::mount::{FsMountFlags, FsOpenFlags, MountAttrFlags, fsconfig_create, fsmount, fsopen};

pub struct Debugfs(OwnedFd);

impl Debugfs {
    /// The mount is attached to no directory, and ends when this is dropped.
    pub fn mount() -> io::Result<Debugfs> {
        let context = fsopen("debugfs", FsOpenFlags::FSOPEN_CLOEXEC)?;
        fsconfig_create(&context)?;
        Ok(Debugfs(fsmount(&context, FsMountFlags::FSMOUNT_CLOEXEC, MountAttrFlags::empty())?))
    }

    #[cfg(test)]
    pub fn at(dir: &std::path::Path) -> io::Result<Debugfs> {
        Ok(Debugfs(File::open(dir)?.into()))
    }

    pub fn read(&self, file: &str) -> io::Result<String> {
        io::read_to_string(self.open(file, OFlags::RDONLY)?)
    }

    pub fn write(&self, file: &str, text: &str) -> io::Result<()> {
        io::Write::write_all(&mut self.open(file, OFlags::WRONLY | OFlags::TRUNC)?, text.as_bytes())
    }

    fn open(&self, file: &str, flags: OFlags) -> io::Result<File> {
        Ok(openat(&self.0, file, flags | OFlags::CLOEXEC, Mode::empty())?.into())
    }
}
