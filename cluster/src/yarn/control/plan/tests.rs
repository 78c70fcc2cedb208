use giveway_api::{Removal, wire};
use proptest::prelude::*;

use super::*;
use crate::config::Config;
use crate::scheduler::Amount;
use crate::yarn::control::simulated::RULES;

const GIB: u64 = 1024;

/// A NodeManager that acts as YARN's does. Each container has 1 vcore.
struct Trial {
    account: Account,
    config: Config,
    rules: Rules,
    now: Instant,
    may_evict: bool,
    /// YARN only marks what it should end.
    is_lazy: bool,
    /// The timeout of each write.
    timeouts: Vec<Excess>,
    total: Size,
    /// The number and the memory of each, oldest first. Numbers from 100 on are masters.
    containers: Vec<(u64, u64)>,
}

fn id(number: u64) -> ContainerId {
    ContainerId::parse(&format!("container_1_0001_01_{number:06}")).unwrap()
}

fn lending(cpu_millis: u64, mib: u64) -> Order {
    Order::of(Ok(Amount { cpu_millis, memory_bytes: mib << 20 }))
}

fn halted(reason: Reason) -> Order {
    Order::of(Err(Halt::new(reason, "")))
}

fn asking(number: u64) -> Order {
    let removal = wire!(Removal { cgroup: format!("/hadoop-yarn/{}", id(number)) });
    Order { removals: vec![removal], ..halted(Reason::NotAdmitting) }
}

impl Trial {
    fn new(containers: &[(u64, u64)]) -> Trial {
        let (account, config) = Default::default();
        let total = Size { mib: 16 * GIB, vcores: 8 };
        Trial {
            account,
            config,
            rules: RULES,
            now: Instant::now(),
            may_evict: true,
            is_lazy: false,
            timeouts: Vec::new(),
            total,
            containers: containers.to_vec(),
        }
    }

    fn used(&self) -> Size {
        Size {
            mib: self.containers.iter().map(|c| c.1).sum(),
            vcores: self.containers.len() as u64,
        }
    }

    fn left(&self) -> Vec<u64> {
        self.containers.iter().map(|c| c.0).collect()
    }

    /// Returns the size after so many seconds.
    fn follow(&mut self, order: Order, seconds: u64) -> (u64, u64) {
        self.account.order = Some(order);
        for _ in 0..seconds {
            self.now += Duration::from_secs(1);
            let manager = NodeManager {
                total: Some(self.total),
                used: self.used(),
                containers: self.containers.len(),
                ..self.account.manager.clone()
            };
            let masters = self.left().into_iter().filter(|&number| number >= 100).map(id).collect();
            self.account.learn(manager, Some(masters), self.now);
            self.account.observe(&Units::of(&self.rules, &self.config.yarn), self.now);
            let setting = Setting {
                config: &self.config,
                now: self.now,
                may_evict: self.may_evict,
                is_lease_in_doubt: false,
            };
            if let Some((_, step)) = self.account.next_step(&self.rules, &setting) {
                self.account.writing = Some(step.size);
                let outcome = self.carry_out(step);
                self.account.finish(outcome, self.now);
            }
        }
        (self.total.mib, self.total.vcores)
    }

    fn carry_out(&mut self, Step { size, excess, preemption }: Step) -> Outcome {
        let outcome =
            if preemption.is_some() { Outcome::Preempted } else { Outcome::Resized(excess) };
        if let Some(Preemption { size: squeezed, culprit, .. }) = preemption {
            if let Some(gone) = culprit
                .filter(|culprit| !self.left().into_iter().any(|number| id(number) == *culprit))
            {
                return Outcome::Ended(gone);
            }
            // YARN ignores an update that changes nothing, and its timeout with it.
            assert!(
                squeezed != self.total && squeezed != size && squeezed.covers(self.rules.minimum)
            );
            self.timeouts.push(Excess::IsPreempted);
            while !self.is_lazy && !squeezed.covers(self.used()) {
                let task = self.containers.iter().rposition(|c| c.0 < 100);
                self.containers.remove(task.unwrap_or(self.containers.len() - 1));
            }
        }
        assert!(size.covers(self.rules.minimum));
        self.total = size;
        self.timeouts.push(excess);
        outcome
    }
}

#[test]
fn a_size_falls_at_once_and_grows_at_its_interval() {
    let mut trial = Trial::new(&[]);
    assert_eq!(trial.follow(lending(4500, 6 * GIB + 500), 1), (6 * GIB, 4));
    assert_eq!(trial.follow(lending(6000, 9 * GIB), 29), (6 * GIB, 4));
    assert_eq!(trial.follow(lending(6000, 9 * GIB), 1), (9 * GIB, 6));
    assert_eq!(trial.follow(lending(900, 9 * GIB), 1), (GIB, 1));
}

