use giveway_api::{Removal, wire};
use proptest::prelude::*;

use super::*;
use crate::config::Config;
use crate::scheduler::Amount;
use crate::yarn::controller::simulated::SETTINGS;

const GIB: u64 = 1024;

/// A NodeManager that acts as YARN's does. Each container has 1 vcore.
struct Fixture {
    entry: NodeManagerEntry,
    config: Config,
    settings: SchedulerSettings,
    now: Instant,
    may_evict: bool,
    /// YARN only marks what it should end.
    is_lazy: bool,
    /// The timeout of each write.
    timeouts: Vec<OvercommitTimeout>,
    total: YarnAmount,
    /// The number and the memory of each, oldest first. Numbers from 100 on are masters.
    containers: Vec<(u64, u64)>,
}

fn id(number: u64) -> ContainerId {
    ContainerId::parse(&format!("container_1_0001_01_{number:06}")).unwrap()
}

fn lending(cpu_millis: u64, mib: u64) -> DesiredState {
    DesiredState::of(Ok(Amount { cpu_millis, memory_bytes: mib << 20 }))
}

fn blocked(reason: Reason) -> DesiredState {
    DesiredState::of(Err(Blocker::new(reason, "")))
}

fn asking(number: u64) -> DesiredState {
    let removal = wire!(Removal { cgroup: format!("/hadoop-yarn/{}", id(number)) });
    DesiredState { removals: vec![removal], ..blocked(Reason::NotAdmitting) }
}

impl Fixture {
    fn new(containers: &[(u64, u64)]) -> Fixture {
        let (entry, config) = Default::default();
        let total = YarnAmount { mib: 16 * GIB, vcores: 8 };
        Fixture {
            entry,
            config,
            settings: SETTINGS,
            now: Instant::now(),
            may_evict: true,
            is_lazy: false,
            timeouts: Vec::new(),
            total,
            containers: containers.to_vec(),
        }
    }

    fn used(&self) -> YarnAmount {
        YarnAmount {
            mib: self.containers.iter().map(|c| c.1).sum(),
            vcores: self.containers.len() as u64,
        }
    }

    fn left(&self) -> Vec<u64> {
        self.containers.iter().map(|c| c.0).collect()
    }

    /// Returns the size after so many seconds.
    fn run(&mut self, desired: DesiredState, seconds: u64) -> (u64, u64) {
        self.entry.desired = Some(desired);
        for _ in 0..seconds {
            self.now += Duration::from_secs(1);
            let manager = NodeManager {
                total: Some(self.total),
                used: self.used(),
                containers: self.containers.len(),
                ..self.entry.manager.clone()
            };
            let masters = self.left().into_iter().filter(|&number| number >= 100).map(id).collect();
            self.entry.update(manager, Some(masters), self.now);
            self.entry.observe(&Units::of(&self.settings, &self.config.yarn), self.now);
            let ctx = Context {
                config: &self.config,
                now: self.now,
                may_evict: self.may_evict,
                is_lease_in_doubt: false,
            };
            if let Some((_, resize)) = self.entry.next_resize(&self.settings, &ctx) {
                self.entry.writing = Some(resize.size);
                let outcome = self.carry_out(resize);
                self.entry.finish(outcome, self.now);
            }
        }
        (self.total.mib, self.total.vcores)
    }

    fn carry_out(&mut self, Resize { size, overcommit, preemption }: Resize) -> ResizeOutcome {
        let outcome = if preemption.is_some() {
            ResizeOutcome::Preempted
        } else {
            ResizeOutcome::Resized(overcommit)
        };
        if let Some(Preemption { size: shrunk, victim, .. }) = preemption {
            if let Some(gone) =
                victim.filter(|victim| !self.left().into_iter().any(|number| id(number) == *victim))
            {
                return ResizeOutcome::Ended(gone);
            }
            // YARN ignores an update that changes nothing, and its timeout with it.
            assert!(shrunk != self.total && shrunk != size && shrunk.covers(self.settings.minimum));
            self.timeouts.push(OvercommitTimeout::Immediate);
            while !self.is_lazy && !shrunk.covers(self.used()) {
                let task = self.containers.iter().rposition(|c| c.0 < 100);
                self.containers.remove(task.unwrap_or(self.containers.len() - 1));
            }
        }
        assert!(size.covers(self.settings.minimum));
        self.total = size;
        self.timeouts.push(overcommit);
        outcome
    }
}

#[test]
fn a_size_falls_at_once_and_grows_at_its_interval() {
    let mut fixture = Fixture::new(&[]);
    assert_eq!(fixture.run(lending(4500, 6 * GIB + 500), 1), (6 * GIB, 4));
    assert_eq!(fixture.run(lending(6000, 9 * GIB), 29), (6 * GIB, 4));
    assert_eq!(fixture.run(lending(6000, 9 * GIB), 1), (9 * GIB, 6));
    assert_eq!(fixture.run(lending(900, 9 * GIB), 1), (GIB, 1));
}

