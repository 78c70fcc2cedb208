//! Loads the probes of run queues, disks and traffic. This is the one reader of their maps.

use std::cell::{Cell, RefCell};

use anyhow::{Context, Result, bail};
use libbpf_rs::skel::{OpenSkel, Skel, SkelBuilder};
use libbpf_rs::{MapCore, MapHandle};
use scx_utils::compat::ksym_exists;
use tracing::{debug, warn};

use super::Mount;
use super::bpf::probes::{ProbesSkel, ProbesSkelBuilder};
use super::bpf::{self, KnownKeys, intf};
use super::histogram::Histogram;
use super::runq::{Runq, RunqKeys, RunqReader, Waits};
use super::traffic::{Flows, TrafficCounts, TrafficProbe};
use crate::model::{Id, IdSet, Tree};

/// Cgroups that come and go between two readings must not fill the maps.
const ADDED_UNSWEPT_MAX: u64 = 256;

/// How much of disk IO the probes see. Each is tried in turn.
#[derive(Clone, Copy, PartialEq)]
enum Disk {
    WithThrottling,
    FromTheQueue,
    Nothing,
}

/// The work of a cgroup's own tasks.
pub enum Counts<'a> {
    /// Since these were last visited. The others count from when their entry was made.
    Runq(&'a Runq<Histogram>),
    Io(&'a intf::io_key, &'a intf::io_stats),
    Traffic(TrafficCounts),
}

/// The keys that the maps had at some moment.
pub struct Keys {
    runq: RunqKeys,
    io: Vec<intf::io_key>,
    traffic: Vec<Id>,
    ancestors: Vec<Id>,
}

pub struct Probes {
    skel: ProbesSkel<'static>,
    mount: Mount,
    disk_missing: Option<String>,
    runq: RefCell<RunqReader>,
    io_keys: KnownKeys<intf::io_key>,
    /// `None` while it is turned off.
    traffic: Option<Result<TrafficProbe>>,
    /// A reading has met a cgroup that is not in the tree.
    has_met_unknown: Cell<bool>,
    /// The ids of its ancestors outlast a cgroup by one `take_removed`, for the sake of IO that is in flight.
    orphaned: IdSet,
    /// `entries_added`, at the last `take_removed`.
    added_at_sweep: u64,
}

impl Probes {
    pub fn attach(mount: Mount) -> Result<Probes> {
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
        let (runq, io_keys, traffic, has_met_unknown, orphaned) = Default::default();
        Ok(Probes {
            skel,
            mount,
            disk_missing,
            runq,
            io_keys,
            traffic,
            has_met_unknown,
            orphaned,
            added_at_sweep: 0,
        })
    }

    /// Turns the traffic probe on or off. Returns whether that is a change.
    pub fn measure_traffic(&mut self, is_wanted: bool) -> bool {
        let is_change = self.traffic.is_some() != is_wanted;
        if is_change {
            self.traffic = is_wanted.then(|| TrafficProbe::attach(&self.skel.maps, &self.mount));
        }
        is_change
    }

    fn traffic(&self) -> Option<&TrafficProbe> {
        self.traffic.as_ref()?.as_ref().ok()
    }

    pub fn flows(&self) -> Option<Flows> {
        self.traffic()?.flows().ok()
    }

    pub fn labels(&self) -> Result<MapHandle> {
        Ok(MapHandle::try_from(&self.skel.maps.labels)?)
    }

