//! Runs generated or recorded load through `giveway replay`.

use std::io::{BufWriter, Write};
use std::process::Command;

use anyhow::Result;
use serde::Deserialize;
use serde_json::json;
use tempfile::NamedTempFile;

use crate::command::output_of;

const MONDAY_UNIX_MS: usize = 1_767_571_200_000;
const CPU_MILLIS: f64 = 64_000.0;
const MEMORY_BYTES: f64 = (256u64 << 30) as f64;

/// One resource after one sample, in parts of the capacity.
#[derive(Clone, Copy, Deserialize)]
pub struct Budget {
    /// What online work is expected to need.
    pub predicted: f64,
    /// The offer.
    pub reclaimable: f64,
}

#[derive(Deserialize)]
struct Line {
    cpu: Budget,
    memory: Budget,
}

/// For the demands for CPU and for memory, on a host of 64 CPUs and 256 GiB.
pub fn budgets(
    mut giveway: Command,
    [cpu, memory]: [&[f64]; 2],
    step_seconds: usize,
    config: &str,
) -> Result<[Vec<Budget>; 2]> {
    let (recording, config_file) = (NamedTempFile::new()?, NamedTempFile::new()?);
    std::fs::write(&config_file, config)?;
    let mut file = BufWriter::new(&recording);
    writeln!(file, r#"{{"giveway_recording":1}}"#)?;
    for (index, (cpu, memory)) in cpu.iter().zip(memory).enumerate() {
        let snapshot = json!({
            "at_unix_ms": MONDAY_UNIX_MS + index * step_seconds * 1000,
            "interval_ms": step_seconds * 1000,
            "cpu": { "capacity": CPU_MILLIS as u64, "online": (CPU_MILLIS * cpu) as u64 },
            "memory": { "total": MEMORY_BYTES as u64, "available": (MEMORY_BYTES * (1.0 - memory)) as u64 },
        });
        writeln!(file, "{snapshot}")?;
    }
    file.flush()?;
    giveway.args(["replay", "--json", "--config"]).args([config_file.path(), recording.path()]);
    let part = |it: Budget, capacity| Budget {
        predicted: it.predicted / capacity,
        reclaimable: it.reclaimable / capacity,
    };
    let parse = |text| {
        let line: Line = serde_json::from_str(text)?;
        anyhow::Ok((part(line.cpu, CPU_MILLIS), part(line.memory, MEMORY_BYTES)))
    };
    let output = output_of(&mut giveway)?;
    output.lines().map(parse).collect::<Result<(Vec<_>, Vec<_>)>>().map(Into::into)
}
