//! One disk's settings: its scheduler in sysfs, and its `io.cost` in the root cgroup.
//!
//! Each is recorded on the root cgroup before it is written. Most writes wait until the disk has
//! finished all that it has in flight.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};

use crate::kernel::{Dir, undo};
use crate::model::DiskSetup;

/// The disk's name follows each.
pub const RECORD_PREFIXES: [&str; 2] = [QUEUE_RECORD, COST_RECORD];
const QUEUE_RECORD: &str = "queue.";
const COST_RECORD: &str = "io.cost.";
const SCHEDULER: &str = "queue/scheduler";
/// The last two are Kyber's.
const RESET_BY_SCHEDULER: [&str; 3] =
    ["queue/nr_requests", "queue/iosched/read_lat_nsec", "queue/iosched/write_lat_nsec"];
const AGING: &str = "queue/iosched/prio_aging_expire";
const COST_MODEL: &str = "io.cost.model";
const COST_QOS: &str = "io.cost.qos";
const DEADLINE: &str = "mq-deadline";
/// How long mq-deadline may starve an idle request, and so whoever waits for it. The kernel's own is 10 s.
const AGING_MS: u64 = 500;
/// Room in the scheduler, so that batch does not take every tag before a service asks for one.
const REQUESTS: u64 = 256;
/// The period of `io.cost` is twice this. A longer one releases batch's requests in bursts. One near
/// the kernel's tick overshoots the limit.
const COST_LATENCY_US: u64 = 10_000;

#[derive(Default, Serialize, Deserialize)]
struct UndoRecord {
    /// A name can pass to another disk, and this number cannot. It also changes with the medium.
    diskseq: String,
    changes: Vec<FileChange>,
}

#[derive(Serialize, Deserialize)]
struct FileChange {
    file: String,
    original: String,
    /// It is empty for a value that a change of scheduler has reset.
    written: String,
}

impl UndoRecord {
    /// What one of the `io.cost` files had before, if its present line is giveway's.
    fn original_cost(&self, file: &str, line: Option<&String>) -> Option<&str> {
        let line = line?.replace("enable=0", "enable=1");
        let change = self.changes.iter().rfind(|it| it.file == file && it.written == line);
        change.map(|change| change.original.as_str())
    }
}

pub struct DiskQueue<'a> {
    root: &'a Dir,
    name: &'a str,
    sysfs: PathBuf,
}

