//! `giveway-cluster plan` against a real Prometheus, beside `giveway replay` of the same data.

use std::process::Command;

use giveway_lab::cluster::{Past, Prometheus};
use giveway_lab::command::run;
use giveway_lab::replay;
use giveway_lab::tide::{self, CPU, MEMORY};

use crate::support::*;

const DAYS: usize = 7;
const SCRAPE_SECONDS: usize = 30;
const PER_HOUR: usize = 3600 / SCRAPE_SECONDS;

#[test]
fn a_plan_agrees_with_replay_in_pages_and_names_a_gap() -> Result<()> {
    let load = |seed: u64| {
        [(CPU, seed), (MEMORY, !seed)]
            .map(|(of, seed)| tide::means(&of.generate(DAYS, seed), SCRAPE_SECONDS))
    };
    let (whole, mut broken) = ([1, 2, 3].map(load), load(4));
    broken[0][30 * PER_HOUR..33 * PER_HOUR].fill(f64::NAN);
    let pools = whole.iter().map(|load| ("web", load)).chain([("db", &broken)]);
    let hosts = pools.enumerate().map(|(index, (pool, [cpu, memory]))| Past {
        labels: format!(r#"instance="{pool}-{index}",pool="{pool}""#),
        demands: [cpu, memory],
        cpus: 2,
        has_cadvisor: true,
    });
    // It refuses a query for even two days of these hosts.
    let _prometheus = Prometheus::with(hosts, SCRAPE_SECONDS, "--query.max-samples 5000")?;
    let plan = |more: &str| {
        let url = Prometheus::URL;
        run(&format!(
            "env TZ=UTC giveway-cluster plan --prometheus {url} --until 2026-01-12 --days {DAYS} {more}"
        ))
    };

    let mut replayed = [0.0; 2];
    for [cpu, memory] in &whole {
        let budgets = replay::budgets(Command::new("giveway"), [cpu, memory], SCRAPE_SECONDS, "")?;
        for (mean, budgets) in replayed.iter_mut().zip(budgets) {
            *mean += budgets.iter().map(|it| it.reclaimable).sum::<f64>()
                / (whole.len() * budgets.len()) as f64;
        }
    }
    for more in ["", "--step 1m", "--exporter cadvisor"] {
        let report: Value =
            serde_json::from_str(&plan(&format!(r#"--json --selector 'pool="web"' {more}"#))?)?;
        assert_eq!((&report["hosts"], &report["gap_count"]), (&json!(3), &json!(0)));
        assert_eq!(report["mean"]["cpu_millis"]["capacity"], 6000);
        for (resource, replayed) in ["cpu_millis", "memory_bytes"].into_iter().zip(replayed) {
            let [lent, capacity] =
                ["lent", "capacity"].map(|it| report["mean"][resource][it].as_f64().unwrap_or(0.0));
            let error = lent / capacity / replayed - 1.0;
            println!(
                "With {more:?}, {resource}: replay lends {replayed:.4}, and the plan {:+.2}% more",
                100.0 * error
            );
            assert!(error.abs() < 0.02);
        }
    }

    let dir = tempfile::tempdir()?;
    let page = dir.path().join("plan.html");
    let text = plan(&format!("--html {page:?}"))?;
    println!("{text}");
    let gap = text.lines().find(|line| line.starts_with("db-3")).context("the gap is not named")?;
    assert_contains(gap, "2026-01-06 06:00  3 h 0 min");
    assert_eq!(std::fs::read_to_string(page)?.matches("<svg").count(), 2);
    for (more, complaint) in [
        (r#"--selector 'pool="none"'"#, "it has no series of node_exporter or cAdvisor"),
        ("--selector pool=web", "parse error"),
        ("--step 10s", "check --until, --selector and --step"),
    ] {
        assert_contains(&format!("{:#}", plan(more).err().context("it did not fail")?), complaint);
    }
    Ok(())
}
