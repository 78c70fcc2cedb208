//! What should be in force, and the reasons that go with it.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;

use giveway_api::{
    Action, Budget, Decision, Eviction, Evidence, Reclaimable, Resources, Restraint, Vitals, wire,
};
use ipnet::IpNet;

use super::Id;

/// The resources' own settings. Whatever it leaves out is to be undone.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Limits {
    /// By pool and disk.
    pub io_max: BTreeMap<(Id, String), IoLimit>,
    /// By pool.
    pub memory_high: BTreeMap<Id, u64>,
    /// By service.
    pub memory_low: BTreeMap<Id, u64>,
    pub network: Option<Shaping>,
    /// Bytes and inodes, by scratch directory.
    pub quotas: BTreeMap<String, [u64; 2]>,
    pub cache: Option<CacheLimit>,
    /// A list of CPUs, by pool.
    pub cpus: BTreeMap<Id, String>,
}

impl Limits {
    /// Each field belongs to one resource, so nothing is overwritten.
    pub fn merge(&mut self, other: Limits) {
        let Limits { io_max, memory_high, memory_low, network, quotas, cache, cpus } = other;
        self.io_max.extend(io_max);
        self.memory_high.extend(memory_high);
        self.memory_low.extend(memory_low);
        self.network = self.network.take().or(network);
        self.quotas.extend(quotas);
        self.cache = self.cache.take().or(cache);
        self.cpus.extend(cpus);
    }
}

/// What only the engine may do to jobs.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct JobPlan {
    /// In thousandths of a CPU.
    pub cpu_max: BTreeMap<Id, u64>,
    pub freeze: BTreeSet<Id>,
    pub kill: BTreeSet<Id>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Shaping {
    pub links: BTreeMap<String, LinkLimit>,
    pub caps: Vec<Cap>,
}

/// The most that batch may send to some addresses, in bytes a second.
#[derive(Clone, Debug, PartialEq)]
pub struct Cap {
    pub prefixes: Vec<IpNet>,
    pub rate: u64,
}

/// In bytes a second, while online traffic uses the link.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct LinkLimit {
    pub ceiling: u64,
    pub floor: u64,
}

#[derive(Clone, Debug, PartialEq)]
pub struct CacheLimit {
    pub path: PathBuf,
    pub percent: u64,
    /// What batch moved each second before it was narrowed.
    pub bandwidth_bytes: Option<u64>,
}

/// Of a job's memory, between NUMA nodes.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Migration {
    pub job: Id,
    pub from: usize,
    pub to: usize,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Plan {
    pub limits: Limits,
    pub jobs: JobPlan,
    /// Bytes, by pool. Like a kill and a migration, this is done once.
    pub reclaim: BTreeMap<Id, u64>,
    pub migration: Option<Migration>,

    pub cpu: Option<Budget>,
    pub memory: Option<Budget>,
    pub not_admitting_because: Option<String>,
    pub is_suffering: bool,
    pub evictions: Vec<Eviction>,
    pub services: Vec<Vitals>,
    pub resources: Resources,
    pub reasons: Reasons,
}

/// A plan in words.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Reasons {
    /// The steps that are new.
    pub decisions: Vec<Decision>,
    /// All that holds batch back.
    pub restraints: Vec<Restraint>,
}

/// For each second: reads, then writes.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct IoLimit {
    pub bytes: [u64; 2],
    pub count: [u64; 2],
}

impl Plan {
    pub fn reclaimable(&self) -> Reclaimable {
        let lent = |budget: &Option<Budget>| budget.as_ref().map_or(0, |budget| budget.reclaimable);
        wire!(Reclaimable { cpu_millis: lent(&self.cpu), memory_bytes: lent(&self.memory) })
    }

    /// Leaves what should stay in force.
    pub fn clear_actions(&mut self) {
        self.jobs.kill.clear();
        self.reclaim.clear();
        self.migration = None;
    }
}

impl Reasons {
    /// Notes a step. The controller gives it its time.
    pub fn note(
        &mut self,
        action: Action,
        cgroup: Option<&str>,
        detail: impl Into<String>,
        evidence: Option<&Evidence>,
    ) {
        self.decisions.push(wire!(Decision {
            action: action,
            cgroup: cgroup.map(str::to_owned),
            detail: detail.into(),
            evidence: evidence.cloned(),
        }));
    }

    pub fn show(&mut self, action: Action, cgroup: &str, detail: impl Into<String>) {
        self.restraints.push(wire!(Restraint {
            action: action,
            cgroup: cgroup.to_owned(),
            detail: detail.into()
        }));
    }
}
