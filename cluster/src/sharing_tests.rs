//! Tests the fleet together with both schedulers' caches, on one node. Amounts are in pieces of
//! work.

use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use giveway_api::{NodeReport, Reclaimable, wire};
use proptest::prelude::*;

use crate::config::{Config, LiveConfig, SchedulerKind};
use crate::kubernetes::controller::simulated::KubernetesModel;
use crate::lock;
use crate::protocol::{Confinement, ReportRequest};
use crate::reporter::fleet::{Fleet, WrongTicket};
use crate::reporter::split::portion;
use crate::scheduler::simulation::{Model, NODE, PIECE, Simulated};
use crate::scheduler::{Amount, Demand, NodeView};
use crate::yarn::controller::simulated::YarnModel;

const KUBERNETES: usize = 0;
const YARN: usize = 1;

fn pieces(count: u64) -> Amount {
    PIECE.zip(PIECE, |each, _| each * count)
}

struct Fixture {
    fleet: Fleet,
    sides: [Arc<Simulated>; 2],
    clock: Arc<Mutex<Instant>>,
    lent: u64,
    running: [u64; 2],
    has_pending_work: [bool; 2],
}

impl Fixture {
    fn new(sharing: &str, lent: u64) -> Fixture {
        let text = format!("fleet.growth_interval = '2s'\n[sharing]\n{sharing}");
        let (config, now) = (LiveConfig::new(Config::parse(&text).unwrap()), Instant::now());
        let clock = Arc::new(Mutex::new(now));
        let models: [(_, Box<dyn Model>); 2] = [
            (SchedulerKind::Kubernetes, Box::new(KubernetesModel::default())),
            (SchedulerKind::Yarn, Box::new(YarnModel::new(now))),
        ];
        let sides = models.map(|(kind, model)| {
            Arc::new(Simulated {
                kind,
                model: model.into(),
                config: config.get(),
                clock: Arc::clone(&clock),
            })
        });
        sides[KUBERNETES].with(|model, ctx| model.observe(false, ctx));
        let fleet =
            Fleet::new(config, sides.iter().map(|side| Arc::clone(side) as _).collect(), now);
        Fixture { fleet, sides, clock, lent, running: [0; 2], has_pending_work: [false; 2] }
    }

    fn report(&self, after: Duration) {
        *lock(&self.clock) += after;
        let Amount { cpu_millis, memory_bytes } = pieces(self.lent);
        let report = wire!(NodeReport {
            reclaimable: wire!(Reclaimable { cpu_millis: cpu_millis, memory_bytes: memory_bytes })
        });
        let mut request = ReportRequest {
            node: NODE.into(),
            report,
            yarn: Some(Confinement::default()),
            ..ReportRequest::default()
        };
        let now = *lock(&self.clock);
        WrongTicket(request.ticket) = self.fleet.receive(request.clone(), now).unwrap_err();
        self.fleet.receive(request, now).unwrap();
    }

    fn capacity(&self, side: usize) -> u64 {
        let amount = self.sides[side].with(|model, _| model.capacity());
        (amount.cpu_millis / PIECE.cpu_millis).min(amount.memory_bytes / PIECE.memory_bytes)
    }

    fn run(&mut self, side: usize, pieces: u64) {
        self.running[side] = pieces;
        self.sides[side].with(|model, ctx| model.set_running(pieces, ctx));
    }

    /// For a minute, in which the other side is down. Returns both capacities.
    fn converge(&self, sides: &[usize]) -> [u64; 2] {
        for &side in sides {
            (0..100).for_each(|_| self.sides[side].with(|model, ctx| model.land(ctx)));
        }
        for _ in 0..60 {
            self.report(Duration::from_secs(1));
            for &side in sides {
                self.sides[side].with(|model, ctx| {
                    model.observe(self.has_pending_work[side], ctx);
                    model.send(ctx);
                    model.land(ctx);
                });
            }
        }
        [KUBERNETES, YARN].map(|side| self.capacity(side))
    }
}

const BOTH: &[usize] = &[KUBERNETES, YARN];

#[test]
fn each_has_its_share_borrows_what_is_idle_and_gives_it_back_as_work_ends() {
    let mut fixture = Fixture::new("kubernetes = '25%'", 16);
    // Kubernetes advertises 5% under its offer.
    assert_eq!(fixture.converge(BOTH), [3, 12]);
    fixture.has_pending_work = [true, false];
    // No other NodeManager could take the largest container, which is two pieces.
    assert_eq!(fixture.converge(BOTH), [13, 2]);
    fixture.run(KUBERNETES, 13);
    fixture.has_pending_work = [true, true];
    assert_eq!(fixture.converge(BOTH), [13, 3]);
    fixture.run(KUBERNETES, 2);
    assert_eq!(fixture.converge(BOTH), [3, 12]);
    fixture.has_pending_work = [false, true];
    assert_eq!(fixture.converge(BOTH), [2, 14]);
}

