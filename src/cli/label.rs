//! `giveway label` and `giveway unlabel`.

use std::ffi::OsStr;
use std::time::Duration;

use anyhow::{Result, bail, ensure};
use giveway_api::{Class, Client, ClientError};

use crate::kernel::privilege;
use crate::kernel::{Dir, Mount};
use crate::workloads::Watcher;
use crate::workloads::unit_store::{Label, Unit};

const SYNC_TIMEOUT: Duration = Duration::from_secs(2);

pub fn set(cgroup: &OsStr, class: Option<Class>, priority: Option<i32>) -> Result<()> {
    let mount = Mount::find()?;
    let dir = match (mount.resolve(cgroup), Unit::of(&mount.path_of(&Dir::new(cgroup)))) {
        (Err(error), Some(unit)) => match running(&unit, &mount)? {
            Some(dir) if !cgroup.as_encoded_bytes().contains(&b'/') => dir,
            Some(dir) => bail!("{error:#}; that unit runs in {dir}"),
            None if class.is_none() && !matches!(unit.label(), Ok(None)) => {
                privilege::require("changing a unit's label")?;
                unit.keep(None)?;
                // The agent must have read that before the unit starts again.
                let _ = Client::default().with_timeout(SYNC_TIMEOUT).sync();
                return Ok(());
            }
            None => return Err(error),
        },
        (found, _) => found?,
    };
    privilege::require("changing a cgroup's label")?;
    ensure!(
        !(class == Some(Class::Batch) && mount.is_whole() && dir.path() == mount.root().path()),
        "the root cgroup cannot be batch, as that would make the whole host batch"
    );
    if let Some(unit) = Unit::of(&mount.path_of(&dir)) {
        unit.keep(class.map(|class| Label { class, priority }))?;
    }
    dir.set_priority(priority)?;
    dir.set_label(class)?;
    await_agent();
    Ok(())
}

fn running(unit: &Unit, mount: &Mount) -> Result<Option<Dir>> {
    let watcher = Watcher::start(mount.clone())?;
    let node = watcher.tree().iter().find(|node| Unit::of(&node.path).as_ref() == Some(unit));
    Ok(node.map(|node| mount.dir(&node.path)))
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
