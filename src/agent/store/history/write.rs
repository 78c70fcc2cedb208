//! Adds frames to the history, and keeps it within its bounds.

use std::collections::BTreeSet;
use std::fs::{self, DirBuilder, File};
use std::io::Write;
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use flate2::Compression;
use flate2::write::GzEncoder;
use serde_json::value::RawValue;
use strum::VariantArray;

use super::{FORMAT_VERSION, Figure, Frame, Header, Identity, Line, SEGMENT_MS};
use super::{segment_path, segments_in};
use crate::config::HistoryConfig;
use crate::model::{Id, IdMap};
use crate::text::printable;

const DAY_MS: i64 = 86_400_000;
/// A segment takes at most one part in this of the size that is allowed.
const SEGMENT_PARTS: u64 = 8;
/// The history does not grow while less than one part in this of its file system is free, or
/// `FREE_BYTES_MAX` if that is less.
const FREE_PARTS: u64 = 20;
const FREE_BYTES_MAX: u64 = 4 << 30;
/// Higher levels of gzip take several times as long on columns of digits, and save little.
const LEVEL: u32 = 4;

#[derive(Default)]
pub struct Writer {
    /// `None` after a failure, which may have torn its end.
    segment: Option<Segment>,
    /// What has been removed on a full file system, and not yet written again.
    credit_bytes: u64,
}

struct Segment {
    path: PathBuf,
    file: File,
    start_unix_ms: i64,
    last_unix_ms: i64,
    bytes: u64,
    known: IdMap<Arc<Identity>>,
    last_id_steps: Vec<Id>,
}

impl Writer {
    /// Nothing is flushed, which would make services' IO wait. A power cut loses what the kernel held.
    pub fn append(&mut self, dir: &Path, config: &HistoryConfig, frame: Frame) -> Result<()> {
        self.try_append(dir, config, frame).with_context(|| printable(dir))
    }

    fn try_append(&mut self, dir: &Path, config: &HistoryConfig, frame: Frame) -> Result<()> {
        DirBuilder::new().recursive(true).mode(0o755).create(dir)?;
        let (at, space) = (frame.host.at_unix_ms, rustix::fs::statvfs(dir)?);
        let total = space.f_blocks * space.f_frsize;
        let bytes_max = config.max_size.out_of(total);
        let is_full = space.f_bavail * space.f_frsize < (total / FREE_PARTS).min(FREE_BYTES_MAX);
        let goes_on = |it: &Segment| {
            (it.last_unix_ms..it.start_unix_ms + SEGMENT_MS).contains(&at)
                && it.bytes < bytes_max / SEGMENT_PARTS
                && it.path == segment_path(dir, it.start_unix_ms)
                && it.path.exists()
        };
        self.segment.take_if(|it| !goes_on(it));
        if is_full {
            self.make_room(dir, self.segment.as_ref().map(|it| it.start_unix_ms))?;
        }
        let mut segment = match self.segment.take() {
            Some(segment) => segment,
            None => {
                prune(dir, config.days, bytes_max - bytes_max / SEGMENT_PARTS)?;
                Segment::create(dir, at)?
            }
        };
        let written = segment.append(frame)?;
        self.credit_bytes = self.credit_bytes.saturating_sub(written);
        self.segment = Some(segment);
        Ok(())
    }

    /// New frames then take the place of the oldest.
    fn make_room(&mut self, dir: &Path, open: Option<i64>) -> Result<()> {
        let mut oldest = segments_in(dir)?.into_iter().filter(|&start| Some(start) != open);
        while self.credit_bytes == 0 {
            let path = segment_path(dir, oldest.next().context("its file system is nearly full")?);
            let bytes = fs::metadata(&path)?.len();
            fs::remove_file(path)?;
            self.credit_bytes += bytes;
        }
        Ok(())
    }
}

