//! Finds the processes that `command` rules match. It has a thread of its own, because reading a
//! command line waits for that process's memory.

use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};
use std::{fs, io};

use giveway_api::Class;
use giveway_common::lock;
use rustc_hash::{FxHashMap, FxHashSet};

use super::CommandRule;
use crate::kernel::process;
use crate::kernel::worker::Worker;

const TIMEOUT: Duration = Duration::from_millis(1500);
/// A process that has just started may yet exec, or set its title.
const YOUNG_SCANS: u32 = 3;
const OLD_SPACING: u32 = 30;
const COMMAND_BYTES_MAX: u64 = 64 << 10;

pub struct Match {
    pub pid: i32,
    pub cgroup: PathBuf,
    pub class: Class,
}

pub struct Scanner {
    pub rules: Vec<CommandRule>,
    worker: Worker,
    scan: Arc<Mutex<Scan>>,
}

/// A thread that replaces a stuck one carries on from here.
#[derive(Default)]
struct Scan {
    ages: FxHashMap<i32, u32>,
    due: Vec<i32>,
    /// Those that some thread is reading, or is stuck on.
    reading: FxHashSet<i32>,
    matches: Vec<Match>,
}

impl Scanner {
    pub fn start(rules: Vec<CommandRule>) -> io::Result<Scanner> {
        let worker = Worker::start("giveway-scan", 0, TIMEOUT)?;
        let scanner = Scanner { rules, worker, scan: Arc::default() };
        scanner.matches();
        Ok(scanner)
    }

    /// Returns those that have been found since the last call, and starts the next scan.
    pub fn matches(&self) -> Vec<Match> {
        let (rules, scan) = (self.rules.clone(), Arc::clone(&self.scan));
        let found = std::mem::take(&mut lock(&scan).matches);
        self.worker.try_submit(move || continue_scan(&rules, &scan));
        found
    }
}

fn continue_scan(rules: &[CommandRule], scan: &Mutex<Scan>) {
    let start = Instant::now();
    if lock(scan).due.is_empty() {
        let entries = fs::read_dir("/proc").into_iter().flatten().flatten();
        let pids =
            Vec::from_iter(entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok()));
        lock(scan).begin(pids);
    }
    // On a crowded host, a slow scan must not pass for a stuck one.
    while start.elapsed() < TIMEOUT / 2 {
        let Some(pid) = lock(scan).next() else { return };
        let found = examine(rules, pid);
        let mut scan = lock(scan);
        scan.reading.remove(&pid);
        scan.matches.extend(found);
    }
}

impl Scan {
    fn begin(&mut self, pids: Vec<i32>) {
        let age = |pid| self.ages.get(&pid).map_or(0, |age| age.wrapping_add(1));
        self.ages = pids.into_iter().map(|pid| (pid, age(pid))).collect();
        let is_due =
            |pid: i32, age: u32| age < YOUNG_SCANS || age % OLD_SPACING == pid as u32 % OLD_SPACING;
        let due = self.ages.iter().filter(|&(&pid, &age)| is_due(pid, age));
        self.due = due.map(|(&pid, _)| pid).collect();
    }

    fn next(&mut self) -> Option<i32> {
        std::iter::from_fn(|| self.due.pop()).find(|&pid| self.reading.insert(pid))
    }
}

fn examine(rules: &[CommandRule], pid: i32) -> Option<Match> {
    use io::Read;
    let mut line = Vec::new();
    let file = fs::File::open(format!("/proc/{pid}/cmdline")).ok()?;
    file.take(COMMAND_BYTES_MAX).read_to_end(&mut line).ok().filter(|&length| length > 0)?;
    let words: Vec<_> = String::from_utf8_lossy(&line).split('\0').map(str::to_owned).collect();
    // The real user, because anyone can run a set-user-ID program under any name.
    let status = fs::read(format!("/proc/{pid}/status")).ok()?;
    let uids = status.split(|&byte| byte == b'\n').find_map(|line| line.strip_prefix(b"Uid:"))?;
    let uid = str::from_utf8(uids).ok()?.split_whitespace().next()?.parse().ok()?;
    let class = rules.iter().find(|rule| rule.matches(&words, uid))?.class;

    let namespace = |pid: &str| fs::metadata(format!("/proc/{pid}/ns/pid")).ok().map(|ns| ns.ino());
    let is_in_container = namespace(&pid.to_string()) != namespace("self");
    if is_in_container || pid == 1 || pid as u32 == std::process::id() {
        return None;
    }
    Some(Match { pid, cgroup: process::cgroup(pid)?, class })
}
