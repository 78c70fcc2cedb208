//! `giveway replay`, on two weeks of generated load. It needs no guest.

use std::process::Command;

use anyhow::Result;
use giveway_lab::replay::{self, Budget};
use giveway_lab::tide::{CPU, MEMORY, STEP_SECONDS};

const DAYS: usize = 14;
const MINUTE: usize = 60 / STEP_SECONDS;

fn replay([cpu, memory]: &[Vec<f64>; 2], config: &str) -> Result<[Vec<Budget>; 2]> {
    let giveway = Command::new(env!("CARGO_BIN_EXE_giveway"));
    replay::budgets(giveway, [cpu, memory], STEP_SECONDS, config)
}

fn mean(values: impl ExactSizeIterator<Item = f64>) -> f64 {
    let count = values.len() as f64;
    values.sum::<f64>() / count
}

/// Its threshold, less the last five minutes' mean use, with nothing reserved for the system.
fn koordinator_lends(demand: &[f64], threshold: f64) -> f64 {
    mean(
        demand
            .windows(5 * MINUTE)
            .map(|recent| (threshold - mean(recent.iter().copied())).max(0.0)),
    )
}

#[test]
fn demand_seldom_passes_the_prediction_and_more_is_lent_than_by_koordinator() -> Result<()> {
    for seed in 1..=3 {
        let demands = [CPU.generate(DAYS, seed), MEMORY.generate(DAYS, seed + 100)];
        let results = replay(&demands, "")?;
        for (index, (name, threshold)) in [("CPU", 0.60), ("memory", 0.65)].into_iter().enumerate()
        {
            let (demand, results) = (&demands[index], &results[index]);
            assert_eq!(results.len(), demand.len());
            // Each minute's peak, against what was predicted before that minute began.
            let minutes =
                demand.chunks(MINUTE).skip(1).zip(results.iter().skip(MINUTE - 1).step_by(MINUTE));
            let passed = mean(
                minutes.map(|(minute, before)| minute.iter().any(|&d| d > before.predicted).into()),
            );
            let (lent, theirs) = (
                mean(results.iter().map(|it| it.reclaimable)),
                koordinator_lends(demand, threshold),
            );
            println!(
                "seed {seed}, {name}: passed in {:.2}% of minutes; lent {:.1}%, Koordinator {:.1}%",
                100.0 * passed,
                100.0 * lent,
                100.0 * theirs
            );
            assert!(passed < 0.01 && lent > theirs);
        }
    }
    Ok(())
}

#[test]
fn another_config_gives_other_plans() -> Result<()> {
    let demands = [CPU.generate(1, 1), MEMORY.generate(1, 1)];
    let [cpu, _] = replay(&demands, "[windows]\ntime_zone = 'UTC'\nopen = ['01:00-06:00']")?;
    let lending: Vec<_> =
        (0..24).filter(|hour| cpu[hour * 60 * MINUTE].reclaimable > 0.0).collect();
    assert_eq!(lending, [1, 2, 3, 4, 5]);
    Ok(())
}