#[test]
fn borrowing_can_be_turned_off() {
    let mut fixture = Fixture::new("borrow = false", 16);
    fixture.has_pending_work = [false, true];
    assert_eq!(fixture.converge(BOTH), [7, 8]);
    let closed =
        NodeView { demand: Demand::Blocked, ceiling: Some(pieces(1)), ..NodeView::default() };
    let offer =
        |may_borrow| portion(pieces(16), 0.5, may_borrow, &NodeView::default(), &closed).offer;
    assert_eq!([offer(true), offer(false)], [pieces(15), pieces(8)]);
}

#[test]
fn one_that_is_down_keeps_what_it_had_and_the_other_follows_the_node() {
    for (side, fallen, risen) in [(KUBERNETES, [1, 8], [15, 8]), (YARN, [7, 2], [7, 16])] {
        let mut fixture = Fixture::new("", 16);
        fixture.converge(BOTH);
        fixture.lent = 10;
        assert_eq!(fixture.converge(&[side]), fallen);
        fixture.lent = 32;
        assert_eq!(fixture.converge(&[side]), risen);
    }
}

#[test]
fn the_share_of_one_that_has_never_answered_is_kept_for_it() {
    let mut fixture = Fixture::new("", 16);
    fixture.has_pending_work = [true, false];
    assert_eq!(fixture.converge(&[KUBERNETES])[KUBERNETES], 7);
}

#[test]
fn a_new_leader_lets_nothing_grow_until_yarn_has_had_time_to_answer() {
    let fixture = Fixture::new("", 16);
    fixture.report(Duration::from_secs(1));
    fixture.sides[KUBERNETES].with(|model, ctx| {
        model.send(ctx);
        model.land(ctx);
    });
    assert_eq!(fixture.capacity(KUBERNETES), 0);
}

#[derive(Clone, Debug)]
enum Event {
    Lend(u64),
    Report,
    Converge,
    Send,
    Land,
    TimeOut,
    Observe,
    Wait(bool),
    Fill,
    End,
}

fn events() -> impl Strategy<Value = Vec<(usize, Event)>> {
    let event = prop_oneof![
        1 => (1..40u64).prop_map(Event::Lend),
        12 => Just(Event::Report),
        1 => Just(Event::Converge),
        10 => Just(Event::Send),
        6 => Just(Event::Land),
        3 => Just(Event::TimeOut),
        10 => Just(Event::Observe),
        6 => any::<bool>().prop_map(Event::Wait),
        1 => Just(Event::Fill),
        3 => Just(Event::End),
    ];
    prop::collection::vec((0..2usize, event), 0..300)
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: prop::test_runner::RngSeed::Fixed(1), ..Default::default() })]

    /// This holds at every moment, whatever is delayed or lost. A decrease takes time to reach the
    /// schedulers, so the old bound applies until they have converged.
    #[test]
    fn new_admissions_by_both_together_never_exceed_what_the_node_lends(share in 0..=100u32, events in events()) {
        let mut fixture = Fixture::new(&format!("yarn = '{share}%'"), 20);
        let mut bound = fixture.lent;
        for (side, event) in events {
            let (simulated, is_waiting) = (Arc::clone(&fixture.sides[side]), fixture.has_pending_work[side]);
            match event {
                Event::Lend(pieces) => (fixture.lent, bound) = (pieces, bound.max(pieces)),
                // Short, so that no write is later than a reporter allows for.
                Event::Report => fixture.report(Duration::from_millis(300)),
                Event::Send => simulated.with(|model, ctx| model.send(ctx)),
                Event::Land => simulated.with(|model, ctx| model.land(ctx)),
                Event::TimeOut => simulated.with(|model, ctx| model.time_out(ctx)),
                Event::Observe => simulated.with(|model, ctx| model.observe(is_waiting, ctx)),
                Event::Wait(is_waiting) => fixture.has_pending_work[side] = is_waiting,
                Event::Fill => fixture.run(side, fixture.capacity(side).max(fixture.running[side])),
                Event::End => fixture.run(side, fixture.running[side] / 2),
                Event::Converge => {
                    let [pods, containers] = fixture.converge(BOTH);
                    // YARN's floor has room for one, whatever is lent.
                    let held = [fixture.running[KUBERNETES], fixture.running[YARN].max(1)];
                    let room = pods.saturating_sub(held[KUBERNETES]) + containers.saturating_sub(held[YARN]);
                    prop_assert!(room <= fixture.lent.saturating_sub(held.iter().sum()));
                    bound = fixture.lent.max(held.iter().sum());
                }
            }
            let reach = |side: usize| fixture.sides[side].with(|model, _| model.capacity()).max(pieces(fixture.running[side]));
            let reaches = [KUBERNETES, YARN].map(reach);
            prop_assert!(pieces(bound).covers(reaches.into_iter().sum()), "{reaches:?} pass {bound}");
        }
    }
}
