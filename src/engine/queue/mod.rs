//! Which submitted jobs start now, and why the others wait.
//!
//! A job starts if a CPU is free, if its memory fits beside the others' for as long as it will run, and
//! if it will finish before its time window closes. Its profile says what it needs.

#[cfg(test)]
mod tests;

use std::cmp::Reverse;
use std::collections::BTreeMap;

use giveway_api::JobUsage;
use giveway_common::lending::SLOT_MINUTES;

use super::settings::OpenWindow;
use crate::text::{bytes, span};

/// The highest priority that a user other than root can give. Up to this, users take turns.
pub const USER_PRIORITY_MAX: i32 = 100;
const SLOT_MS: u64 = SLOT_MINUTES as u64 * 60_000;
/// A job with no profile is taken to need one CPU and one part in this of the memory, until it has run
/// for `SETTLING_MS`.
const UNKNOWN_MEMORY_PARTS: u64 = 64;
const SETTLING_MS: u64 = 5_000;
/// The same holds for a job that has run for this many times as long as its profile says.
const OUTRUN_FACTOR: u64 = 2;
/// Room is kept for a job that has waited this long for memory.
const OVERTAKING_MS: u64 = 3_600_000;
/// After this long, every hour of the day has been tried, and a job starts if it fits now.
const PATIENCE_MS: u64 = 24 * 3_600_000;

/// What the host has for batch.
#[derive(Clone, Debug, Default)]
pub struct Room {
    /// Why it takes no batch work at all.
    pub refusal: Option<String>,
    pub total_memory_bytes: u64,
    /// Now, and then for each quarter of an hour of the next day.
    pub cpu_millis: Vec<u64>,
    /// The same, less what batch holds that was not submitted.
    pub memory_bytes: Vec<u64>,
    pub window: Option<OpenWindow>,
    /// What all dumps together can write in one grace period.
    pub checkpoint_bytes: u64,
}

/// A job that waits or runs.
#[derive(Clone, Debug, Default)]
pub struct Entry {
    pub id: u64,
    pub user: u32,
    pub priority: i32,
    /// Of a whole run, from its profile or from attempts that were cut short.
    pub expected: Option<JobUsage>,
    /// What it has done of that.
    pub done: JobUsage,
    pub wants_checkpoint: bool,
    /// Since it was queued, or since its attempt began.
    pub age_ms: u64,
    /// Of a job that runs.
    pub cpu_millis: u64,
    pub held_bytes: u64,
}

/// What a job takes of the room.
#[derive(Clone, Copy)]
struct Claim {
    cpu_millis: u64,
    memory_bytes: u64,
    /// `None` if that is not known.
    left_ms: Option<u64>,
    /// What must be dumped of it when the time window closes.
    dumped_bytes: u64,
}

fn at(forecast: &[u64], slot: usize) -> u64 {
    forecast.get(slot).or(forecast.last()).copied().unwrap_or(0)
}

impl Room {
    fn claim(&self, job: &Entry, is_running: bool) -> Claim {
        let (cpu_millis, memory_bytes, left_ms) = self.needs(job, is_running);
        let is_cut =
            |window: OpenWindow| window.evicts && left_ms.is_none_or(|it| it > window.left_ms);
        let is_dumped = job.wants_checkpoint
            && memory_bytes <= self.checkpoint_bytes
            && self.window.is_some_and(is_cut);
        Claim {
            cpu_millis,
            memory_bytes,
            left_ms,
            dumped_bytes: memory_bytes * u64::from(is_dumped),
        }
    }