#[test]
fn where_only_memory_counts_it_stands_for_the_cpu_too() {
    let mut fixture = Fixture::new(&[]);
    fixture.settings.counts_vcores = false;
    assert_eq!(fixture.run(lending(2600, 64 * GIB), 1), (5 * GIB, 2));
}

#[test]
fn closing_a_node_ends_nothing_until_its_excess_has_lasted() {
    let mut fixture = Fixture::new(&[(100, 2 * GIB), (2, GIB), (3, GIB), (4, GIB)]);
    assert_eq!((fixture.run(blocked(Reason::Stale), 600), fixture.left().len()), ((GIB, 1), 4));
    fixture.run(lending(2000, 16 * GIB), 60);
    assert_eq!(fixture.left().len(), 4);
    fixture.run(lending(2000, 16 * GIB), 60);
    assert_eq!(fixture.left(), [100, 2]);
}

#[test]
fn a_request_takes_its_container_and_those_that_are_newer_and_never_a_master() {
    let mut fixture = Fixture::new(&[(1, GIB), (2, GIB), (100, GIB), (3, GIB)]);
    for spared in [100, 77] {
        fixture.run(asking(spared), 20);
    }
    fixture.may_evict = false;
    fixture.run(asking(2), 20);
    assert_eq!(fixture.left().len(), 4);
    fixture.may_evict = true;
    fixture.run(asking(2), 20);
    assert_eq!(fixture.left(), [1, 100]);
}

#[test]
fn custom_resources_a_decommission_and_a_dry_run_are_left_alone() {
    let mut trials = [(); 3].map(|()| Fixture::new(&[]));
    trials[0].entry.manager.custom_resources = vec!["yarn.io/gpu".into()];
    trials[1].entry.manager.state = NodeManagerState::Decommissioning;
    for (fixture, reason) in trials.iter_mut().zip([Reason::Stale, Reason::Stale, Reason::DryRun]) {
        assert_eq!(fixture.run(blocked(reason), 5), (16 * GIB, 8));
    }
    trials[2].run(lending(4000, 4 * GIB), 1);
    assert_eq!(trials[2].run(blocked(Reason::DryRun), 1), (GIB, 1));
}

#[test]
fn a_deadline_is_left_standing_only_if_it_is_known_to_be_far_off() {
    let mut fixture = Fixture::new(&[(1, 4 * GIB)]);
    fixture.config.yarn.reclaim_after = giveway_common::amount::Time::of_seconds(3600);
    for gib in [3, 2] {
        fixture.run(lending(8000, gib * GIB), 2);
    }
    fixture.total.mib = 9 * GIB;
    fixture.run(asking(1), 5);
    let [stays, keeps] = [OvercommitTimeout::Distant, OvercommitTimeout::Unchanged];
    assert_eq!(fixture.timeouts, [stays, keeps, stays, OvercommitTimeout::Immediate, stays]);
}

#[test]
fn preemptions_that_end_nothing_slow_down_and_are_noticed() {
    let mut fixture = Fixture::new(&[(1, GIB), (2, GIB)]);
    fixture.is_lazy = true;
    fixture.run(asking(2), 600);
    let tries =
        fixture.timeouts.iter().filter(|&&timeout| timeout == OvercommitTimeout::Immediate).count();
    assert!(tries < 10 && fixture.entry.ignores_preemption(), "{tries}");
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: prop::test_runner::RngSeed::Fixed(1), ..Default::default() })]

    /// The fixture checks the floor.
    #[test]
    fn no_desired_state_takes_a_master_or_goes_under_the_floor_or_over_the_offer(
        containers in prop::collection::vec((any::<bool>(), 1024..4000u64), 0..8),
        rounds in prop::collection::vec((0..9000u64, 0..20_000u64, any::<bool>(), 1..90u64), 1..6),
        counts_vcores: bool,
    ) {
        let containers = Vec::from_iter((0..).zip(containers).map(|(n, (is_master, mib))| (n + 100 * u64::from(is_master), mib)));
        let mut fixture = Fixture::new(&containers);
        fixture.settings.counts_vcores = counts_vcores;
        for (cpu_millis, mib, drain, seconds) in rounds {
            let size = fixture.run(DesiredState { drain, ..lending(cpu_millis, mib) }, seconds);
            prop_assert!(size.0 <= mib.max(GIB) && size.1 <= (cpu_millis / 1000).max(1));
            prop_assert!(containers.iter().all(|c| c.0 < 100 || fixture.containers.contains(c)));
        }
    }
}
