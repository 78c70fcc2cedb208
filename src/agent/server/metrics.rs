//! A status as Prometheus metrics: the agent's own, and then each resource's.

use giveway_api::{Action, Status};
use giveway_common::metrics::{Page, Value, count, flag};

use crate::engine::metrics::{add_gauges, labels_of};
use crate::resources;

/// The kinds of limit that can be in force.
const RESTRAINTS: [Action; 10] = [
    Action::Throttle,
    Action::Freeze,
    Action::RequestEviction,
    Action::PrioritizeDisk,
    Action::LimitDisk,
    Action::CapMemory,
    Action::YieldLink,
    Action::NarrowCache,
    Action::AvoidCpus,
    Action::ReserveCores,
];

pub fn render(status: &Status) -> String {
    let mut page = Page::default();
    add_agent(&mut page, status);
    add_controller(&mut page, status);
    resources::add_metrics(&mut page, status);
    page.render("giveway")
}

fn add_agent(page: &mut Page, Status { agent, probes, protections, cgroups, .. }: &Status) {
    page.add("build_info", "The agent's release.", &[("version", &agent.version)], flag(true));
    let help = "Whether the last reload of the config was accepted.";
    page.add("config_last_reload_successful", help, &[], flag(agent.config_error.is_none()));
    let help = "Samples lost because a BPF map was full or memory was short.";
    page.add("probe_dropped_samples", help, &[], count(probes.dropped_samples));
    for known in protections {
        let labels = [("protection", known.name.as_str())];
        page.add(
            "protection_active",
            "Whether a protection is active.",
            &labels,
            flag(known.active),
        );
    }
    for cgroup in cgroups {
        let labels = labels_of(cgroup, &[("class", cgroup.class.name())]);
        page.add("cgroup_info", "A cgroup's class.", &labels, flag(true));
    }
}

fn add_controller(page: &mut Page, Status { reclaimable, controller, .. }: &Status) {
    let cpus = Value::Gauge(reclaimable.cpu_millis as f64 / 1e3);
    page.add("reclaimable_cpus", "CPUs that batch may use.", &[], cpus);
    let (missing, problems) = (controller.missing.len() as u64, controller.problems.len() as u64);
    add_gauges(
        page,
        &[],
        &[
            (
                "reclaimable_memory_bytes",
                "Memory that batch may use.",
                Some(reclaimable.memory_bytes),
            ),
            (
                "admitting",
                "Whether the node takes new batch work.",
                Some(controller.admitting.into()),
            ),
            ("dry_run", "Whether decisions are only logged.", Some(controller.dry_run.into())),
            ("missing_sources", "Sources of measurements that cannot be read.", Some(missing)),
            ("controller_problems", "Settings and files that cannot be written.", Some(problems)),
        ],
    );
    for action in RESTRAINTS {
        let in_force = controller.restraints.iter().filter(|r| r.action == action).count();
        let (help, labels) =
            ("Limits that are now in force on batch.", [("action", action.name())]);
        page.add("restraints", help, &labels, Value::Gauge(in_force as f64));
    }
    // A series that began above 0 would hide its first increase.
    for action in Action::KNOWN.iter().map(|action| action.name()) {
        let taken = count(controller.actions.get(action).copied().unwrap_or(0));
        page.add(
            "controller_decisions",
            "The controller's decisions.",
            &[("action", action)],
            taken,
        );
    }
}

#[cfg(test)]
mod tests {
    use giveway_api::Cgroup;

    use super::*;
    use crate::wire;

    fn page_of(cgroup: Cgroup) -> String {
        render(&wire!(Status { cgroups: vec![cgroup] }))
    }

    #[test]
    fn a_name_cannot_leave_its_label() {
        let page = page_of(wire!(Cgroup { path: "/a\"} 1\n\x1b\\".into() }));
        assert!(
            page.contains(r#"giveway_cgroup_info{cgroup="/a\"} 1�0a�1b\\",class="normal"} 1"#),
            "{page}"
        );
    }

    #[test]
    fn the_dashboard_and_the_alerts_ask_only_for_what_is_served() {
        let status = r#"{
            "protections": [{}],
            "resources": {"links": [{}], "file_systems": [{}]},
            "cgroups": [{"usage": {}, "throttling": {}, "io": {"devices": [{}]}}]}"#;
        let page = render(&serde_json::from_str(status).unwrap());
        let queries = concat!(
            include_str!("../../../deploy/monitoring/dashboard.json"),
            include_str!("../../../deploy/monitoring/alerts.yml")
        );
        let missing_metrics = giveway_common::metrics::missing_metrics(queries, "giveway_", &page);
        assert!(
            missing_metrics.iter().all(|name| name.starts_with("giveway_cluster_")),
            "{missing_metrics:?}"
        );
    }

    #[test]
    fn every_released_metric_is_there() {
        let status =
            serde_json::from_str(include_str!("../../../tests/released/status.json")).unwrap();
        let page = render(&status);
        let names = include_str!("../../../tests/released/metrics.txt").lines();
        assert_eq!(Vec::from_iter(names.filter(|line| !page.contains(line))), [""; 0]);
    }
}
