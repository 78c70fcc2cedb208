//! Recordings: lines of JSON. Each run of the agent starts with a header, and then has a line for
//! each snapshot. From format 2, a snapshot also has the config, whenever that is new. From format 3,
//! it has the decisions that the agent took on it.

use std::fs::{self, File};
use std::io::{BufRead, BufReader, Read, Write};
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use giveway_api::Decision;
use serde::{Deserialize, Serialize};

use crate::config::Source;
use crate::engine::DemandHistory;
use crate::model::Snapshot;
use crate::text::{decode, printable};

const FORMAT_VERSION: u32 = 3;
const FIRST_WITH_DECISIONS: u32 = 3;
/// A file of this size becomes FILE.1, so that a forgotten recording cannot fill a disk.
const FILE_BYTES_MAX: u64 = 1 << 30;
const LINE_BYTES_MAX: u64 = 32 << 20;

#[derive(Serialize, Deserialize)]
struct Header<T> {
    giveway_recording: u32,
    /// What the predictor knew before the first snapshot.
    #[serde(default)]
    history: Option<T>,
}

#[derive(Serialize)]
struct Line<'a> {
    #[serde(skip_serializing_if = "Option::is_none")]
    config: Option<&'a Source>,
    #[serde(skip_serializing_if = "<[_]>::is_empty")]
    decisions: &'a [Decision],
    #[serde(flatten)]
    snapshot: &'a Snapshot,
}

/// What a line has beside its snapshot.
#[derive(Default, Deserialize)]
pub struct Extras {
    pub config: Option<Source>,
    /// `None` in a format that does not have them.
    pub decisions: Option<Vec<Decision>>,
}

pub enum Entry {
    Start(Box<DemandHistory>),
    Snapshot(Box<Snapshot>, Extras),
}

pub struct Recorder {
    path: PathBuf,
    file: File,
    /// The last that was written. With none, the next line starts a run.
    config: Option<Source>,
}

impl Recorder {
    /// Adds to a recording that is there, and to no other file.
    pub fn open(path: &Path) -> Result<Recorder> {
        let open = || {
            ensure!(
                fs::metadata(path).ok().is_none_or(|meta| meta.is_file()),
                "it is not a regular file"
            );
            let file =
                File::options().read(true).append(true).create(true).mode(0o640).open(path)?;
            if file.metadata()?.len() > 0 {
                Reader::new(BufReader::new(&file)).next()?;
            }
            anyhow::Ok(file)
        };
        let file = open().with_context(|| format!("cannot record to {}", printable(path)))?;
        Ok(Recorder { path: path.to_owned(), file, config: None })
    }

    /// `history` is as it was before this snapshot. After a failure, a new run starts.
    pub fn write(
        &mut self,
        snapshot: &Snapshot,
        history: &DemandHistory,
        config: Source,
        decisions: &[Decision],
    ) -> Result<()> {
        if self.file.metadata()?.len() >= FILE_BYTES_MAX {
            let mut older = self.path.clone().into_os_string();
            older.push(".1");
            fs::rename(&self.path, older)?;
            *self = Recorder::open(&self.path)?;
        }
        let (mut lines, before) = (Vec::new(), self.config.take());
        if before.is_none() {
            let mut last = [b'\n'];
            self.file.read_at(&mut last, self.file.metadata()?.len().saturating_sub(1))?;
            lines.extend((last != [b'\n']).then_some(b'\n'));
            serde_json::to_writer(
                &mut lines,
                &Header { giveway_recording: FORMAT_VERSION, history: Some(history) },
            )?;
            lines.push(b'\n');
        }
        let line = Line {
            config: Some(&config).filter(|&new| before.as_ref() != Some(new)),
            decisions,
            snapshot,
        };
        serde_json::to_writer(&mut lines, &line)?;
        lines.push(b'\n');
        self.file.write_all(&lines).with_context(|| printable(&self.path))?;
        self.config = Some(config);
        Ok(())
    }
}

pub struct Reader<R> {
    input: R,
    line: usize,
    has_started: bool,
    /// That of the present run.
    version: u32,
    /// The lines that a crash or a full disk cut short.
    pub torn: Vec<usize>,
}

impl<R: BufRead> Reader<R> {
    pub fn new(input: R) -> Self {
        Reader { input, line: 0, has_started: false, version: 0, torn: Vec::new() }
    }

    /// A line may be cut short only at the end of a run.
    pub fn next(&mut self) -> Result<Option<Entry>> {
        let mut damage: Option<(usize, serde_json::Error)> = None;
        while let Some(line) = self.read_line()? {
            let is_header = line.get(..40).unwrap_or(&line).contains("\"giveway_recording\"");
            ensure!(
                is_header || self.has_started,
                "it is not a recording from `giveway run --record`"
            );
            match damage.take() {
                Some((number, _)) if is_header => self.torn.push(number),
                Some((number, error)) => bail!("line {number} is damaged: {error}"),
                None => {}
            }
            let entry = match is_header {
                true => serde_json::from_str(&line).map(|header| self.start(header)),
                false => serde_json::from_str(&line).map(|snapshot| self.checked(snapshot, &line)),
            };
            self.has_started = true;
            match entry {
                Ok(entry) => return entry.map(Some),
                Err(error) if error.is_eof() => damage = Some((self.line, error)),
                Err(error) => {
                    bail!("line {} is damaged: {}", self.line, printable(error.to_string()))
                }
            }
        }
        ensure!(self.has_started, "it is empty");
        self.torn.extend(damage.map(|(number, _)| number));
        Ok(None)
    }

