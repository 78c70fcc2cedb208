use giveway_api::{Removal, wire};
use proptest::prelude::*;

use super::*;
use crate::config::Config;

/// A node whose steps all succeed. Each CPU comes with 1,000 MiB.
struct Fixture {
    state: NodeState,
    config: Config,
    now: Instant,
    may_evict: bool,
    writes: usize,
    evicted: Vec<String>,
}

fn amount(cpu_millis: u64) -> Amount {
    Amount { cpu_millis, memory_bytes: cpu_millis << 20 }
}

fn lending(millis: u64) -> DesiredState {
    DesiredState::of(Ok(amount(millis)))
}

fn blocked() -> DesiredState {
    DesiredState { offer: Err(Blocker::new(Reason::Stale, "")), ..lending(0) }
}

fn removal(uid: &str) -> Removal {
    wire!(Removal { cgroup: format!("/kubepods/besteffort/pod{uid}"), id: 7 })
}

impl Fixture {
    fn new() -> Fixture {
        let state = NodeState { node: Some(NodeInfo::default()), ..NodeState::default() };
        Fixture {
            state,
            config: Config::default(),
            now: Instant::now(),
            may_evict: true,
            writes: 0,
            evicted: Vec::new(),
        }
    }

    fn context(&self) -> Context<'_> {
        Context {
            config: &self.config,
            now: self.now,
            may_evict: self.may_evict,
            is_lease_in_doubt: false,
        }
    }

    fn node(&mut self) -> &mut NodeInfo {
        self.state.node.as_mut().unwrap()
    }

    fn place(&mut self, uid: &str, millis: u64) -> &mut PodInfo {
        let id = ObjectRef { uid: uid.into(), ..ObjectRef::default() };
        let pod = PodInfo { id, requests: amount(millis), is_admitted: true, ..PodInfo::default() };
        self.state.pods.entry(uid.into()).insert_entry(pod).into_mut()
    }

    /// Returns the CPU that is then advertised.
    fn after(&mut self, seconds: u64, desired: DesiredState) -> u64 {
        (self.now, self.state.desired) = (self.now + Duration::from_secs(seconds), Some(desired));
        for _ in 0..20 {
            match self.state.next_action(&self.context()).map(|(_, action)| action) {
                None => return self.node().advertised.unwrap_or_default().cpu_millis,
                Some(Action::UpdateStatus { amount, condition }) => {
                    let node = self.node();
                    (node.advertised, node.condition) =
                        (amount.or(node.advertised), condition.or(node.condition.take()));
                    (self.state.written_at, self.writes) = (Some(self.now), self.writes + 1);
                }
                Some(Action::Evict { pod, .. }) => {
                    self.state.pods.get_mut(&pod.uid).unwrap().is_terminating = true;
                    self.evicted.push(pod.uid);
                }
            }
        }
        panic!("the node never converges");
    }

    fn reason(&mut self) -> String {
        self.node().condition.clone().unwrap().reason
    }
}

#[test]
fn capacity_falls_at_once_and_grows_in_rare_large_steps() {
    let mut fixture = Fixture::new();
    let steps = [(0, 1000), (1, 960), (1, 900), (29, 2000), (1, 2000), (60, 2150), (1, 2300)];
    let advertised = steps.map(|(seconds, millis)| fixture.after(seconds, lending(millis)));
    assert_eq!((advertised, fixture.writes), ([950, 950, 855, 855, 1900, 1900, 2185], 4));
}

#[test]
fn a_blocked_node_advertises_just_what_its_pods_hold_even_while_they_leave() {
    let mut fixture = Fixture::new();
    fixture.after(0, lending(1000));
    fixture.place("a", 300);
    fixture.place("b", 200).is_terminating = true;
    assert_eq!((fixture.after(1, lending(400)), fixture.reason()), (500, "NoSpareCapacity".into()));
    fixture.state.pods.remove("b");
    assert_eq!((fixture.after(1, blocked()), fixture.reason()), (300, "Stale".into()));
}

