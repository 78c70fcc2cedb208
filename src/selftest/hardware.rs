//! The checks of what only real hardware has.

use std::fs;
use std::path::{Path, PathBuf};
use std::thread::sleep;
use std::time::Duration;

use anyhow::Result;
use giveway_api::Class;

use super::cpu::if_batch_ran;
use super::line::Line;
use super::rig::{Rig, allowed_cpus, cpus_used};
use crate::kernel::host_stats::{parse_list, read_list};
use crate::resources::llc::resctrl::Resctrl;
use crate::sandbox::load::{Counts, Kind, Outcome};
use crate::text::{duration, percent};

/// A loss of speed that is less than this is not told from noise.
const NOTABLE_LOSS: f64 = 0.1;
/// The counters must be ours for this part of the time.
const COVERAGE_MIN: f64 = 0.9;
/// Long enough for a CPU to reach its deepest idle state.
const SPARSE_REQUESTS: Kind = Kind::Requests { gap: Duration::from_millis(10) };
const WAKE_NS_MAX: u64 = 2_000_000;
const NOTHING: &str = "nothing, as giveway works without that";

fn cpu_dir(cpu: usize) -> PathBuf {
    format!("/sys/devices/system/cpu/cpu{cpu}").into()
}

fn text(dir: &Path, file: &str) -> Option<String> {
    Some(fs::read_to_string(dir.join(file)).ok()?.trim().to_owned())
}

fn number(dir: &Path, file: &str) -> Option<u64> {
    text(dir, file)?.parse().ok()
}

fn core_of(cpu: usize) -> Vec<usize> {
    text(&cpu_dir(cpu), "topology/thread_siblings_list").map_or(vec![cpu], |list| parse_list(&list))
}

/// A load on the first CPU, alone and then beside batch on these CPUs, and batch's share of those.
fn compare(rig: &Rig, kind: Kind, others: &[usize]) -> Result<([Outcome; 2], f64)> {
    let (alone, batch) = (rig.measure(kind.clone(), &rig.cpus[..1], 2)?, rig.batch()?);
    let _hog = rig.hog(&batch, others)?;
    let ([used], beside) = cpus_used([&batch], || rig.measure(kind, &rig.cpus[..1], 2))?;
    Ok(([alone, beside], used / others.len() as f64))
}

/// Judges the part of its speed that work loses to batch on these CPUs.
fn with_loss(rig: &Rig, others: &[usize], judge: impl Fn(f64) -> Line) -> Result<Line> {
    let ([alone, beside], share) = compare(rig, Kind::Compute, others)?;
    Ok(if_batch_ran(share, judge((1.0 - beside.steps / alone.steps).max(0.0))))
}

pub fn counters(rig: &mut Rig) -> Result<Line> {
    // With two kinds of core, the kernel's generic events are those of the big ones.
    let big = read_list("/sys/devices/cpu_core/cpus");
    let cpu = allowed_cpus()?.into_iter().find(|cpu| big.contains(cpu)).unwrap_or(rig.cpus[0]);
    let outcome = rig.measure(Kind::Counted, &[cpu], 1)?;
    Ok(match outcome.counts {
        Some(counts) => judge_counts(&counts, outcome.steps),
        None => Line::not_available(
            "this machine has no hardware counters, as is usual in a guest",
            NOTHING,
        ),
    })
}

/// Each step takes several instructions.
fn judge_counts(&Counts { cycles, instructions, coverage }: &Counts, steps: f64) -> Line {
    Line::passed(format!(
        "a known loop counted {cycles} cycles and {instructions} instructions, and had the counters for {} of its time",
        percent(Some(coverage))
    ))
    .failed_if(coverage < COVERAGE_MIN, "stop the profiler or the monitor that holds the other counters")
    .failed_if(cycles == 0 || (instructions as f64) < steps, "set controller.counters = \"off\", as they count wrongly")
    .with("cycles", cycles as f64)
    .with("instructions", instructions as f64)
    .with("coverage", coverage)
}

/// Reads that fit in the whole cache must slow down when they may use only a sliver of it.
pub fn resctrl(rig: &mut Rig) -> Result<Line> {
    let Ok(resctrl) = Resctrl::read(&rig.config.cache.path) else {
        let remedy = "nothing, unless you want [cache]. Then set cache.enabled, and `giveway doctor` says why";
        return Ok(Line::not_available("resctrl is not mounted, or cannot be used", remedy));
    };
    let size = text(&cpu_dir(rig.cpus[0]), "cache/index3/size");
    let kib = size.and_then(|size| size.strip_suffix('K')?.parse::<usize>().ok());
    let Some(kib) = kib.filter(|_| resctrl.names().iter().any(|name| name.starts_with("L3")))
    else {
        return Ok(Line::not_available("this CPU cannot divide its L3 cache", NOTHING));
    };
    let group = rig.sandbox.resctrl_group(&rig.config.cache.path)?;
    let speed_with = |share| {
        let schemata = resctrl.schemata(share, None);
        let of_cache = schemata.split_inclusive('\n').filter(|line| line.starts_with("L3"));
        group.write("schemata", &String::from_iter(of_cache))?;
        let kind = Kind::Chase { bytes: kib << 9, group: group.path().to_owned() };
        rig.measure(kind, &rig.cpus[..1], 2).map(|outcome| outcome.steps)
    };
    let (whole, narrow) = (speed_with(100)?, speed_with(10)?);
    let loss = 1.0 - narrow / whole;
    Ok(Line::passed(format!(
        "with a tenth of the cache, reads from memory lost {} of their speed",
        percent(Some(loss))
    ))
    .failed_if(
        loss < NOTABLE_LOSS,
        "leave cache.enabled off, unless busy neighbours had filled the cache already",
    )
    .with("loss", loss))
}

