//! The last second's waits, by service and by job.
//!
//! The ledger's histograms for every subtree are too costly to keep up each second. These are
//! plain arrays, which the compiler adds many buckets at a time.

use std::collections::BTreeMap;

use anyhow::Result;
use giveway_api::Direction;
use rustc_hash::FxHashMap;

use super::{Probes, probes};
use crate::kernel::bpf::intf;
use crate::kernel::histogram;
use crate::model::snapshot::{BatchIo, Disk, ServiceIo, Waits};
use crate::model::{Id, IdMap};
use crate::workloads::Roster;

#[derive(Clone)]
struct Buckets {
    buckets: [u32; intf::histogram_shape_HIST_BUCKETS as usize],
    total_ns: u64,
    /// Time behind batch, or bytes.
    amount: u64,
}

impl Default for Buckets {
    fn default() -> Self {
        Buckets { buckets: [0; _], total_ns: 0, amount: 0 }
    }
}

impl Buckets {
    /// Catches up with the sum of the kernel's histograms, and adds the gain to another.
    fn advance<const N: usize>(
        &mut self,
        kernel: [&intf::histogram; N],
        amount: u64,
        gain: &mut Buckets,
    ) {
        let total_ns = kernel.iter().fold(0u64, |sum, part| sum.wrapping_add(part.total_ns));
        gain.total_ns += total_ns.saturating_sub(std::mem::replace(&mut self.total_ns, total_ns));
        gain.amount += amount.saturating_sub(std::mem::replace(&mut self.amount, amount));
        for (i, (own, gain)) in self.buckets.iter_mut().zip(&mut gain.buckets).enumerate() {
            let now = kernel.iter().fold(0u32, |sum, part| sum.wrapping_add(part.buckets[i]));
            *gain = gain.wrapping_add(now.wrapping_sub(std::mem::replace(own, now)));
        }
    }

    fn count(&self) -> u64 {
        self.buckets.iter().fold(0u32, |sum, &count| sum.wrapping_add(count)).into()
    }

    fn p99_ns(&self) -> u64 {
        histogram::longest_but(&self.buckets, self.count() / 100)
    }

    fn tail_ns(&self) -> u64 {
        let count = self.count();
        histogram::longest_but(&self.buckets, (count / 100).max((count / 10).min(4)))
    }
}

type DeviceName = [libc::c_char; intf::limits_DISK_NAME_BYTES as usize];

#[derive(Default)]
pub struct Pulse {
    runq: IdMap<Box<Buckets>>,
    io: FxHashMap<(Id, DeviceName, intf::io_direction), Box<Buckets>>,
    /// The kernel has entries for cgroups that are not in the tree.
    pub saw_strangers: bool,
}

#[derive(Default)]
struct DiskGains {
    online_busy_ns: u64,
    online_bytes: u64,
    services: BTreeMap<Id, Box<Buckets>>,
    batch: BTreeMap<(Id, Option<Id>, bool), BatchIo>,
}

impl Pulse {
    /// For each service that has waited.
    pub fn waits(&mut self, probes: &Probes, roster: &Roster) -> Result<IdMap<Waits>> {
        let mut gains: IdMap<Box<Buckets>> = IdMap::default();
        gains.reserve(roster.services.len());
        self.runq.retain(|&id, _| roster.owner(id).service.is_some());
        probes.for_each_runq(|&id, stats| {
            self.saw_strangers |= !roster.owners.contains_key(&id);
            let Some(service) = roster.owner(id).service else { return };
            let kernel = [&stats.after_wakeup, &stats.after_preemption];
            match self.runq.get_mut(&id) {
                Some(last) => {
                    last.advance(kernel, stats.behind_batch_ns, gains.entry(service).or_default())
                }
                // What it holds may be from long before it was a service.
                None => self.runq.entry(id).or_default().advance(
                    kernel,
                    stats.behind_batch_ns,
                    &mut Buckets::default(),
                ),
            }
        })?;
        let summarise = |gain: &Buckets| Waits {
            count: gain.count(),
            total_ns: gain.total_ns,
            behind_batch_ns: gain.amount,
            p99_ns: gain.p99_ns(),
        };
        Ok(gains.iter().map(|(&id, gain)| (id, summarise(gain))).collect())
    }

    pub fn disks(&mut self, probes: &Probes, roster: &Roster) -> Result<Vec<Disk>> {
        let mut disks: BTreeMap<String, DiskGains> = BTreeMap::new();
        self.io.retain(|(id, ..), _| roster.owners.contains_key(id));
        probes.for_each_io(|key, stats| {
            let Some(owner) = roster.owners.get(&key.cgroup_id) else {
                self.saw_strangers = true;
                return;
            };
            let last = self.io.entry((key.cgroup_id, key.device, key.direction)).or_default();
            if last.amount == stats.bytes {
                return;
            }
            let (disk, direction) = (
                disks.entry(limitable(crate::text::from_c(&key.device))).or_default(),
                probes::direction_of(key),
            );
            let mut other = Buckets::default();
            let gain = match owner.service.filter(|_| direction != Direction::Writeback) {
                Some(service) => disk.services.entry(service).or_default(),
                None => &mut other,
            };
            let (before_ns, before_bytes) = (gain.total_ns, gain.amount);
            last.advance([&stats.contended], stats.bytes, gain);
            let Some(pool) = owner.pool else {
                disk.online_busy_ns += gain.total_ns - before_ns;
                disk.online_bytes += gain.amount - before_bytes;
                return;
            };
            let (job, is_write) = (owner.job, direction != Direction::Read);
            let new = BatchIo { pool, job, is_write, ..BatchIo::default() };
            let io = disk.batch.entry((pool, job, is_write)).or_insert(new);
            io.count += gain.count();
            io.bytes += gain.amount;
            io.busy_ns += gain.total_ns;
        })?;
        let summarise = |(service, gain): (Id, Box<Buckets>)| ServiceIo {
            service,
            count: gain.count(),
            p99_ns: gain.p99_ns(),
            tail_ns: gain.tail_ns(),
        };
        let disks = disks.into_iter().map(|(name, traffic)| Disk {
            name,
            online_busy_ns: traffic.online_busy_ns,
            online_bytes: traffic.online_bytes,
            services: traffic.services.into_iter().map(summarise).collect(),
            batch: traffic.batch.into_values().collect(),
        });
        Ok(disks.collect())
    }
}

/// With NVMe's own multipath, IO completes on hidden paths such as nvme0c1n2. The disk is nvme0n2.
fn limitable(name: String) -> String {
    let path = name.strip_prefix("nvme").and_then(|rest| rest.split_once('c'));
    let disk = path
        .and_then(|(subsystem, rest)| Some(format!("nvme{subsystem}n{}", rest.split_once('n')?.1)));
    disk.unwrap_or(name)
}

#[cfg(test)]
mod tests {
    #[test]
    fn nvme_paths_count_as_their_disk() {
        let disks = ["nvme10c1n2", "nvme0n1", "sdc"].map(|name| super::limitable(name.to_owned()));
        assert_eq!(disks, ["nvme10n2", "nvme0n1", "sdc"]);
    }
}
