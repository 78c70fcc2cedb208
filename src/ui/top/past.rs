//! `top` on the history: each frame as a reading, and the keys that move between frames.

use std::ops::RangeInclusive;

use anyhow::Result;
use giveway_api::{Cgroup, Reclaimable, Status, Throttling, Usage};
use ratatui::crossterm::event::KeyCode;

use super::rows::Reading;
use crate::agent::store::history::{Figure, Frame, History, Row};
use crate::ui::past::{Past, decisions_before};
use crate::wire;

pub struct Cursor {
    history: History,
    range: RangeInclusive<i64>,
    at_unix_ms: i64,
}

impl Cursor {
    /// A range opens at its start, if that is given.
    pub fn open(past: &Past) -> Result<(Cursor, Reading)> {
        let (history, range) = (past.open()?, past.range()?);
        let frame = match past.since {
            Some(since) => {
                history.frames(range.clone()).next().ok_or_else(|| history.gap(since))?
            }
            None => past.last_frame(&history)?,
        };
        let mut cursor = Cursor { history, range, at_unix_ms: 0 };
        let reading = cursor.go_to(frame);
        Ok((cursor, reading))
    }

    /// `None` if the key is another's, or there is nothing further that way. Gaps are stepped over.
    pub fn press(&mut self, key: KeyCode) -> Option<Reading> {
        let step_ms: i64 = match key {
            KeyCode::Left => -1,
            KeyCode::Right => 1,
            KeyCode::Char('[') => -295_000,
            KeyCode::Char(']') => 295_000,
            KeyCode::Char('<') => -3_595_000,
            KeyCode::Char('>') => 3_595_000,
            _ => return None,
        };
        let (since, until) = self.range.clone().into_inner();
        let target = self.at_unix_ms.saturating_add(step_ms).clamp(since, until);
        let after = || self.history.frames(target..=until).next();
        let before = || {
            self.history.before(target.saturating_add(1)).filter(|it| it.host.at_unix_ms >= since)
        };
        let frame = if step_ms > 0 { after().or_else(before) } else { before().or_else(after) }?;
        Some(self.go_to(frame))
    }

    fn go_to(&mut self, frame: Frame) -> Reading {
        self.at_unix_ms = frame.host.at_unix_ms;
        let (decisions, explanation) =
            (decisions_before(&self.history, &frame), frame.host.explanation);
        let [cpu_millis, memory_bytes] = [explanation.cpu, explanation.memory]
            .map(|budget| budget.map_or(0, |it| it.reclaimable));
        let mut status = wire!(Status {
            reclaimable: wire!(Reclaimable { cpu_millis: cpu_millis, memory_bytes: memory_bytes }),
            controller: explanation.controller,
            cgroups: frame.rows.iter().map(cgroup_of).collect(),
        });
        status.scheduler.mode = frame.host.mode;
        status.cgroups.sort_by(|a, b| a.path.cmp(&b.path));
        Reading { status, decisions, at_unix_ms: Some(self.at_unix_ms) }
    }
}

/// Its counts are those of the frame alone.
fn cgroup_of(row: &Row) -> Cgroup {
    let memory_bytes = Some(row[Figure::MemoryBytes]).filter(|&bytes| bytes > 0);
    let mut cgroup = wire!(Cgroup {
        id: row.cgroup.id,
        path: row.cgroup.path.clone(),
        name: row.cgroup.name.clone(),
        class: row.cgroup.class,
        origin: row.cgroup.origin,
        usage: Some(wire!(Usage {
            cpu_millis: row[Figure::CpuMillis],
            memory_bytes: memory_bytes
        })),
        throttling: Some(wire!(Throttling {
            periods: row[Figure::Periods],
            throttled_periods: row[Figure::ThrottledPeriods]
        })),
    });
    let (runq, io) = (&mut cgroup.runq, &mut cgroup.io.all);
    (runq.all.total_ns, runq.behind_batch_ns) = (row[Figure::RunqNs], row[Figure::BehindBatchNs]);
    (runq.all.p50_ns, runq.all.p99_ns) = (row[Figure::RunqP50Ns], row[Figure::RunqP99Ns]);
    (io.p50_ns, io.p99_ns) = (row[Figure::IoP50Ns], row[Figure::IoP99Ns]);
    cgroup
}