    /// CPU, memory and time.
    fn needs(&self, job: &Entry, is_running: bool) -> (u64, u64, Option<u64>) {
        // A profile is no reason to keep room for ever, or to wait for ever.
        let is_wrong = |it: &JobUsage| match is_running {
            true => it.run_ms > 0 && job.done.run_ms > OUTRUN_FACTOR * it.run_ms,
            false => {
                job.age_ms >= PATIENCE_MS
                    && self.memory_bytes.iter().all(|&spare| spare < it.peak_memory_bytes)
            }
        };
        let expected = job.expected.filter(|it| !is_wrong(it)).unwrap_or_default();
        if expected.run_ms == 0 {
            let is_settled = is_running && job.age_ms >= SETTLING_MS;
            let (cpu, memory) = if is_settled {
                (0, 0)
            } else {
                (1000, self.total_memory_bytes / UNKNOWN_MEMORY_PARTS)
            };
            let memory = memory.max(expected.peak_memory_bytes);
            return (cpu.max(job.cpu_millis), memory.max(job.held_bytes), None);
        }
        let cpu_millis = expected.cpu_ms * 1000 / expected.run_ms;
        let work_ms = expected.cpu_ms.saturating_sub(job.done.cpu_ms);
        let left_ms = expected.run_ms.saturating_sub(job.done.run_ms).max(self.time_for(work_ms));
        // One that has outrun its profile may go on for any time.
        let left_ms = Some(left_ms).filter(|&left| left > 0);
        (cpu_millis.max(job.cpu_millis), expected.peak_memory_bytes.max(job.held_bytes), left_ms)
    }

    /// How long this much CPU time takes, with all that will be idle. At most a day.
    fn time_for(&self, mut work_ms: u64) -> u64 {
        let mut time_ms = 0;
        for &millis in self.cpu_millis.iter().skip(1) {
            match work_ms.checked_sub(millis * SLOT_MS / 1000).filter(|&left| left > 0) {
                Some(left) => (work_ms, time_ms) = (left, time_ms + SLOT_MS),
                None => return time_ms + work_ms * 1000 / millis.max(1),
            }
        }
        time_ms
    }

    /// Whether a dump of a running job has time, if it is the only one.
    pub fn can_checkpoint(&self, job: &Entry) -> bool {
        job.wants_checkpoint && job.held_bytes <= self.checkpoint_bytes
    }

    /// Whether a running job will be evicted before its end, even if all the others leave.
    pub fn cannot_finish(&self, job: &Entry) -> bool {
        let claim = self.claim(job, true);
        let Some(left_ms) = claim.left_ms.filter(|_| !self.can_checkpoint(job)) else {
            return false;
        };
        self.window.is_some_and(|window| window.evicts && window.left_ms < left_ms)
            || (1..=slots_in(left_ms)).any(|slot| at(&self.memory_bytes, slot) < job.held_bytes)
    }

    /// Each waiting job's id, with the reason if it must go on waiting. They are in the order of their turns.
    pub fn schedule(&self, waiting: &[Entry], running: &[Entry]) -> Vec<(u64, Option<String>)> {
        let (mut claims, mut each) = (Claims::none(self), Vec::new());
        let mut by_user: BTreeMap<u32, (u64, Vec<&Entry>)> = BTreeMap::new();
        for job in running {
            let claim = self.claim(job, true);
            by_user.entry(job.user).or_default().0 += claims.add(&claim);
            each.push(claim);
        }
        waiting.iter().for_each(|job| by_user.entry(job.user).or_default().1.push(job));
        by_user
            .values_mut()
            .for_each(|(_, jobs)| jobs.sort_by_key(|job| (job.priority, Reverse(job.id))));

        let (mut verdicts, mut reservation) = (Vec::new(), None::<Reservation>);
        let (spare_millis, users) = (at(&self.cpu_millis, 0), by_user.len().max(1) as u64);
        loop {
            let turn = |(used, jobs): &(u64, Vec<&Entry>)| {
                jobs.last()
                    .map(|job| (job.priority.max(USER_PRIORITY_MAX), Reverse((*used, job.id))))
            };
            let next = by_user.values_mut().max_by_key(|user| turn(user));
            let Some((used, job)) = next.and_then(|(used, jobs)| Some((used, jobs.pop()?))) else {
                return verdicts;
            };
            let claim = self.claim(job, false);
            let obstacle = self.refusal.clone().or_else(|| self.obstacle(job, &claim, &claims));
            if obstacle.is_some() && job.age_ms >= OVERTAKING_MS {
                reservation = reservation.or_else(|| self.reserve(job, claim, &each));
            }
            // CPU time can be shared, so any that is left will do, and each user can have an equal part.
            let lacks_cpu = claims.cpu_millis >= spare_millis && *used >= spare_millis / users;
            let mut reason = obstacle.or_else(|| lacks_cpu.then(|| "no CPU is spare".into()));
            if reason.is_none() && reservation.as_mut().is_some_and(|it| !it.admit(self, &claim)) {
                reason = Some("room is being kept for a job that has waited for longer".into());
            }
            if reason.is_none() {
                *used += claims.add(&claim);
                each.push(claim);
            }
            verdicts.push((job.id, reason));
        }
    }

