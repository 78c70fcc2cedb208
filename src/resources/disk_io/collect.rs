//! The last second's IO on each disk, by service and by job.

use std::collections::BTreeMap;

use anyhow::Result;
use giveway_api::Direction;
use libbpf_rs::MapHandle;
use rustc_hash::FxHashMap;

use crate::kernel::bpf::{self, intf};
use crate::kernel::histogram::Buckets;
use crate::model::Id;
use crate::model::snapshot::{BatchIo, Disk, ServiceIo};
use crate::workloads::Roster;

type DeviceName = [libc::c_char; intf::limits_DISK_NAME_BYTES as usize];

#[derive(Default)]
pub struct Collector {
    io: FxHashMap<(Id, DeviceName, intf::io_direction), Box<Buckets>>,
}

#[derive(Default)]
struct DiskGains {
    online_busy_ns: u64,
    online_bytes: u64,
    services: BTreeMap<Id, Box<Buckets>>,
    batch: BTreeMap<(Id, Option<Id>, bool), BatchIo>,
}

impl Collector {
    pub fn read(&mut self, map: &MapHandle, roster: &Roster) -> Result<Vec<Disk>> {
        let mut disks: BTreeMap<String, DiskGains> = BTreeMap::new();
        self.io.retain(|(id, ..), _| roster.owners.contains_key(id));
        bpf::for_each(map, |key: &intf::io_key, stats: &intf::io_stats| {
            let Some(owner) = roster.owners.get(&key.cgroup_id) else { return };
            let last = self.io.entry((key.cgroup_id, key.device, key.direction)).or_default();
            if last.amount == stats.bytes {
                return;
            }
            let (disk, direction) = (
                disks.entry(limitable(crate::text::from_c(&key.device))).or_default(),
                bpf::direction_of(key),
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
