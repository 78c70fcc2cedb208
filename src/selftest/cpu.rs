//! The checks of CPU time: a service's latency, weights, limits, and the probe of waits.

use std::thread::sleep;
use std::time::Duration;

use anyhow::Result;
use giveway_api::Class;

use super::line::Line;
use super::rig::{Rig, cpus_used};
use crate::sandbox::Process;
use crate::sandbox::load::{Kind, Load};
use crate::text::{duration, percent};

const REQUESTS: Kind = Kind::Requests { gap: Duration::from_millis(1) };
/// Rounds with and without batch take turns, and the medians count, so that one burst spoils nothing.
const ROUNDS: usize = 3;
/// With a p99 above this on its quietest CPUs, a host has a fault that batch has no part in.
const ALONE_NS_MAX: u64 = 20_000_000;
/// Batch may double the p99, and add this. A service that is not protected waits for milliseconds.
const SLACK_NS: u64 = 250_000;
/// With less of its CPUs than this, batch has hardly been there.
const BATCH_SHARE_MIN: f64 = 0.2;
const SHARE_TIME: Duration = Duration::from_secs(4);
/// How far a share may be from what it should be, as a part of that.
const TOLERANCE: f64 = 0.15;
const BUG: &str =
    "run it again on a quiet host. If it still fails, report it as a bug, with this result";

pub fn baseline(rig: &mut Rig) -> Result<Line> {
    let alone = rig.measure(REQUESTS, &rig.cpus, 2)?.p99_ns;
    let line = |finding| Line::passed(finding).with("alone_p99_ns", alone as f64);
    if alone > ALONE_NS_MAX {
        return Ok(line(format!("even alone, a test service has a p99 of {}", duration(alone))).failed_if(
            true,
            "look for what outranks services, such as real-time tasks or a hypervisor that steals time",
        ));
    }
    let _hog = rig.hog(&rig.cgroup("unlabelled", Class::Normal)?, &rig.cpus)?;
    let beside = rig.measure(REQUESTS, &rig.cpus, 2)?.p99_ns;
    let finding = format!(
        "a test service has a p99 of {} alone, and of {} beside work that is not labelled batch",
        duration(alone),
        duration(beside)
    );
    Ok(line(finding).with("unprotected_p99_ns", beside as f64))
}

pub fn protection(rig: &mut Rig) -> Result<Line> {
    if let Some(line) = rig.without_protection() {
        return Ok(line);
    }
    let (batch, mut alone, mut beside, mut share) = (rig.batch()?, [0; ROUNDS], [0; ROUNDS], 0.0);
    for round in 0..ROUNDS {
        alone[round] = rig.measure(REQUESTS, &rig.cpus, 2)?.p99_ns;
        let _hog = rig.hog(&batch, &rig.cpus)?;
        let ([used], outcome) = cpus_used([&batch], || rig.measure(REQUESTS, &rig.cpus, 2))?;
        beside[round] = outcome.p99_ns;
        share += used / (rig.cpus.len() * ROUNDS) as f64;
    }
    let [alone, beside] = [alone, beside].map(|mut all| *all.select_nth_unstable(ROUNDS / 2).1);
    Ok(judge_protection(alone, beside, share))
}

/// The share is of the CPUs that batch was given.
pub fn if_batch_ran(share: f64, line: Line) -> Line {
    if share >= BATCH_SHARE_MIN {
        return line;
    }
    Line::not_available(
        format!("batch got only {} of its CPUs, which proves nothing", percent(Some(share))),
        "see whether `giveway explain` has a restraint on batch, or try when the host is quieter",
    )
}

fn judge_protection(alone: u64, beside: u64, batch_share: f64) -> Line {
    if alone > ALONE_NS_MAX {
        let finding =
            format!("its p99 is {} without batch, which would hide any harm", duration(alone));
        return Line::not_available(finding, "find what keeps it waiting, as for the baseline");
    }
    let line = if_batch_ran(
        batch_share,
        Line::passed(format!(
            "its p99 is {} beside batch and {} without, and batch got {} of its CPUs",
            duration(beside),
            duration(alone),
            percent(Some(batch_share))
        )),
    );
    line.failed_if(
        beside > 2 * alone + SLACK_NS,
        "see the line for the scheduler. If that has passed, report a bug",
    )
    .with("alone_p99_ns", alone as f64)
    .with("protected_p99_ns", beside as f64)
    .with("batch_share", batch_share)
}

/// The agent turns the CPU controller on for the batch cgroup and its siblings, and off again.
fn without_controller(rig: &Rig) -> Result<Option<Line>> {
    if !rig.mount.root().lists("cgroup.controllers", "cpu")? {
        return Ok(Some(Line::failed(
            "cgroup v2 has no CPU controller, so weights, limits and cpu.idle do not apply",
            "boot with systemd.unified_cgroup_hierarchy=1 cgroup_no_v1=all",
        )));
    }
    rig.batch().map(|_| rig.without_protection())
}

