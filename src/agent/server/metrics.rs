//! A status as Prometheus metrics. docs/monitoring.md lists them.

use giveway_api::{Action, Cgroup, Delay, DeviceIo, Mode, Status, Throttling};
use giveway_common::metrics::{Label, Page, Value, count, flag, seconds};

/// From 4.096 µs to 4.3 s, by fours. Each is also a bound of the probes' buckets.
const BOUNDS_NS: [u64; 11] = {
    let mut bounds = [1 << 12; 11];
    let mut index = 1;
    while index < bounds.len() {
        bounds[index] = bounds[index - 1] * 4;
        index += 1;
    }
    bounds
};

#[derive(Default)]
struct Families(Page);

pub fn render(status: &Status) -> String {
    let mut families = Families::default();
    families.add_agent(status);
    families.add_controller(status);
    super::resources::add(&mut families.0, status);
    for cgroup in &status.cgroups {
        families.add_cgroup(cgroup);
    }
    families.0.render("giveway")
}

fn histogram(delay: &Delay) -> Value {
    Value::Histogram(seconds(delay.total_ns), coarse_buckets(delay))
}

impl Families {
    fn add_agent(&mut self, Status { agent, scheduler, probes, .. }: &Status) {
        self.0.add(
            "build_info",
            "The agent's release.",
            &[("version", &agent.version)],
            flag(true),
        );
        let reloaded = flag(agent.config_error.is_none());
        self.0.add(
            "config_last_reload_successful",
            "Whether the last reload was accepted.",
            &[],
            reloaded,
        );
        for mode in [Mode::SchedExt, Mode::Fallback, Mode::Observe] {
            let in_force = flag(mode == scheduler.mode);
            self.0.add("mode", "1 for the mode in force.", &[("mode", mode.name())], in_force);
        }
        let help = "Times that the kernel has unloaded the scheduler.";
        self.0.add("scheduler_ejections", help, &[], count(scheduler.ejections));
        for (decision, &taken) in &scheduler.decisions {
            let help = "The scheduler's decisions.";
            self.0.add("scheduler_decisions", help, &[("decision", decision)], count(taken));
        }
        let help = "Samples lost because a map was full or memory was short.";
        self.0.add("probe_dropped_samples", help, &[], count(probes.dropped_samples));
    }

    fn add_controller(&mut self, Status { reclaimable, controller, .. }: &Status) {
        let cpus = Value::Gauge(reclaimable.cpu_millis as f64 / 1e3);
        self.0.add("reclaimable_cpus", "CPUs that batch may use.", &[], cpus);
        let memory = Value::Gauge(reclaimable.memory_bytes as f64);
        self.0.add("reclaimable_memory_bytes", "Memory that batch may use.", &[], memory);
        self.0.add(
            "admitting",
            "Whether new batch work is taken.",
            &[],
            flag(controller.admitting),
        );
        self.0.add(
            "dry_run",
            "Whether the controller only decides.",
            &[],
            flag(controller.dry_run),
        );
        for action in [
            Action::Throttle,
            Action::Freeze,
            Action::RequestEviction,
            Action::PrioritizeDisk,
            Action::LimitDisk,
            Action::CapMemory,
            Action::YieldLink,
            Action::NarrowCache,
            Action::AvoidCpus,
        ] {
            let in_force = controller.restraints.iter().filter(|r| r.action == action).count();
            self.0.add(
                "restraints",
                "Limits now on batch.",
                &[("action", action.name())],
                Value::Gauge(in_force as f64),
            );
        }
        // A series that began above 0 would hide its first increase.
        for action in Action::KNOWN.iter().map(|action| action.name()) {
            let taken = controller.actions.get(action).copied().unwrap_or(0);
            self.0.add(
                "controller_decisions",
                "The controller's decisions.",
                &[("action", action)],
                count(taken),
            );
        }
        let [missing, problems] =
            [controller.missing.len(), controller.problems.len()].map(|n| Value::Gauge(n as f64));
        self.0.add("missing_sources", "Sources that cannot be read.", &[], missing);
        self.0.add("controller_problems", "Changes and files that have failed.", &[], problems);
    }

