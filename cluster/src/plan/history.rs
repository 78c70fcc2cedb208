//! A fleet's recorded use, at 12 bytes a sample.

use std::collections::HashMap;
use std::ffi::OsStr;
use std::ops::{Range, RangeInclusive};
use std::os::unix::ffi::OsStrExt;

use anyhow::{Result, ensure};
use giveway_common::text::{bytes, local_time, unicode};

use crate::scheduler::Amount;

pub const CPUS_MAX: u64 = 100_000;
pub const MEMORY_BYTES: RangeInclusive<u64> = 16 << 20..=1 << 50;
pub const DAYS_MAX: u32 = 400;
const HOSTS_MAX: usize = 200_000;
const SAMPLES_MAX: u64 = 1_000_000_000;
const NAME_BYTES_MAX: usize = 512;
/// Samples that are further apart say nothing of the next hour.
const STEP_SECONDS_MAX: u32 = 4000;
const WHOLE: f64 = 60_000.0;
const UNKNOWN: u16 = u16::MAX;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Sample {
    /// In seconds since 1970.
    pub at: u32,
    cpu: u16,
    cpu_peak: u16,
    memory: u16,
}

fn pack(part: f64) -> u16 {
    (part.clamp(0.0, 1.0) * WHOLE).round() as u16
}

impl Sample {
    /// Each use is a part of the host, from 0 to 1.
    pub fn new(at: u32, cpu: f64, memory: Option<f64>) -> Sample {
        Sample { at, cpu: pack(cpu), cpu_peak: pack(cpu), memory: memory.map_or(UNKNOWN, pack) }
    }

    /// `History::tidy` gives the figure to the next samples of CPU, and drops this one.
    pub fn of_memory(at: u32, memory: f64) -> Sample {
        Sample { at, cpu: UNKNOWN, cpu_peak: UNKNOWN, memory: pack(memory) }
    }

    pub fn with_cpu_peak(self, peak: f64) -> Sample {
        Sample { cpu_peak: pack(peak).max(self.cpu), ..self }
    }

    pub fn cpu_peak(self) -> f64 {
        f64::from(self.cpu_peak) / WHOLE
    }

    pub fn cpu(self) -> f64 {
        f64::from(self.cpu) / WHOLE
    }

    pub fn memory(self) -> Option<f64> {
        (self.memory != UNKNOWN).then(|| f64::from(self.memory) / WHOLE)
    }
}

#[derive(Debug, Default, PartialEq)]
pub struct Host {
    pub name: String,
    /// The last that it has had. A resource is 0 if its size is unknown.
    pub size: Amount,
    sized_at: u32,
    was_resized: bool,
    pub samples: Vec<Sample>,
    /// The usual time between samples, in seconds. `History::tidy` sets it.
    pub step: u32,
}

#[derive(Debug, Default, PartialEq)]
pub struct History {
    pub hosts: Vec<Host>,
    /// What a source has to tell the reader.
    pub notes: Vec<String>,
    /// The source does not say whether a sample is a peak.
    pub may_be_means: bool,
    index: HashMap<Vec<u8>, usize>,
    samples: u64,
}

impl History {
    pub fn add(&mut self, name: &[u8], sample: Sample) -> Result<&mut Host> {
        self.samples += 1;
        ensure!(self.samples <= SAMPLES_MAX, "a plan takes at most a billion samples");
        let index = match self.index.get(name) {
            Some(&index) => index,
            None => {
                ensure!(self.hosts.len() < HOSTS_MAX, "a plan takes at most 200,000 hosts");
                ensure!(name.len() <= NAME_BYTES_MAX, "a host's name may have 512 bytes");
                self.index.insert(name.to_owned(), self.hosts.len());
                self.hosts.push(Host { name: unicode(OsStr::from_bytes(name)), ..Host::default() });
                self.hosts.len() - 1
            }
        };
        self.hosts[index].samples.push(sample);
        Ok(&mut self.hosts[index])
    }

    pub fn host(&self, name: &[u8]) -> Option<&Host> {
        self.hosts.get(*self.index.get(name)?)
    }

    /// Puts the hosts and their samples in order, once all have been added. Returns the notes.
    pub fn tidy(&mut self) -> Result<Vec<String>> {
        self.index.clear();
        self.hosts.sort_by(|one, other| one.name.cmp(&other.name));
        let (mut notes, mut clashes) = (std::mem::take(&mut self.notes), 0);
        for host in &mut self.hosts {
            let own = host.sort_samples();
            ensure!(
                10 * own <= host.samples.len(),
                "{:?} has different samples for the same times: are several hosts under one name?",
                host.name
            );
            clashes += own;
        }
        self.hosts.retain(|host| !host.samples.is_empty());
        ensure!(!self.hosts.is_empty(), "there is no sample of any host's CPU");
        let hides_bursts = |host: &Host| host.spans().any(|(_, span)| span.len() > 90);
        if self.may_be_means && self.hosts.iter().any(hides_bursts) {
            notes.push("Samples are minutes apart. If they are means, they hide bursts, so this plan may be too high.".into());
        }
        let about = |is_so: fn(&Host) -> bool| {
            let mut hosts = self.hosts.iter().filter(|host| is_so(host));
            hosts.next().map(|first| {
                format!("{} of the hosts, such as {:?},", 1 + hosts.count(), first.name)
            })
        };
        let is_coarse = |host: &Host| host.step > STEP_SECONDS_MAX;
        notes.extend(
            about(is_coarse)
                .map(|it| format!("{it} are left out, as their samples are over an hour apart.")),
        );
        notes.extend(
            about(|host| host.was_resized)
                .map(|it| format!("{it} changed size. The last size counts.")),
        );
        notes.extend(about(Host::is_patchy).map(|it| {
            format!("{it} have gaps after many of their samples. Are several hosts under one name?")
        }));
        self.hosts.retain(|host| !is_coarse(host));
        ensure!(!self.hosts.is_empty(), "no host has a sample of its CPU at least once an hour");
        let Range { start, end } = self.period();
        ensure!(
            end - start <= DAYS_MAX * 86_400 + STEP_SECONDS_MAX,
            "the samples run from {} to {}, and a plan takes at most {DAYS_MAX} days",
            local_time(1000 * i64::from(start), "%F"),
            local_time(1000 * i64::from(end), "%F")
        );
        if clashes > 0 {
            notes.push(format!(
                "Of two samples for one time, as when clocks go back, the higher was kept. Such times: {clashes}."
            ));
        }
        Ok(notes)
    }