#[test]
fn where_only_memory_counts_it_stands_for_the_cpu_too() {
    let mut trial = Trial::new(&[]);
    trial.rules.counts_vcores = false;
    assert_eq!(trial.follow(lending(2600, 64 * GIB), 1), (5 * GIB, 2));
}

#[test]
fn closing_a_node_ends_nothing_until_its_excess_has_lasted() {
    let mut trial = Trial::new(&[(100, 2 * GIB), (2, GIB), (3, GIB), (4, GIB)]);
    assert_eq!((trial.follow(halted(Reason::Stale), 600), trial.left().len()), ((GIB, 1), 4));
    trial.follow(lending(2000, 16 * GIB), 60);
    assert_eq!(trial.left().len(), 4);
    trial.follow(lending(2000, 16 * GIB), 60);
    assert_eq!(trial.left(), [100, 2]);
}

#[test]
fn a_request_takes_its_container_and_those_that_are_newer_and_never_a_master() {
    let mut trial = Trial::new(&[(1, GIB), (2, GIB), (100, GIB), (3, GIB)]);
    for spared in [100, 77] {
        trial.follow(asking(spared), 20);
    }
    trial.may_evict = false;
    trial.follow(asking(2), 20);
    assert_eq!(trial.left().len(), 4);
    trial.may_evict = true;
    trial.follow(asking(2), 20);
    assert_eq!(trial.left(), [1, 100]);
}

#[test]
fn custom_resources_a_decommission_and_a_dry_run_are_left_alone() {
    let mut trials = [(); 3].map(|()| Trial::new(&[]));
    trials[0].account.manager.custom_resources = vec!["yarn.io/gpu".into()];
    trials[1].account.manager.state = State::Leaving;
    for (trial, reason) in trials.iter_mut().zip([Reason::Stale, Reason::Stale, Reason::DryRun]) {
        assert_eq!(trial.follow(halted(reason), 5), (16 * GIB, 8));
    }
    trials[2].follow(lending(4000, 4 * GIB), 1);
    assert_eq!(trials[2].follow(halted(Reason::DryRun), 1), (GIB, 1));
}

#[test]
fn a_deadline_is_left_standing_only_if_it_is_known_to_be_far_off() {
    let mut trial = Trial::new(&[(1, 4 * GIB)]);
    trial.config.yarn.reclaim_after = giveway_common::amount::Time::of_seconds(3600);
    for gib in [3, 2] {
        trial.follow(lending(8000, gib * GIB), 2);
    }
    trial.total.mib = 9 * GIB;
    trial.follow(asking(1), 5);
    let [stays, keeps] = [Excess::Stays, Excess::KeepsDeadline];
    assert_eq!(trial.timeouts, [stays, keeps, stays, Excess::IsPreempted, stays]);
}

#[test]
fn preemptions_that_end_nothing_slow_down_and_are_noticed() {
    let mut trial = Trial::new(&[(1, GIB), (2, GIB)]);
    trial.is_lazy = true;
    trial.follow(asking(2), 600);
    let tries = trial.timeouts.iter().filter(|&&timeout| timeout == Excess::IsPreempted).count();
    assert!(tries < 10 && trial.account.ignores_preemption(), "{tries}");
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: prop::test_runner::RngSeed::Fixed(1), ..Default::default() })]

    /// The trial itself checks the floor.
    #[test]
    fn no_order_takes_a_master_or_goes_under_the_floor_or_over_the_offer(
        containers in prop::collection::vec((any::<bool>(), 1024..4000u64), 0..8),
        orders in prop::collection::vec((0..9000u64, 0..20_000u64, any::<bool>(), 1..90u64), 1..6),
        counts_vcores: bool,
    ) {
        let containers = Vec::from_iter((0..).zip(containers).map(|(n, (is_master, mib))| (n + 100 * u64::from(is_master), mib)));
        let mut trial = Trial::new(&containers);
        trial.rules.counts_vcores = counts_vcores;
        for (cpu_millis, mib, drain, seconds) in orders {
            let size = trial.follow(Order { drain, ..lending(cpu_millis, mib) }, seconds);
            prop_assert!(size.0 <= mib.max(GIB) && size.1 <= (cpu_millis / 1000).max(1));
            prop_assert!(containers.iter().all(|c| c.0 < 100 || trial.containers.contains(c)));
        }
    }
}