pub fn smt(rig: &mut Rig) -> Result<Line> {
    let (mut siblings, allowed) = (core_of(rig.cpus[0]), allowed_cpus()?);
    siblings.retain(|cpu| *cpu != rig.cpus[0] && allowed.contains(cpu));
    if siblings.is_empty() {
        return Ok(Line::not_available("this core has one hardware thread", "nothing"));
    }
    let config = &rig.config;
    let has_remedy = config.scheduler.smt_exclusive
        || config.scheduler.smt_auto && rig.has_counters()
        || config.services.iter().any(|service| service.smt_exclusive);
    with_loss(rig, &siblings, |loss| {
        Line::passed(format!("work lost {} of its speed to batch on the other threads of its core", percent(Some(loss))))
            .failed_if(
                loss > NOTABLE_LOSS && !has_remedy,
                "set smt_exclusive for each service that cannot bear that, as smt_auto is off or has no counters",
            )
            .with("loss", loss)
    })
}

/// Batch keeps a CPU out of its idle states, so a service can wake sooner beside it than alone.
pub fn idle_states(rig: &mut Rig) -> Result<Line> {
    let cpu = &rig.cpus[..1];
    let states = fs::read_dir(cpu_dir(cpu[0]).join("cpuidle")).into_iter().flatten().flatten();
    let states = states.map(|state| state.path()).filter(|it| number(it, "disable") == Some(0));
    let Some((exit_us, name)) =
        states.filter_map(|it| number(&it, "latency").zip(text(&it, "name"))).max()
    else {
        return Ok(Line::not_available("the kernel manages no idle states here", "nothing"));
    };
    let (outcomes, share) = compare(rig, SPARSE_REQUESTS, cpu)?;
    let [idle, busy] = outcomes.map(|outcome| outcome.p50_ns);
    let line = Line::passed(format!(
        "a rare request took {} on an idle CPU and {} beside batch; the deepest state is {name}, which takes {} to leave",
        duration(idle),
        duration(busy),
        duration(exit_us * 1000)
    ))
    .failed_if(idle > busy + WAKE_NS_MAX, "turn the deepest states off with `cpupower idle-set`")
    .with("idle_p50_ns", idle as f64)
    .with("busy_p50_ns", busy as f64);
    Ok(if_batch_ran(share, line))
}

/// A governor that follows the load gets that from the scheduler, so a fault there leaves the clock low.
pub fn clock_scaling(rig: &mut Rig) -> Result<Line> {
    let dir = cpu_dir(rig.cpus[0]).join("cpufreq");
    let range = number(&dir, "scaling_min_freq").zip(number(&dir, "scaling_max_freq"));
    let Some((governor, (least, most))) = text(&dir, "scaling_governor").zip(range) else {
        return Ok(Line::not_available("the kernel does not scale the clock here", "nothing"));
    };
    if let Some(line) = rig.without_protection() {
        return Ok(line);
    }
    let hog = rig.hog(&rig.cgroup("service", Class::Normal)?, &rig.cpus[..1])?;
    sleep(Duration::from_secs(1));
    let Some(busy) = number(&dir, "scaling_cur_freq") else {
        return Ok(Line::not_available("the kernel does not tell the clock's speed", "nothing"));
    };
    drop(hog);
    let (mut others, core) = (allowed_cpus()?, core_of(rig.cpus[0]));
    others.retain(|cpu| !core.contains(cpu));
    let judge = |loss| judge_clock(&governor, [least, busy, most], loss);
    if others.is_empty() { Ok(judge(0.0)) } else { with_loss(rig, &others, judge) }
}

/// The frequencies are in kHz.
fn judge_clock(governor: &str, [least, busy, most]: [u64; 3], loss: f64) -> Line {
    Line::passed(format!(
        "under {governor}, a busy CPU ran at {} MHz of {} to {}, and lost {} of its speed to batch on all other cores",
        busy / 1000,
        least / 1000,
        most / 1000,
        percent(Some(loss))
    ))
    .failed_if(
        most > 2 * least && busy < least + (most - least) / 10,
        "choose the performance governor, and check the host's cooling and power limits",
    )
    .with("busy_khz", busy as f64)
    .with("loss", loss)
}

#[cfg(test)]
mod tests {
    use super::super::line::Verdict::{Failed, Passed};
    use super::*;

    #[test]
    fn counters_that_are_shared_or_count_too_little_fail() {
        let judge = |(instructions, coverage)| {
            judge_counts(&Counts { cycles: 900, instructions, coverage }, 100.0).result
        };
        assert_eq!([(1200, 1.0), (1200, 0.5), (0, 1.0)].map(judge), [Passed, Failed, Failed]);
    }

    #[test]
    fn a_clock_that_stays_at_its_lowest_fails_unless_it_has_no_range() {
        let clocks = [[800, 2000, 3800], [800, 810, 3800], [2000, 2000, 2000]];
        assert_eq!(
            clocks.map(|it| judge_clock("schedutil", it, 0.0).result),
            [Passed, Failed, Passed]
        );
    }
}
