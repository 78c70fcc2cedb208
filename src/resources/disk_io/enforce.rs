//! Brings disks' settings to what the plan wants, on a worker, because a write waits for its disk.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use anyhow::{Result, anyhow};
use giveway_common::lock;

use super::BLOCK_DEVICES;
use super::queue::{DiskQueue, RECORD_PREFIXES};
use crate::kernel::worker::{DISK_TIMEOUT, Worker};
use crate::kernel::{Dir, undo};
use crate::model::{DiskSetup, Failure, Step};

/// The last task for one disk.
struct DiskTask {
    /// `None` if everything is to be undone.
    setup: Option<DiskSetup>,
    /// `None` until it is done.
    failures: Arc<Mutex<Option<Vec<Failure>>>>,
}

pub struct Disks {
    devices: PathBuf,
    disks: BTreeMap<String, DiskTask>,
    worker: Worker,
}

fn recorded_disks(root: &Dir) -> BTreeSet<String> {
    let disk_of =
        |name: &String| Some(RECORD_PREFIXES.iter().find_map(|p| name.strip_prefix(p))?.to_owned());
    undo::names(root).iter().filter_map(disk_of).collect()
}

/// With no agent, a limit could outlast the load that it was for. The scheduler only protects services.
pub fn lift_limits(root: &Dir) -> Result<()> {
    let outcomes = recorded_disks(root)
        .into_iter()
        .map(|name| DiskQueue::of(BLOCK_DEVICES.as_ref(), root, &name).lift_limit());
    Vec::from_iter(outcomes).into_iter().collect()
}

impl Disks {
    pub fn new(devices: &Path) -> Result<Disks> {
        Ok(Disks {
            devices: devices.to_owned(),
            disks: BTreeMap::new(),
            worker: Worker::start("giveway-disks", 1024, DISK_TIMEOUT)?,
        })
    }

    pub fn recover(&mut self, root: &Dir) {
        for name in recorded_disks(root) {
            let setup = Some(DiskSetup { is_prioritized: true, cost_units: Some(0) });
            self.disks
                .insert(name, DiskTask { setup, failures: Arc::new(Some(Vec::new()).into()) });
        }
    }

    /// With no `timeout`, the failures are those of earlier calls.
    pub fn reconcile(
        &mut self,
        root: &Dir,
        wanted: &BTreeMap<String, DiskSetup>,
        timeout: Duration,
    ) -> Vec<Failure> {
        self.worker.wait_idle(timeout);
        for name in wanted.keys() {
            let new = || DiskTask { setup: None, failures: Arc::new(Some(Vec::new()).into()) };
            self.disks.entry(name.clone()).or_insert_with(new);
        }
        for (name, last) in &mut self.disks {
            let (before, setup) = (last.setup, wanted.get(name).copied());
            let Some(has_failed) = lock(&last.failures).as_ref().map(|all| !all.is_empty()) else {
                continue;
            };
            // Only an undo is tried again, because each try can stall the disk.
            if before != setup || setup.is_none() && has_failed {
                let (root, name, slot) = (root.clone(), name.clone(), Arc::default());
                let devices = self.devices.clone();
                let failures: Arc<Mutex<_>> = Arc::clone(&slot);
                let task = move || {
                    let failures = apply(&DiskQueue::of(&devices, &root, &name), before, setup);
                    *lock(&slot) = Some(failures.into_iter().map(|f| f.on_disk(&name)).collect());
                };
                if self.worker.try_submit(task) {
                    *last = DiskTask { setup, failures };
                }
            }
        }
        let mut all = Vec::new();
        self.worker.wait_idle(timeout);
        self.disks.retain(|name, last| {
            let failures = lock(&last.failures);
            // The worker can be idle with this task unfinished, if its thread has been replaced.
            if failures.is_none() && !timeout.is_zero() {
                let error = anyhow!("the disk {name} does not answer");
                all.push(Failure::new(Step::IoCost, &error).on_disk(name));
            }
            all.extend(failures.iter().flatten().cloned());
            last.setup.is_some() || failures.as_ref().is_none_or(|all| !all.is_empty())
        });
        all
    }
}

fn apply(queue: &DiskQueue, before: Option<DiskSetup>, setup: Option<DiskSetup>) -> Vec<Failure> {
    let cost = match setup.and_then(|setup| setup.cost_units) {
        Some(units) => queue.limit(units),
        None => queue.lift_limit(),
    };
    let tune = || {
        let Some(DiskSetup { is_prioritized, .. }) = setup else { return queue.untune() };
        if before.is_some_and(|before| before.is_prioritized && !is_prioritized) {
            queue.untune()?;
        }
        queue.tune(is_prioritized)
    };
    let outcomes = [(Step::IoCost, cost), (Step::IoPriority, tune())];
    outcomes
        .into_iter()
        .filter_map(|(step, outcome)| Some(Failure::new(step, &outcome.err()?)))
        .collect()
}