    /// `None` unless the job waits only for others whose end is in sight.
    fn reserve<'a>(
        &self,
        job: &'a Entry,
        claim: Claim,
        others: &[Claim],
    ) -> Option<Reservation<'a>> {
        let mut beside = Claims::none(self);
        self.obstacle(job, &claim, &beside).is_none().then_some(())?;
        let mut others = others.to_vec();
        others.sort_by_key(|other| Reverse(other.left_ms.unwrap_or(u64::MAX)));
        let awaited =
            others.iter().find(|other| !self.fit_beside(job, &claim, &mut beside, other))?;
        Some(Reservation { job, claim, starts_in_ms: awaited.left_ms?, beside })
    }

    /// Adds another claim to those beside a job, unless that leaves the job no room.
    fn fit_beside(&self, job: &Entry, claim: &Claim, beside: &mut Claims, other: &Claim) -> bool {
        let mut more = beside.clone();
        more.add(other);
        self.obstacle(job, claim, &more).is_none().then(|| *beside = more).is_some()
    }

    /// Of time and of memory.
    fn obstacle(&self, job: &Entry, claim: &Claim, claims: &Claims) -> Option<String> {
        // A checkpoint keeps its work, whenever it has to leave.
        let keeps_work = job.wants_checkpoint
            && claim.memory_bytes + claims.dumped_bytes <= self.checkpoint_bytes;
        let left_ms = claim.left_ms.filter(|_| !keeps_work && job.age_ms < PATIENCE_MS);
        if let Some((left_ms, window)) = left_ms.zip(self.window)
            && (window.left_ms + 1..window.longest_ms).contains(&left_ms)
        {
            return Some(format!(
                "it takes about {}, and the time window closes sooner",
                span(left_ms)
            ));
        }
        let is_short = |&slot: &usize| {
            claim.memory_bytes + at(&claims.memory_bytes, slot) > at(&self.memory_bytes, slot)
        };
        let needs = || format!("it needs about {}", bytes(claim.memory_bytes));
        (0..=left_ms.map_or(0, slots_in)).find(is_short).map(|slot| match slot {
            0 => format!("{}, and less memory is spare", needs()),
            _ => format!("{}, and the services will want that back before it ends", needs()),
        })
    }
}

/// The slots after the present moment that a time reaches into, up to a day's.
fn slots_in(time_ms: u64) -> usize {
    time_ms.min(PATIENCE_MS).div_ceil(SLOT_MS) as usize
}

/// The room that is kept for one job. Others may backfill it, if that does not delay the job.
struct Reservation<'a> {
    job: &'a Entry,
    claim: Claim,
    starts_in_ms: u64,
    /// Of the jobs that will still run then.
    beside: Claims,
}

impl Reservation<'_> {
    fn admit(&mut self, room: &Room, other: &Claim) -> bool {
        other.left_ms.is_some_and(|left_ms| left_ms <= self.starts_in_ms)
            || room.fit_beside(self.job, &self.claim, &mut self.beside, other)
    }
}

/// What the jobs that run take together.
#[derive(Clone, Default)]
struct Claims {
    cpu_millis: u64,
    /// By slot.
    memory_bytes: Vec<u64>,
    dumped_bytes: u64,
}

impl Claims {
    fn none(room: &Room) -> Claims {
        Claims { memory_bytes: vec![0; room.memory_bytes.len().max(1)], ..Claims::default() }
    }

    /// Returns what it counts for in its user's turn. A job that sleeps counts for a little.
    fn add(&mut self, claim: &Claim) -> u64 {
        let slots = claim.left_ms.map_or(usize::MAX, |left_ms| 1 + slots_in(left_ms));
        self.memory_bytes.iter_mut().take(slots).for_each(|bytes| *bytes += claim.memory_bytes);
        self.cpu_millis += claim.cpu_millis;
        self.dumped_bytes += claim.dumped_bytes;
        claim.cpu_millis + 1
    }
}
