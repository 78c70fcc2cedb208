//! A step of a plan that did not work.

use serde::{Deserialize, Serialize};

use super::Id;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Step {
    Kill,
    Freeze,
    CpuMax,
    Memory,
    IoPriority,
    IoCost,
    Quota,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Failure {
    pub step: Step,
    pub cgroup: Option<Id>,
    pub disk: Option<String>,
    pub cause: String,
}

impl Failure {
    pub fn new(step: Step, cause: &anyhow::Error) -> Failure {
        Failure { step, cgroup: None, disk: None, cause: format!("{cause:#}") }
    }

    pub fn in_cgroup(self, id: Id) -> Failure {
        Failure { cgroup: Some(id), ..self }
    }

    pub fn on_disk(self, name: &str) -> Failure {
        Failure { disk: Some(name.to_owned()), ..self }
    }
}
