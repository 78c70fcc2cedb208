//! Makes a frame of the history at the end of each window, from what the agent has measured anyway.

use std::cmp::Reverse;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use anyhow::{Context, Result};
use giveway_api::{Decision, Explanation, Mode, Origin, Vitals};
use giveway_common::fault::FaultLatch;
use giveway_common::try_lock;

use super::format;
use super::server::Listing;
use super::store::history::{self, Figure, Frame, Host, Identity, Row, Writer};
use crate::config::Config;
use crate::kernel::histogram::Histogram;
use crate::kernel::worker::{DISK_TIMEOUT, Worker};
use crate::model::{Id, IdMap, IdSet, Node, Snapshot};
use crate::text::unicode;

/// Of the cgroups that are jobs, are at the top, or have a name or a class of their own.
const NOTABLE_MAX: usize = 2000;
/// Of the rest, so many are kept by each of these figures.
const BUSIEST: usize = 16;
const BUSY: [Figure; 4] = [Figure::CpuMillis, Figure::MemoryBytes, Figure::RunqNs, Figure::IoBytes];
/// Anyone can nest cgroups in a session. One with a longer path counts only in its ancestors.
const PATH_BYTES_MAX: usize = 512;
const ROWS_MAX: usize = 4000;
const SERVICES_KEPT: usize = 10;
const RESTRAINTS_KEPT: usize = 64;
const DECISIONS_KEPT: usize = 1000;
const BACKLOG: usize = 6;
const STOP_TIMEOUT: Duration = Duration::from_secs(5);
/// What the agent counts from its start. CPU time is first kept here in nanoseconds.
const COUNTS: [Figure; 5] = [
    Figure::CpuMillis,
    Figure::BehindBatchNs,
    Figure::IoBytes,
    Figure::Periods,
    Figure::ThrottledPeriods,
];

pub struct Historian {
    worker: Worker,
    writer: Arc<Mutex<Writer>>,
    pub fault: FaultLatch,
    /// Each cgroup's `COUNTS` at the last frame.
    counts: Option<IdMap<[u64; COUNTS.len()]>>,
    interval: Interval,
}

/// The rounds since the last frame.
#[derive(Default)]
struct Interval {
    ms: u64,
    online_milli_ms: u64,
    batch_milli_ms: u64,
    decisions: Vec<Decision>,
    last: Snapshot,
}

impl Historian {
    pub fn new() -> Result<Historian> {
        Ok(Historian {
            worker: Worker::start("giveway-history", BACKLOG, DISK_TIMEOUT)?,
            writer: Arc::default(),
            fault: FaultLatch::new("write the history"),
            counts: None,
            interval: Interval::default(),
        })
    }

    pub fn add_round(&mut self, snapshot: Snapshot, decisions: Vec<Decision>) {
        let interval = &mut self.interval;
        if let Some(cpu) = &snapshot.cpu {
            interval.online_milli_ms += cpu.online * snapshot.interval_ms;
        }
        interval.batch_milli_ms += snapshot.batch_millis() * snapshot.interval_ms;
        interval.ms += snapshot.interval_ms;
        interval.decisions.extend(decisions);
        interval.decisions.truncate(DECISIONS_KEPT);
        interval.last = snapshot;
    }

    /// Call it just before the totals start a new window.
    pub fn write(&mut self, config: &Config, listing: &Listing, mut explanation: Explanation) {
        let Interval { ms, online_milli_ms, batch_milli_ms, decisions, last } =
            std::mem::take(&mut self.interval);
        if ms == 0 {
            return;
        }
        let mut rows = self.measure(listing, ms);
        if config.history.days == 0 {
            return;
        }
        explanation.controller.restraints.truncate(RESTRAINTS_KEPT);
        explanation.decisions = decisions;
        let host = Host {
            at_unix_ms: last.at_unix_ms,
            interval_ms: ms,
            mode: last.mode.unwrap_or(Mode::Observe),
            online_millis: online_milli_ms / ms,
            batch_millis: batch_milli_ms / ms,
            batch_bytes: last.held_by_batch(),
            explanation,
        };
        let jobs = IdSet::from_iter(last.jobs.iter().map(|job| job.id));
        let kept = choose(listing, &rows, &jobs).into_iter().filter_map(|id| {
            Some(complete(rows.remove(&id)?, listing.tree.get(id)?, listing, jobs.contains(&id)))
        });
        let frame = Frame { host, rows: kept.collect() };
        let (writer, fault) = (Arc::clone(&self.writer), self.fault.clone());
        let (dir, config) = (history::dir_in(&config.controller.state_dir), config.history);
        let write = move || {
            // A thread that is stuck on the file still has the writer.
            let writer = try_lock(&writer).context("its disk is too slow");
            fault.check(writer.and_then(|mut it| it.append(&dir, &config, frame)));
        };
        if !self.worker.try_submit(write) {
            self.fault.check(None::<()>.context("its disk is too slow"));
        }
    }

