//! Finds the services that are slowed by batch on the other threads of their cores, and keeps it off those.
//!
//! A trial compares a service's cycles per instruction (CPI) in pairs of seconds. In one second of each
//! pair the service has its cores to itself, and a coin decides in which. Drift and bursts in the
//! service's own work therefore favour neither.

use giveway_api::{Action, Evidence, Signal};
use serde::{Deserialize, Serialize};

use super::config::SchedulerConfig;
use super::policy::cpi_of;
use crate::engine::{Context, Harm, Policy, Proposal, SUSPECT_MILLIS};
use crate::model::snapshot::Service;
use crate::model::{IdMap, toss};
use crate::wire;

/// Sharing must raise the CPI by this factor in a pair: to start protection, and to keep it.
const SLOWDOWN_TO_START: f64 = 1.2;
const SLOWDOWN_TO_KEEP: f64 = 1.1;
/// If sharing makes no difference, a trial gets this many such pairs in under one case in a thousand.
const SLOW_PAIRS_TO_PROTECT: usize = 14;
const OTHER_PAIRS_TO_SHARE: usize = 2;
const REST_MS: u64 = 10 * 60 * 1000;
const RESERVED: &str = "batch is kept off its cores' other threads";

#[derive(Default, Serialize, Deserialize)]
pub struct SmtPolicy {
    services: IdMap<ServiceState>,
}

#[derive(Default, Serialize, Deserialize)]
struct ServiceState {
    is_protected: bool,
    next_trial_at: u64,
    trial: Option<Trial>,
    seen_at: u64,
}

#[derive(Default, Serialize, Deserialize)]
struct Trial {
    /// Whether the service has its cores to itself in the present second.
    is_exclusive: bool,
    /// The CPI of the pair's first second, once that is over.
    first: Option<f64>,
    /// For each pair, the CPI on shared cores and on cores of its own.
    pairs: Vec<(f64, f64)>,
}

impl Trial {
    fn end_second(&mut self, cpi: f64, seed: u64) {
        match self.first.take() {
            None => (self.first, self.is_exclusive) = (Some(cpi), !self.is_exclusive),
            Some(first) => {
                self.pairs.push(if self.is_exclusive { (first, cpi) } else { (cpi, first) });
                self.is_exclusive = toss(seed);
            }
        }
    }

    /// Whether the service suffers, once that is known.
    fn verdict(&self, slowdown: f64) -> Option<bool> {
        let slow = self.pairs.iter().filter(|(shared, own)| *shared > own * slowdown).count();
        let suffers = slow >= SLOW_PAIRS_TO_PROTECT;
        (suffers || self.pairs.len() - slow >= OTHER_PAIRS_TO_SHARE).then_some(suffers)
    }

    fn evidence(&self, service: &Service, slowdown: f64) -> Evidence {
        let (shared, own) = self.pairs.iter().fold((0.0, 0.0), |(a, b), it| (a + it.0, b + it.1));
        wire!(Evidence {
            signal: Signal::Cpi,
            service: Some(service.path.to_string()),
            measured: shared / self.pairs.len() as f64,
            threshold: Some(slowdown * own / self.pairs.len() as f64),
        })
    }
}

impl ServiceState {
    /// `cpi` is `None` if this second says nothing of the sibling, which ends a trial with no verdict.
    fn advance(&mut self, service: &Service, cpi: Option<f64>, now: u64, proposal: &mut Proposal) {
        let Some(cpi) = cpi else {
            if self.trial.take().is_some() {
                self.next_trial_at = now + REST_MS / 10;
            }
            return;
        };
        let seed = now ^ service.id.rotate_left(32);
        let Some(trial) = &mut self.trial else {
            if now >= self.next_trial_at {
                self.trial = Some(Trial { is_exclusive: toss(seed), ..Trial::default() });
            }
            return;
        };
        trial.end_second(cpi, seed);
        let slowdown = if self.is_protected { SLOWDOWN_TO_KEEP } else { SLOWDOWN_TO_START };
        let Some(suffers) = trial.verdict(slowdown) else { return };
        if suffers != self.is_protected {
            let (action, detail) = match suffers {
                true => (Action::ReserveCores, RESERVED),
                false => (Action::ShareCores, "batch may use its cores' other threads again"),
            };
            let evidence = trial.evidence(service, slowdown);
            proposal.reasons.add_decision(action, Some(&service.path), detail, Some(&evidence));
        }
        (self.is_protected, self.trial, self.next_trial_at) = (suffers, None, now + REST_MS);
    }
}

