//! Reads a fleet's history from CSV files.

use std::collections::{BTreeSet, HashSet};
use std::ffi::OsStr;
use std::fs::{self, File};
use std::io::Read;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use giveway_common::progress::Progress;
use giveway_common::spreadsheet::Sheet;
use giveway_common::text::{printable, unicode};
use jiff::tz::TimeZone;

use super::history::{CPUS_MAX, History, MEMORY_BYTES, Sample};
use super::time::TimeParser;
use crate::scheduler::Amount;

const GIB: f64 = (1u64 << 30) as f64;
const NAMES_SHOWN: usize = 12;
const NEVER_OVER_ONE: &str = "is never over 1: write a half as 50, and not as 0.5";

/// What has been read so far.
#[derive(Default)]
struct Reader {
    history: History,
    /// The hosts that are named after their files.
    file_names: HashSet<Vec<u8>>,
    ignored_columns: BTreeSet<String>,
    rows_without_figures: u64,
    /// The files whose CPU use is never over 1%, and may therefore be a fraction.
    idle_files: Vec<String>,
    has_percents: bool,
}

pub fn read(paths: &[PathBuf]) -> Result<History> {
    let mut files = Vec::new();
    for path in paths {
        files.extend(files_at(path).with_context(|| format!("cannot read {}", printable(path)))?);
    }
    let mut seen = HashSet::new();
    files.retain(|path| seen.insert(fs::canonicalize(path).unwrap_or_else(|_| path.clone())));
    let whole = files.iter().filter_map(|path| Some(fs::metadata(path).ok()?.len())).sum();
    let (mut reader, progress, mut done) = (Reader::default(), Progress::of(whole), 0);
    for path in &files {
        let on_read = |bytes| {
            done += bytes;
            super::show_progress(&progress, "Reading", done.min(whole), whole);
        };
        let name = path.file_stem().unwrap_or_default().as_bytes();
        let file = File::open(path).map_err(anyhow::Error::from);
        file.and_then(|file| reader.add(Counted(file, on_read), name))
            .with_context(|| printable(path))?;
    }
    reader.finish()
}

fn files_at(path: &Path) -> Result<Vec<PathBuf>> {
    if !fs::metadata(path)?.is_dir() {
        return Ok(vec![path.to_owned()]);
    }
    let mut files = giveway_common::files::visible_entries(path)?;
    files.retain(|file| file.extension().is_some_and(|it| it.eq_ignore_ascii_case("csv")));
    ensure!(!files.is_empty(), "the folder has no .csv files");
    Ok(files)
}

/// Tells of the bytes that are read.
struct Counted<F>(File, F);

impl<F: FnMut(u64)> Read for Counted<F> {
    fn read(&mut self, buffer: &mut [u8]) -> std::io::Result<usize> {
        self.0.read(buffer).inspect(|&count| self.1(count as u64))
    }
}

fn list<'a>(names: impl Iterator<Item = &'a str>) -> String {
    Vec::from_iter(names.take(NAMES_SHOWN).map(|it| &it[..it.floor_char_boundary(40)])).join(", ")
}

