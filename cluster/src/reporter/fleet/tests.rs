use giveway_api::{NodeReport, Removal, wire};

use super::*;
use crate::config::SchedulerKind;

/// Has advertised on n0 to n39, and keeps each one's last order.
#[derive(Default)]
struct Recorder(Mutex<HashMap<String, Order>>);

impl Scheduler for Recorder {
    fn kind(&self) -> SchedulerKind {
        SchedulerKind::Kubernetes
    }

    fn nodes(&self) -> Vec<String> {
        (0..40).map(|n| format!("n{n}")).collect()
    }

    fn view(&self, node: &str) -> Option<View> {
        let labels = BTreeMap::from([("Tier".to_owned(), node.len().to_string())]).into();
        Some(View { labels, ..View::default() })
    }

    fn instruct(&self, node: &str, order: Order) {
        lock(&self.0).insert(node.to_owned(), order);
    }

    fn problems(&self) -> Vec<String> {
        Vec::new()
    }
}

struct Trial {
    fleet: Fleet,
    orders: Arc<Recorder>,
    now: Instant,
}

impl Trial {
    fn new(config: &str) -> Trial {
        let (orders, now) = (Arc::new(Recorder::default()), Instant::now());
        let config = Live::new(Config::parse(config).unwrap());
        Trial { fleet: Fleet::new(config, vec![Arc::clone(&orders) as _], now), orders, now }
    }

    fn report(&self, node: usize, report: NodeReport) -> Reply {
        let (node, policy_id) = (format!("n{node}"), report.policy_id.clone());
        self.post(Letter { node, policy_id, report, ..Letter::default() })
    }

    fn post(&self, mut letter: Letter) -> Reply {
        WrongTicket(letter.ticket) = self.fleet.receive(letter.clone(), self.now).unwrap_err();
        self.fleet.receive(letter, self.now).unwrap()
    }

    fn wait(&mut self, seconds: u64) {
        self.now += Duration::from_secs(seconds);
        self.fleet.review(self.now);
    }

    fn order(&self, node: usize) -> Option<Order> {
        lock(&self.orders.0).get(&format!("n{node}")).cloned()
    }

    fn state(&self, node: usize) -> &'static str {
        self.order(node).map_or("no order", |order| {
            order.offer.map_or_else(|halt| halt.reason.name(), |_| LENDING)
        })
    }
}

#[test]
fn a_new_leader_leaves_nodes_alone_until_they_report_or_go_stale() {
    let mut trial = Trial::new("");
    trial.wait(19);
    trial.report(0, wire!(NodeReport { removals: vec![Removal::default()] }));
    assert_eq!([trial.state(0), trial.state(1)], [LENDING, "no order"]);
    trial.wait(1);
    assert_eq!([trial.state(0), trial.state(1)], [LENDING, "Stale"]);
    trial.wait(19);
    assert_eq!((trial.state(0), trial.order(0).unwrap().removals), ("Stale", vec![]));
}

#[test]
fn a_refused_letter_does_not_keep_a_node_fresh() {
    let mut trial = Trial::new("");
    trial.report(0, NodeReport::default());
    trial.wait(19);
    let letter = Letter { node: "n0".into(), ..Letter::default() };
    assert!(trial.fleet.receive(letter, trial.now).is_err());
    trial.wait(1);
    assert_eq!(trial.state(0), "Stale");
}

#[test]
fn a_tenth_of_the_fleet_suffering_closes_all_of_it_for_a_while() {
    let mut trial = Trial::new("");
    let mut round = |suffering: usize, seconds| {
        trial.now += Duration::from_secs(seconds);
        for node in 0..40 {
            trial.report(node, wire!(NodeReport { suffering: node < suffering }));
        }
        trial.wait(0);
        trial.state(39)
    };
    let states = [round(3, 1), round(4, 1), round(0, 119), round(0, 1)];
    assert_eq!(states, [LENDING, "FleetDegraded", "FleetDegraded", LENDING]);
}

#[test]
fn a_node_lends_only_once_it_has_its_pools_policy() {
    let trial =
        Trial::new("[[pool]]\nname = 'short'\nlabels = ' Tier = 2 '\ncpu_watermark = '60%'");
    let policy = trial.report(0, NodeReport::default()).policy.unwrap();
    assert_eq!((trial.state(0), policy.cpu_watermark), ("PolicyPending", Some(0.6)));
    let following = wire!(NodeReport { policy_id: policy.id });
    assert_eq!((trial.report(0, following.clone()).policy, trial.state(0)), (None, LENDING));
    // n10 is in no pool, so the policy is taken from it.
    assert_eq!(trial.report(10, following).policy, Some(Policy::default()));
}

#[test]
fn nothing_is_evicted_from_a_node_in_a_dry_run_even_by_a_drain() {
    let trial = Trial::new("drain = true");
    trial.report(0, wire!(NodeReport { dry_run: true, removals: vec![Removal::default()] }));
    trial.report(1, NodeReport::default());
    let [dry, other] = [0, 1].map(|node| trial.order(node).unwrap());
    assert_eq!(
        (dry.drain, dry.removals, other.drain, trial.state(1)),
        (false, vec![], true, "Draining")
    );
}

#[test]
fn without_a_good_config_no_node_lends_or_loses_its_policy() {
    let trial = Trial::new("");
    trial.fleet.config.set(Config::stand_in());
    let reply = trial.report(0, wire!(NodeReport { policy_id: "earlier".into() }));
    assert_eq!((reply.policy, trial.state(0)), (None, "BadConfig"));
}

#[test]
fn a_node_whose_agent_was_never_heard_is_closed_and_not_drained() {
    let trial = Trial::new("drain = true");
    let report = wire!(NodeReport { not_admitting_because: Some("no agent".into()) });
    trial.post(Letter { node: "n0".into(), report, is_agent_unheard: true, ..Letter::default() });
    assert_eq!((trial.state(0), trial.order(0).unwrap().drain), ("NotAdmitting", false));
}

#[test]
fn a_dry_run_outlasts_its_nodes_silence() {
    let mut trial = Trial::new("");
    trial.report(0, wire!(NodeReport { dry_run: true }));
    trial.wait(60);
    assert_eq!(trial.state(0), "DryRun");
}
