//! The `[yarn]` and `[sharing]` tables.

use giveway_common::amount::{Percent, Size, Time};
use serde::Deserialize;

use super::{Count, Pattern};

#[derive(Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct YarnConfig {
    /// The hosts whose NodeManagers giveway resizes even before their links have reported.
    pub nodes: Vec<Pattern>,
    /// Whether YARN schedules by vcores. The default is detected from Hadoop's config.
    pub counts_vcores: Option<bool>,
    pub memory_per_vcore: Mebibytes,
    /// The default is YARN's maximum allocation.
    pub largest_container_memory: Option<Mebibytes>,
    pub largest_container_vcores: Option<Count>,
    pub reclaim_after: Time,
    pub writes_per_second: Count,
}

impl Default for YarnConfig {
    fn default() -> Self {
        YarnConfig {
            nodes: Vec::new(),
            counts_vcores: None,
            memory_per_vcore: Mebibytes(2048),
            largest_container_memory: None,
            largest_container_vcores: None,
            reclaim_after: Time::of_seconds(60),
            writes_per_second: Count(50),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Deserialize)]
#[serde(try_from = "Size")]
pub struct Mebibytes(pub u64);

impl TryFrom<Size> for Mebibytes {
    type Error = &'static str;

    fn try_from(size: Size) -> Result<Mebibytes, &'static str> {
        match size {
            Size::Bytes(bytes @ 0x10_0000..=0x100_0000_0000) => Ok(Mebibytes(bytes >> 20)),
            _ => Err(r#"this must be a size from "1MiB" to "1TiB""#),
        }
    }
}

/// How a node with both schedulers divides what it lends.
#[derive(Clone, Copy, Debug, Deserialize)]
#[serde(try_from = "RawSharing")]
pub struct Sharing {
    yarn: f64,
    pub may_borrow: bool,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct RawSharing {
    kubernetes: Option<Percent>,
    yarn: Option<Percent>,
    borrow: Option<bool>,
}

impl Default for Sharing {
    fn default() -> Self {
        Sharing { yarn: 0.5, may_borrow: true }
    }
}

impl TryFrom<RawSharing> for Sharing {
    type Error = &'static str;

    fn try_from(raw: RawSharing) -> Result<Sharing, &'static str> {
        let (default, rest) = (Sharing::default(), raw.kubernetes.map(|share| 1.0 - share.0));
        let yarn = raw.yarn.map(|share| share.0).or(rest).unwrap_or(default.yarn);
        if rest.is_some_and(|rest| (rest - yarn).abs() > 1e-6) {
            return Err("the shares of kubernetes and yarn must add up to 100%");
        }
        Ok(Sharing { yarn, may_borrow: raw.borrow.unwrap_or(default.may_borrow) })
    }
}

#[derive(Clone, Copy, PartialEq, strum::Display)]
#[strum(serialize_all = "lowercase")]
pub enum SchedulerKind {
    Kubernetes,
    Yarn,
}

impl Sharing {
    pub fn share_of(&self, scheduler: SchedulerKind) -> f64 {
        match scheduler {
            SchedulerKind::Kubernetes => 1.0 - self.yarn,
            SchedulerKind::Yarn => self.yarn,
        }
    }
}
