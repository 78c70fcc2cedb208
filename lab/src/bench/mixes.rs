//! `tools/bench --mixes`: how often giveway's scheduler shares the CPUs as EEVDF does.

use anyhow::{Result, ensure};

use crate::mix::{self, Difference};
use crate::parallel::on_every_core;
use crate::vm::Machine;

const SEEDS_FOR_EACH_GUEST: usize = 10;
const AGREES: &str = "agrees";
const UNREPEATABLE: &str = "differs, but so do two runs under EEVDF:";

pub fn compare(machine: &Machine, count: u64) -> Result<()> {
    let seeds = Vec::from_iter((0..count).map(|seed| seed.to_string()));
    let lines_for = |seeds: &&[String]| {
        let (command, mut lines) = (["giveway-lab", "mixes"].map(String::from), Vec::new());
        let ending =
            machine.run_with(&[&command, *seeds].concat(), |line| lines.push(line.to_owned()))?;
        println!("{}", lines.join("\n"));
        ensure!(ending.status == 0, "a guest failed");
        Ok(lines)
    };
    let batches = Vec::from_iter(seeds.chunks(SEEDS_FOR_EACH_GUEST));
    let lines = on_every_core(&batches, lines_for).into_iter().collect::<Result<Vec<_>>>()?;
    let [agreeing, unrepeatable] = [AGREES, UNREPEATABLE]
        .map(|verdict| lines.iter().flatten().filter(|line| line.ends_with(verdict)).count());
    println!(
        "{agreeing} of {count} mixes agree. In {unrepeatable} of the rest, two runs under EEVDF differ too."
    );
    println!("These figures are emulated.");
    Ok(())
}

/// Prints a line for each mix that agrees, and the whole of each that does not.
pub fn compare_in_guest(seeds: &[u64]) -> Result<()> {
    ensure!(crate::vm::in_guest(), "mixes run only in a guest");
    for (seed, difference) in seeds.iter().zip(mix::compare(seeds)?) {
        match difference {
            None => println!("Mix {seed} {AGREES}"),
            Some(Difference { table, is_unrepeatable: true }) => {
                println!("Mix {seed} {UNREPEATABLE}\n{table}")
            }
            Some(Difference { table, .. }) => println!("Mix {seed} differs:\n{table}"),
        }
    }
    Ok(())
}