    /// The figures that are cheap, for every cgroup.
    fn measure(&mut self, listing: &Listing, ms: u64) -> IdMap<Row> {
        let (mut rows, mut counts, blank) = (IdMap::default(), IdMap::default(), Row::default());
        rows.reserve(listing.tree.len());
        counts.reserve(listing.tree.len());
        for id in listing.tree.unordered().map(|node| node.id) {
            let (usage, totals) =
                (listing.sampler.usage_of(id).unwrap_or_default(), listing.totals.of(id));
            let throttling = listing.throttles.get(&id).cloned().unwrap_or_default();
            let now = [
                usage.cpu_ns,
                totals.map_or(0, |it| it.runq.behind_batch_ns),
                totals.map_or(0, |it| it.io.values().map(|io| io.bytes).sum()),
                throttling.periods,
                throttling.throttled_periods,
            ];
            let before = self.counts.as_ref().and_then(|all| all.get(&id).copied());
            let mut row = blank.clone();
            for ((figure, now), before) in
                COUNTS.into_iter().zip(now).zip(before.unwrap_or_default())
            {
                row[figure] = now.saturating_sub(before);
            }
            row[Figure::CpuMillis] = match self.counts {
                Some(_) => row[Figure::CpuMillis] / ms / 1000,
                // The kernel's count is from long before.
                None => usage.cpu_millis,
            };
            row[Figure::MemoryBytes] = usage.memory_bytes.unwrap_or(0);
            row[Figure::RunqNs] = totals.map_or(0, |it| {
                it.runq.after_wakeup.present.total_ns()
                    + it.runq.after_preemption.present.total_ns()
            });
            counts.insert(id, now);
            rows.insert(id, row);
        }
        self.counts = Some(counts);
        rows
    }

    pub fn stop(&self) {
        self.worker.wait_idle(STOP_TIMEOUT);
    }
}

/// Those that are nearest to a threshold, with the nearest last.
pub fn services_to_keep(all: &[Vitals]) -> Vec<Vitals> {
    let mut services = Vec::from_iter(all);
    let order = |a: &&Vitals, b: &&Vitals| format::by_nearness_to_threshold(a, b);
    if let Some(first_kept) = all.len().checked_sub(SERVICES_KEPT) {
        services.select_nth_unstable_by(first_kept, order);
        services.drain(..first_kept);
    }
    services.sort_by(order);
    services.into_iter().cloned().collect()
}

/// With all their ancestors, so that each class's use can be worked out.
fn choose(listing: &Listing, rows: &IdMap<Row>, jobs: &IdSet) -> IdSet {
    let is_notable = |node: &Node| {
        matches!(listing.classes.of(node.id).origin, Origin::Label | Origin::Rule)
            || jobs.contains(&node.id)
            || node.title().is_some()
            || node.parent.is_none_or(|parent| parent == listing.tree.root())
    };
    let (mut notable, mut others) = (Vec::<Id>::new(), Vec::new());
    for node in listing.tree.iter().filter(|node| node.path.as_os_str().len() <= PATH_BYTES_MAX) {
        if is_notable(node) && notable.len() < NOTABLE_MAX {
            notable.push(node.id);
        } else if listing.sampler.has_processes(node.id) {
            others.push((node.id, &rows[&node.id]));
        }
    }
    for figure in BUSY {
        let ranked = others.iter().map(|&(id, row)| (Reverse(row[figure]), id));
        let mut busy = Vec::from_iter(ranked.filter(|&(Reverse(amount), _)| amount > 0));
        if busy.len() > BUSIEST {
            busy.select_nth_unstable(BUSIEST);
        }
        notable.extend(busy.into_iter().take(BUSIEST).map(|(_, id)| id));
    }
    let mut chosen = IdSet::default();
    for id in notable {
        if chosen.len() >= ROWS_MAX {
            break;
        }
        listing.tree.ancestry(id).all(|node| chosen.insert(node.id));
    }
    chosen
}

fn complete(mut row: Row, node: &Node, listing: &Listing, is_job: bool) -> Row {
    let assignment = listing.classes.of(node.id);
    row.cgroup = Arc::new(Identity {
        id: node.id,
        path: unicode(&node.path),
        name: node.title().cloned(),
        class: assignment.class,
        origin: assignment.origin,
        is_job,
        has_processes: listing.sampler.has_processes(node.id),
    });
    if let Some(totals) = listing.totals.of(node.id) {
        let waits = [&totals.runq.after_wakeup, &totals.runq.after_preemption];
        let runq: Histogram = waits.into_iter().map(|delays| &delays.present).sum();
        let io: Histogram = totals.io.values().map(|io| &io.whole.present).sum();
        [row[Figure::RunqP50Ns], row[Figure::RunqP99Ns]] = [0.5, 0.99].map(|it| runq.quantile(it));
        [row[Figure::IoP50Ns], row[Figure::IoP99Ns]] = [0.5, 0.99].map(|it| io.quantile(it));
        row[Figure::IoNs] = io.total_ns();
    }
    row
}
