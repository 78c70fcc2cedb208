//! Lets a job that is leaving use its grace period: it is thawed, and given CPU time if it gets none.

use std::collections::BTreeSet;

use giveway_api::{Action, Mode};
use serde::{Deserialize, Serialize};

use crate::model::snapshot::Job;
use crate::model::{Freeze, Id, IdMap, Plan, Snapshot};
use crate::text::cpus;

/// All such jobs together get at most one part in this of the host, and each at most one CPU.
const HOST_PARTS: u64 = 8;
const MILLIS_MAX: u64 = 1000;
/// The kernel takes no lower limit.
const MILLIS_MIN: u64 = 10;
const STARVED_PRESSURE: f32 = 0.5;

#[derive(Default, Serialize, Deserialize)]
pub struct Grace {
    boosted_at: IdMap<u64>,
}

impl Grace {
    /// It comes after all else in a round. `asked` are the jobs whose eviction has been requested.
    pub fn apply(
        &mut self,
        now: u64,
        grace_ms: u64,
        snapshot: &Snapshot,
        asked: &BTreeSet<Id>,
        plan: &mut Plan,
    ) {
        let is_leaving = |job: &&Job| {
            // One more write could fill a file system.
            (job.is_stopping || asked.contains(&job.id))
                && plan.jobs.freeze.get(&job.id) != Some(&Freeze::NoThaw)
        };
        let leaving = Vec::from_iter(snapshot.jobs.iter().filter(is_leaving));
        let all = snapshot.cpu.as_ref().map_or(0, |cpu| cpu.capacity / HOST_PARTS);
        let share = (all / leaving.len().max(1) as u64).clamp(MILLIS_MIN, MILLIS_MAX);
        let is_starved = |job: &Job| {
            let is_host_full =
                snapshot.cpu.as_ref().is_some_and(|cpu| cpu.online + share > cpu.capacity);
            job.usage.cpu_millis.is_some_and(|used| used < share)
                && job.usage.pressure.as_ref().map_or(is_host_full, |it| it.cpu > STARVED_PRESSURE)
        };
        let is_held_back = |job: &&Job| {
            plan.jobs.freeze.contains_key(&job.id)
                || plan.jobs.cpu_max.contains_key(&job.id)
                || job.is_stopping
                || !job.is_managed && is_starved(job)
        };
        plan.jobs.held_back = snapshot.jobs.iter().filter(is_held_back).map(|job| job.id).collect();

        let before = std::mem::take(&mut self.boosted_at);
        for job in leaving {
            if plan.jobs.freeze.remove(&job.id).is_some() {
                plan.reasons
                    .restraints
                    .retain(|it| it.action != Action::Freeze || it.cgroup != *job.path);
            }
            // `cpu.idle` is on the whole pool, and cannot be lifted for one job.
            let begins = snapshot.mode == Some(Mode::SchedExt) && is_starved(job);
            let Some(since) = before.get(&job.id).copied().or(begins.then_some(now)) else {
                continue;
            };
            self.boosted_at.insert(job.id, since);
            if now > since + grace_ms {
                continue;
            }
            let detail = format!("given {} beside the services, so that it can leave", cpus(share));
            if since == now {
                plan.reasons.add_decision(Action::Ease, Some(&job.path), &detail, None);
            }
            plan.reasons
                .restraints
                .retain(|it| it.action != Action::Throttle || it.cgroup != *job.path);
            plan.reasons.add_restraint(Action::Ease, &job.path, detail);
            plan.jobs.cpu_max.insert(job.id, share);
            plan.jobs.boost.insert(job.id);
        }
    }
}

#[cfg(test)]
mod tests {
    use giveway_api::Pressure;

    use super::*;
    use crate::model::snapshot::{Cpu, Usage};
    use crate::wire;

    /// 8 busy CPUs, with jobs that wait for one all the time.
    fn starving(count: u64, is_stopping: bool) -> Snapshot {
        let pressure = Some(wire!(Pressure { cpu: 1.0 }));
        let usage = Usage { cpu_millis: Some(5), pressure, ..Usage::default() };
        Snapshot {
            mode: Some(Mode::SchedExt),
            cpu: Some(Cpu { capacity: 8000, online: 8000 }),
            jobs: (0..count)
                .map(|id| Job { id, is_stopping, usage: usage.clone(), ..Job::default() })
                .collect(),
            ..Snapshot::default()
        }
    }

    fn plan(grace: &mut Grace, now: u64, snapshot: &Snapshot, freeze: Freeze) -> Plan {
        let mut plan = Plan::default();
        plan.jobs.freeze.insert(0, freeze);
        grace.apply(now, 30_000, snapshot, &BTreeSet::new(), &mut plan);
        plan
    }

    #[test]
    fn leaving_jobs_share_an_eighth_of_the_host_for_one_grace_period() {
        let (mut grace, snapshot) = (Grace::default(), starving(4, true));
        for now in [0, 30_000] {
            let jobs = plan(&mut grace, now, &snapshot, Freeze::Suspend).jobs;
            assert_eq!((jobs.freeze.len(), jobs.boost.len()), (0, 4));
            assert_eq!(Vec::from_iter(jobs.cpu_max.into_values()), [250; 4]);
        }
        let jobs = plan(&mut grace, 31_000, &snapshot, Freeze::Suspend).jobs;
        assert!(jobs.boost.is_empty() && jobs.cpu_max.is_empty() && jobs.freeze.is_empty());
    }

    #[test]
    fn a_job_that_stays_or_could_fill_a_file_system_gets_nothing() {
        for (is_stopping, freeze) in [(false, Freeze::Suspend), (true, Freeze::NoThaw)] {
            let jobs = plan(&mut Grace::default(), 0, &starving(1, is_stopping), freeze).jobs;
            assert_eq!((jobs.freeze.len(), jobs.boost.len(), jobs.held_back.len()), (1, 0, 1));
        }
    }

    #[test]
    fn a_job_that_has_enough_cpu_is_not_limited() {
        let mut snapshot = starving(1, true);
        snapshot.jobs[0].usage.cpu_millis = Some(3000);
        let jobs = plan(&mut Grace::default(), 0, &snapshot, Freeze::Pause).jobs;
        assert!(jobs.cpu_max.is_empty() && jobs.freeze.is_empty());
    }
}