    /// Gives this size to the hosts that have none, and returns a note if there were any.
    pub fn assume_size(&mut self, usual: Amount) -> Option<String> {
        let mut count = 0;
        for Host { size, samples, .. } in &mut self.hosts {
            let has_memory = || samples.iter().any(|sample| sample.memory().is_some());
            count += usize::from(size.cpu_millis == 0 || size.memory_bytes == 0 && has_memory());
            *size = size.zip(usual, |own, usual| if own == 0 { usual } else { own });
        }
        let (cpus, memory) = (usual.cpu_millis / 1000, bytes(usual.memory_bytes));
        (count > 0).then(|| {
            format!("The data gives no size for {count} of the hosts. --cpus and --memory have set {cpus} CPUs and {memory}.")
        })
    }

    /// From the first sample to the end of the last, in seconds since 1970.
    pub fn period(&self) -> Range<u32> {
        let starts = self.hosts.iter().filter_map(|host| Some(host.samples.first()?.at));
        let ends = self.hosts.iter().filter_map(|host| Some(host.samples.last()?.at + host.step));
        starts.min().unwrap_or(0)..ends.max().unwrap_or(0)
    }
}

impl Host {
    /// A resource that is 0 stays as it is.
    pub fn set_size(&mut self, at: u32, size: Amount) {
        let (older, newer) = if at < self.sized_at { (size, self.size) } else { (self.size, size) };
        // A kernel's update moves the total of memory a little.
        let differs =
            |old: u64, new: u64| u64::from(old > 0 && new > 0 && old.abs_diff(new) > old / 50);
        self.was_resized |= !older.zip(newer, differs).is_zero();
        self.size = older.zip(newer, |old, new| if new == 0 { old } else { new });
        self.sized_at = if size.is_zero() { self.sized_at } else { at.max(self.sized_at) };
    }

    /// Returns how many were dropped for another of the same time that is higher.
    fn sort_samples(&mut self) -> usize {
        let mut clashes = 0;
        self.samples.sort_unstable_by_key(|sample| (sample.at, sample.cpu));
        self.samples.dedup_by(|other, kept| {
            if other.at == kept.at {
                let memories = other.memory().zip(kept.memory());
                let has_cpu = other.cpu != UNKNOWN;
                let differs = has_cpu && other.cpu != kept.cpu;
                clashes += usize::from(differs || memories.is_some_and(|(a, b)| a != b));
                if has_cpu {
                    (kept.cpu, kept.cpu_peak) = (other.cpu, kept.cpu_peak.max(other.cpu_peak));
                }
                kept.memory = memories
                    .map_or(kept.memory.min(other.memory), |_| kept.memory.max(other.memory));
            }
            other.at == kept.at
        });
        self.carry_memory_forward();
        let mut steps = Vec::from_iter(self.samples.windows(2).map(|pair| pair[1].at - pair[0].at));
        self.step = match steps.len() {
            0 => 60,
            count => *steps.select_nth_unstable((count - 1) / 2).1,
        };
        clashes
    }

    /// Memory is often sampled less often than CPU, or at other times.
    fn carry_memory_forward(&mut self) {
        let (mut last, mut until) = (UNKNOWN, 0);
        self.samples.retain_mut(|sample| {
            if sample.memory != UNKNOWN {
                (last, until) = (sample.memory, sample.at + STEP_SECONDS_MAX);
            } else if sample.at <= until {
                sample.memory = last;
            }
            sample.cpu != UNKNOWN
        });
    }

    fn is_patchy(&self) -> bool {
        let pairs = self.spans().zip(&self.samples[1..]);
        4 * pairs.filter(|((_, span), next)| span.end < next.at).count() > self.samples.len()
    }

    /// Each sample with the seconds for which it holds, which is until the next unless that is late.
    pub fn spans(&self) -> impl Iterator<Item = (Sample, Range<u32>)> {
        let interval = |index: usize| {
            Some(self.samples.get(index.checked_add(1)?)?.at - self.samples[index].at)
        };
        let longest = self.step + (self.step / 2).max(30);
        self.samples.iter().enumerate().map(move |(index, &sample)| {
            // Three alike in a row are a coarser step, as in the older part of a downsampled history.
            let is_regular = |&own: &u32| {
                let is_alike =
                    |at: usize| interval(at).is_some_and(|it| it.abs_diff(own) <= own / 10);
                let mut starts = index.saturating_sub(2)..=index;
                own <= longest
                    || own <= STEP_SECONDS_MAX && starts.any(|at| (at..at + 3).all(is_alike))
            };
            (sample, sample.at..sample.at + interval(index).filter(is_regular).unwrap_or(self.step))
        })
    }
}
