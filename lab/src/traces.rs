//! Recorded online load: CSV files of `seconds,cpu_percent,memory_percent`, the last of which is optional.

use std::fs::{self, File};
use std::io::Read;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use giveway_common::files::visible_entries;
use giveway_common::spreadsheet::Sheet;
use giveway_common::text::printable;

/// Names the folder that the simulation of jobs takes its hosts from.
pub const VARIABLE: &str = "GIVEWAY_TRACES";
/// The minutes in a day.
pub const DAY: usize = 24 * 60;
/// giveway is judged after it has learned for this many minutes.
pub const WARM_UP: usize = 2 * DAY;
/// One series is seldom a whole host, so a host is the mean of this many.
pub const SERIES_PER_HOST: usize = 8;
const DAYS_MAX: usize = 400;
const BYTES_MAX: u64 = 256 << 20;

/// Each minute's peak, as a part of the capacity.
#[derive(Clone, Debug, PartialEq)]
pub struct Trace {
    /// That of CPU.
    pub cpu: Vec<f64>,
    /// That of memory, if it was recorded.
    pub memory: Option<Vec<f64>>,
}

/// The traces in one folder, in the order of their names.
pub struct Set {
    /// The folder's.
    pub name: String,
    /// The folder.
    pub dir: PathBuf,
    traces: Vec<Trace>,
}

/// Which series of a set.
#[derive(Clone, Copy)]
pub enum Half {
    /// The first, the third and so on. giveway's constants were chosen on these.
    Tuning,
    /// The others.
    HeldOut,
}

impl Set {
    /// Those of a folder, and of each folder in it.
    pub fn all_in(dir: &Path) -> Result<Vec<Set>> {
        let dirs =
            [dir.to_owned()].into_iter().chain(entries(dir)?.into_iter().filter(|it| it.is_dir()));
        let mut sets = dirs.map(|dir| Set::read(&dir)).collect::<Result<Vec<_>>>()?;
        sets.retain(|set| !set.traces.is_empty());
        ensure!(!sets.is_empty(), "{} has no .csv files", printable(dir));
        Ok(sets)
    }

    fn read(dir: &Path) -> Result<Set> {
        let is_csv =
            |path: &&PathBuf| path.extension().is_some_and(|it| it.eq_ignore_ascii_case("csv"));
        let read = |path: &PathBuf| Trace::read(path).with_context(|| printable(path));
        let traces = entries(dir)?.iter().filter(is_csv).map(read).collect::<Result<_>>()?;
        Ok(Set {
            name: printable(fs::canonicalize(dir)?.file_name().unwrap_or_default()),
            dir: dir.to_owned(),
            traces,
        })
    }

    /// Each is the mean of so many series. Those that are left over are not used.
    pub fn hosts(&self, half: Half, series: usize) -> Vec<Trace> {
        let own = Vec::from_iter(self.traces.iter().skip(half as usize).step_by(2));
        let mean = |all: Vec<&Vec<f64>>| {
            let minutes = all.iter().map(|it| it.len()).min().unwrap_or(0);
            let at = |minute| all.iter().map(|it| it[minute]).sum::<f64>() / series as f64;
            (0..minutes).map(at).collect()
        };
        let host = |group: &[&Trace]| Trace {
            cpu: mean(group.iter().map(|it| &it.cpu).collect()),
            memory: group.iter().map(|it| it.memory.as_ref()).collect::<Option<_>>().map(mean),
        };
        own.chunks_exact(series).map(host).collect()
    }
}

fn entries(dir: &Path) -> Result<Vec<PathBuf>> {
    visible_entries(dir).with_context(|| format!("cannot read {}", printable(dir)))
}

impl Trace {
    fn read(path: &Path) -> Result<Trace> {
        let file = File::open(path)?;
        ensure!(file.metadata()?.len() <= BYTES_MAX, "a trace may be at most 256 MiB");
        let trace = Trace::parse(file)?;
        ensure!(trace.cpu.len() >= WARM_UP + DAY, "a trace must last for at least 3 days");
        Ok(trace)
    }

