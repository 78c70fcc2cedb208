//! The Hadoop YARN integration. `host` runs in the link. `controller` runs in the reporter, and
//! calls the ResourceManager through `api`.

pub mod api;
mod container;
pub mod controller;
pub mod host;

use std::fmt;
use std::time::Duration;

/// How long a Spark executor may take to hand over its data. deploy/spark gives its pod as long.
const HAND_OVER_TIMEOUT: Duration = Duration::from_secs(300);

/// An amount in YARN's units.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct YarnAmount {
    pub mib: u64,
    pub vcores: u64,
}

impl YarnAmount {
    fn max(self, other: YarnAmount) -> YarnAmount {
        YarnAmount { mib: self.mib.max(other.mib), vcores: self.vcores.max(other.vcores) }
    }

    fn min(self, other: YarnAmount) -> YarnAmount {
        YarnAmount { mib: self.mib.min(other.mib), vcores: self.vcores.min(other.vcores) }
    }

    /// Whether this is at least `other` in both resources.
    fn covers(self, other: YarnAmount) -> bool {
        self.max(other) == self
    }
}

impl fmt::Display for YarnAmount {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let plural = if self.vcores == 1 { "" } else { "s" };
        write!(f, "{} MiB and {} vcore{plural}", self.mib, self.vcores)
    }
}
