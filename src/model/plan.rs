//! What should be in force, and the reasons that go with it.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;

use giveway_api::{
    Action, Budget, Decision, Eviction, Evidence, Reclaimable, Resources, Restraint, wire,
};
use ipnet::IpNet;
use serde::{Deserialize, Serialize};

use super::{Id, IdMap, Space};

/// The kinds of change that a plan can call for. A `Failure` names the one that did not work.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Step {
    Kill,
    Freeze,
    CpuMax,
    CpuIdle,
    Preemption,
    Memory,
    IoPriority,
    IoCost,
    Quota,
    Shaping,
    Cache,
    Cpuset,
    Migration,
    /// One that a later release has recorded.
    #[serde(other)]
    Unknown,
}

/// The resources' own settings. Whatever it leaves out is to be undone.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Limits {
    /// The disks that are in use, by name.
    pub disks: BTreeMap<String, DiskSetup>,
    /// By pool, while it uses a disk under `io.cost`.
    pub io_weight: BTreeMap<Id, u64>,
    /// By pool, and by job.
    pub memory_max: IdMap<u64>,
    /// The jobs among those.
    pub oom_groups: Vec<Id>,
    /// By service.
    pub memory_low: IdMap<u64>,
    pub network: Option<Shaping>,
    /// By scratch directory.
    pub quotas: BTreeMap<String, Space>,
    pub cache: Option<CacheLimit>,
    /// A list of CPUs, by pool.
    pub cpus: BTreeMap<Id, String>,
    /// The services whose cores' other threads must not run batch.
    pub exclusive_cores: BTreeSet<Id>,
}

impl Limits {
    /// Each field belongs to one resource, so nothing is overwritten.
    pub fn merge(&mut self, mut other: Limits) {
        self.disks.append(&mut other.disks);
        self.io_weight.append(&mut other.io_weight);
        self.oom_groups.append(&mut other.oom_groups);
        for (all, own) in
            [(&mut self.memory_max, other.memory_max), (&mut self.memory_low, other.memory_low)]
        {
            if !own.is_empty() {
                *all = own;
            }
        }
        self.network = self.network.take().or(other.network);
        self.quotas.append(&mut other.quotas);
        self.cache = self.cache.take().or(other.cache);
        self.cpus.append(&mut other.cpus);
        self.exclusive_cores.append(&mut other.exclusive_cores);
    }
}

/// What only the engine may do to jobs.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct JobPlan {
    /// In thousandths of a CPU.
    pub cpu_max: BTreeMap<Id, u64>,
    pub freeze: BTreeMap<Id, Freeze>,
    /// Each gets its signal once, when it first appears here.
    pub warn: BTreeSet<Id>,
    pub kill: BTreeSet<Id>,
    /// They share the CPUs with services, up to their `cpu_max`.
    pub boost: BTreeSet<Id>,
    /// Those that could not act on a stop by systemd, so that one must be looked out for.
    pub held_back: BTreeSet<Id>,
}

/// A frozen job may hold a futex or a socket that a service waits for, and nothing shows that. So
/// most freezes have short, regular thaws. They are in order of strictness.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Freeze {
    /// For a long time. Its thaws let it finish some work.
    Suspend,
    /// For harm that it does. Its thaws are too short to show in a 99th percentile.
    Pause,
    /// With no thaws, because one write could fill a file system.
    NoThaw,
}

/// With neither, a disk only gets a bound on how long batch's idle priority can starve it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct DiskSetup {
    /// It is to have a scheduler that heeds IO priority.
    pub is_prioritized: bool,
    /// What `io.cost` gives out each second. A request is one unit, and so is each `UNIT_BYTES`.
    pub cost_units: Option<u64>,
}

impl DiskSetup {
    pub const UNIT_BYTES: u64 = 128 << 10;
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Shaping {
    pub links: BTreeMap<String, LinkLimit>,
    pub caps: Vec<Cap>,
}

/// The most that batch may send to some addresses, in bytes a second.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Cap {
    pub prefixes: Vec<IpNet>,
    pub rate: u64,
}

/// In bytes a second.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct LinkLimit {
    /// While online traffic uses the link.
    pub ceiling: u64,
    pub floor: u64,
    /// While it does not. `None` if the host has no service.
    pub quiet: Option<u64>,
    pub is_paced: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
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
    /// Bytes, by pool or job. Like a kill and a migration, this is done once.
    pub reclaim: BTreeMap<Id, u64>,
    pub migration: Option<Migration>,

    pub cpu: Option<Budget>,
    pub memory: Option<Budget>,
    pub not_admitting_because: Option<String>,
    pub is_suffering: bool,
    /// Its freezes are a trial's, and so hold in a dry run too.
    pub is_paused: bool,
    pub evictions: Vec<Eviction>,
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

impl Plan {
    pub fn reclaimable(&self) -> Reclaimable {
        let lent = |budget: &Option<Budget>| budget.as_ref().map_or(0, |budget| budget.reclaimable);
        wire!(Reclaimable { cpu_millis: lent(&self.cpu), memory_bytes: lent(&self.memory) })
    }

    /// The part of it that is carried out in a dry run.
    pub fn of_dry_run(&self) -> Plan {
        let mut plan = Plan::default();
        if self.is_paused {
            plan.jobs.freeze = self.jobs.freeze.keys().map(|&id| (id, Freeze::Pause)).collect();
            plan.jobs.held_back = self.jobs.freeze.keys().copied().collect();
        }
        plan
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
    pub fn add_decision(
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

    pub fn add_restraint(&mut self, action: Action, cgroup: &str, detail: impl Into<String>) {
        self.restraints.push(wire!(Restraint {
            action: action,
            cgroup: cgroup.to_owned(),
            detail: detail.into()
        }));
    }
}
