//! One cgroup's files and attributes.

use std::ffi::{OsStr, OsString};
use std::fs;
use std::io::{self, ErrorKind, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use giveway_api::{CLASS_ATTRIBUTE, Class, NAME_ATTRIBUTE, PRIORITY_ATTRIBUTE, SPARE_ATTRIBUTE};

use crate::model::Id;
use crate::text::printable;

/// A cgroup's directory.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Dir(PathBuf);

impl Dir {
    pub fn new(path: impl Into<PathBuf>) -> Self {
        Dir(path.into())
    }

    pub fn path(&self) -> &Path {
        &self.0
    }

    pub fn child(&self, name: impl AsRef<Path>) -> Dir {
        Dir(self.0.join(name))
    }

    pub fn id(&self) -> io::Result<Id> {
        Ok(fs::metadata(&self.0)?.ino())
    }

    pub fn children(&self) -> io::Result<Vec<OsString>> {
        let mut names = Vec::new();
        for entry in fs::read_dir(&self.0)? {
            let entry = entry?;
            if entry.file_type()?.is_dir() {
                names.push(entry.file_name());
            }
        }
        Ok(names)
    }

    /// A file's text without its last newline, or `None` if its controller is off here.
    pub fn read(&self, file: &str) -> Result<Option<String>> {
        match fs::read_to_string(self.0.join(file)) {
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
            .open(self.0.join(file))
            .and_then(|mut open| open.write_all(value.as_bytes()))
            .with_context(|| format!("cannot write {value:?} to {}", self.show(file)))
    }

    /// Whether a file that holds a list of words has this one.
    pub fn lists(&self, file: &str, word: &str) -> Result<bool> {
        Ok(self.read(file)?.is_some_and(|words| words.split_whitespace().any(|w| w == word)))
    }

    pub fn attribute(&self, name: &str) -> Result<Option<Vec<u8>>> {
        match xattr::get(&self.0, name) {
            Err(error) if is_gone(&error) => Ok(None),
            other => other.with_context(|| format!("cannot read {name} of {self}")),
        }
    }

    pub fn set_attribute(&self, name: &str, value: &[u8]) -> Result<()> {
        xattr::set(&self.0, name, value).with_context(|| format!("cannot set {name} on {self}"))
    }

    pub fn remove_attribute(&self, name: &str) -> Result<()> {
        match xattr::remove(&self.0, name) {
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
        let parse = |value: Vec<u8>| {
            let text = String::from_utf8_lossy(&value);
            text.trim_matches(|c: char| c.is_whitespace() || matches!(c, '\0' | '\u{feff}')).parse()
        };
        let priority = self.attribute(PRIORITY_ATTRIBUTE)?.map(parse).transpose();
        priority.with_context(|| format!("the priority of {self} is not a whole number"))
    }

    pub fn name(&self) -> Option<String> {
        const BYTES_MAX: usize = 320;
        let value = self.attribute(NAME_ATTRIBUTE).ok()??;
        let value = value[..value.len().min(BYTES_MAX)].trim_ascii();
        (!value.is_empty()).then(|| crate::text::unicode(OsStr::from_bytes(value)))
    }

    pub fn is_spared(&self) -> bool {
        self.attribute(SPARE_ATTRIBUTE).is_ok_and(|value| value.is_some())
    }

    pub fn set_priority(&self, priority: Option<i32>) -> Result<()> {
        match priority {
            Some(number) => self.set_attribute(PRIORITY_ATTRIBUTE, number.to_string().as_bytes()),
            None => self.remove_attribute(PRIORITY_ATTRIBUTE),
        }
    }

    /// Its own processes, less those outside this process's PID namespace. A threaded cgroup has none.
    pub fn processes(&self) -> Vec<i32> {
        let list = self.read("cgroup.procs").ok().flatten().unwrap_or_default();
        list.lines().filter_map(|pid| pid.parse().ok()).filter(|&pid| pid != 0).collect()
    }

    fn show(&self, file: &str) -> String {
        printable(self.0.join(file))
    }
}

impl std::fmt::Display for Dir {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&printable(&self.0))
    }
}

/// A cgroup can be removed at any moment. A file that was already open then gives ENODEV.
pub fn is_gone(error: &io::Error) -> bool {
    error.kind() == ErrorKind::NotFound || error.raw_os_error() == Some(libc::ENODEV)
}
