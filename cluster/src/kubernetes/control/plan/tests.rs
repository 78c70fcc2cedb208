use giveway_api::{Removal, wire};
use proptest::prelude::*;

use super::*;
use crate::config::Config;

/// A node whose steps all succeed. Each CPU comes with 1,000 MiB.
struct Trial {
    account: Account,
    config: Config,
    now: Instant,
    may_evict: bool,
    writes: usize,
    evicted: Vec<String>,
}

fn amount(cpu_millis: u64) -> Amount {
    Amount { cpu_millis, memory_bytes: cpu_millis << 20 }
}

fn lending(millis: u64) -> Order {
    Order::of(Ok(amount(millis)))
}

fn halted() -> Order {
    Order { offer: Err(Halt::new(Reason::Stale, "")), ..lending(0) }
}

fn removal(uid: &str) -> Removal {
    wire!(Removal { cgroup: format!("/kubepods/besteffort/pod{uid}"), id: 7 })
}

impl Trial {
    fn new() -> Trial {
        let account = Account { node: Some(NodeFacts::default()), ..Account::default() };
        Trial {
            account,
            config: Config::default(),
            now: Instant::now(),
            may_evict: true,
            writes: 0,
            evicted: Vec::new(),
        }
    }

    fn setting(&self) -> Setting<'_> {
        Setting {
            config: &self.config,
            now: self.now,
            may_evict: self.may_evict,
            is_lease_in_doubt: false,
        }
    }

    fn node(&mut self) -> &mut NodeFacts {
        self.account.node.as_mut().unwrap()
    }

    fn place(&mut self, uid: &str, millis: u64) -> &mut PodFacts {
        let id = Identity { uid: uid.into(), ..Identity::default() };
        let pod =
            PodFacts { id, requests: amount(millis), is_admitted: true, ..PodFacts::default() };
        self.account.pods.entry(uid.into()).insert_entry(pod).into_mut()
    }

    /// Returns the CPU that is then advertised.
    fn after(&mut self, seconds: u64, order: Order) -> u64 {
        (self.now, self.account.order) = (self.now + Duration::from_secs(seconds), Some(order));
        for _ in 0..20 {
            match self.account.next_step(&self.setting()).map(|(_, step)| step) {
                None => return self.node().advertised.unwrap_or_default().cpu_millis,
                Some(Step::Publish { amount, condition }) => {
                    let node = self.node();
                    (node.advertised, node.condition) =
                        (amount.or(node.advertised), condition.or(node.condition.take()));
                    (self.account.written_at, self.writes) = (Some(self.now), self.writes + 1);
                }
                Some(Step::Evict { pod, .. }) => {
                    self.account.pods.get_mut(&pod.uid).unwrap().is_leaving = true;
                    self.evicted.push(pod.uid);
                }
            }
        }
        panic!("the node never settles");
    }

    fn reason(&mut self) -> String {
        self.node().condition.clone().unwrap().reason
    }
}

#[test]
fn capacity_falls_at_once_and_grows_in_rare_large_steps() {
    let mut trial = Trial::new();
    let steps = [(0, 1000), (1, 960), (1, 900), (29, 2000), (1, 2000), (60, 2150), (1, 2300)];
    let advertised = steps.map(|(seconds, millis)| trial.after(seconds, lending(millis)));
    assert_eq!((advertised, trial.writes), ([950, 950, 855, 855, 1900, 1900, 2185], 4));
}

#[test]
fn a_closed_node_advertises_just_what_its_pods_hold_even_while_they_leave() {
    let mut trial = Trial::new();
    trial.after(0, lending(1000));
    trial.place("a", 300);
    trial.place("b", 200).is_leaving = true;
    assert_eq!((trial.after(1, lending(400)), trial.reason()), (500, "NoSpareCapacity".into()));
    trial.account.pods.remove("b");
    assert_eq!((trial.after(1, halted()), trial.reason()), (300, "Stale".into()));
}

#[test]
fn only_a_pod_that_the_kubelet_has_admitted_raises_the_floor() {
    let mut trial = Trial::new();
    trial.after(0, halted());
    trial.place("a", 9000).is_admitted = false;
    assert_eq!((trial.after(1, halted()), trial.node().advertised), (0, None));
    trial.place("a", 9000);
    assert_eq!(trial.after(1, halted()), 9000);
}

#[test]
fn a_rivals_figures_and_pods_are_left_alone() {
    let mut trial = Trial::new();
    (trial.node().advertised, trial.node().writers) =
        (Some(amount(7000)), vec!["koord-manager".into()]);
    trial.place("a", 100);
    assert_eq!(trial.after(0, Order { drain: true, ..halted() }), 7000);
    assert_eq!((trial.reason(), trial.evicted.len()), ("OtherWriter".into(), 0));
    trial.config = Config::parse("kubernetes.take_over_from = ['koord-manager']").unwrap();
    assert_eq!(trial.after(0, lending(1000)), 950);

    (trial.node().advertised, trial.account.overwritten_at) = (None, vec![trial.now; 3]);
    assert_eq!([trial.after(599, lending(1000)), trial.after(31, lending(1000))], [0, 950]);
}

#[test]
fn capacity_is_withdrawn_before_an_eviction_and_only_a_listed_pod_goes() {
    let mut trial = Trial::new();
    trial.after(0, lending(1000));
    trial.place("a", 100);
    trial.place("b", 100);
    trial.place("mirror", 0).is_static = true;
    let order = Order { removals: ["elsewhere", "mirror", "b"].map(removal).into(), ..halted() };
    trial.account.order = Some(order.clone());
    assert!(matches!(
        trial.account.next_step(&trial.setting()),
        Some((Urgency::Request, Step::Publish { .. }))
    ));
    trial.account.failures = 3;
    assert!(matches!(trial.account.next_step(&trial.setting()), Some((_, Step::Evict { .. }))));
    trial.after(0, order);
    assert_eq!(trial.evicted, ["b"]);
}

#[test]
fn an_eviction_waits_for_the_cap_and_a_refused_one_is_tried_ever_less_often() {
    let mut trial = Trial::new();
    trial.place("a", 100);
    let order = Order { removals: vec![removal("a")], ..halted() };
    for _ in 0..3 {
        trial.account.record_refusal("a".into(), trial.now);
    }
    for (seconds, may_evict, evicted) in [(19, true, 0), (1, false, 0), (0, true, 1)] {
        trial.may_evict = may_evict;
        trial.after(seconds, order.clone());
        assert_eq!(trial.evicted.len(), evicted);
    }
}

#[test]
fn a_drain_takes_the_lowest_priority_first_and_no_daemon() {
    let mut trial = Trial::new();
    trial.place("high", 100).priority = 5;
    trial.place("low", 100);
    trial.place("daemon", 100).is_daemon = true;
    trial.after(0, Order { drain: true, ..halted() });
    assert_eq!(trial.evicted, ["low", "high"]);
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: prop::test_runner::RngSeed::Fixed(1), ..Default::default() })]

    #[test]
    fn what_is_advertised_covers_the_pods_and_leaves_no_room_beyond_the_offer(
        rounds in prop::collection::vec((0..40u64, prop::option::of(0..5000u64), 0..4u8, 0..900u64), 1..40)
    ) {
        let mut trial = Trial::new();
        for (seconds, offer, pod, millis) in rounds {
            trial.place(&pod.to_string(), millis);
            let advertised = trial.after(seconds, offer.map_or_else(halted, lending));
            let allocated = trial.account.allocated(|_| true).cpu_millis;
            prop_assert!((allocated..=allocated.max(offer.unwrap_or(0))).contains(&advertised));
        }
    }
}
