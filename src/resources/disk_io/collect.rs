//! The last second's IO on each disk, by service and by job.

use std::collections::BTreeMap;

use anyhow::Result;
use giveway_api::Direction;
use rustc_hash::FxHashMap;

use super::BLOCK_DEVICES;
use crate::engine::Sources;
use crate::kernel::bpf::{self, intf};
use crate::kernel::histogram::Buckets;
use crate::model::Id;
use crate::model::snapshot::{BatchIo, Disk, DiskLoad, ServiceIo};

type DeviceName = [libc::c_char; intf::limits_DISK_NAME_BYTES as usize];

const SECTOR_BYTES: u64 = 512;

#[derive(Default)]
struct Counts {
    latencies: Box<Buckets>,
    device_ns: u64,
}

#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct BatchKey {
    pool: Id,
    job: Option<Id>,
    is_write: bool,
}

#[derive(Default)]
pub struct Collector {
    /// By cgroup, disk, direction and shard.
    io: FxHashMap<(Id, DeviceName, intf::io_direction, u32), Counts>,
    /// The totals of the disks in the last reading.
    totals: BTreeMap<String, DiskLoad>,
    /// The cgroups that did IO in it.
    pub active: BTreeMap<Id, ()>,
}

#[derive(Default)]
struct Deltas {
    disk: Disk,
    services: BTreeMap<Id, Counts>,
    batch: BTreeMap<BatchKey, BatchIo>,
}

impl Collector {
    pub fn read(&mut self, sources: &Sources) -> Result<Vec<Disk>> {
        let workloads = sources.workloads;
        let mut disks: BTreeMap<String, Deltas> = BTreeMap::new();
        self.io.retain(|(id, ..), _| workloads.owners.contains_key(id));
        self.active.clear();
        sources.probes.for_each_io(sources.view.tree, |key, stats| {
            let Some(owner) = workloads.owners.get(&key.cgroup_id) else { return };
            let Counts { latencies: last, device_ns: last_device_ns } =
                self.io.entry((key.cgroup_id, key.device, key.direction, key.shard)).or_default();
            if last.total_ns == stats.contended.total_ns {
                return;
            }
            let (deltas, direction) = (
                disks.entry(crate::text::from_c(&key.device)).or_default(),
                bpf::direction_of(key),
            );
            let mut other = Counts::default();
            let Counts { latencies: delta, device_ns } =
                match owner.service.filter(|_| direction != Direction::Writeback) {
                    Some(service) => deltas.services.entry(service).or_default(),
                    None => &mut other,
                };
            let (ns_before, bytes_before, count_before) =
                (delta.total_ns, delta.bytes, delta.count());
            last.advance(&stats.contended, stats.bytes, delta);
            let total_ns = stats.on_device.total_ns;
            *device_ns += total_ns.saturating_sub(std::mem::replace(last_device_ns, total_ns));
            let pool = owner.pool.or(sources.view.classes.batch_io.get(&key.cgroup_id).copied());
            if direction != Direction::Writeback && pool.or(owner.service).is_some() {
                self.active.insert(key.cgroup_id, ());
            }
            let Some(pool) = pool else {
                deltas.disk.online_busy_ns += delta.total_ns - ns_before;
                deltas.disk.online_bytes += delta.bytes - bytes_before;
                deltas.disk.online_count += delta.count().saturating_sub(count_before);
                return;
            };
            let (job, is_write) = (owner.job, direction != Direction::Read);
            let new = BatchIo { pool, job, is_write, ..BatchIo::default() };
            let io = deltas.batch.entry(BatchKey { pool, job, is_write }).or_insert(new);
            io.count += delta.count();
            io.bytes += delta.bytes;
            io.busy_ns += delta.total_ns;
            io.device_ns += *device_ns;
        })?;
        let summarise =
            |(service, Counts { latencies: delta, device_ns }): (Id, Counts)| ServiceIo {
                service,
                count: delta.count(),
                p99_ns: delta.p99_ns(),
                tail_ns: delta.tail_ns(),
                busy_ns: delta.total_ns,
                device_ns,
            };
        let before = std::mem::take(&mut self.totals);
        let disks = disks.into_iter().map(|(name, deltas)| {
            let now = (!deltas.batch.is_empty()).then(|| totals_of(&name)).flatten();
            self.totals.extend(now.clone().map(|now| (name.clone(), now)));
            let load = now.zip(before.get(&name)).map(|(now, before)| DiskLoad {
                requests: now.requests.saturating_sub(before.requests),
                bytes: now.bytes.saturating_sub(before.bytes),
                busy_ms: now.busy_ms.saturating_sub(before.busy_ms),
            });
            Disk {
                name,
                load,
                services: deltas.services.into_iter().map(summarise).collect(),
                batch: deltas.batch.into_values().collect(),
                ..deltas.disk
            }
        });
        Ok(disks.collect())
    }
}

/// Unlike the files of the disk's queue, this one takes no lock.
fn totals_of(disk: &str) -> Option<DiskLoad> {
    let stat =
        std::fs::read_to_string(format!("{BLOCK_DEVICES}/{}/stat", disk.replace('/', "!"))).ok()?;
    let numbers =
        Vec::from_iter(stat.split_whitespace().filter_map(|word| word.parse::<u64>().ok()));
    let &[reads, _, read, _, writes, _, written, _, _, busy_ms, ..] = numbers.as_slice() else {
        return None;
    };
    Some(DiskLoad { requests: reads + writes, bytes: (read + written) * SECTOR_BYTES, busy_ms })
}