    /// A sample holds until the next.
    fn parse(input: impl Read) -> Result<Trace> {
        let mut sheet = Sheet::open(input)?;
        let (Some(seconds), Some(cpu)) =
            (sheet.column(&["seconds"])?, sheet.column(&["cpu_percent"])?)
        else {
            bail!("its first line must name the columns seconds and cpu_percent");
        };
        let (mut samples, memory) =
            (Vec::<(f64, f64, Option<f64>)>::new(), sheet.column(&["memory_percent"])?);
        while sheet.advance()? {
            let line = sheet.line();
            let number = |column| {
                sheet.number(column)?.ok_or_else(|| sheet.error(column, "not a number from 0 up"))
            };
            let part = |percent: f64| percent.min(100.0) / 100.0;
            let memory = memory.map_or(Ok(None), |column| sheet.number(column))?;
            let sample = (number(seconds)?, part(number(cpu)?), memory.map(part));
            let (first, last) =
                (samples.first().unwrap_or(&sample), samples.last().unwrap_or(&sample));
            ensure!(sample.0 >= last.0, "line {line} is earlier than the one before it");
            ensure!(
                sample.2.is_some() == first.2.is_some(),
                "line {line}: only some lines have memory_percent"
            );
            let days = (sample.0 - first.0) / (DAY * 60) as f64;
            ensure!(
                days <= DAYS_MAX as f64,
                "line {line}: a trace may last for at most {DAYS_MAX} days"
            );
            samples.push(sample);
        }
        let &(start, _, has_memory) = samples.first().context("it has no samples")?;
        let by_minute = |value: fn(&(f64, f64, Option<f64>)) -> f64| {
            let (mut peaks, mut held) = (Vec::new(), 0.0);
            for sample in &samples {
                let minute = ((sample.0 - start) / 60.0) as usize;
                peaks.resize(minute.max(peaks.len()), held);
                peaks.resize(minute + 1, 0.0);
                held = value(sample);
                peaks[minute] = held.max(peaks[minute]);
            }
            peaks
        };
        let memory = has_memory.map(|_| by_minute(|sample| sample.2.unwrap_or(0.0)));
        Ok(Trace { cpu: by_minute(|sample| sample.1), memory })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_file_as_a_spreadsheet_saves_it_is_the_same_trace() {
        let clean = Trace::parse(
            "seconds,cpu_percent,memory_percent\n0,50,10\n20,25,10\n120,150,12.5\n".as_bytes(),
        );
        let expected = Trace { cpu: vec![0.5, 0.25, 1.0], memory: Some(vec![0.1, 0.1, 0.125]) };
        assert_eq!(clean.unwrap(), expected);
        let saved = "\u{feff};;\r\n CPU_Percent ;Seconds;\"memory_percent\"\r\n50;600;10\r\n\r\n25;620;10;\r\n;;\r\n150; 720 ;12,5";
        assert_eq!(Trace::parse(saved.as_bytes()).unwrap(), expected);
        assert_eq!(
            Trace::parse("seconds,cpu_percent,memory_percent\n0,1,\n".as_bytes()).unwrap().memory,
            None
        );
    }

    #[test]
    fn a_bad_file_is_told_where() {
        for (rows, message) in [
            ("0,nan", "line 2: cpu_percent is \"nan\""),
            ("0,1,5", "line 2 has more fields"),
            ("9,1\n8,1", "line 3 is earlier"),
            ("0,1\n1e18,1", "at most 400 days"),
            ("", "no samples"),
        ] {
            let error =
                Trace::parse(format!("seconds,cpu_percent\n{rows}").as_bytes()).unwrap_err();
            assert!(error.to_string().contains(message), "{error}");
        }
    }
}
