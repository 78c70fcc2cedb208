//! The differential test. Seeded random mixes of cgroups and programs run under EEVDF and then under
//! giveway, with no batch label, and must get the same shares of the CPUs.

mod generate;
mod reference;

use std::fmt::Write;
use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use giveway_api::Mode;
use nix::sys::signal::Signal;

use crate::rig::{Agent, Cgroup, Meter, Process, loaded_scheduler};
use generate::{End, Mix};
use reference::Reference;
pub use reference::has_one_run_queue;

const SETTLING: Duration = Duration::from_millis(400);
const WINDOW: Duration = Duration::from_secs(2);
const TOLERANCE: f64 = 0.1;
/// A difference under this many CPUs is no difference.
const SHARE_SLACK: f64 = 0.02;
/// Nor is one under this many seconds, which is a period of `cpu.max`.
const TIME_SLACK: f64 = 0.1;

/// What one cgroup got.
struct Outcome {
    cpus: f64,
    /// For each of its programs, the seconds until it ended, or the whole window.
    lives: Vec<f64>,
}

/// How the schedulers differ in one mix.
pub struct Difference {
    /// Each cgroup's share and each program's life, under both.
    pub table: String,
    /// A second run under EEVDF differs from the first by as much.
    pub is_unrepeatable: bool,
}

/// For each seed, the difference if there is one. No scheduler may be loaded.
pub fn compare(seeds: &[u64]) -> Result<Vec<Option<Difference>>> {
    ensure!(loaded_scheduler().is_none(), "a scheduler is loaded");
    let mixes = Vec::from_iter(seeds.iter().map(|&seed| Mix::new(seed)));
    let reference = Reference::prepare()?;
    let run_fair = |mix: &Mix| run(mix, |load| reference.stand_in_for(load));
    let fair = mixes.iter().map(run_fair).collect::<Result<Vec<_>>>()?;
    let mut agent = Agent::start("")?;
    let ours = mixes.iter().map(|mix| run(mix, str::to_owned)).collect::<Result<Vec<_>>>()?;
    let scheduler = agent.status()?.scheduler;
    ensure!((scheduler.mode, scheduler.ejections) == (Mode::SchedExt, 0), "{}", agent.log());
    agent.process.stop()?;
    let judge = |((mix, fair), ours): ((&Mix, Vec<Outcome>), Vec<Outcome>)| {
        let Some(table) = difference(mix, &fair, &ours) else { return Ok(None) };
        let is_unrepeatable = difference(mix, &fair, &run_fair(mix)?).is_some();
        Ok(Some(Difference { table, is_unrepeatable }))
    };
    mixes.iter().zip(fair).zip(ours).map(judge).collect()
}

fn run(mix: &Mix, load_for: impl Fn(&str) -> String) -> Result<Vec<Outcome>> {
    let (top, mut cgroups) = (Cgroup::root().child("mix")?, Vec::<Cgroup>::new());
    let mut processes: Vec<Vec<Process>> = Vec::new();
    // Each starts alone and with no limit, because it could take very long otherwise.
    for group in &mix.groups {
        let name = group.path.rsplit('/').next().unwrap_or_default();
        let cgroup = group.parent.map_or(&top, |index| &cgroups[index]).child(name)?;
        let start = |program: &generate::Program| {
            let process = cgroup.load_under(&program.wrapper(), &load_for(&program.load))?;
            process.signal(Signal::SIGSTOP).map(|()| process)
        };
        processes.push(group.programs.iter().map(start).collect::<Result<_>>()?);
        cgroups.push(cgroup);
    }
    for (group, cgroup) in mix.groups.iter().zip(&cgroups) {
        cgroup.set("cpu.weight", group.weight)?;
        group.limit.map(|millis| cgroup.set("cpu.max", 100 * millis)).transpose()?;
    }
    let signal = |end, signal| {
        let programs = mix.groups.iter().flat_map(|group| &group.programs);
        let mut chosen = programs.zip(processes.iter().flatten()).filter(|(it, _)| it.end == end);
        chosen.try_for_each(|(_, process)| process.signal(signal))
    };
    signal(End::Never, Signal::SIGCONT)?;
    sleep(SETTLING);

    let meters = cgroups.iter().map(|it| Meter::start([it])).collect::<Result<Vec<_>>>()?;
    signal(End::Exits, Signal::SIGCONT)?;
    signal(End::IsKilled, Signal::SIGKILL)?;
    let start = Instant::now();
    let mut lives = Vec::from_iter(processes.iter().map(|all| vec![0.0; all.len()]));
    while start.elapsed() < WINDOW {
        sleep(Duration::from_millis(20));
        for (process, life) in processes.iter_mut().flatten().zip(lives.iter_mut().flatten()) {
            if process.ended()?.is_none() {
                *life = start.elapsed().as_secs_f64();
            }
        }
    }
    let outcome = |(meter, lives): (&Meter<1>, _)| Ok(Outcome { cpus: meter.cpus()?[0], lives });
    let outcomes = meters.iter().zip(lives).map(outcome).collect();
    cgroups.iter().try_for_each(|cgroup| cgroup.set("cpu.max", "max"))?;
    drop(top);
    outcomes
}

fn difference(mix: &Mix, fair: &[Outcome], ours: &[Outcome]) -> Option<String> {
    let (mut table, mut agrees) = (format!("  On {} CPUs, EEVDF against giveway:", mix.cpus), true);
    let mut row = |what: String, fair: f64, ours: f64, slack: f64| {
        let is_near = (ours - fair).abs() <= slack.max(TOLERANCE * fair);
        agrees &= is_near;
        let _ = write!(table, "\n  {} {fair:.3} {ours:.3} {what}", if is_near { ' ' } else { '!' });
    };
    for ((group, fair), ours) in mix.groups.iter().zip(fair).zip(ours) {
        let limit = group.limit.map_or(String::new(), |millis| format!(", limit {millis}m"));
        let what = format!("CPUs for {}, weight {}{limit}", group.path, group.weight);
        row(what, fair.cpus, ours.cpus, SHARE_SLACK);
        for ((program, &fair), &ours) in group.programs.iter().zip(&fair.lives).zip(&ours.lives) {
            // Before Linux 6.18, EEVDF throttles a process that has been killed.
            let fair = if program.end == End::IsKilled { fair.min(ours) } else { fair };
            row(format!("s for   {} {}", program.wrapper(), program.load), fair, ours, TIME_SLACK);
        }
    }
    (!agrees).then_some(table)
}