    fn add_cgroup(&mut self, cgroup: &Cgroup) {
        let name = cgroup.name.as_deref().map(|name| ("name", name));
        let whose = &Vec::from_iter([("cgroup", cgroup.path.as_str())].into_iter().chain(name))[..];
        let class = ("class", cgroup.class.name());
        self.0.add("cgroup_info", "A cgroup's class.", &[whose, &[class]].concat(), flag(true));
        if let Some(usage) = &cgroup.usage {
            let used = Value::Counter(seconds(usage.cpu_ns));
            self.0.add("cpu_usage_seconds", "CPU time since the cgroup was made.", whose, used);
        }
        let runq = &cgroup.runq;
        for (after, delay) in
            [("wakeup", &runq.after_wakeup), ("preemption", &runq.after_preemption)]
        {
            let waits = histogram(delay);
            self.0.add(
                "runq_delay_seconds",
                "Waits for a CPU.",
                &[whose, &[("after", after)]].concat(),
                waits,
            );
        }
        let behind = Value::Counter(seconds(runq.behind_batch_ns));
        self.0.add(
            "runq_behind_batch_seconds",
            "Time spent waiting for a CPU that ran batch.",
            whose,
            behind,
        );
        let traffic = &cgroup.network;
        for (direction, bytes) in
            [("sent", traffic.sent_bytes), ("received", traffic.received_bytes)]
        {
            let labels = [whose, &[("direction", direction)]].concat();
            self.0.add("network_bytes", "Traffic, without loopback.", &labels, count(bytes));
        }
        self.0.add(
            "network_retransmits",
            "Times that TCP has sent again.",
            whose,
            count(traffic.retransmits),
        );
        for device in &cgroup.io.devices {
            self.add_device(whose, device);
        }
        if let Some(throttling) = &cgroup.throttling {
            self.add_throttling(whose, throttling);
        }
    }

    fn add_device(&mut self, whose: &[Label], io: &DeviceIo) {
        let labels =
            [whose, &[("device", &io.device), ("direction", io.direction.name())]].concat();
        let latency = histogram(&io.all);
        self.0.add(
            "io_latency_seconds",
            "Disk IO, from submission to completion.",
            &labels,
            latency,
        );
        let queued = Value::Counter(seconds(io.queued.total_ns));
        self.0.add(
            "io_queued_seconds",
            "The part of that before the device had it.",
            &labels,
            queued,
        );
        self.0.add("io_bytes", "Bytes moved.", &labels, count(io.bytes));
    }

    fn add_throttling(&mut self, whose: &[Label], throttling: &Throttling) {
        let Throttling { periods, throttled_periods, throttled_ns, .. } = *throttling;
        self.0.add(
            "cpu_periods",
            "Periods of cpu.max in which the cgroup ran.",
            whose,
            count(periods),
        );
        let help = "Periods in which it ran out of quota.";
        self.0.add("cpu_throttled_periods", help, whose, count(throttled_periods));
        let time = Value::Counter(seconds(throttled_ns));
        self.0.add("cpu_throttled_seconds", "Time spent out of quota.", whose, time);
    }
}

fn coarse_buckets(delay: &Delay) -> Vec<(f64, u64)> {
    let mut buckets: Vec<_> =
        BOUNDS_NS.map(seconds).into_iter().chain([f64::MAX]).map(|le| (le, 0)).collect();
    for fine in &delay.histogram {
        buckets[BOUNDS_NS.partition_point(|&bound| bound < fine.below_ns)].1 += fine.count;
    }
    buckets
}

#[cfg(test)]
mod tests {
    use giveway_api::Bucket;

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
        let unserved = giveway_common::metrics::unserved(queries, "giveway_", &page);
        assert!(unserved.iter().all(|name| name.starts_with("giveway_cluster_")), "{unserved:?}");
    }

    #[test]
    fn waits_fall_on_the_right_side_of_a_bound() {
        let bucket = |from_ns, below_ns, count| {
            wire!(Bucket { from_ns: from_ns, below_ns: below_ns, count: count })
        };
        let histogram =
            vec![bucket(3840, 4096, 1), bucket(4096, 4608, 2), bucket(1 << 35, 9 << 32, 4)];
        let counts: Vec<_> =
            coarse_buckets(&wire!(Delay { histogram: histogram })).iter().map(|b| b.1).collect();
        assert_eq!(counts, [1, 2, 0, 0, 0, 0, 0, 0, 0, 0, 0, 4]);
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
