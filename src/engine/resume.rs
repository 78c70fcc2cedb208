//! What the controller has learned and decided, as one agent passes it to the next.

use std::any::type_name;
use std::collections::BTreeMap;

use anyhow::Result;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

/// Each part is kept by the name of its type. One that a later release has changed then starts
/// afresh, and the others go on.
#[derive(Default, Serialize, Deserialize)]
pub struct ControllerState {
    pub(super) now: u64,
    pub(super) parts: BTreeMap<String, Vec<u8>>,
}

/// Deriving serde's traits provides it.
pub trait Resumable {
    fn name(&self) -> &'static str;
    fn save(&self) -> Result<Vec<u8>>;
    fn resume(&mut self, saved: &[u8]) -> Result<()>;
}

impl<T: Serialize + DeserializeOwned> Resumable for T {
    fn name(&self) -> &'static str {
        type_name::<T>().rsplit("::").next().unwrap_or_default()
    }

    /// JSON has no maps whose keys are structs.
    fn save(&self) -> Result<Vec<u8>> {
        Ok(rmp_serde::to_vec_named(self)?)
    }

    fn resume(&mut self, saved: &[u8]) -> Result<()> {
        *self = rmp_serde::from_slice(saved)?;
        Ok(())
    }
}
