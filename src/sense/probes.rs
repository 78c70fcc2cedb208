//! Loads the BPF probes and reads what they have counted.

use std::collections::HashSet;

use anyhow::{Context, Result, bail};
use libbpf_rs::skel::{OpenSkel, Skel, SkelBuilder};
use libbpf_rs::{MapCore, MapHandle};
use scx_utils::compat::ksym_exists;
use tracing::{debug, warn};

use super::Ledger;
use super::traffic::{self, Flows, Traffic};
use crate::kernel::Mount;
use crate::kernel::bpf::probes::{ProbesSkel, ProbesSkelBuilder};
use crate::kernel::bpf::{self, Plain, intf};
use crate::model::Id;
use crate::text;
use crate::workloads::Watcher;

/// How much of disk IO the probes see. Each is tried in turn.
#[derive(Clone, Copy, PartialEq)]
enum Disk {
    WithThrottling,
    FromTheQueue,
    Nothing,
}

/// Whose counts to read.
#[derive(Clone, Copy, PartialEq)]
pub enum Extent {
    All,
    Removed,
}

pub struct Probes {
    skel: ProbesSkel<'static>,
    disk_missing: Option<String>,
    /// `None` while it is turned off.
    traffic: Option<Result<Traffic>>,
    /// Lineages outlast their cgroup by one reading, for the sake of IO that is in flight.
    orphaned: HashSet<Id>,
}

impl Probes {
    pub fn attach() -> Result<Probes> {
        let skel = if ksym_exists("__blk_throtl_bio").unwrap_or(false) {
            attach(Disk::WithThrottling).or_else(|error| {
                debug!("waits for io.max are not measured: {error:#}");
                attach(Disk::FromTheQueue)
            })
        } else {
            attach(Disk::FromTheQueue)
        };
        let disk_missing = skel.as_ref().err().map(|error| format!("{error:#}"));
        let skel = skel.or_else(|_| attach(Disk::Nothing))?;
        if let Some(reason) = &disk_missing {
            warn!("disk latency is not measured: {reason}");
        }
        Ok(Probes { skel, disk_missing, traffic: None, orphaned: HashSet::new() })
    }

    /// Returns whether that is a change.
    pub fn measure_traffic(&mut self, is_wanted: bool, mount: &Mount) -> bool {
        let is_change = self.traffic.is_some() != is_wanted;
        if is_change {
            self.traffic = is_wanted.then(|| Traffic::attach(&self.skel.maps, mount));
        }
        is_change
    }

    fn traffic(&self) -> Option<&Traffic> {
        self.traffic.as_ref()?.as_ref().ok()
    }

    pub fn flows(&self) -> Option<Flows> {
        self.traffic()?.flows().ok()
    }

    pub fn for_each_traffic(&self, visit: impl FnMut(&Id, &intf::net_stats)) -> Result<()> {
        match &self.traffic {
            Some(Ok(traffic)) => bpf::for_each(&traffic.skel.maps.net_by_cgroup, visit),
            Some(Err(error)) => bail!("{error:#}"),
            None => Ok(()),
        }
    }

    pub fn labels(&self) -> Result<MapHandle> {
        Ok(MapHandle::try_from(&self.skel.maps.labels)?)
    }

    pub fn set_label_generation(&mut self, generation: u64) {
        if let Some(globals) = &mut self.skel.maps.bss_data {
            globals.label_generation = generation;
        }
        if let Some(Ok(Some(globals))) = self
            .traffic
            .as_mut()
            .map(|traffic| traffic.as_mut().map(|traffic| &mut traffic.skel.maps.bss_data))
        {
            globals.label_generation = generation;
        }
    }

    pub fn disk_missing(&self) -> Option<&str> {
        self.disk_missing.as_deref()
    }

    pub fn dropped_samples(&self) -> u64 {
        self.skel.maps.bss_data.as_ref().map_or(0, |globals| globals.dropped_samples)
    }

    pub fn for_each_runq(&self, visit: impl FnMut(&Id, &intf::runq_stats)) -> Result<()> {
        bpf::for_each(&self.skel.maps.runq_by_cgroup, visit)
    }

    pub fn disk_stats(&self) -> Result<MapHandle> {
        Ok(MapHandle::try_from(&self.skel.maps.disk_by_cgroup)?)
    }

