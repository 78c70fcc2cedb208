//! What release 0.1.0 wrote still opens whole. tests/released/README.md lists the samples.

use std::collections::BTreeSet;
use std::process::Command;

use anyhow::{Context, Result};
use giveway_api::{Explanation, Response, Status};
use giveway_lab::command::output_of;
use giveway_lab::released::{lines, lost_fields, lost_values};
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::Value;

const SAMPLES: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/released");
const NOTHING: [String; 0] = [];

fn sample(name: &str) -> Result<String> {
    Ok(std::fs::read_to_string(format!("{SAMPLES}/{name}"))?)
}

fn giveway(arguments: &str) -> Result<String> {
    let mut command = Command::new(env!("CARGO_BIN_EXE_giveway"));
    output_of(command.args(arguments.split(' ')).current_dir(SAMPLES).env("TZ", "UTC"))
}

/// A field that the type no longer has is missing when the value is written again.
fn lost_through<T: Serialize + DeserializeOwned>(name: &str) -> Result<Vec<String>> {
    let text = sample(name)?;
    let again = serde_json::to_string(&serde_json::from_str::<T>(&text)?)?;
    Ok(lost_values(&serde_json::from_str(&text)?, &serde_json::from_str(&again)?))
}

#[test]
fn the_sockets_answers_are_read_whole() -> Result<()> {
    assert_eq!(lost_through::<Status>("status.json")?, NOTHING);
    assert_eq!(lost_through::<Status>("histograms.json")?, NOTHING);
    assert_eq!(lost_through::<Explanation>("explain.json")?, NOTHING);
    assert_eq!(lost_through::<Response>("node-report.json")?, NOTHING);
    Ok(())
}

#[test]
fn the_config_is_accepted() -> Result<()> {
    assert_eq!(
        giveway("config check config.toml")?,
        "config.toml is good (rules: 2; services: 2)\n"
    );
    Ok(())
}

/// The predictions and the steps against batch are today's own. All that was measured and lent must stay.
fn assert_same_but(sample: &Value, now: &Value, steps: &[&str]) {
    let mut lost = lost_values(sample, now);
    lost.retain(|path| !path.split(['/', ':']).any(|field| steps.contains(&field)));
    lost.retain(|loss| {
        let path = loss.split(':').next().unwrap_or_default();
        let [before, now] = [sample, now].map(|all| all.pointer(path).and_then(Value::as_f64));
        let is_near =
            before.zip(now).is_some_and(|(before, now)| (now / before - 1.0).abs() < 0.02);
        !(is_near && (path.ends_with("/predicted") || path.ends_with("/spare")))
    });
    assert_eq!(lost, NOTHING);
}

#[test]
fn the_recording_replays_to_the_same_offers_and_finds_the_same_harm() -> Result<()> {
    let (before, now) = (
        lines(&sample("replay.jsonl")?)?,
        lines(&giveway("replay recording.jsonl --config config.toml --json")?)?,
    );
    assert_same_but(&before, &now, &["decisions", "admitting"]);
    let signals = |replay: &Value| {
        let seconds = replay.as_array().into_iter().flatten();
        let steps = seconds.flat_map(|second| second["decisions"].as_array().into_iter().flatten());
        BTreeSet::from_iter(
            steps.filter_map(|step| step["evidence"]["signal"].as_str().map(str::to_owned)),
        )
    };
    assert_eq!(signals(&before), signals(&now));
    assert_eq!(lost_fields(&before, &now), NOTHING);
    Ok(())
}

#[test]
fn the_recording_gives_the_same_report() -> Result<()> {
    // Jobs are listed by how often a step has blamed them.
    let parse = |text: String| {
        let mut report: Value = serde_json::from_str(&text)?;
        let jobs =
            report["recordings"][0]["neighbours"].as_array_mut().context("it has no jobs")?;
        jobs.sort_by_key(|pair| [&pair["job"], &pair["service"]].map(Value::to_string));
        anyhow::Ok(report)
    };
    let now = parse(giveway("report recording.jsonl --config config.toml --json")?)?;
    assert_same_but(
        &parse(sample("report.json")?)?,
        &now,
        &["decisions", "actions", "times_blamed"],
    );
    Ok(())
}