impl Reader {
    /// A file with no column of hosts is that of the host `file_name`.
    fn add(&mut self, input: impl Read, file_name: &[u8]) -> Result<()> {
        let mut sheet = Sheet::open(input)?;
        let columns = [
            sheet.column(&["time", "timestamp", "datetime", "seconds"])?,
            sheet.column(&["cpu_percent", "cpu_usage_percent"])?,
            sheet.column(&[
                "host",
                "hostname",
                "host_name",
                "instance",
                "node",
                "server",
                "machine",
            ])?,
            sheet.column(&["memory_percent", "mem_percent", "memory_usage_percent"])?,
            sheet.column(&["cpus", "cores"])?,
            sheet.column(&["memory_gib"])?,
        ];
        let [Some(time), Some(cpu), host, memory, cpus, gib] = columns else {
            let found = list(sheet.names_except(&[]));
            bail!(
                "its first line must name the columns time and cpu_percent, and it has: {found}. Several hosts need a row each, and a column host"
            );
        };
        ensure!(
            host.is_some() || self.file_names.insert(file_name.to_owned()),
            "another file has the same name, so one of them needs a column host"
        );
        self.ignored_columns.extend(sheet.names_except(&columns).map(str::to_owned));
        let times = TimeParser::new(TimeZone::system());
        let mut highest = [0.0_f64; 2];
        while sheet.advance()? {
            let number = |column: Option<usize>| column.map_or(Ok(None), |it| sheet.number(it));
            let part = |column| match number(column)? {
                // A little over is rounding. Much more counts each CPU as 100%.
                Some(percent) if percent > 150.0 => {
                    Err(sheet.error(column.unwrap_or(cpu), "but the whole host is 100"))
                }
                percent => Ok(percent.map(|percent| percent / 100.0)),
            };
            let parts = [part(Some(cpu))?, part(memory)?];
            let at = || seconds(&sheet, time, &times);
            let sample = match parts {
                [Some(cpu), memory] => Sample::new(at()?, cpu, memory),
                [None, Some(memory)] => Sample::of_memory(at()?, memory),
                [None, None] => {
                    self.rows_without_figures += 1;
                    continue;
                }
            };
            highest = [0, 1].map(|index| highest[index].max(parts[index].unwrap_or(0.0)));
            let name = host.map_or(file_name, |column| sheet.field(column));
            if let Some(column) = host.filter(|_| name.is_empty()) {
                return Err(sheet.error(column, "not a name"));
            }
            let size = Amount {
                cpu_millis: number(cpus)?.map_or(0, |cpus| (cpus * 1000.0) as u64),
                memory_bytes: number(gib)?.map_or(0, |gib| (gib * GIB) as u64),
            };
            ensure!(
                size.cpu_millis <= CPUS_MAX * 1000 && size.memory_bytes <= *MEMORY_BYTES.end(),
                "line {}: no host has over 100,000 CPUs or 1 PiB",
                sheet.line()
            );
            let host = self.history.add(name, sample);
            host.with_context(|| format!("line {}", sheet.line()))?.set_size(sample.at, size);
        }
        let [is_idle, is_empty] = highest.map(|part| part > 0.0 && part <= 0.01);
        ensure!(!is_empty, "memory_percent {NEVER_OVER_ONE}");
        self.idle_files.extend(is_idle.then(|| unicode(OsStr::from_bytes(file_name))));
        self.has_percents |= highest.iter().any(|&part| part > 0.01);
        Ok(())
    }

    fn finish(self) -> Result<History> {
        let Reader { mut history, file_names, ignored_columns, rows_without_figures, .. } = self;
        history.may_be_means = true;
        if !self.idle_files.is_empty() {
            ensure!(self.has_percents, "cpu_percent {NEVER_OVER_ONE}");
            let names = list(self.idle_files.iter().map(String::as_str));
            history.notes.push(format!(
                "cpu_percent is never over 1 in {names}. If those are fractions, this plan is too high."
            ));
        }
        if !ignored_columns.is_empty() {
            let names = list(ignored_columns.iter().map(String::as_str));
            let unnamed = if file_names.is_empty() {
                ""
            } else {
                " A file with no column host counts as one host."
            };
            history.notes.push(format!("These columns were ignored: {names}.{unnamed}"));
        }
        if rows_without_figures > 0 {
            history.notes.push(format!(
                "Rows with no figure for CPU or memory were skipped: {rows_without_figures}."
            ));
        }
        Ok(history)
    }
}

