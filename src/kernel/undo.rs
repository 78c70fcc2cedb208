//! How to undo a change, kept in an attribute of the cgroup that was changed.
//!
//! A record is written before its change and removed after the change is undone. It outlives a
//! crash of the agent, and goes when its cgroup goes.

use anyhow::{Context, Result, ensure};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::Dir;

const FORMAT_VERSION: u32 = 1;
/// Only root may set a trusted attribute, and anyone may run the tests on the fake kernel.
const PREFIX: &str = if cfg!(test) { "user.giveway.undo." } else { "trusted.giveway.undo." };

#[derive(Serialize, Deserialize)]
struct Versioned<T> {
    version: u32,
    #[serde(flatten)]
    record: T,
}

/// A record that says all by being there.
#[derive(Serialize, Deserialize)]
pub struct Marker {}

/// The record of a value that giveway has overwritten.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Overwrite<T> {
    pub original: T,
    /// After a crash, the file may hold what giveway was about to write, or what it wrote before.
    pub written: [T; 2],
}

impl<T: Copy + PartialEq> Overwrite<T> {
    /// The operator's value of one field: the recorded one, unless someone else has written it since.
    pub fn original_of(&self, actual: T, field: impl Fn(T) -> u64) -> u64 {
        let is_ours = self.written.iter().any(|&ours| field(ours) == field(actual));
        field(if is_ours { self.original } else { actual })
    }

    /// Whether it already records this change.
    pub fn covers(&self, original: T, wanted: T) -> bool {
        self.original == original && self.written[0] == wanted
    }
}

/// The names of a cgroup's records.
pub fn names(dir: &Dir) -> Vec<String> {
    let attributes = xattr::list(dir.path()).into_iter().flatten();
    attributes.filter_map(|name| Some(name.to_str()?.strip_prefix(PREFIX)?.to_owned())).collect()
}

pub fn load<T: DeserializeOwned>(dir: &Dir, name: &str) -> Result<Option<T>> {
    let Some(json) = dir.attribute(&format!("{PREFIX}{name}"))? else { return Ok(None) };
    let Versioned { version, record } = serde_json::from_slice(&json)
        .with_context(|| format!("{PREFIX}{name} of {dir} is damaged"))?;
    ensure!(version == FORMAT_VERSION, "{PREFIX}{name} of {dir} is from a later release");
    Ok(Some(record))
}

pub fn save(dir: &Dir, name: &str, record: &impl Serialize) -> Result<()> {
    let json = serde_json::to_vec(&Versioned { version: FORMAT_VERSION, record })?;
    dir.set_attribute(&format!("{PREFIX}{name}"), &json)
}

pub fn forget(dir: &Dir, name: &str) -> Result<()> {
    dir.remove_attribute(&format!("{PREFIX}{name}"))
}