/// What a hog gets of one CPU, under each of these values. The cgroups go at once, since the agent leaves a
/// controller on while any cgroup has a setting of it.
fn shares<const N: usize>(rig: &Rig, file: &str, values: [&str; N]) -> Result<[f64; N]> {
    let names: [_; N] = std::array::from_fn(|index| format!("share-{index}"));
    let dirs = names.each_ref().map(|name| rig.sandbox.top.child(name));
    let measure = || {
        let mut hogs = Vec::new();
        for (name, value) in names.iter().zip(values) {
            let dir = rig.cgroup(name, Class::Normal)?;
            dir.write(file, value).and_then(|()| rig.sync())?;
            hogs.push(rig.hog(&dir, &rig.cpus[..1])?);
        }
        cpus_used(dirs.each_ref(), || {
            sleep(SHARE_TIME);
            Ok(())
        })
    };
    let outcome = measure();
    dirs.iter().for_each(|dir| _ = std::fs::remove_dir(dir.path()));
    outcome.map(|(used, ())| used)
}

fn is_off(actual: f64, expected: f64) -> bool {
    !((1.0 - TOLERANCE) * expected..=(1.0 + TOLERANCE) * expected).contains(&actual)
}

pub fn weights(rig: &mut Rig) -> Result<Line> {
    if let Some(line) = without_controller(rig)? {
        return Ok(line);
    }
    let [light, heavy] = shares(rig, "cpu.weight", ["100", "300"])?;
    let ratio = heavy / light.max(1e-3);
    let line = Line::passed(format!("weights of 300 and 100 shared a CPU as {ratio:.2} to 1"));
    Ok(line.failed_if(is_off(ratio, 3.0), BUG).with("ratio", ratio))
}

pub fn limits(rig: &mut Rig) -> Result<Line> {
    if let Some(line) = without_controller(rig)? {
        return Ok(line);
    }
    let [used] = shares(rig, "cpu.max", ["20000 100000"])?;
    let line =
        Line::passed(format!("a cpu.max of 20% let a hog use {:.1}% of a CPU", 100.0 * used));
    Ok(line.failed_if(is_off(used, 0.2), BUG).with("cpus", used))
}

/// Two processes on one CPU each wait for half of the time.
pub fn probe(rig: &mut Rig) -> Result<Line> {
    if let Some(line) = rig.without_agent() {
        return Ok(line);
    }
    let dir = rig.cgroup("waiting", Class::Normal)?;
    let load = Load { kind: Kind::Compute, cpus: rig.cpus[..1].to_vec(), time: SHARE_TIME / 2 };
    let [first, second] = [Process::load(&dir, &load, None)?, Process::load(&dir, &load, None)?];
    let Some((first, second)) = first.outcome()?.waited_ns.zip(second.outcome()?.waited_ns) else {
        let remedy = "boot a kernel built with CONFIG_SCHED_INFO=y";
        return Ok(Line::not_available("the kernel does not count waits for a CPU", remedy));
    };
    Ok(agreement(
        "of waits for a CPU",
        rig.probed(&dir)?.runq.all.total_ns,
        first + second,
        duration,
    ))
}

pub fn agreement(what: &str, probed: u64, kernel: u64, show: fn(u64) -> String) -> Line {
    Line::passed(format!(
        "giveway's probe counted {} {what}, and the kernel {}",
        show(probed),
        show(kernel)
    ))
    .failed_if(kernel == 0 || is_off(probed as f64, kernel as f64), BUG)
    .with("probe", probed as f64)
    .with("kernel", kernel as f64)
}

#[cfg(test)]
mod tests {
    use super::super::line::Verdict::{Failed, NotAvailable, Passed};
    use super::*;

    #[test]
    fn protection_counts_only_if_batch_has_run_and_the_host_is_quiet() {
        let results = [(90_000, 0.9), (3_000_000, 0.9), (50_000, 0.01)]
            .map(|(beside, share)| judge_protection(50_000, beside, share).result);
        assert_eq!(results, [Passed, Failed, NotAvailable]);
        assert_eq!(judge_protection(1 << 30, 1 << 30, 0.9).result, NotAvailable);
    }

    #[test]
    fn two_counters_that_have_seen_nothing_do_not_agree() {
        let results =
            [(95, 100), (50, 100), (0, 0)].map(|(a, b)| agreement("", a, b, duration).result);
        assert_eq!(results, [Passed, Failed, Failed]);
    }
}
