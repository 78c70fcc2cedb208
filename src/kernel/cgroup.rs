//! One cgroup's files and attributes.

use std::ffi::{OsStr, OsString};
use std::fs;
use std::io::{self, ErrorKind, Write};
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd, RawFd};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result};
use giveway_api::{
    BATCH_IO_ATTRIBUTE, CLASS_ATTRIBUTE, Class, NAME_ATTRIBUTE, PRIORITY_ATTRIBUTE,
    RESIZING_ATTRIBUTE, SIGNAL_ATTRIBUTE, SPARE_ATTRIBUTE, STOPPING_ATTRIBUTE,
};
use nix::errno::Errno;

use crate::model::{Id, Marks};
use crate::text::printable;

const CONTAINER_ATTRIBUTE: &str = "trusted.giveway.container";

/// A cgroup's directory.
#[derive(Clone, Debug)]
pub struct Dir {
    path: PathBuf,
    /// What the path goes through, if the cgroup is too deep for a path of its own.
    anchor: Option<Arc<OwnedFd>>,
}

impl Dir {
    pub fn new(path: impl Into<PathBuf>) -> Self {
        Dir { path: path.into(), anchor: None }
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    pub fn child(&self, name: impl AsRef<Path>) -> Dir {
        Dir { path: self.path.join(name), anchor: self.anchor.clone() }
    }

    /// Any cgroup of the same hierarchy. Its id is its file handle.
    pub(super) fn relative_with_id(&self, id: Id) -> io::Result<Dir> {
        const FILEID_KERNFS: libc::c_int = 0xfe;
        #[repr(C)]
        struct FileHandle(libc::c_uint, libc::c_int, Id);
        let (mount, handle) = (fs::File::open(&self.path)?, FileHandle(8, FILEID_KERNFS, id));
        let flags = libc::O_DIRECTORY | libc::O_CLOEXEC;
        // SAFETY: the handle has the kernel's layout, and states its own length.
        let fd = Errno::result(unsafe {
            libc::syscall(libc::SYS_open_by_handle_at, mount.as_raw_fd(), &raw const handle, flags)
        })?;
        // SAFETY: it is a new descriptor, which nothing else owns.
        let anchor = Some(Arc::new(unsafe { OwnedFd::from_raw_fd(fd as RawFd) }));
        Ok(Dir { path: format!("/proc/self/fd/{fd}/.").into(), anchor })
    }

    pub fn id(&self) -> io::Result<Id> {
        Ok(fs::metadata(&self.path)?.ino())
    }

    pub fn children(&self) -> io::Result<Vec<OsString>> {
        let mut names = Vec::new();
        for entry in fs::read_dir(&self.path)? {
            let entry = entry?;
            if entry.file_type()?.is_dir() {
                names.push(entry.file_name());
            }
        }
        Ok(names)
    }

    /// A file's text without its last newline, or `None` if its controller is off here.
    pub fn read(&self, file: &str) -> Result<Option<String>> {
        match fs::read_to_string(self.path.join(file)) {
            Ok(text) => Ok(Some(text.trim_end().to_owned())),
            Err(error) if is_gone(&error) => Ok(None),
            Err(error) => Err(error).with_context(|| format!("cannot read {}", self.show(file))),
        }
    }

    /// From Linux 6.16, O_NONBLOCK keeps a write to memory.high from reclaiming in this thread.
    pub fn write(&self, file: &str, value: &str) -> Result<()> {
        fs::OpenOptions::new()
            .write(true)
            .truncate(true)
            .custom_flags(libc::O_NONBLOCK)
            .open(self.path.join(file))
            .and_then(|mut open| open.write_all(value.as_bytes()))
            .with_context(|| format!("cannot write {value:?} to {}", self.show(file)))
    }

    /// Whether a file that holds a list of words has this one.
    pub fn lists(&self, file: &str, word: &str) -> Result<bool> {
        Ok(self.read(file)?.is_some_and(|words| words.split_whitespace().any(|w| w == word)))
    }

    /// One figure of a file such as `cpu.stat`. It is 0 while there is no such cgroup.
    pub fn count(&self, file: &str, key: &str) -> u64 {
        let text = self.read(file).ok().flatten().unwrap_or_default();
        let value = |line: &str| line.strip_prefix(key)?.strip_prefix(' ')?.parse().ok();
        text.lines().find_map(value).unwrap_or(0)
    }

    pub fn attribute(&self, name: &str) -> Result<Option<Vec<u8>>> {
        match xattr::get(&self.path, name) {
            Err(error) if is_gone(&error) => Ok(None),
            other => other.with_context(|| format!("cannot read {name} of {self}")),
        }
    }

    pub fn set_attribute(&self, name: &str, value: &[u8]) -> Result<()> {
        xattr::set(&self.path, name, value).with_context(|| format!("cannot set {name} on {self}"))
    }

    pub fn remove_attribute(&self, name: &str) -> Result<()> {
        match xattr::remove(&self.path, name) {
            Err(error) if is_gone(&error) || error.raw_os_error() == Some(libc::ENODATA) => Ok(()),
            other => other.with_context(|| format!("cannot remove {name} from {self}")),
        }
    }

    /// The class in this cgroup's own attribute.
    pub fn label(&self) -> Result<Option<Class>> {
        let value = self.attribute(CLASS_ATTRIBUTE)?;
        let class = value.map(|value| String::from_utf8_lossy(&value).parse()).transpose();
        class.with_context(|| format!("{self} has a bad label"))
    }

    pub fn set_label(&self, class: Option<Class>) -> Result<()> {
        match class {
            Some(class) => self.set_attribute(CLASS_ATTRIBUTE, class.name().as_bytes()),
            None => self.remove_attribute(CLASS_ATTRIBUTE),
        }
    }

    /// The priority in this cgroup's own attribute.
    pub fn priority(&self) -> Result<Option<i32>> {
        self.number(PRIORITY_ATTRIBUTE, "priority")
    }

    /// The signal that this job has chosen, if that is one.
    pub fn signal(&self) -> Option<i32> {
        self.number(SIGNAL_ATTRIBUTE, "signal")
            .ok()?
            .filter(|number| (1..=libc::SIGRTMAX()).contains(number))
    }

    fn number(&self, attribute: &str, what: &str) -> Result<Option<i32>> {
        let parse = |value: Vec<u8>| {
            crate::text::decode(&value)
                .trim_matches(|c: char| c.is_whitespace() || c == '\0')
                .parse()
        };
        let number = self.attribute(attribute)?.map(parse).transpose();
        number.with_context(|| format!("the {what} of {self} is not a whole number"))
    }

    pub fn name(&self) -> Option<String> {
        self.text(NAME_ATTRIBUTE)
    }

    pub fn container(&self) -> Option<String> {
        self.text(CONTAINER_ATTRIBUTE)
    }

    pub fn set_container(&self, name: &str) -> Result<()> {
        self.set_attribute(CONTAINER_ATTRIBUTE, name.as_bytes())
    }

    fn text(&self, attribute: &str) -> Option<String> {
        const BYTES_MAX: usize = 320;
        let value = self.attribute(attribute).ok()??;
        let value = value[..value.len().min(BYTES_MAX)].trim_ascii();
        (!value.is_empty()).then(|| crate::text::unicode(OsStr::from_bytes(value)))
    }

    /// The attributes that count by their presence.
    pub fn marks(&self) -> Marks {
        let names = Vec::from_iter(xattr::list(&self.path).into_iter().flatten());
        let has = |wanted: &str| names.iter().any(|name| name == wanted);
        Marks {
            is_spared: has(SPARE_ATTRIBUTE),
            is_stopping: has(STOPPING_ATTRIBUTE),
            is_resizing: has(RESIZING_ATTRIBUTE),
            does_batch_io: has(BATCH_IO_ATTRIBUTE),
        }
    }

    pub fn set_priority(&self, priority: Option<i32>) -> Result<()> {
        match priority {
            Some(number) => self.set_attribute(PRIORITY_ATTRIBUTE, number.to_string().as_bytes()),
            None => self.remove_attribute(PRIORITY_ATTRIBUTE),
        }
    }

    /// Its own processes, less those outside this process's PID namespace. A threaded cgroup has none.
    pub fn processes(&self) -> Vec<i32> {
        self.ids_in("cgroup.procs")
    }

    /// The same for its own threads.
    pub fn threads(&self) -> Vec<i32> {
        self.ids_in("cgroup.threads")
    }

    fn ids_in(&self, file: &str) -> Vec<i32> {
        let list = self.read(file).ok().flatten().unwrap_or_default();
        list.lines().filter_map(|id| id.parse().ok()).filter(|&id| id != 0).collect()
    }

    fn show(&self, file: &str) -> String {
        printable(self.path.join(file))
    }
}

impl std::fmt::Display for Dir {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&printable(&self.path))
    }
}

/// A cgroup can be removed at any moment. A file that was already open then gives ENODEV.
pub fn is_gone(error: &io::Error) -> bool {
    error.kind() == ErrorKind::NotFound || error.raw_os_error() == Some(libc::ENODEV)
}