    fn checked(&self, snapshot: Box<Snapshot>, line: &str) -> Result<Entry> {
        ensure!(snapshot.at_unix_ms != 0, "line {} is not a snapshot: it has no time", self.line);
        // A flattened struct cannot read the maps whose keys are numbers.
        let has_extras = line.contains("\"config\"") || line.contains("\"decisions\"");
        let extras = has_extras.then(|| serde_json::from_str::<Extras>(line)).transpose();
        let mut extras =
            extras.with_context(|| format!("line {} is damaged", self.line))?.unwrap_or_default();
        if self.version >= FIRST_WITH_DECISIONS {
            extras.decisions.get_or_insert_default();
        }
        Ok(Entry::Snapshot(snapshot, extras))
    }

    /// The next that is not blank.
    fn read_line(&mut self) -> Result<Option<String>> {
        loop {
            let mut bytes = Vec::new();
            self.line += 1;
            let length = (&mut self.input).take(LINE_BYTES_MAX).read_until(b'\n', &mut bytes)?;
            ensure!((length as u64) < LINE_BYTES_MAX, "line {} is longer than 32 MiB", self.line);
            // After a power cut, a file may end in zeroes.
            let written = bytes.split(|&byte| byte == 0).next().unwrap_or_default();
            match decode(written).trim() {
                "" if length == 0 => return Ok(None),
                "" => {}
                line => return Ok(Some(line.to_owned())),
            }
        }
    }

    fn start(&mut self, header: Header<serde_json::Value>) -> Result<Entry> {
        let version = header.giveway_recording;
        self.version = version;
        ensure!(
            (1..=FORMAT_VERSION).contains(&version),
            "it has format {version}, and this release reads up to {FORMAT_VERSION}"
        );
        let history = header
            .history
            .map(serde_json::from_value)
            .transpose()
            .context("its history is damaged")?;
        Ok(Entry::Start(history.unwrap_or_default()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The time of each snapshot, with 0 for a header, and the lines that were torn.
    fn read(text: &[u8]) -> Result<(Vec<i64>, Vec<usize>)> {
        let (mut reader, mut times) = (Reader::new(text), Vec::new());
        while let Some(entry) = reader.next()? {
            times.push(if let Entry::Snapshot(snapshot, _) = entry {
                snapshot.at_unix_ms
            } else {
                0
            });
        }
        Ok((times, reader.torn))
    }

    #[test]
    fn a_recording_that_a_crash_tore_can_be_added_to_and_read() -> Result<()> {
        let file = tempfile::NamedTempFile::new()?;
        for at_unix_ms in [1, 2] {
            Recorder::open(file.path())?.write(
                &Snapshot { at_unix_ms, ..Snapshot::default() },
                &DemandHistory::default(),
                Source::default(),
                &[],
            )?;
            File::options()
                .append(true)
                .open(&file)?
                .write_all(b"{\"at_unix_ms\":3,\"inter\0\0")?;
        }
        assert_eq!(read(&fs::read(&file)?)?, (vec![0, 1, 0, 2], vec![3, 6]));
        Ok(())
    }

    #[test]
    fn no_other_file_is_added_to() -> Result<()> {
        let file = tempfile::NamedTempFile::new()?;
        fs::write(&file, "root:x:0:0\n")?;
        assert!(Recorder::open(file.path()).is_err());
        assert_eq!(fs::read(&file)?, b"root:x:0:0\n");
        Ok(())
    }

    #[test]
    fn each_fault_is_named() {
        for (text, start) in [
            ("", "it is empty"),
            ("{\"giveway_recording\":4}", "it has format 4"),
            ("{\"giveway_recording\":1}\n{\"cpu\n{}", "line 2 is damaged"),
            ("\u{feff}{\"giveway_recording\":1}\r\n\r\n{}", "line 3 is not a snapshot"),
        ] {
            let error = read(text.as_bytes()).unwrap_err().to_string();
            assert!(error.starts_with(start), "{error}");
        }
    }

    #[test]
    fn every_value_of_a_released_recording_is_read() -> Result<()> {
        let text = include_str!("../../../tests/released/recording.jsonl");
        let mut reader = Reader::new(text.as_bytes());
        for line in text.lines() {
            let mut written: serde_json::Value = serde_json::from_str(line)?;
            let again = match reader.next()?.context("a line was left out")? {
                Entry::Start(history) => {
                    written = written["history"].take();
                    serde_json::to_string(&history)?
                }
                Entry::Snapshot(snapshot, _) => serde_json::to_string(&snapshot)?,
            };
            let lost = giveway_lab::released::lost_values(&written, &serde_json::from_str(&again)?);
            assert_eq!(lost, [""; 0]);
        }
        Ok(())
    }
}
