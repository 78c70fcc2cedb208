use giveway_api::{Removal, wire};
use proptest::prelude::*;

use super::*;
use crate::config::Config;
use crate::protocol::Confinement;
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
    executors: Vec<u64>,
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
            executors: Vec::new(),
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

    fn leaving(&self) -> Vec<u64> {
        let mut leaving = self.left();
        leaving.retain(|&number| self.entry.executors.is_leaving(&id(number), self.now));
        leaving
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
            let newest_first = self.left().into_iter().rev().filter(|&number| number < 100);
            let is_executor = |number: &u64| self.executors.contains(number);
            let report = Confinement {
                executors: newest_first
                    .clone()
                    .filter(is_executor)
                    .map(|it| id(it).to_string())
                    .collect(),
                is_executor_newest: newest_first.take(1).any(|it| is_executor(&it)),
                problem: None,
            };
            self.entry.executors.update(&report, self.now);
            let ctx = Context {
                config: &self.config,
                now: self.now,
                may_evict: self.may_evict,
                is_lease_in_doubt: false,
            };
            self.entry.observe(&self.settings, &ctx);
            if let Some((_, step)) = self.entry.next_step(&self.settings, &ctx) {
                self.entry.begin(&step, self.now);
                if let Step::Resize(resize) = step {
                    let outcome = self.carry_out(resize);
                    self.entry.finish(outcome, self.now);
                }
            }
        }
        (self.total.mib, self.total.vcores)
    }

    fn carry_out(&mut self, Resize { size, overcommit, preemption, .. }: Resize) -> ResizeOutcome {
        let outcome = if preemption.is_some() {
            ResizeOutcome::Preempted(overcommit)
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
            assert!(shrunk != self.total && shrunk.covers(self.settings.minimum));
            assert_eq!(shrunk == size, overcommit == OvercommitTimeout::Immediate);
            self.timeouts.push(OvercommitTimeout::Immediate);
            while !self.is_lazy && shrunk.mib < self.used().mib {
                let task = self.containers.iter().rposition(|c| c.0 < 100);
                self.containers.remove(task.unwrap_or(self.containers.len() - 1));
            }
        }
        assert!(size.covers(self.settings.minimum));
        assert!(!self.settings.is_fair_scheduler || size.mib >= self.used().mib, "overfull");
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

#[test]
fn under_the_fair_scheduler_memory_shrinks_only_while_no_container_can_start() {
    let mut fixture = Fixture::new(&[(100, GIB), (2, 2 * GIB), (3, 2 * GIB)]);
    fixture.settings.is_fair_scheduler = true;
    let mut sizes = |desired: DesiredState| [(); 3].map(|()| fixture.run(desired.clone(), 1));
    assert_eq!(sizes(lending(8000, 6 * GIB)), [(16 * GIB, 1), (6 * GIB, 8), (6 * GIB, 8)]);
    assert_eq!(sizes(lending(8000, 2 * GIB)), [(6 * GIB, 1), (5 * GIB, 1), (5 * GIB, 1)]);
    assert!(fixture.timeouts.iter().all(|&it| it == OvercommitTimeout::Unchanged));
    assert_eq!(fixture.run(lending(8000, 2 * GIB), 70), (2 * GIB, 8));
    assert_eq!(fixture.left(), [100]);
    assert!(fixture.entry.renew_deadline_at > Some(fixture.now));
}

#[test]
fn an_executor_is_waited_for_and_preempted_only_if_it_never_leaves() {
    let mut fixture = Fixture::new(&[(100, GIB), (2, GIB), (3, GIB), (4, GIB)]);
    fixture.executors = vec![2, 3, 4];
    fixture.run(lending(8000, 3 * GIB), 200);
    assert_eq!((fixture.leaving(), fixture.left().len()), (vec![4], 4));
    fixture.containers.pop();
    fixture.run(lending(8000, 3 * GIB), 600);
    assert_eq!((fixture.leaving(), fixture.left().len()), (vec![], 3));
    fixture.run(DesiredState { drain: true, ..blocked(Reason::Draining) }, 290);
    assert_eq!(fixture.leaving(), [2, 3]);
    fixture.run(DesiredState { drain: true, ..blocked(Reason::Draining) }, 30);
    assert_eq!(fixture.left(), [100]);
}

#[test]
fn a_request_for_an_executor_spares_newer_containers_and_one_for_a_task_waits_for_newer_executors()
{
    for (victim, executors, leaving) in [(2, vec![2], 2), (2, vec![2, 3], 2), (2, vec![3], 3)] {
        let mut fixture = Fixture { executors, ..Fixture::new(&[(100, GIB), (2, GIB), (3, GIB)]) };
        fixture.run(asking(victim), 20);
        assert_eq!((fixture.leaving(), fixture.left().len()), (vec![leaving], 3));
    }
}

#[test]
fn beside_an_executor_preemptions_wait_for_the_link_to_see_the_last_one() {
    let containers = [(100, GIB), (2, GIB), (3, GIB), (4, GIB)];
    let mut fixture = Fixture { executors: vec![2], ..Fixture::new(&containers) };
    let left = [8, 2, 2].map(|seconds| {
        fixture.run(asking(3), seconds);
        fixture.left().len()
    });
    assert_eq!(left, [3, 3, 2]);
}

#[test]
fn an_anchor_gives_back_all_but_its_size() {
    let mut fixture = Fixture::new(&[(1, GIB), (2, GIB), (3, GIB), (4, GIB)]);
    fixture.entry.anchored = Some(SETTINGS.maximum);
    assert_eq!((fixture.run(lending(0, 0), 100), fixture.left()), ((2 * GIB, 2), vec![1, 2]));
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: prop::test_runner::RngSeed::Fixed(1), ..Default::default() })]

    /// The fixture checks the floor.
    #[test]
    fn no_desired_state_takes_a_master_or_goes_under_the_floor_or_over_the_offer(
        containers in prop::collection::vec((any::<bool>(), 1024..4000u64), 0..8),
        rounds in prop::collection::vec((0..9000u64, 0..20_000u64, any::<bool>(), 1..90u64), 1..6),
        counts_vcores: bool,
        is_fair: bool,
    ) {
        let containers = Vec::from_iter((0..).zip(containers).map(|(n, (is_master, mib))| (n + 100 * u64::from(is_master), mib)));
        let mut fixture = Fixture::new(&containers);
        fixture.settings.counts_vcores = counts_vcores || is_fair;
        fixture.settings.is_fair_scheduler = is_fair;
        for (cpu_millis, mib, drain, seconds) in rounds {
            let size = fixture.run(DesiredState { drain, ..lending(cpu_millis, mib) }, seconds);
            let is_closed = is_fair && size.1 == 1;
            prop_assert!((size.0 <= mib.max(GIB) || is_closed) && size.1 <= (cpu_millis / 1000).max(1));
            prop_assert!(containers.iter().all(|c| c.0 < 100 || fixture.containers.contains(c)));
        }
    }
}