impl<'a> DiskQueue<'a> {
    /// In sysfs, `!` stands for the `/` of a name such as `cciss/c0d0`.
    pub fn of(devices: &Path, root: &'a Dir, name: &'a str) -> DiskQueue<'a> {
        DiskQueue { root, name, sysfs: devices.join(name.replace('/', "!")) }
    }

    /// Of a list of choices, the one in brackets.
    pub fn read(&self, file: &str) -> Result<String> {
        let text = fs::read_to_string(self.sysfs.join(file));
        let text = text.with_context(|| format!("cannot read {file} of the disk {}", self.name))?;
        Ok(text.split(['[', ']']).nth(1).unwrap_or(&text).trim().to_owned())
    }

    fn write(&self, file: &str, value: &str) -> Result<()> {
        fs::write(self.sysfs.join(file), value)
            .with_context(|| format!("cannot set {file} of the disk {} to {value}", self.name))
    }

    fn record(&self, prefix: &str) -> Result<(String, UndoRecord)> {
        let name = prefix.to_owned() + self.name;
        undo::load(self.root, &name).map(|record| (name, record.unwrap_or_default()))
    }

    /// What was recorded for an earlier disk of this name is dropped. A queue that has only had a new
    /// medium, as a loop device does, is known by the aging that giveway gave it.
    fn queue_record(&self) -> Result<(String, UndoRecord)> {
        let ((name, mut record), diskseq) =
            (self.record(QUEUE_RECORD)?, self.read("diskseq").unwrap_or_default());
        let is_in_force = |it: &FileChange| {
            it.file == AGING && self.read(AGING).is_ok_and(|now| now == it.written)
        };
        if record.diskseq != diskseq && !record.changes.iter().any(is_in_force) {
            record = UndoRecord { diskseq, changes: Vec::new() };
        }
        Ok((name, record))
    }

    fn set(&self, file: &str, value: impl ToString) -> Result<()> {
        let ((name, mut record), original, written) =
            (self.queue_record()?, self.read(file)?, value.to_string());
        if original == written {
            return Ok(());
        }
        for file in RESET_BY_SCHEDULER.iter().filter(|_| file == SCHEDULER) {
            let change =
                |original| FileChange { file: (*file).into(), original, written: String::new() };
            record.changes.extend(self.read(file).map(change));
        }
        record.changes.push(FileChange {
            file: file.to_owned(),
            original,
            written: written.clone(),
        });
        undo::save(self.root, &name, &record)?;
        self.write(file, &written)
    }

    /// BFQ heeds priorities too, and is left as it is.
    pub fn tune(&self, is_prioritized: bool) -> Result<()> {
        let scheduler = || self.read(SCHEDULER);
        let number = |file| anyhow::Ok(self.read(file)?.parse::<u64>()?);
        if is_prioritized && scheduler()? != "bfq" {
            self.set(SCHEDULER, DEADLINE)?;
        }
        if scheduler().ok().as_deref() != Some(DEADLINE) {
            return Ok(());
        }
        self.set(AGING, number(AGING)?.min(AGING_MS))?;
        if is_prioritized {
            self.set("queue/nr_requests", number("queue/nr_requests")?.max(REQUESTS))?;
        }
        // Or a read would wait for a run of 16 writes, and an idle request that has aged for younger
        // ones with lower sectors. A disk that seeks needs those runs.
        if is_prioritized && number("queue/rotational")? == 0 {
            self.set("queue/iosched/fifo_batch", 0)?;
        }
        Ok(())
    }

    /// What anyone else has set since then stays.
    pub fn untune(&self) -> Result<()> {
        let (name, record) = self.queue_record()?;
        let mut was_reset = false;
        for FileChange { file, original, written } in record.changes.iter().rev() {
            let is_due = |now: String| {
                now == *written || was_reset && written.is_empty() && now != *original
            };
            if self.read(file).is_ok_and(is_due) {
                self.write(file, original)?;
                was_reset |= file == SCHEDULER;
            }
        }
        undo::forget(self.root, &name)
    }

    /// The disk's line in one of the root cgroup's files, without its numbers.
    fn cost_line(&self, file: &str) -> Result<Option<String>> {
        let text = self.root.read(file)?.context("the kernel has no io.cost")?;
        let start = self.read("dev")? + " ";
        Ok(text.lines().find_map(|line| line.strip_prefix(&start)).map(str::to_owned))
    }

    /// The kernel gives out exactly `units` a second, and does not adjust that.
    pub fn limit(&self, units: u64) -> Result<()> {
        let (bps, iops) = (units * DiskSetup::UNIT_BYTES, (units * 32 / 33).max(1));
        let costs = ["r", "w"]
            .map(|way| format!("{way}bps={bps} {way}seqiops={iops} {way}randiops={iops}"));
        // Both are spelt as the kernel prints them, which is how they are known again.
        let latencies =
            format!("rpct=0.00 rlat={COST_LATENCY_US} wpct=0.00 wlat={COST_LATENCY_US}");
        let wanted = [
            (COST_MODEL, format!("ctrl=user model=linear {}", costs.join(" ")), "ctrl=auto"),
            (
                COST_QOS,
                format!("enable=1 ctrl=user {latencies} min=100.00 max=100.00"),
                "enable=0 ctrl=auto",
            ),
        ];
        let ((name, mut record), numbers) = (self.record(COST_RECORD)?, self.read("dev")?);
        let is_on = self.cost_line(COST_QOS)?.is_some_and(|line| line.contains("enable=1"));
        let recorded = record.changes.len();
        for (file, written, automatic) in wanted {
            let now = self.cost_line(file)?;
            let original = record.original_cost(file, now.as_ref());
            ensure!(
                !is_on || original.is_some(),
                "the disk {} has an io.cost of its operator's",
                self.name
            );
            let own = now.as_deref().filter(|line| line.contains("ctrl=user"));
            let original = original.or(own).unwrap_or(automatic).to_owned();
            if now.as_ref() != Some(&written) {
                record.changes.push(FileChange { file: file.to_owned(), original, written });
            }
        }
        undo::save(self.root, &name, &record)?;
        let mut new = record.changes[recorded..].iter();
        new.try_for_each(|it| self.root.write(&it.file, &format!("{numbers} {}", it.written)))
    }

    /// A line that anyone else has written since then stays.
    pub fn lift_limit(&self) -> Result<()> {
        let (name, record) = self.record(COST_RECORD)?;
        // A disk that has gone has taken its lines with it.
        if let Some(numbers) = self.read("dev").ok().filter(|_| !record.changes.is_empty()) {
            for file in [COST_QOS, COST_MODEL] {
                if let Some(original) = record.original_cost(file, self.cost_line(file)?.as_ref()) {
                    self.root.write(file, &format!("{numbers} {original}"))?;
                }
            }
        }
        undo::forget(self.root, &name)
    }
}
