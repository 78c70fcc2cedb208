//! `tools/bench --traces`: how much giveway lends of recorded hosts, what a fleet of them reaches, and how
//! well jobs fare on them.

use std::path::Path;
use std::process::Command;

use anyhow::{Result, ensure};
use comfy_table::{Table, presets};

use crate::command::built;
use crate::parallel::on_every_core;
use crate::replay;
use crate::traces::{self, Half, SERIES_PER_HOST, Set, Trace, WARM_UP};

const HOUR: usize = 60;
/// The simple rule lends all but the last hour's peak, this margin on it, and this reserve.
const MARGIN: f64 = 0.1;
const RESERVE: f64 = 0.05;

/// Sums over minutes. An oracle lends all but the next hour's peak.
#[derive(Clone, Copy, Default)]
struct Score {
    lent: f64,
    oracle: f64,
    broken: usize,
    offers: usize,
}

fn peak(demand: &[f64]) -> f64 {
    demand.iter().copied().fold(0.0, f64::max)
}

impl Score {
    fn add(&mut self, demand: &[f64], offer_at: impl Fn(usize) -> f64) {
        for minute in WARM_UP..demand.len() - HOUR {
            let (offer, free) = (offer_at(minute), 1.0 - peak(&demand[minute + 1..][..HOUR]));
            (self.lent, self.oracle) = (self.lent + offer, self.oracle + free);
            (self.broken, self.offers) = (self.broken + usize::from(offer > free), self.offers + 1);
        }
    }

    fn cells(self) -> [String; 2] {
        let broken = 100.0 * self.broken as f64 / self.offers as f64;
        [format!("{:.3}", self.lent / self.oracle), format!("{broken:.2}%")]
    }
}

/// Giveway's and the simple rule's, for CPU and then for memory.
fn scores(hosts: &[Trace]) -> Result<[[Score; 2]; 2]> {
    let replay = |host: &Trace| {
        let idle = vec![0.0; host.cpu.len()];
        let demands = [&host.cpu[..], host.memory.as_ref().unwrap_or(&idle)];
        replay::budgets(Command::new("giveway"), demands, 60, "")
    };
    let mut scores = [[Score::default(); 2]; 2];
    for (host, budgets) in hosts.iter().zip(on_every_core(hosts, replay)) {
        let resources = [Some(&host.cpu), host.memory.as_ref()].into_iter().zip(budgets?);
        for ((demand, budgets), [own, simple]) in resources.zip(&mut scores) {
            let Some(demand) = demand else { continue };
            own.add(demand, |minute| budgets[minute].reclaimable);
            let last_hour = |minute: usize| peak(&demand[minute + 1 - HOUR..=minute]);
            simple.add(demand, |at| (1.0 - RESERVE - (1.0 + MARGIN) * last_hour(at)).max(0.0));
        }
    }
    Ok(scores)
}

pub fn measure(dir: &Path) -> Result<()> {
    let (sets, mut table) = (Set::all_in(dir)?, Table::new());
    table.load_preset(presets::ASCII_MARKDOWN).set_header([
        "traces",
        "series a host",
        "half",
        "hosts",
        "resource",
        "giveway lends",
        "broken",
        "simple rule lends",
        "broken",
    ]);
    for (set, series) in sets.iter().flat_map(|set| [(set, SERIES_PER_HOST), (set, 1)]) {
        for (half, half_name) in [(Half::HeldOut, "held out"), (Half::Tuning, "tuning")] {
            let hosts = set.hosts(half, series);
            let rows = ["CPU", "memory"].into_iter().zip(scores(&hosts)?);
            for (resource, both) in rows.filter(|(_, [own, _])| own.offers > 0) {
                let labels =
                    [&set.name, &series.to_string(), half_name, &hosts.len().to_string(), resource];
                table.add_row(
                    labels
                        .map(str::to_owned)
                        .into_iter()
                        .chain(both.into_iter().flat_map(Score::cells)),
                );
            }
        }
    }
    println!("{table}\nWhat is lent is a part of what an oracle of the next hour would lend.\n");

    let fleet = built("build --example", "simulation")?;
    for set in &sets {
        ensure!(
            Command::new(&fleet).arg(&set.dir).status()?.success(),
            "the simulated fleet has failed"
        );
    }

    let has_hosts =
        |set: &Set| set.hosts(Half::HeldOut, SERIES_PER_HOST).iter().any(|it| it.memory.is_some());
    if !sets.iter().any(has_hosts) {
        println!(
            "Jobs are not simulated, as that takes {} series with memory.",
            2 * SERIES_PER_HOST
        );
        return Ok(());
    }
    let mut simulation = Command::new(built("test --no-run --bin", "giveway")?);
    simulation.args(["simulation::jobs::", "--no-capture", "--quiet"]).env(traces::VARIABLE, dir);
    ensure!(simulation.status()?.success(), "the simulation of jobs has failed");
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn one_spike_breaks_an_hour_of_offers() {
        let (mut demand, mut score) = (vec![0.2; WARM_UP + 660], Score::default());
        demand[WARM_UP + 300] = 0.7;
        score.add(&demand, |_| 0.6);
        assert_eq!(score.cells(), ["0.800", "10.00%"]);
    }
}
