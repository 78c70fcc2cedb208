//! How to undo a change, kept in an attribute of the cgroup that was changed.
//!
//! A record is written before its change and removed after the change is undone. It outlives a
//! crash of the agent, and goes when its cgroup goes.

use anyhow::{Context, Result, ensure};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::cgroup::Dir;

const FORMAT_VERSION: u32 = 1;

#[derive(Serialize, Deserialize)]
struct Versioned<T> {
    version: u32,
    #[serde(flatten)]
    record: T,
}

pub trait Record: Serialize + DeserializeOwned {
    const ATTRIBUTE: &str;

    fn load(dir: &Dir) -> Result<Option<Self>> {
        let Some(json) = dir.attribute(Self::ATTRIBUTE)? else { return Ok(None) };
        let Versioned { version, record } = serde_json::from_slice(&json)
            .with_context(|| format!("{} of {dir} is damaged", Self::ATTRIBUTE))?;
        ensure!(version == FORMAT_VERSION, "{} of {dir} is from a later release", Self::ATTRIBUTE);
        Ok(Some(record))
    }

    fn save(&self, dir: &Dir) -> Result<()> {
        let json = serde_json::to_vec(&Versioned { version: FORMAT_VERSION, record: self })?;
        dir.set_attribute(Self::ATTRIBUTE, &json)
    }

    fn forget(dir: &Dir) -> Result<()> {
        dir.remove_attribute(Self::ATTRIBUTE)
    }
}
