//! What an agent leaves for its successor, when it is restarted or upgraded. Its settings stay in force
//! meanwhile, and the successor takes them over from their undo records, as it would after a crash.

use std::collections::BTreeSet;
use std::fs;
use std::path::Path;
use std::time::Duration;

use anyhow::{Result, ensure};
use serde::{Deserialize, Serialize};
use tracing::warn;

use crate::engine::ControllerState;
use crate::kernel::files;
use crate::model::{Id, JobPlan, Limits};

const FORMAT_VERSION: u32 = 1;
/// It goes with a reboot, as the cgroups that it names do.
const PATH: &str = "/run/giveway/handover";
/// After this long no successor is expected.
const LIFETIME: Duration = Duration::from_secs(30);

#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Handover {
    /// A dry run passes none on, as nobody has seen its requests to evict.
    pub controller: Option<ControllerState>,
    pub limits: Limits,
    pub jobs: JobPlan,
    /// The jobs that have had their signal to leave.
    pub warned: BTreeSet<Id>,
    /// The `command` rules by which processes have been moved.
    pub command_rules: Vec<String>,
}

impl Handover {
    pub fn leave(&self) -> Result<()> {
        files::replace(Path::new(PATH), &rmp_serde::to_vec_named(&(FORMAT_VERSION, self))?)
    }

    /// The caller holds the instance lock. It discards the file once it has a guard of its own, as the
    /// last agent's guard stands in until then.
    pub fn read() -> Option<Handover> {
        let bytes = is_waiting().then(|| fs::read(PATH).ok()).flatten();
        let unusable =
            |error: &_| warn!("starting afresh, as the last agent's state is of no use: {error:#}");
        Handover::parse(&bytes?).inspect_err(unusable).ok()
    }

    fn parse(bytes: &[u8]) -> Result<Handover> {
        let (version, _): (u32, serde::de::IgnoredAny) = rmp_serde::from_slice(bytes)?;
        ensure!(version == FORMAT_VERSION, "it has format {version}");
        Ok(rmp_serde::from_slice::<(u32, Handover)>(bytes)?.1)
    }
}

pub fn is_waiting() -> bool {
    let age = || fs::metadata(PATH).ok()?.modified().ok()?.elapsed().ok();
    age().is_some_and(|age| age < LIFETIME)
}

/// Whether one has been left, and no agent has taken it.
pub fn exists() -> bool {
    Path::new(PATH).exists()
}

pub fn discard() {
    let _ = fs::remove_file(PATH);
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn another_format_is_named_and_not_read() {
        let later = rmp_serde::to_vec_named(&(2, ["anything"])).unwrap();
        assert_eq!(Handover::parse(&later).err().unwrap().to_string(), "it has format 2");
        let mut own = Handover::default();
        own.jobs.cpu_max.insert(7, 250);
        let bytes = rmp_serde::to_vec_named(&(FORMAT_VERSION, &own)).unwrap();
        assert_eq!(Handover::parse(&bytes).unwrap().jobs, own.jobs);
    }
}