impl Policy for SmtPolicy {
    fn plan(&mut self, context: &Context, harms: &[Harm]) -> Proposal {
        let (Context { now, snapshot, config, .. }, mut proposal) = (*context, Proposal::default());
        if !snapshot.has_smt {
            self.services.clear();
            return proposal;
        }
        let SchedulerConfig { smt_auto, smt_exclusive, .. } = *config.section();
        let is_batch_busy =
            snapshot.jobs.iter().any(|job| job.usage.cpu_millis >= Some(SUSPECT_MILLIS));
        for service in &snapshot.services {
            if config.service(&*service.path).is_some_and(|own| own.smt_exclusive) {
                proposal.limits.exclusive_cores.insert(service.id);
                continue;
            }
            if smt_exclusive || !smt_auto {
                continue;
            }
            let state = self.services.entry(service.id).or_default();
            state.seen_at = now;
            if !snapshot.is_brief() {
                let cpi = cpi_of(service, snapshot.seconds()).filter(|_| is_batch_busy);
                state.advance(service, cpi, now, &mut proposal);
            }
            if state.trial.as_ref().map_or(state.is_protected, |trial| trial.is_exclusive) {
                proposal.limits.exclusive_cores.insert(service.id);
            }
            if state.is_protected {
                proposal.reasons.add_restraint(Action::ReserveCores, &service.path, RESERVED);
            }
        }
        self.services.retain(|_, state| state.seen_at == now);
        // A trial's shared seconds look like harm, and it may well end that without a throttle.
        let is_on_trial = |harm: &&Harm| {
            harm.evidence.signal == Signal::Cpi
                && self.services.get(&harm.service).is_some_and(|state| state.trial.is_some())
        };
        proposal.handled.extend(harms.iter().filter(is_on_trial).map(|harm| harm.evidence.clone()));
        proposal
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::engine::fixture::Fixture;
    use crate::model::Snapshot;
    use crate::model::snapshot::Counters;

    const HOUR: u32 = 3600;

    fn fixture(config: &str) -> Fixture {
        Fixture::new(SmtPolicy::default()).with_section::<SchedulerConfig>(config)
    }

    fn counted(cpi: f64) -> impl Fn(&mut Snapshot) {
        move |host| {
            let (cycles, instructions) = ((cpi * 1e9) as u64, 1_000_000_000);
            host.services[0].usage.counters =
                Some(Counters { cycles, instructions, ..Counters::default() });
            (host.has_smt, host.jobs[0].usage.cpu_millis) = (true, Some(2000));
        }
    }

    #[derive(Debug, Default, PartialEq)]
    struct Run {
        cpis: Vec<f64>,
        decisions: Vec<(u32, Action)>,
        exclusive_seconds: u32,
    }

    /// `cpi` is given the second, and whether the service has its cores to itself.
    fn run(config: &str, seconds: u32, mut cpi: impl FnMut(u32, bool) -> f64) -> Run {
        let (mut host, mut run, mut is_exclusive) = (fixture(config), Run::default(), false);
        for second in 0..seconds {
            run.cpis.push(cpi(second, is_exclusive));
            let plan = host.plan(1, |snapshot| {
                counted(run.cpis[second as usize])(snapshot);
                // It seeds the coin. The fake kernel's ids are inodes, which differ from run to run.
                snapshot.services[0].id = 1;
            });
            is_exclusive = !plan.limits.exclusive_cores.is_empty();
            run.exclusive_seconds += u32::from(is_exclusive);
            run.decisions.extend(plan.reasons.decisions.iter().map(|step| (second, step.action)));
        }
        run
    }

    #[test]
    fn protection_starts_and_ends_with_the_suffering_and_the_counters_replay_to_the_same() {
        let mut noise = fastrand::Rng::with_seed(1);
        let live = run("", 2 * HOUR, |second, is_exclusive| {
            (1.0 + noise.f64() / 10.0) * if is_exclusive || second > HOUR { 1.0 } else { 1.4 }
        });
        let [(start, Action::ReserveCores), (end, Action::ShareCores)] = live.decisions[..] else {
            panic!("{:?}", live.decisions)
        };
        assert!(start < 30 && (HOUR..HOUR + 640).contains(&end), "{start} {end}");
        assert_eq!(run("", 2 * HOUR, |second, _| live.cpis[second as usize]), live);
    }

    #[test]
    fn bursts_drift_and_a_small_slowdown_start_nothing_and_cost_batch_little() {
        let mut noise = fastrand::Rng::with_seed(2);
        let days = [
            run("", 24 * HOUR, |_, _| if noise.bool() { 3.0 } else { 1.0 }),
            run("", 24 * HOUR, |second, _| 1.3f64.powi((second % 40) as i32)),
            run("", 24 * HOUR, |second, _| f64::from(1 + second % 2)),
            run("", 24 * HOUR, |_, is_exclusive| if is_exclusive { 1.0 } else { 1.15 }),
        ];
        for day in days {
            assert_eq!(day.decisions, []);
            assert!(day.exclusive_seconds < 24 * HOUR / 100, "{}", day.exclusive_seconds);
        }
    }

    #[test]
    fn there_is_no_trial_if_the_config_forbids_it_or_protects_every_service() {
        for config in ["smt_auto = false", "smt_exclusive = true"] {
            assert_eq!(run(config, 60, |_, _| 1.0).exclusive_seconds, 0);
        }
    }
}
