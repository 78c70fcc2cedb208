//! The history: a frame for each 10 s, always written, for `top`, `explain` and `report` to look back at.
//!
//! It is a folder of segments, each named after the time of its first frame. A segment is lines of JSON,
//! each compressed by itself as a member of a gzip file. A crash or a full disk can thus tear only the
//! last frame, and no segment is ever written again.

mod read;
#[cfg(test)]
mod tests;
mod write;

use std::collections::BTreeMap;
use std::ops::{Index, IndexMut};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use giveway_api::{Class, Explanation, Mode, Origin};
use serde::{Deserialize, Serialize};
use strum::{EnumCount, IntoStaticStr, VariantArray};

use crate::model::Id;
pub use read::History;
pub use write::Writer;

const FORMAT_VERSION: u32 = 1;
const ENDING: &str = ".jsonl.gz";
/// No segment covers more, so any time is found by reading at most this much.
const SEGMENT_MS: i64 = 15 * 60_000;

pub fn dir_in(state_dir: &Path) -> PathBuf {
    state_dir.join("history")
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Frame {
    pub host: Host,
    pub rows: Vec<Row>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Host {
    /// The end of the interval.
    pub at_unix_ms: i64,
    pub interval_ms: u64,
    pub mode: Mode,
    /// The mean CPU use of everything but batch, in thousandths.
    pub online_millis: u64,
    /// The same of batch, with the jobs that have ended.
    pub batch_millis: u64,
    /// The memory that batch held at the end.
    pub batch_bytes: u64,
    /// As it was at the end, but with the decisions of the interval alone.
    pub explanation: Explanation,
}

/// A cgroup with its descendants, over the interval.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Row {
    pub cgroup: Arc<Identity>,
    pub figures: [u64; Figure::COUNT],
}

/// What seldom changes, and so is written once in each segment.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Identity {
    pub id: Id,
    pub path: String,
    pub name: Option<String>,
    pub class: Class,
    pub origin: Origin,
    pub is_job: bool,
    pub has_processes: bool,
}

/// Each is 0 if it was not measured.
#[derive(Clone, Copy, PartialEq, EnumCount, IntoStaticStr, VariantArray)]
#[strum(serialize_all = "snake_case")]
pub enum Figure {
    CpuMillis,
    MemoryBytes,
    RunqNs,
    BehindBatchNs,
    RunqP50Ns,
    RunqP99Ns,
    IoNs,
    IoBytes,
    IoP50Ns,
    IoP99Ns,
    Periods,
    ThrottledPeriods,
}

impl Index<Figure> for Row {
    type Output = u64;

    fn index(&self, figure: Figure) -> &u64 {
        &self.figures[figure as usize]
    }
}

impl IndexMut<Figure> for Row {
    fn index_mut(&mut self, figure: Figure) -> &mut u64 {
        &mut self.figures[figure as usize]
    }
}

#[derive(Serialize, Deserialize)]
struct Header {
    giveway_history: u32,
}

/// A frame on the disk. Columns compress far better than rows.
#[derive(Serialize, Deserialize)]
struct Line<'a, Column> {
    host: Host,
    /// Those that are new in this segment, or have changed.
    identities: Vec<Identity>,
    /// Each row's id, less that of the row before. It is `None` if the rows are those of the last frame.
    id_steps: Option<Vec<Id>>,
    /// A column of zeroes is left out.
    #[serde(borrow)]
    figures: BTreeMap<&'a str, Column>,
}

fn segment_path(dir: &Path, start_unix_ms: i64) -> PathBuf {
    dir.join(format!("{start_unix_ms}{ENDING}"))
}

/// Their starts, in order.
fn segments_in(dir: &Path) -> std::io::Result<Vec<i64>> {
    let start =
        |entry: std::fs::DirEntry| entry.file_name().to_str()?.strip_suffix(ENDING)?.parse().ok();
    let mut starts = Vec::from_iter(std::fs::read_dir(dir)?.flatten().filter_map(start));
    starts.sort_unstable();
    Ok(starts)
}
