//! `giveway selftest`: a short experiment that shows whether giveway works on this host.

mod cpu;
mod disk;
mod hardware;
mod line;
mod rig;

use std::path::PathBuf;
use std::time::Instant;

use anyhow::{Result, ensure};
use giveway_common::progress::{Progress, say};
use giveway_common::terminal::{print, print_json};
use procfs::{CpuInfo, Current};

use crate::config::Config;
use crate::kernel::{privilege, signals};
use crate::text::{cpu_list, printable, unicode};
use line::{Line, Verdict};
use rig::Rig;

const FORMAT_VERSION: u32 = 1;

#[derive(clap::Args)]
pub struct Options {
    /// Print the result as JSON, which has no host or user names
    #[arg(long)]
    json: bool,
    /// Also test writes, with 2 MiB in a file in this folder. Otherwise disks are only read
    #[arg(long, value_name = "FOLDER")]
    scratch: Option<PathBuf>,
    /// Only say what would be done
    #[arg(long, conflicts_with = "json")]
    dry_run: bool,
}

type Check = fn(&mut Rig) -> Result<Line>;

/// In the order in which they run. The first needs no agent.
const CHECKS: [(&str, Check); 13] = [
    ("baseline", cpu::baseline),
    ("agent", Rig::start_agent),
    ("protection", cpu::protection),
    ("weights", cpu::weights),
    ("limits", cpu::limits),
    ("cpu_probe", cpu::probe),
    ("disk_read", disk::read),
    ("disk_write", disk::write),
    ("counters", hardware::counters),
    ("resctrl", hardware::resctrl),
    ("smt", hardware::smt),
    ("idle_states", hardware::idle_states),
    ("clock_scaling", hardware::clock_scaling),
];

pub fn run(options: &Options) -> Result<()> {
    privilege::require("a selftest")?;
    let scratch = options.scratch.as_deref().map(disk::scratch_file).transpose()?;
    let (config, cpus) = (Config::load(None)?, rig::quietest_cpus()?);
    if options.dry_run {
        return print(&plan(options, &cpus));
    }
    say(&plan(options, &cpus));
    let (interrupt, start) = (signals::listen()?, Instant::now());
    let (mut rig, mut lines) = (Rig::new(config, cpus, scratch)?, Vec::new());
    let progress = Progress::of(CHECKS.len() as u64 + 1);
    for (step, (name, check)) in (0..).zip(CHECKS) {
        progress.show(step, format!("checking {name}"));
        let line = check(&mut rig).unwrap_or_else(|error| {
            Line::failed(
                format!("{error:#}"),
                "run `giveway doctor`, and mend the lines above first",
            )
        });
        ensure!(interrupt.try_recv().is_err(), "the selftest was interrupted");
        lines.push(Line { name, ..line });
    }
    lines.push(Line { name: "scheduler", ..rig.scheduler() });
    drop((rig, progress));
    if options.json {
        print_json(&serde_json::json!({
            "version": FORMAT_VERSION,
            "giveway": env!("CARGO_PKG_VERSION"),
            "host": host(),
            "took_ms": start.elapsed().as_millis() as u64,
            "checks": lines,
        }))?;
    } else {
        print(&line::render(&lines))?;
    }
    let failed = lines.iter().filter(|line| line.result == Verdict::Failed).count();
    ensure!(failed == 0, "{failed} of {} checks failed", lines.len());
    Ok(())
}

fn plan(options: &Options, cpus: &[usize]) -> String {
    let writes = options.scratch.as_ref().map_or("It writes to no disk.".into(), |dir| {
        format!("It writes 2 MiB to a file with no name in {}.", printable(dir))
    });
    format!(
        "This takes about a minute, in cgroups of its own, and leaves nothing behind.\n\
         - If no agent runs, it runs one meanwhile. That loads the scheduler, and freezes and kills nothing.\n\
         - It competes with your services for CPU {}, which are the least busy, for up to 25 s in all.\n\
         - If the CPUs scale their clocks, it runs batch work on all of them for 2 s.\n\
         - It reads up to 2 MiB from the disk that is used most. {writes}",
        cpu_list(cpus)
    )
}

/// What a bug report needs, and nothing that says whose host it is.
fn host() -> serde_json::Value {
    let cpus = CpuInfo::current().ok();
    serde_json::json!({
        "kernel": nix::sys::utsname::uname().ok().map(|name| unicode(name.release())),
        "architecture": std::env::consts::ARCH,
        "cpu_model": cpus.as_ref().and_then(|it| it.model_name(0)),
        "cpus": cpus.as_ref().map(CpuInfo::num_cores),
    })
}
