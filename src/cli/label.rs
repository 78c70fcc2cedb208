//! `giveway label` and `giveway unlabel`.

use std::ffi::OsStr;
use std::time::Duration;

use anyhow::{Result, ensure};
use giveway_api::{Class, Client, ClientError};

use crate::kernel::privilege;
use crate::kernel::{Dir, Mount};
use crate::text::printable;
use crate::workloads::Named;
use crate::workloads::label_store::Label;

const SYNC_TIMEOUT: Duration = Duration::from_secs(2);

pub fn set(cgroup: &OsStr, class: Option<Class>, priority: Option<i32>) -> Result<()> {
    let mount = Mount::find()?;
    let Named { dir, file } = Named::find(&mount, cgroup)?;
    privilege::require("changing a cgroup's label")?;
    let is_host = |dir: &Dir| mount.is_whole() && dir.path() == mount.root().path();
    ensure!(
        !(class == Some(Class::Batch) && dir.as_ref().is_some_and(is_host)),
        "the root cgroup cannot be batch, as that would make the whole host batch"
    );
    if let Some(file) = file {
        file.keep(class.map(|class| Label { class, priority }))?;
    }
    match dir {
        Some(dir) => dir.set_priority(priority).and_then(|()| dir.set_label(class))?,
        None => super::note(&format!(
            "{} is not running; this holds from its next start",
            printable(cgroup)
        )),
    }
    await_agent();
    Ok(())
}

/// Waits until the labels are in force, or says why they are not yet and returns false.
pub fn await_agent() -> bool {
    let outcome = Client::default().with_timeout(SYNC_TIMEOUT).sync();
    match &outcome {
        Ok(()) => {}
        Err(ClientError::NotRunning) => {
            super::note("classes take effect once `giveway run` starts")
        }
        Err(error) => {
            super::note(&format!("the class is stored, but may not be in force yet: {error}"))
        }
    }
    outcome.is_ok()
}
