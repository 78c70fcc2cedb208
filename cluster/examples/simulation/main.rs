//! The simulated fleet of `tools/bench --traces`: recorded services, generated gangs, and giveway's
//! own policies between them. docs/benchmarks.md has the method.

mod fleet;
mod jobs;
mod lender;
mod services;

use std::path::PathBuf;

use anyhow::{Context, Result};
use giveway_common::terminal::table;
use rayon::prelude::*;

use fleet::{Outcome, Setup};
use lender::Rule;

const SEEDS: u64 = 5;

fn main() -> Result<()> {
    let dir = PathBuf::from(std::env::args_os().nth(1).context("give a folder of traces")?);
    let series = services::read(&dir)?;
    let of = |rule| Setup {
        rule,
        jobs_use: 1.0,
        demand: 1.0,
        pairs_peaks: false,
        steers_long_jobs: false,
    };
    let giveway = of(Rule::Giveway);
    let light = Setup { demand: 0.7, ..giveway };
    let arms = [
        ("no colocation", of(Rule::Nothing)),
        ("a fixed night window", of(Rule::NightWindow)),
        ("Koordinator's formula", of(Rule::Koordinator)),
        ("the simple rule", of(Rule::LastHour)),
        ("giveway", giveway),
        ("giveway, complementary peaks", Setup { pairs_peaks: true, ..giveway }),
        ("giveway, long jobs steered", Setup { steers_long_jobs: true, ..giveway }),
        ("giveway, jobs use 80%", Setup { jobs_use: 0.8, ..giveway }),
        ("giveway, work for 70%", light),
        ("the same, complementary peaks", Setup { pairs_peaks: true, ..light }),
        ("the same, long jobs steered", Setup { steers_long_jobs: true, ..light }),
        ("an oracle", of(Rule::Oracle)),
    ];
    let mut rows =
        table(&["ARM", "UTILISATION", "OVER THE SEEDS", "SERVICES", "LOST", "UNMET", "REQUEUED"]);
    let mut is_target_met = false;
    for (name, setup) in arms {
        let runs: Vec<_> =
            (0..SEEDS).into_par_iter().map(|seed| fleet::run(&series, setup, seed)).collect();
        let all = |of: fn(&Outcome) -> f64| runs.iter().map(move |run| 100.0 * of(run));
        let mean = |of| all(of).sum::<f64>() / SEEDS as f64;
        let used = |run: &Outcome| run.services + run.finished;
        if name == "giveway" {
            is_target_met = mean(used) >= 80.0 && mean(|run| run.unmet) < 0.1;
        }
        rows.add_row([
            name.to_owned(),
            format!("{:.1}%", mean(used)),
            format!(
                "{:.1} to {:.1}%",
                all(used).fold(100.0, f64::min),
                all(used).fold(0.0, f64::max)
            ),
            format!("{:.1}%", mean(|run| run.services)),
            format!("{:.2}%", mean(|run| run.lost)),
            format!("{:.3}%", mean(|run| run.unmet)),
            format!("{:.2}%", mean(|run| run.requeued)),
        ]);
    }
    println!(
        "A simulated fleet of {} hosts on {dir:?}. The jobs are generated.\n{}\n",
        services::HOSTS,
        rows.trim_fmt()
    );
    let verdict = if is_target_met { "meets" } else { "misses" };
    println!("giveway {verdict} the target of 80%, with under 0.1% of samples unmet.\n");
    Ok(())
}