/// Days with no frames do not count, so a clock that jumps ahead erases nothing.
fn prune(dir: &Path, days: u32, bytes_max: u64) -> Result<()> {
    let (mut dates, mut bytes) = (BTreeSet::new(), 0);
    for start in segments_in(dir)?.into_iter().rev() {
        let path = segment_path(dir, start);
        dates.insert(start.div_euclid(DAY_MS));
        bytes += fs::metadata(&path)?.len();
        // The present day is not yet whole.
        if dates.len() > days as usize + 1 || bytes > bytes_max {
            fs::remove_file(path)?;
        }
    }
    Ok(())
}

impl Segment {
    fn create(dir: &Path, start_unix_ms: i64) -> Result<Segment> {
        let path = segment_path(dir, start_unix_ms);
        let file = File::options().append(true).create_new(true).mode(0o644).open(&path)?;
        let (last_unix_ms, (known, last_id_steps)) = (start_unix_ms, Default::default());
        Ok(Segment { path, file, start_unix_ms, last_unix_ms, bytes: 0, known, last_id_steps })
    }

    fn append(&mut self, Frame { mut host, mut rows }: Frame) -> Result<u64> {
        rows.sort_unstable_by_key(|row| row.cgroup.id);
        let (mut identities, mut last_id) = (Vec::new(), 0);
        for cgroup in rows.iter().map(|row| &row.cgroup) {
            if self.known.insert(cgroup.id, Arc::clone(cgroup)).as_ref() != Some(cgroup) {
                identities.push(Identity::clone(cgroup));
            }
        }
        let step = |id: u64| id - std::mem::replace(&mut last_id, id);
        let column = |&figure: &Figure| {
            let is_use = matches!(figure, Figure::CpuMillis | Figure::MemoryBytes);
            let digits = if is_use { 3 } else { 2 };
            Ok((figure.into(), rounded(rows.iter().map(|row| row[figure]), digits)?))
        };
        for signal in host.explanation.services.iter_mut().flat_map(|it| &mut it.signals) {
            for value in [&mut signal.measured].into_iter().chain(&mut signal.threshold) {
                *value = format!("{value:.2e}").parse()?;
            }
        }
        let id_steps = Vec::from_iter(rows.iter().map(|row| row.cgroup.id).map(step));
        let has_new_rows = std::mem::replace(&mut self.last_id_steps, id_steps.clone()) != id_steps;
        self.last_unix_ms = host.at_unix_ms;
        let has_any = |&&figure: &&Figure| rows.iter().any(|row| row[figure] > 0);
        let line = Line {
            host,
            identities,
            id_steps: has_new_rows.then_some(id_steps),
            figures: Figure::VARIANTS.iter().filter(has_any).map(column).collect::<Result<_>>()?,
        };
        let mut bytes = Vec::new();
        if self.bytes == 0 {
            bytes = member(&Header { giveway_history: FORMAT_VERSION })?;
        }
        bytes.extend(member(&line)?);
        ensure!(self.file.write(&bytes)? == bytes.len(), "its file system is full");
        self.bytes += bytes.len() as u64;
        Ok(bytes.len() as u64)
    }
}

fn member(value: &impl serde::Serialize) -> Result<Vec<u8>> {
    let mut json = serde_json::to_vec(value)?;
    json.push(b'\n');
    let mut encoder = GzEncoder::new(Vec::new(), Compression::new(LEVEL));
    encoder.write_all(&json)?;
    Ok(encoder.finish()?)
}

/// A list of JSON numbers with so many significant digits, such as `47e5`. The other digits would be
/// noise, which does not compress.
fn rounded(values: impl Iterator<Item = u64>, digits: u32) -> Result<Box<RawValue>> {
    let (mut json, mut number) = (String::from("["), itoa::Buffer::new());
    for value in values {
        let exponent = (value.max(1).ilog10() + 1).saturating_sub(digits);
        let unit = 10u64.pow(exponent);
        json.extend((json.len() > 1).then_some(','));
        json.push_str(number.format(value.saturating_add(unit / 2) / unit));
        match exponent {
            0 => {}
            1 => json.push('0'),
            _ => json.extend(["e", number.format(exponent)]),
        }
    }
    Ok(RawValue::from_string(json + "]")?)
}
