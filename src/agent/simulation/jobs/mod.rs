//! Generated recurring jobs on a host's tide: how much of their work is finished, and how much is lost.
//! `tools/bench --traces` runs this on recorded hosts.

mod host;
mod mix;

use giveway_common::terminal::table;
use giveway_lab::parallel::on_every_core;
use giveway_lab::tide;
use giveway_lab::traces::{self, Half, SERIES_PER_HOST, Set, Trace};

use host::{Host, Tally};

const NIGHTLY: &str = "[windows]\ntime_zone = 'UTC'\nopen = ['20:00-08:00']\nwhen_closed = 'evict'";

/// What decides when a job starts. Under each, an evicted job is queued again.
#[derive(Clone, Copy, PartialEq)]
enum Start {
    /// Whenever the node admits work and a CPU is spare.
    WhenAdmitted,
    /// The same, if its usual peak, which its owner has declared, also fits in the offer of memory.
    WhenDeclaredFits,
    /// The queue of `giveway submit`.
    ByProfile,
}

#[derive(Clone, Copy)]
struct Arm {
    title: &'static str,
    start: Start,
    checkpoints: bool,
    config: &'static str,
}

/// Release 0.1.0 has no queue, sends no signal, and knows nothing of what a job has left to do.
const ARMS: [Arm; 5] = [
    Arm { title: "0.1.0's rules", start: Start::WhenAdmitted, checkpoints: false, config: "" },
    Arm {
        title: "and declared peaks",
        start: Start::WhenDeclaredFits,
        checkpoints: false,
        config: "",
    },
    Arm { title: "profiles", start: Start::ByProfile, checkpoints: false, config: "" },
    Arm { title: "and checkpoints", start: Start::ByProfile, checkpoints: true, config: "" },
    Arm {
        title: "and 2 min of grace at 1 GiB/s",
        start: Start::ByProfile,
        checkpoints: true,
        config: "controller.grace = '2m'\njobs.checkpoint_rate = '1GiB'",
    },
];

fn generated_host() -> Trace {
    let by_minute = |tide: tide::Tide, seed| {
        let samples = tide.generate(5, seed);
        Vec::from_iter(samples.into_iter().step_by(60 / tide::STEP_SECONDS))
    };
    Trace { cpu: by_minute(tide::CPU, 1), memory: Some(by_minute(tide::MEMORY, 2)) }
}

fn recorded_hosts() -> Option<Vec<Trace>> {
    let sets = Set::all_in(std::env::var_os(traces::VARIABLE)?.as_ref()).unwrap();
    let hosts = sets.iter().flat_map(|set| set.hosts(Half::HeldOut, SERIES_PER_HOST));
    Some(hosts.filter(|host| host.memory.is_some()).collect())
}

#[test]
fn profiles_lose_less_work_than_starting_every_job_that_is_admitted() {
    let (hosts, sizes) = match recorded_hosts() {
        Some(hosts) => (hosts, &[128, 256][..]),
        None => (vec![generated_host()], &[256][..]),
    };
    let hosts = Vec::from_iter((0..).zip(hosts));
    let mut rows =
        table(&["GiB", "WINDOW", "RULES", "FINISHED", "OF LONG JOBS", "LOST", "EVICTIONS", "JOBS"]);
    let mut is_better = true;
    for (&gib, windows) in sizes.iter().flat_map(|gib| [(gib, ""), (gib, NIGHTLY)]) {
        let tallies = ARMS.map(|arm| {
            let run = |(seed, trace): &(u64, Trace)| Host::new(arm, gib, windows, *seed).run(trace);
            on_every_core(&hosts, run).into_iter().fold(Tally::default(), Tally::plus)
        });
        for (arm, tally) in ARMS.iter().zip(&tallies) {
            let hours = |cpu_ms: u64| format!("{:.0}", cpu_ms as f64 / 3.6e6);
            rows.add_row([
                gib.to_string(),
                if windows.is_empty() { "none" } else { "nightly" }.into(),
                arm.title.into(),
                hours(tally.finished_ms),
                hours(tally.finished_long_ms),
                hours(tally.lost_ms),
                tally.evictions.to_string(),
                tally.jobs.to_string(),
            ]);
        }
        is_better &= tallies[2..].iter().all(|tally| tally.lost_ms <= tallies[0].lost_ms);
    }
    println!(
        "{}\nWork is in CPU hours, on {} simulated hosts. The jobs are generated.",
        rows.trim_fmt(),
        hosts.len()
    );
    assert!(is_better);
}