fn seconds(sheet: &Sheet, column: usize, times: &TimeParser) -> Result<u32> {
    let text = str::from_utf8(sheet.field(column)).unwrap_or_default();
    let is_number = text.bytes().all(|byte| matches!(byte, b'0'..=b'9' | b'.' | b','));
    let number = if is_number { sheet.number(column)? } else { None };
    let seconds = number.map_or_else(|| times.text(text), |number| times.number(number));
    seconds.map_err(|fault| sheet.error(column, fault))
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A form feed starts another file, whose host is called `db`.
    fn history(text: &str) -> Result<History> {
        let mut reader = Reader::default();
        for (file, name) in text.split('\x0c').zip(["web", "db"]) {
            reader.add(file.as_bytes(), name.as_bytes())?;
        }
        let mut history = reader.finish()?;
        history.notes = history.tidy()?;
        Ok(history)
    }

    #[test]
    fn rows_may_come_in_any_order_with_any_usual_kind_of_time() {
        let clean = "time,cpu_percent,memory_percent,cpus\n1772373900,50,10,8\n1772374200,25,,8\n";
        let saved = "Cores;Instance;Mem %;CPU %;Timestamp;Note\r\n\
            8;web;;25;2026-03-01T15:10:00+01:00;\r\n\
            8;web;10,0;50%;2026/03/01 14:05 UTC;busy\r\n\
            8;web;;;1772374500000;down\r\n\
            8;web;;25;1772374200000\r\n";
        let (clean, saved) = (history(clean).unwrap(), history(saved).unwrap());
        assert_eq!(saved.hosts, clean.hosts);
        assert_eq!((clean.hosts[0].step, clean.hosts[0].size.cpu_millis), (300, 8000));
    }

    #[test]
    fn a_new_size_a_finer_step_and_a_stray_host_are_taken_as_they_come() {
        let times = (0..1500).step_by(300).chain((1500..2400).step_by(60));
        let rows = times.map(|at| format!("{at},web,20,{},9\n", if at == 0 { 64 } else { 8 }));
        let text = String::from_iter(
            ["time,server,cpu %,cpus,load\n0,old,5\n9000,old,5\n".into()].into_iter().chain(rows),
        );
        let History { hosts, notes, .. } = history(&text).unwrap();
        let covered: usize = hosts[0].spans().map(|(_, span)| span.len()).sum();
        assert_eq!((hosts.len(), hosts[0].size.cpu_millis, covered), (1, 8000, 2400));
        for (note, part) in notes.iter().zip([
            "ignored: load.",
            "hide bursts",
            "\"old\", are left out",
            "changed size",
        ]) {
            assert!(notes.len() == 4 && note.contains(part), "{notes:?}");
        }
    }

    #[test]
    fn memory_may_be_sampled_less_often_than_cpu_or_have_rows_of_its_own() {
        let hosts =
            |rows| history(&format!("time,cpu_percent,memory_percent\n{rows}")).unwrap().hosts;
        let whole = hosts("60,5,90\n120,6,90\n180,7,80");
        assert_eq!(hosts("60,5,90\n120,6,\n180,7,80"), whole);
        assert_eq!(hosts("180,,80\n60,5,\n120,6,\n180,7,\n50,,90"), whole);
    }

    #[test]
    fn each_file_is_checked_for_fractions() {
        let beside_percents = |rows| {
            let heading = "time,cpu_percent,memory_percent";
            history(&format!("{heading}\n0,50,50\x0c{heading}\n{rows}"))
        };
        let error = beside_percents("0,0.5,0.5").unwrap_err().to_string();
        assert!(error.contains("memory_percent is never over 1"), "{error}");
        assert!(beside_percents("0,0.5,42").unwrap().notes[0].contains("never over 1 in db"));
    }

    #[test]
    fn notes_on_the_steps_do_not_depend_on_the_order_of_the_rows() {
        let notes = |rows| history(&format!("time,cpu_percent\n{rows}")).unwrap().notes.concat();
        assert_eq!(notes("0,5\n120,5\n60,5"), "");
        assert!(notes("0,5\n0,5\n300,5").contains("hide bursts"));
        assert!(notes("0,5\n7,9\n60,5\n67,9\n120,5\n127,9").contains("under one name"));
    }

    #[test]
    fn what_is_ambiguous_or_absurd_is_refused() {
        for (rows, message) in [
            ("01/02/2026 10:00,5", "line 2: time is \"01/02/2026 10:00\", not a time"),
            ("1.77237E+09,5", "all the digits"),
            (",5", "line 2: time is \"\""),
            ("", "there is no sample"),
            ("202603020005,5", "not a time"),
            ("0,640", "the whole host is 100"),
            ("0,5\n0,6\n60,5\n60,6", "several hosts under one name"),
            ("0,5\n86400,5", "at least once an hour"),
            ("0,0.5\n60,0.9", "cpu_percent is never over 1"),
            ("0,5\n60,5\n1772373900,5", "at most 400 days"),
        ] {
            let error = history(&format!("time,cpu_percent\n{rows}")).unwrap_err().to_string();
            assert!(error.contains(message), "{error}");
        }
    }
}