    pub fn set_label_generation(&mut self, generation: u64) {
        if let Some(globals) = &mut self.skel.maps.bss_data {
            globals.label_generation = generation;
        }
        if let Some(Ok(traffic)) = &mut self.traffic
            && let Some(globals) = &mut traffic.skel.maps.bss_data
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

    /// Visits each `latency` cgroup's waits for a CPU since the last call.
    pub fn take_waits(&self, mut visit: impl FnMut(Id, &Waits)) -> Result<()> {
        let mut reader = self.runq.borrow_mut();
        reader.drain(&self.skel, intf::runq_queue_RUNQ_OF_SERVICES)?;
        for (&id, waits) in reader.for_round.iter_mut().filter(|(_, it)| !it.delays.is_empty()) {
            visit(id, waits);
            waits.clear();
        }
        Ok(())
    }

    fn take_all_waits(&self, tree: &Tree, mut visit: impl FnMut(Id, Counts)) -> Result<()> {
        let mut reader = self.runq.borrow_mut();
        (0..intf::runq_queue_NR_RUNQ_QUEUES)
            .try_for_each(|queue| reader.drain(&self.skel, queue))?;
        for (&id, waits) in &mut reader.for_totals {
            if !tree.contains(id) {
                self.has_met_unknown.set(true);
                continue;
            }
            visit(id, Counts::Runq(waits));
            waits.behind_batch_ns = 0;
            waits.after_wakeup.clear();
            waits.after_preemption.clear();
        }
        Ok(())
    }

    pub fn for_each_io(
        &self,
        tree: &Tree,
        visit: impl FnMut(&intf::io_key, &intf::io_stats),
    ) -> Result<()> {
        let visit = self.in_tree(tree, |key: &intf::io_key| key.cgroup_id, visit);
        self.io_keys.for_each(&self.skel.maps.disk_by_cgroup, self.entries_added(), visit)
    }

    pub fn for_each_traffic(
        &self,
        tree: &Tree,
        mut visit: impl FnMut(Id, TrafficCounts),
    ) -> Result<()> {
        let visit = |&id: &Id, stats: &intf::net_stats| visit(id, stats.into());
        match &self.traffic {
            Some(Ok(probe)) => probe.for_each(self.in_tree(tree, |&id| id, visit)),
            Some(Err(error)) => bail!("{error:#}"),
            None => Ok(()),
        }
    }

    /// Visits the counts of all three probes.
    pub fn for_all(&self, tree: &Tree, mut visit: impl FnMut(Id, Counts)) -> Result<()> {
        self.take_all_waits(tree, &mut visit)?;
        self.for_each_io(tree, |key, stats| visit(key.cgroup_id, Counts::Io(key, stats)))?;
        let traffic =
            |_| self.for_each_traffic(tree, |id, counts| visit(id, Counts::Traffic(counts)));
        self.traffic().map_or(Ok(()), traffic)
    }

    /// Narrows a visit to the cgroups that are in the tree.
    fn in_tree<K, V>(
        &self,
        tree: &Tree,
        cgroup_of: impl Fn(&K) -> Id,
        mut visit: impl FnMut(&K, &V),
    ) -> impl FnMut(&K, &V) {
        move |key, value| match tree.contains(cgroup_of(key)) {
            true => visit(key, value),
            false => self.has_met_unknown.set(true),
        }
    }

    fn entries_added(&self) -> u64 {
        self.skel.maps.bss_data.as_ref().map_or(0, |globals| globals.entries_added)
    }

    /// Whether `take_removed` may have something to free.
    pub fn has_removed(&self) -> bool {
        let has_churn = self.entries_added() >= self.added_at_sweep + ADDED_UNSWEPT_MAX;
        self.has_met_unknown.get() || !self.orphaned.is_empty() || has_churn
    }

    pub fn keys(&self) -> Keys {
        let maps = &self.skel.maps;
        Keys {
            runq: RunqKeys::of(&self.skel),
            io: bpf::keys(&maps.disk_by_cgroup),
            traffic: self
                .traffic()
                .map_or_else(Vec::new, |it| bpf::keys(&it.skel.maps.net_by_cgroup)),
            ancestors: bpf::keys(&maps.ancestors),
        }
    }

    /// Frees the entries of removed cgroups. It visits each, with the nearest ancestor that is left.
    /// The tree must be newer than the keys, so that a cgroup which it lacks is known to be gone.
    pub fn take_removed(
        &mut self,
        keys: Keys,
        tree: &Tree,
        mut visit: impl FnMut(Id, Option<Id>, Counts),
    ) -> Result<()> {
        self.has_met_unknown.set(false);
        self.added_at_sweep = self.entries_added();
        let (maps, is_removed) = (&self.skel.maps, |id: &Id| !tree.contains(*id));
        for (id, waits) in self.runq.get_mut().take_removed(&self.skel, keys.runq, is_removed)? {
            visit(id, self.nearest_ancestor(tree, id)?, Counts::Runq(&waits));
        }
        for key in keys.io.iter().filter(|key| is_removed(&key.cgroup_id)) {
            if let Some(stats) = bpf::take(&maps.disk_by_cgroup, key)? {
                visit(
                    key.cgroup_id,
                    self.nearest_ancestor(tree, key.cgroup_id)?,
                    Counts::Io(key, &stats),
                );
            }
        }
        for id in keys.traffic.into_iter().filter(is_removed) {
            let Some(probe) = self.traffic() else { break };
            if let Some(stats) =
                bpf::take::<_, intf::net_stats>(&probe.skel.maps.net_by_cgroup, &id)?
            {
                visit(id, self.nearest_ancestor(tree, id)?, Counts::Traffic((&stats).into()));
            }
        }
        let mut orphaned = IdSet::from_iter(keys.ancestors.into_iter().filter(is_removed));
        for id in orphaned.extract_if(|id| self.orphaned.contains(id)) {
            maps.ancestors.delete(bytemuck::bytes_of(&id))?;
        }
        self.orphaned = orphaned;
        Ok(())
    }

    fn nearest_ancestor(&self, tree: &Tree, removed: Id) -> Result<Option<Id>> {
        let ancestors: Option<intf::ancestor_ids> = bpf::get(&self.skel.maps.ancestors, &removed)?;
        let known = ancestors.into_iter().flat_map(|l| l.ids).rfind(|&id| tree.contains(id));
        // Inside a cgroup namespace, an unknown cgroup may be from outside it.
        Ok(known.or_else(|| self.mount.is_whole().then(|| tree.root())))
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
