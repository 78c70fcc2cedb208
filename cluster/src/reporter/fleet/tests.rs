use giveway_api::{NodeReport, Removal, wire};

use super::*;
use crate::config::SchedulerKind;

/// A scheduler that manages n0 to n39, and records the last desired state of each.
#[derive(Default)]
struct Recorder(Mutex<HashMap<String, DesiredState>>);

impl Scheduler for Recorder {
    fn kind(&self) -> SchedulerKind {
        SchedulerKind::Kubernetes
    }

    fn nodes(&self) -> Vec<String> {
        (0..40).map(|n| format!("n{n}")).collect()
    }

    fn view(&self, node: &str) -> Option<NodeView> {
        let labels = BTreeMap::from([("Tier".to_owned(), node.len().to_string())]).into();
        Some(NodeView { labels, ..NodeView::default() })
    }

    fn set_desired(&self, node: &str, desired: DesiredState) {
        lock(&self.0).insert(node.to_owned(), desired);
    }

    fn problems(&self) -> Vec<String> {
        Vec::new()
    }
}

struct Fixture {
    fleet: Fleet,
    recorder: Arc<Recorder>,
    now: Instant,
}

impl Fixture {
    fn new(config: &str) -> Fixture {
        let (recorder, now) = (Arc::new(Recorder::default()), Instant::now());
        let config = LiveConfig::new(Config::parse(config).unwrap());
        Fixture { fleet: Fleet::new(config, vec![Arc::clone(&recorder) as _], now), recorder, now }
    }

    fn report(&self, node: usize, report: NodeReport) -> ReportResponse {
        let (node, policy_id) = (format!("n{node}"), report.policy_id.clone());
        self.post(ReportRequest { node, policy_id, report, ..ReportRequest::default() })
    }

    fn post(&self, mut request: ReportRequest) -> ReportResponse {
        WrongTicket(request.ticket) = self.fleet.receive(request.clone(), self.now).unwrap_err();
        self.fleet.receive(request, self.now).unwrap()
    }

    fn wait(&mut self, seconds: u64) {
        self.now += Duration::from_secs(seconds);
        self.fleet.resync(self.now);
    }

    fn desired(&self, node: usize) -> Option<DesiredState> {
        lock(&self.recorder.0).get(&format!("n{node}")).cloned()
    }

    fn state(&self, node: usize) -> &'static str {
        self.desired(node).map_or("no desired state", |desired| {
            desired.offer.map_or_else(|blocker| blocker.reason.name(), |_| LENDING)
        })
    }
}

#[test]
fn a_new_leader_leaves_nodes_alone_until_they_report_or_go_stale() {
    let mut fixture = Fixture::new("");
    fixture.wait(19);
    fixture.report(0, wire!(NodeReport { removals: vec![Removal::default()] }));
    assert_eq!([fixture.state(0), fixture.state(1)], [LENDING, "no desired state"]);
    fixture.wait(1);
    assert_eq!([fixture.state(0), fixture.state(1)], [LENDING, "Stale"]);
    fixture.wait(19);
    assert_eq!((fixture.state(0), fixture.desired(0).unwrap().removals), ("Stale", vec![]));
}

#[test]
fn a_rejected_report_does_not_keep_a_node_fresh() {
    let mut fixture = Fixture::new("");
    fixture.report(0, NodeReport::default());
    fixture.wait(19);
    let request = ReportRequest { node: "n0".into(), ..ReportRequest::default() };
    assert!(fixture.fleet.receive(request, fixture.now).is_err());
    fixture.wait(1);
    assert_eq!(fixture.state(0), "Stale");
}

#[test]
fn a_tenth_of_the_fleet_suffering_closes_all_of_it_for_a_while() {
    let mut fixture = Fixture::new("");
    let mut round = |suffering: usize, seconds| {
        fixture.now += Duration::from_secs(seconds);
        for node in 0..40 {
            fixture.report(node, wire!(NodeReport { suffering: node < suffering }));
        }
        fixture.wait(0);
        fixture.state(39)
    };
    let states = [round(3, 1), round(4, 1), round(0, 119), round(0, 1)];
    assert_eq!(states, [LENDING, "FleetDegraded", "FleetDegraded", LENDING]);
}

#[test]
fn a_node_lends_only_once_it_has_its_pools_policy() {
    let fixture =
        Fixture::new("[[pool]]\nname = 'short'\nlabels = ' Tier = 2 '\ncpu_watermark = '60%'");
    let policy = fixture.report(0, NodeReport::default()).policy.unwrap();
    assert_eq!((fixture.state(0), policy.cpu_watermark), ("PolicyPending", Some(0.6)));
    let following = wire!(NodeReport { policy_id: policy.id });
    assert_eq!((fixture.report(0, following.clone()).policy, fixture.state(0)), (None, LENDING));
    // n10 is in no pool, so the policy is taken from it.
    assert_eq!(fixture.report(10, following).policy, Some(Policy::default()));
}

#[test]
fn nothing_is_evicted_from_a_node_in_a_dry_run_even_by_a_drain() {
    let fixture = Fixture::new("drain = true");
    fixture.report(0, wire!(NodeReport { dry_run: true, removals: vec![Removal::default()] }));
    fixture.report(1, NodeReport::default());
    let [dry, other] = [0, 1].map(|node| fixture.desired(node).unwrap());
    assert_eq!(
        (dry.drain, dry.removals, other.drain, fixture.state(1)),
        (false, vec![], true, "Draining")
    );
}

#[test]
fn without_a_good_config_no_node_lends_or_loses_its_policy() {
    let fixture = Fixture::new("");
    fixture.fleet.config.set(Config::fallback());
    let reply = fixture.report(0, wire!(NodeReport { policy_id: "earlier".into() }));
    assert_eq!((reply.policy, fixture.state(0)), (None, "BadConfig"));
}

#[test]
fn a_node_whose_agent_was_never_reached_is_blocked_and_not_drained() {
    let fixture = Fixture::new("drain = true");
    let report = wire!(NodeReport { not_admitting_because: Some("no agent".into()) });
    fixture.post(ReportRequest {
        node: "n0".into(),
        report,
        is_agent_unheard: true,
        ..ReportRequest::default()
    });
    assert_eq!((fixture.state(0), fixture.desired(0).unwrap().drain), ("NotAdmitting", false));
}

#[test]
fn a_dry_run_outlasts_its_nodes_silence() {
    let mut fixture = Fixture::new("");
    fixture.report(0, wire!(NodeReport { dry_run: true }));
    fixture.wait(60);
    assert_eq!(fixture.state(0), "DryRun");
}
