//! The table's columns, and each cgroup's figures in them.

use std::collections::HashMap;
use std::path::Path;

use giveway_api::{ALL_BATCH, Action, Cgroup, Class, Decision, Restraint, Status};

use crate::agent::format::share;
use crate::text::{bytes, duration, percent};

pub struct Reading {
    pub status: Status,
    pub decisions: Vec<Decision>,
    /// Its time, if it comes from the history.
    pub at_unix_ms: Option<i64>,
}

/// A cgroup now, and at the start of the window if it was there.
#[derive(Clone, Copy)]
pub struct Row<'a> {
    pub now: &'a Cgroup,
    pub before: Option<&'a Cgroup>,
}

impl Row<'_> {
    fn gain(self, of: impl Fn(&Cgroup) -> u64) -> u64 {
        of(self.now).saturating_sub(self.before.map_or(0, of))
    }
}

pub struct Column {
    pub heading: &'static str,
    /// What sorts by it.
    pub key: char,
    /// It is left out of a narrower terminal.
    pub needs_width: u16,
    pub value: fn(Row) -> Option<f64>,
    pub show: fn(f64) -> String,
}

fn waited(ns: u64) -> Option<f64> {
    (ns > 0).then_some(ns as f64)
}

const fn column(
    heading: &'static str,
    key: char,
    needs_width: u16,
    value: fn(Row) -> Option<f64>,
    show: fn(f64) -> String,
) -> Column {
    Column { heading, key, needs_width, value, show }
}

pub const COLUMNS: [Column; 8] = {
    let time: fn(f64) -> String = |ns| duration(ns as u64);
    let part: fn(f64) -> String = |share| percent(Some(share));
    [
        column(
            "CPUS",
            'c',
            0,
            |row| Some(row.now.usage.as_ref()?.cpu_millis as f64 / 1e3),
            |cpus| format!("{cpus:.2}"),
        ),
        column(
            "MEMORY",
            'm',
            100,
            |row| Some(row.now.usage.as_ref()?.memory_bytes? as f64),
            |count| bytes(count as u64),
        ),
        column("RUNQ P50", 'R', 120, |row| waited(row.now.runq.all.p50_ns), time),
        column("RUNQ P99", 'r', 0, |row| waited(row.now.runq.all.p99_ns), time),
        column(
            "BY BATCH",
            'b',
            0,
            |row| share(row.gain(|c| c.runq.behind_batch_ns), row.gain(|c| c.runq.all.total_ns)),
            part,
        ),
        column("IO P50", 'I', 120, |row| waited(row.now.io.all.p50_ns), time),
        column("IO P99", 'i', 0, |row| waited(row.now.io.all.p99_ns), time),
        column("LIMITED", 't', 0, throttled, part),
    ]
};

fn throttled(row: Row) -> Option<f64> {
    share(
        row.gain(|cgroup| cgroup.throttling.as_ref().map_or(0, |counts| counts.throttled_periods)),
        row.gain(|cgroup| cgroup.throttling.as_ref().map_or(0, |counts| counts.periods)),
    )
}

/// The harshest of what is in force on a cgroup, in a word.
pub fn held(cgroup: &Cgroup, restraints: &[Restraint]) -> &'static str {
    let words = [
        (Action::RequestEviction, "evict"),
        (Action::Freeze, "frozen"),
        (Action::Throttle, "cpu"),
        (Action::LimitDisk, "disk"),
        (Action::CapMemory, "memory"),
        (Action::YieldLink, "link"),
        (Action::NarrowCache, "cache"),
        (Action::AvoidCpus, "cpuset"),
    ];
    let applies = |restraint: &Restraint| {
        restraint.cgroup == cgroup.path
            || restraint.cgroup == ALL_BATCH && cgroup.class == Class::Batch
    };
    let is_in_force = |action| {
        restraints.iter().any(|restraint| restraint.action == action && applies(restraint))
    };
    words.into_iter().find(|&(action, _)| is_in_force(action)).map_or("", |(_, word)| word)
}

/// Thousandths of a CPU, in the order of `Class::ALL`. A cgroup's own use is what its children leave of its total.
pub fn cpus_by_class(cgroups: &[Cgroup]) -> [u64; 3] {
    let classes: HashMap<_, _> =
        cgroups.iter().map(|cgroup| (Path::new(&cgroup.path), cgroup.class)).collect();
    let mut totals = [0i64; 3];
    for cgroup in cgroups {
        let used = cgroup.usage.as_ref().map_or(0, |usage| usage.cpu_millis as i64);
        totals[cgroup.class as usize] += used;
        if let Some(&above) =
            Path::new(&cgroup.path).parent().and_then(|parent| classes.get(parent))
        {
            totals[above as usize] -= used;
        }
    }
    totals.map(|total| total.max(0) as u64)
}
