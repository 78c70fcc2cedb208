//! Sets the extended attributes through which the link describes a cgroup to the agent. An
//! attribute is written only if its value differs.

use std::io::{self, ErrorKind};
use std::path::Path;

use anyhow::{Context, Result};
use giveway_api::{
    BATCH_IO_ATTRIBUTE, CLASS_ATTRIBUTE, Class, NAME_ATTRIBUTE, PRIORITY_ATTRIBUTE,
    RESIZING_ATTRIBUTE, SPARE_ATTRIBUTE, STOPPING_ATTRIBUTE,
};

/// Marks a class that the link set, and may therefore remove.
const OWNED_ATTRIBUTE: &str = "trusted.giveway.link.class";

/// The same for the mark on a daemon that does batch's IO.
const OWNED_IO_ATTRIBUTE: &str = "trusted.giveway.link.batch-io";

/// Adds context to an error, or ignores it if the cgroup has been removed.
pub fn ignore_if_removed(outcome: io::Result<()>, dir: &Path, what: &str) -> Result<()> {
    match outcome {
        Err(_) if !dir.exists() => Ok(()),
        Err(error) if error.kind() == ErrorKind::PermissionDenied => Err(error)
            .with_context(|| format!("setting {what} of {dir:?} needs root with CAP_SYS_ADMIN")),
        other => other.with_context(|| format!("{what} of {dir:?}")),
    }
}

pub fn set_attribute(dir: &Path, name: &str, value: Option<&str>) -> Result<()> {
    let outcome = xattr::get(dir, name).and_then(|present| match value.map(str::as_bytes) {
        wanted if wanted == present.as_deref() => Ok(()),
        Some(wanted) => xattr::set(dir, name, wanted),
        None => xattr::remove(dir, name),
    });
    ignore_if_removed(outcome, dir, name)
}

pub fn name_of(dir: &Path) -> Option<Vec<u8>> {
    xattr::get(dir, NAME_ATTRIBUTE).ok()?
}

pub fn is_batch(dir: &Path) -> bool {
    xattr::get(dir, CLASS_ATTRIBUTE).is_ok_and(|class| class.as_deref() == Some(b"batch"))
}

/// Sets the name, class and priority. The priority is written before the class, because the agent
/// could otherwise treat each container as a separate job.
pub fn label(dir: &Path, name: &str, class: Option<Class>, priority: i32) -> Result<()> {
    if class.is_some() || has(dir, OWNED_ATTRIBUTE) {
        let priority = (class == Some(Class::Batch)).then(|| priority.to_string());
        set_attribute(dir, OWNED_ATTRIBUTE, Some("1"))?;
        set_attribute(dir, PRIORITY_ATTRIBUTE, priority.as_deref())?;
        set_attribute(dir, CLASS_ATTRIBUTE, class.map(Class::name))?;
        set_attribute(dir, OWNED_ATTRIBUTE, class.map(|_| "1"))?;
    }
    set_attribute(dir, NAME_ATTRIBUTE, Some(name))
}

/// Asks the agent to leave eviction to the cluster's scheduler, which can evict without breaking a
/// disruption budget or failing a job.
pub fn set_spared(dir: &Path, is_spared: bool) -> Result<()> {
    set_attribute(dir, SPARE_ATTRIBUTE, is_spared.then_some("1"))
}

/// Has the agent thaw a job, and give it the CPU time to end cleanly.
pub fn set_stopping(dir: &Path, is_stopping: bool) -> Result<()> {
    set_attribute(dir, STOPPING_ATTRIBUTE, is_stopping.then_some("1"))
}

/// Has the agent lift `cpu.idle` from a job, so that the kubelet can change its weight.
pub fn set_resizing(dir: &Path, is_resizing: bool) -> Result<()> {
    set_attribute(dir, RESIZING_ATTRIBUTE, is_resizing.then_some("1"))
}

/// Has the agent treat a daemon's disk and network traffic as batch's.
pub fn set_batch_io(dir: &Path) -> Result<()> {
    if has(dir, BATCH_IO_ATTRIBUTE) {
        return Ok(());
    }
    set_attribute(dir, OWNED_IO_ATTRIBUTE, Some("1"))?;
    set_attribute(dir, BATCH_IO_ATTRIBUTE, Some("1"))
}

/// Removes each such mark that a link has set in this tree, as its flags may have changed since.
pub fn clear_batch_io(dir: &Path) -> Result<()> {
    if has(dir, OWNED_IO_ATTRIBUTE) {
        set_attribute(dir, BATCH_IO_ATTRIBUTE, None)?;
        set_attribute(dir, OWNED_IO_ATTRIBUTE, None)?;
    }
    giveway_common::files::child_cgroups(dir).try_for_each(|child| clear_batch_io(&child))
}

fn has(dir: &Path, name: &str) -> bool {
    xattr::get(dir, name).is_ok_and(|value| value.is_some())
}