    /// Whether the next `read` has something to free.
    pub fn has_orphans(&self) -> bool {
        !self.orphaned.is_empty()
    }

    /// Posts new counts to the ledger, and frees the entries of removed cgroups.
    pub fn read(
        &mut self,
        extent: Extent,
        watcher: &mut Watcher,
        ledger: &mut Ledger,
    ) -> Result<()> {
        let maps = &self.skel.maps;
        let runq_keys: Vec<Id> = bpf::keys(&maps.runq_by_cgroup);
        let io_keys: Vec<intf::io_key> = bpf::keys(&maps.disk_by_cgroup);
        let net_map = self.traffic().map(|traffic| &traffic.skel.maps.net_by_cgroup);
        let net_keys: Vec<Id> = net_map.map(bpf::keys).unwrap_or_default();
        let lineage_keys: Vec<Id> = bpf::keys(&maps.lineages);
        // Every key is older than this, so one that the tree lacks is of a removed cgroup.
        watcher.sync();
        let tree = watcher.tree();

        let is_wanted = |id: Id| extent == Extent::All || !tree.contains(id);
        for id in runq_keys.into_iter().filter(|&id| is_wanted(id)) {
            if let Some(stats) = fetch(&maps.runq_by_cgroup, &id, tree.contains(id))? {
                ledger.post_runq(id, &stats, &self.heirs(watcher, id)?);
            }
        }
        for key in io_keys.into_iter().filter(|key| is_wanted(key.cgroup_id)) {
            let id = key.cgroup_id;
            if let Some(stats) = fetch(&maps.disk_by_cgroup, &key, tree.contains(id))? {
                let device = (text::from_c(&key.device), bpf::direction_of(&key));
                ledger.post_io(id, &device, &stats, &self.heirs(watcher, id)?);
            }
        }
        for (map, id) in net_map.into_iter().cycle().zip(net_keys).filter(|&(_, id)| is_wanted(id))
        {
            if let Some(stats) = fetch(map, &id, tree.contains(id))? {
                ledger.post_traffic(id, traffic::totals(&stats), &self.heirs(watcher, id)?);
            }
        }
        ledger.close_removed(tree);

        let mut orphaned: HashSet<Id> = lineage_keys.into_iter().collect();
        orphaned.retain(|&id| !tree.contains(id));
        for id in orphaned.extract_if(|id| self.orphaned.contains(id)) {
            maps.lineages.delete(id.as_bytes())?;
        }
        self.orphaned = orphaned;
        Ok(())
    }

    /// The living cgroups whose totals include this one's counts.
    fn heirs(&self, watcher: &Watcher, id: Id) -> Result<Vec<Id>> {
        let tree = watcher.tree();
        let nearest = if tree.contains(id) {
            Some(id)
        } else {
            let lineage: Option<intf::lineage> = bpf::get(&self.skel.maps.lineages, &id)?;
            let known = lineage.into_iter().flat_map(|l| l.ids).rfind(|&id| tree.contains(id));
            // Inside a cgroup namespace, a stranger may be from outside it.
            known.or_else(|| watcher.mount().is_whole().then(|| tree.root()))
        };
        Ok(nearest.into_iter().flat_map(|id| tree.ancestry(id)).map(|node| node.id).collect())
    }
}

fn attach(disk: Disk) -> Result<ProbesSkel<'static>> {
    let mut open = ProbesSkelBuilder::default().open(bpf::object_slot())?;
    let progs = &mut open.progs;
    progs.scx_lib_init_probe.set_autoload(false);
    progs.disk_throttle.set_autoload(disk == Disk::WithThrottling);
    for program in [&mut progs.disk_submit, &mut progs.disk_issue, &mut progs.disk_complete] {
        program.set_autoload(disk != Disk::Nothing);
    }
    let mut skel = open.load().context("the kernel refused the probes")?;
    skel.attach().context("cannot attach the probes")?;
    Ok(skel)
}

fn fetch<K: Plain, V: Plain>(map: &impl MapCore, key: &K, live_dir: bool) -> Result<Option<V>> {
    if live_dir { bpf::get(map, key) } else { bpf::take(map, key) }
}
