//! A step of a plan that did not work.

use serde::{Deserialize, Serialize};

use super::{Id, Step};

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

    /// Whether it is of the same step in the same place, whatever the cause.
    pub fn is_of_same_step(&self, other: &Failure) -> bool {
        (self.step, self.cgroup, &self.disk) == (other.step, other.cgroup, &other.disk)
    }

    pub fn in_cgroup(self, id: Id) -> Failure {
        Failure { cgroup: Some(id), ..self }
    }

    pub fn on_disk(self, name: &str) -> Failure {
        Failure { disk: Some(name.to_owned()), ..self }
    }
}
