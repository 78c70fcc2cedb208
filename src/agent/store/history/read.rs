//! Finds frames in the history. It needs no agent and no root.

use std::cell::RefCell;
use std::collections::BTreeSet;
use std::fs;
use std::io::{ErrorKind, Read};
use std::ops::RangeInclusive;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, anyhow, ensure};
use flate2::bufread::GzDecoder;
use giveway_api::Decision;
use strum::VariantArray;

use super::{FORMAT_VERSION, Figure, Frame, Header, Identity, Line, Row, SEGMENT_MS};
use super::{segment_path, segments_in};
use crate::model::{Id, IdMap};
use crate::text::{local_time, printable};

const LINE_BYTES_MAX: u64 = 32 << 20;
/// A frame stands for a time that is this near, such as the present.
const NEAR_MS: i64 = 30_000;
const DECISIONS_MAX: usize = 10_000;

pub struct History {
    pub dir: PathBuf,
    segments: Vec<i64>,
    remarks: RefCell<BTreeSet<String>>,
}

impl History {
    pub fn open(dir: &Path) -> Result<History> {
        let segments = match segments_in(dir) {
            Err(error) if error.kind() == ErrorKind::NotFound => Vec::new(),
            other => other.with_context(|| format!("cannot read {}", printable(dir)))?,
        };
        ensure!(
            !segments.is_empty(),
            "there is no history in {}; the agent starts one after 10 s",
            printable(dir)
        );
        Ok(History { dir: dir.to_owned(), segments, remarks: RefCell::default() })
    }

    /// Those that overlap a range of milliseconds since 1970, oldest first.
    pub fn frames(&self, range: RangeInclusive<i64>) -> impl Iterator<Item = Frame> {
        let (since, until) = range.into_inner();
        let starts = since.saturating_sub(SEGMENT_MS)..=until.saturating_add(NEAR_MS);
        let segments = self.segments.iter().filter(move |start| starts.contains(start));
        segments.flat_map(|&start| self.segment(start)).filter(move |Frame { host, .. }| {
            host.at_unix_ms >= since
                && host.at_unix_ms.saturating_sub_unsigned(host.interval_ms) <= until
        })
    }

    /// The last that ends before this time.
    pub fn before(&self, unix_ms: i64) -> Option<Frame> {
        let mut earlier = self.segments.iter().rev().filter(|&&start| start < unix_ms);
        earlier.find_map(|&start| {
            self.segment(start).into_iter().rfind(|it| it.host.at_unix_ms < unix_ms)
        })
    }

    pub fn at(&self, unix_ms: i64) -> Result<Frame> {
        let is_near = |frame: &Frame| unix_ms.saturating_sub(frame.host.at_unix_ms) <= NEAR_MS;
        let covering = self.frames(unix_ms..=unix_ms.saturating_add(1000)).next();
        covering.or_else(|| self.before(unix_ms).filter(is_near)).ok_or_else(|| self.gap(unix_ms))
    }

    /// The error for a time that has no frame.
    pub fn gap(&self, unix_ms: i64) -> anyhow::Error {
        let nearest = [self.before(unix_ms), self.frames(unix_ms..=i64::MAX).next()];
        let times = nearest.into_iter().flatten().map(|it| local_time(it.host.at_unix_ms, "%F %T"));
        let hints = match Vec::from_iter(times).join(" and ") {
            none if none.is_empty() => Vec::from_iter(self.remarks()).join("; "),
            times => format!("the nearest that it has is {times}"),
        };
        anyhow!("the history has nothing for that time; {hints}")
    }

    /// The last 10,000 in a range, oldest first.
    pub fn decisions(&self, range: RangeInclusive<i64>) -> Vec<Decision> {
        let mut all = std::collections::VecDeque::new();
        for frame in self.frames(range.clone()) {
            all.extend(
                frame
                    .host
                    .explanation
                    .decisions
                    .into_iter()
                    .filter(|it| range.contains(&it.at_unix_ms)),
            );
            all.drain(..all.len().saturating_sub(DECISIONS_MAX));
        }
        all.into()
    }

    /// What was wrong with the segments that have been read.
    pub fn remarks(&self) -> impl Iterator<Item = String> + use<> {
        self.remarks.borrow().clone().into_iter()
    }

    fn segment(&self, start: i64) -> Vec<Frame> {
        let (path, mut frames) = (segment_path(&self.dir, start), Vec::new());
        if let Err(error) = read(&path, &mut frames) {
            let part = if frames.is_empty() { "" } else { "the end of " };
            self.remarks
                .borrow_mut()
                .insert(format!("{part}{} is left out: {error:#}", printable(&path)));
        }
        frames
    }
}

fn read(path: &Path, frames: &mut Vec<Frame>) -> Result<()> {
    let bytes = match fs::read(path) {
        // The agent has just removed it.
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(()),
        other => other?,
    };
    let (mut rest, mut known, mut id_steps) = (&bytes[..], IdMap::default(), Vec::new());
    let Some(header) = next_member(&mut rest)? else { return Ok(()) };
    let version =
        serde_json::from_slice::<Header>(&header).context("it is damaged")?.giveway_history;
    ensure!(version == FORMAT_VERSION, "it has format {version}, from a later release");
    while let Some(json) = next_member(&mut rest)? {
        let line = serde_json::from_slice(&json)
            .ok()
            .and_then(|line| frame_of(line, &mut known, &mut id_steps));
        frames.push(line.context("it is damaged")?);
    }
    Ok(())
}

/// `None` at the end, which a crash may have torn, and which may be zeroes after a power cut.
fn next_member(rest: &mut &[u8]) -> Result<Option<Vec<u8>>> {
    let mut json = Vec::new();
    let outcome = GzDecoder::new(&mut *rest).take(LINE_BYTES_MAX).read_to_end(&mut json);
    match outcome {
        Ok(1..) => Ok(Some(json)),
        _ if rest.iter().all(|&byte| byte == 0) => Ok(None),
        _ => Err(anyhow!("it is damaged")),
    }
}

fn frame_of(
    line: Line<Vec<f64>>,
    known: &mut IdMap<Arc<Identity>>,
    id_steps: &mut Vec<Id>,
) -> Option<Frame> {
    known.extend(line.identities.into_iter().map(|it| (it.id, Arc::new(it))));
    let (mut rows, mut id) = (Vec::new(), 0u64);
    line.id_steps.into_iter().for_each(|new| *id_steps = new);
    for &step in &*id_steps {
        id = id.checked_add(step)?;
        rows.push(Row { cgroup: Arc::clone(known.get(&id)?), ..Row::default() });
    }
    for &figure in Figure::VARIANTS {
        let column = line.figures.get(<&str>::from(figure)).into_iter().flatten();
        rows.iter_mut().zip(column).for_each(|(row, &value)| row[figure] = value.round() as u64);
    }
    Some(Frame { host: line.host, rows })
}
