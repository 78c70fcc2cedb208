//! A report from the history. Each frame is turned into the snapshot and the plan that a digest takes.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;

use anyhow::Result;
use giveway_api::{Class, Origin};
use serde::Serialize;

use super::digest::Digest;
use crate::agent::store::history::{Figure, Frame, History, Row};
use crate::model::snapshot::{
    BatchIo, Cpu, Disk, Job, MemoryUsage, Pool, RunqDelay, Service, ServiceIo, Usage,
};
use crate::model::{Plan, Snapshot};
use crate::text::unicode;

const OTHERS_NAMED: usize = 20;
/// Beyond this many, the less busy half is forgotten.
const OTHERS_MAX: usize = 20_000;

/// A cgroup that is neither a service nor batch, over the frames in which it was among the busiest.
#[derive(Default, Serialize)]
pub struct Other {
    pub cgroup: String,
    pub name: Option<String>,
    pub cpu_seconds: f64,
    pub peak_memory_bytes: u64,
    pub io_bytes: u64,
    pub cpu_wait_ns: u64,
}

#[derive(Default)]
pub struct Others(BTreeMap<String, Other>);

impl Others {
    fn add(&mut self, row: &Row, seconds: f64) {
        let new = || Other {
            cgroup: row.cgroup.path.clone(),
            name: row.cgroup.name.clone(),
            ..Other::default()
        };
        let other = self.0.entry(row.cgroup.path.clone()).or_insert_with(new);
        other.cpu_seconds += row[Figure::CpuMillis] as f64 / 1e3 * seconds;
        other.peak_memory_bytes = other.peak_memory_bytes.max(row[Figure::MemoryBytes]);
        other.io_bytes = other.io_bytes.saturating_add(row[Figure::IoBytes]);
        other.cpu_wait_ns = other.cpu_wait_ns.saturating_add(row[Figure::RunqNs]);
        if self.0.len() > OTHERS_MAX {
            let kept = std::mem::take(self).most(OTHERS_MAX / 2);
            self.0 = kept.into_iter().map(|it| (it.cgroup.clone(), it)).collect();
        }
    }

    pub fn busiest(self) -> Vec<Other> {
        self.most(OTHERS_NAMED)
    }

    /// Half by their CPU time, and then some by their IO and some by their memory.
    fn most(self, count: usize) -> Vec<Other> {
        let mut all = Vec::from_iter(self.0.into_values());
        all.sort_by(|a, b| b.cpu_seconds.total_cmp(&a.cpu_seconds));
        let length = all.len();
        all[length.min(count / 2)..].sort_by_key(|it| std::cmp::Reverse(it.io_bytes));
        all[length.min(count * 3 / 4)..].sort_by_key(|it| std::cmp::Reverse(it.peak_memory_bytes));
        all.truncate(count);
        all
    }
}

pub fn digest(history: &History, range: RangeInclusive<i64>) -> Result<Digest> {
    let mut digest = Digest { file: unicode(&history.dir), ..Digest::default() };
    for frame in history.frames(range.clone()) {
        let snapshot = snapshot_of(&frame);
        let is_other = |row: &&Row| {
            row.cgroup.class == Class::Normal && row.cgroup.has_processes && row.cgroup.path != "/"
        };
        frame
            .rows
            .iter()
            .filter(is_other)
            .for_each(|row| digest.others.add(row, snapshot.seconds()));
        let explanation = frame.host.explanation;
        let mut plan = Plan {
            cpu: explanation.cpu,
            memory: explanation.memory,
            not_admitting_because: explanation.controller.not_admitting_because,
            ..Plan::default()
        };
        plan.cpu.iter_mut().for_each(|budget| budget.online = frame.host.online_millis);
        plan.reasons.decisions = explanation.decisions;
        digest.add(&snapshot, plan);
    }
    if digest.span_ms.is_none() {
        return Err(history.gap(*range.start()));
    }
    digest.remarks.push(
        "The history takes all disks together, and counts writeback in their latency.".into(),
    );
    digest.remarks.extend(history.remarks());
    Ok(digest)
}

fn snapshot_of(Frame { host, rows }: &Frame) -> Snapshot {
    let usage = |row: &Row| Usage { cpu_millis: Some(row[Figure::CpuMillis]), ..Usage::default() };
    let memory = Some(MemoryUsage { current: host.batch_bytes, ..MemoryUsage::default() });
    let mut snapshot = Snapshot {
        at_unix_ms: host.at_unix_ms,
        interval_ms: host.interval_ms,
        mode: Some(host.mode),
        cpu: Some(Cpu::default()),
        pools: vec![Pool { memory, ..Pool::default() }],
        missing: host.explanation.controller.missing.clone(),
        ..Snapshot::default()
    };
    let (mut disk, mut batch_busy_ns) = (Disk::default(), 0u64);
    for row in rows {
        let (id, path, busy_ns) = (row.cgroup.id, &row.cgroup.path, row[Figure::IoNs]);
        if row.cgroup.is_job {
            snapshot.jobs.push(Job {
                id,
                path: path.as_str().into(),
                usage: usage(row),
                ..Job::default()
            });
            disk.batch.push(BatchIo { job: Some(id), busy_ns, ..BatchIo::default() });
            batch_busy_ns = batch_busy_ns.saturating_add(busy_ns);
        } else if row.cgroup.class == Class::Latency
            && matches!(row.cgroup.origin, Origin::Label | Origin::Rule)
        {
            let runq = Some(RunqDelay {
                count: (row[Figure::RunqP99Ns] > 0).into(),
                total_ns: row[Figure::RunqNs],
                behind_batch_ns: row[Figure::BehindBatchNs],
                p99_ns: row[Figure::RunqP99Ns],
            });
            snapshot.services.push(Service {
                id,
                path: path.as_str().into(),
                usage: usage(row),
                runq,
                ..Service::default()
            });
            let io = ServiceIo {
                service: id,
                count: 1,
                p99_ns: row[Figure::IoP99Ns],
                ..ServiceIo::default()
            };
            disk.services.extend((busy_ns > 0).then_some(io));
        } else if path == "/" {
            disk.online_busy_ns = busy_ns;
        }
    }
    let living = snapshot.batch_millis();
    // Less than this is rounding.
    let ended =
        Some(host.batch_millis.saturating_sub(living)).filter(|&millis| millis > living / 50 + 10);
    snapshot.jobs.extend(ended.map(|millis| Job {
        path: "jobs that ended within 10 s".into(),
        usage: Usage { cpu_millis: Some(millis), ..Usage::default() },
        ..Job::default()
    }));
    disk.online_busy_ns = disk.online_busy_ns.saturating_sub(batch_busy_ns);
    snapshot.disks.push(disk);
    snapshot
}
