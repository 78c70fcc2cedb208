//! The scheduler's metrics, and each cgroup's use of CPUs and waits for them.

use giveway_api::{Cgroup, Mode, Status};
use giveway_common::metrics::{Page, Value, count, flag, seconds};

use crate::engine::metrics::{histogram, labels_of};

pub fn add(page: &mut Page, Status { scheduler, cgroups, .. }: &Status) {
    for mode in [Mode::SchedExt, Mode::Fallback, Mode::Observe] {
        let in_force = flag(mode == scheduler.mode);
        page.add("mode", "1 for the mode that is in force.", &[("mode", mode.name())], in_force);
    }
    let help = "Times that the kernel has unloaded the scheduler.";
    page.add("scheduler_ejections", help, &[], count(scheduler.ejections));
    for (decision, &taken) in &scheduler.decisions {
        let help = "The scheduler's decisions.";
        page.add("scheduler_decisions", help, &[("decision", decision)], count(taken));
    }
    cgroups.iter().for_each(|cgroup| add_cgroup(page, cgroup));
}

fn add_cgroup(page: &mut Page, cgroup: &Cgroup) {
    let (labels, time) = (&labels_of(cgroup, &[]), |ns| Value::Counter(seconds(ns)));
    if let Some(usage) = &cgroup.usage {
        page.add(
            "cpu_usage_seconds",
            "CPU time since the cgroup was made.",
            labels,
            time(usage.cpu_ns),
        );
    }
    let runq = &cgroup.runq;
    for (after, delay) in [("wakeup", &runq.after_wakeup), ("preemption", &runq.after_preemption)] {
        let labels = labels_of(cgroup, &[("after", after)]);
        page.add("runq_delay_seconds", "Waits for a CPU.", &labels, histogram(delay));
    }
    let help = "Time spent waiting for a CPU that ran batch.";
    page.add("runq_behind_batch_seconds", help, labels, time(runq.behind_batch_ns));
    if let Some(throttling) = &cgroup.throttling {
        let help = "Periods of cpu.max in which the cgroup ran.";
        page.add("cpu_periods", help, labels, count(throttling.periods));
        let help = "Periods of cpu.max in which the cgroup ran out of quota.";
        page.add("cpu_throttled_periods", help, labels, count(throttling.throttled_periods));
        let help = "Time that the cgroup spent out of quota.";
        page.add("cpu_throttled_seconds", help, labels, time(throttling.throttled_ns));
    }
}