#[test]
fn only_a_pod_that_the_kubelet_has_admitted_raises_the_floor() {
    let mut fixture = Fixture::new();
    fixture.after(0, blocked());
    fixture.place("a", 9000).is_admitted = false;
    assert_eq!((fixture.after(1, blocked()), fixture.node().advertised), (0, None));
    fixture.place("a", 9000);
    assert_eq!(fixture.after(1, blocked()), 9000);
}

#[test]
fn another_writers_figures_and_pods_are_left_alone() {
    let mut fixture = Fixture::new();
    (fixture.node().advertised, fixture.node().other_managers) =
        (Some(amount(7000)), vec!["koord-manager".into()]);
    fixture.place("a", 100);
    assert_eq!(fixture.after(0, DesiredState { drain: true, ..blocked() }), 7000);
    assert_eq!((fixture.reason(), fixture.evicted.len()), ("OtherWriter".into(), 0));
    fixture.config = Config::parse("kubernetes.take_over_from = ['koord-manager']").unwrap();
    assert_eq!(fixture.after(0, lending(1000)), 950);

    (fixture.node().advertised, fixture.state.overwritten_at) = (None, vec![fixture.now; 3]);
    assert_eq!([fixture.after(599, lending(1000)), fixture.after(31, lending(1000))], [0, 950]);
}

#[test]
fn capacity_is_withdrawn_before_an_eviction_and_only_a_listed_pod_goes() {
    let mut fixture = Fixture::new();
    fixture.after(0, lending(1000));
    fixture.place("a", 100);
    fixture.place("b", 100);
    fixture.place("mirror", 0).is_static = true;
    let desired =
        DesiredState { removals: ["elsewhere", "mirror", "b"].map(removal).into(), ..blocked() };
    fixture.state.desired = Some(desired.clone());
    assert!(matches!(
        fixture.state.next_action(&fixture.context()),
        Some((Urgency::Request, Action::UpdateStatus { .. }))
    ));
    fixture.state.failures = 3;
    assert!(matches!(
        fixture.state.next_action(&fixture.context()),
        Some((_, Action::Evict { .. }))
    ));
    fixture.after(0, desired);
    assert_eq!(fixture.evicted, ["b"]);
}

#[test]
fn an_eviction_waits_for_the_cap_and_a_refused_one_is_tried_ever_less_often() {
    let mut fixture = Fixture::new();
    fixture.place("a", 100);
    let desired = DesiredState { removals: vec![removal("a")], ..blocked() };
    for _ in 0..3 {
        fixture.state.record_refusal("a".into(), fixture.now);
    }
    for (seconds, may_evict, evicted) in [(19, true, 0), (1, false, 0), (0, true, 1)] {
        fixture.may_evict = may_evict;
        fixture.after(seconds, desired.clone());
        assert_eq!(fixture.evicted.len(), evicted);
    }
}

#[test]
fn a_drain_takes_the_lowest_priority_first_and_no_daemon() {
    let mut fixture = Fixture::new();
    fixture.place("high", 100).priority = 5;
    fixture.place("low", 100);
    fixture.place("daemon", 100).is_daemon = true;
    fixture.after(0, DesiredState { drain: true, ..blocked() });
    assert_eq!(fixture.evicted, ["low", "high"]);
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: prop::test_runner::RngSeed::Fixed(1), ..Default::default() })]

    #[test]
    fn what_is_advertised_covers_the_pods_and_leaves_no_room_beyond_the_offer(
        rounds in prop::collection::vec((0..40u64, prop::option::of(0..5000u64), 0..4u8, 0..900u64), 1..40)
    ) {
        let mut fixture = Fixture::new();
        for (seconds, offer, pod, millis) in rounds {
            fixture.place(&pod.to_string(), millis);
            let advertised = fixture.after(seconds, offer.map_or_else(blocked, lending));
            let allocated = fixture.state.allocated(|_| true).cpu_millis;
            prop_assert!((allocated..=allocated.max(offer.unwrap_or(0))).contains(&advertised));
        }
    }
}
