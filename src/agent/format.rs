//! The agent's state and decisions in words, for the log and every view.

use giveway_api::{Cgroup, Controller, Decision, Evidence, Mode, Origin, Signal, Vitals};

use crate::text::{bytes, duration, local_time, printable, rate};

/// The step, then its measurement and its culprits, if it has them.
pub fn decision(decision: &Decision) -> Vec<String> {
    let mut lines = vec![match &decision.cgroup {
        Some(cgroup) => format!("{cgroup}: {}", decision.detail),
        None => decision.detail.clone(),
    }];
    if let Some(evidence) = decision.evidence.as_ref().filter(|e| e.signal != Signal::Window) {
        let whose = evidence.service.as_deref().unwrap_or("the host");
        lines.push(format!("{whose}: {}", measurement(evidence)));
        let culprits: Vec<_> = evidence
            .culprits
            .iter()
            .map(|c| format!("{} {:.0}%", c.cgroup, 100.0 * c.share))
            .collect();
        lines.extend((!culprits.is_empty()).then(|| format!("culprits: {}", culprits.join(", "))));
    }
    lines.iter().map(printable).collect()
}

/// Decisions as they are stored, where nothing else says whether they were carried out.
pub fn as_taken(decisions: &[Decision], is_dry_run: bool) -> Vec<Decision> {
    let mut taken = decisions.to_vec();
    taken.iter_mut().filter(|_| is_dry_run).for_each(|it| it.detail.insert_str(0, "dry run: "));
    taken
}

/// A decision on one line, for a place that already names its job.
pub fn without_cgroup(step: &Decision) -> String {
    let cause = step.evidence.as_ref().map(|it| format!(" ({})", cause(it, it.service.as_deref())));
    printable(format!("{}{}", step.detail, cause.unwrap_or_default()))
}

/// Why a job must go. `service` is what to call the one that it harms.
pub fn cause(evidence: &Evidence, service: Option<&str>) -> String {
    match (evidence.signal, service) {
        (Signal::Window, _) => "no time window is open".to_owned(),
        (_, Some(service)) => format!("it harms {}: {}", printable(service), measurement(evidence)),
        (_, None) => measurement(evidence),
    }
}

/// A decision on several lines, the first with its time.
pub fn entry(step: &Decision) -> String {
    let time = local_time(step.at_unix_ms, "%F %T");
    format!("{time}  {}", decision(step).join(&format!("\n{:21}  ", "")))
}

pub fn measurement(evidence: &Evidence) -> String {
    let time = |seconds: f64| duration((seconds * 1e9).round() as u64);
    let (name, show): (_, &dyn Fn(f64) -> String) = match evidence.signal {
        Signal::RunqP99 => ("run-queue p99", &time),
        Signal::IoP99 => ("disk p99", &time),
        Signal::ReclaimStall => ("reclaim stalls", &|seconds| format!("{}/s", time(seconds))),
        Signal::Cpi => ("cycles an instruction", &|cpi| format!("{cpi:.2}")),
        Signal::MemoryAvailable => ("available memory", &|count| bytes(count as u64)),
        Signal::OnlineTraffic => ("online traffic", &|count| rate(count as u64)),
        Signal::SpaceAvailable => ("available space", &|count| bytes(count as u64)),
        Signal::InodesAvailable => ("available inodes", &|count| format!("{count}")),
        _ => ("own signal", &|value| format!("{}", value as f32)),
    };
    let place = evidence.device.as_ref().map(|device| format!(" on {device}")).unwrap_or_default();
    let threshold = match evidence.threshold {
        Some(threshold) => format!(", threshold {}", show(threshold)),
        None if evidence.signal == Signal::OnlineTraffic => String::new(),
        None => ", no threshold yet".to_owned(),
    };
    printable(format!("{name}{place} {}{threshold}", show(evidence.measured)))
}

/// The service that is nearest to one of its thresholds comes last.
pub fn by_nearness_to_threshold(a: &Vitals, b: &Vitals) -> std::cmp::Ordering {
    let nearness = |service: &Vitals| {
        let shares = service.signals.iter().filter_map(|it| Some(it.measured / it.threshold?));
        shares.fold(0.0, f64::max)
    };
    nearness(a).total_cmp(&nearness(b))
}

pub fn missing(source: &str, why: &str) -> String {
    printable(format!("not measured: {source} ({why})"))
}

pub fn mode(mode: Mode) -> String {
    let meaning = match mode {
        Mode::SchedExt => "batch gives way at once",
        Mode::Fallback => "cpu.idle alone holds batch back",
        _ => "only measuring",
    };
    format!("Mode: {} ({meaning})", mode.name())
}

pub fn admission(controller: &Controller) -> String {
    let state = controller
        .not_admitting_because
        .as_ref()
        .map_or("yes".to_owned(), |why| format!("no, {why}"));
    printable(format!(
        "Admitting batch: {state}{}",
        if controller.dry_run { " (dry run)" } else { "" }
    ))
}

/// Whether a list shows it without being asked for all.
pub fn is_notable(cgroup: &Cgroup) -> bool {
    matches!(cgroup.origin, Origin::Label | Origin::Rule)
        || cgroup.name.is_some()
        || cgroup.path.matches('/').count() == 1
}

pub fn title(cgroup: &Cgroup) -> String {
    printable(cgroup.name.as_ref().unwrap_or(&cgroup.path))
}

/// It is 0 where nothing has waited.
pub fn percentile(ns: u64) -> String {
    if ns == 0 { "-".to_owned() } else { duration(ns) }
}

pub fn share(part: u64, whole: u64) -> Option<f64> {
    (whole > 0).then(|| part as f64 / whole as f64)
}
