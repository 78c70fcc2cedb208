//! Gives a container's new cgroup its name, and the class that its name or its own label carries.

use std::path::Path;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use anyhow::{Context, Result, bail};
use giveway_common::fault::FaultLatch;
use giveway_common::lock;
use tracing::warn;

use super::engines::{Container, container_at};
use super::label_store::LabelFile;
use crate::kernel::worker::{DISK_TIMEOUT, Worker};
use crate::kernel::{Dir, Mount};
use crate::model::{IdSet, Tree};

const BACKLOG: usize = 1024;
/// A container has its cgroup a moment before its engine knows its process.
const PAUSES_MS: [u64; 4] = [0, 50, 250, 1000];

pub struct ContainerLabels {
    worker: Worker,
    asked: IdSet,
    /// Those for which the engine has not answered.
    failed: Arc<Mutex<IdSet>>,
    fault: FaultLatch,
}

impl ContainerLabels {
    pub fn new() -> Result<ContainerLabels> {
        Ok(ContainerLabels {
            worker: Worker::start("giveway-engines", BACKLOG, DISK_TIMEOUT)?,
            asked: IdSet::default(),
            failed: Arc::default(),
            fault: FaultLatch::new("read a container's labels"),
        })
    }

    /// Call it when the tree has changed.
    pub fn reconcile(&mut self, mount: &Mount, tree: &Tree) {
        self.asked.retain(|&id| tree.contains(id));
        let new =
            tree.iter().filter(|it| it.container.is_none() && container_at(&it.path).is_some());
        for node in new.filter(|node| self.asked.insert(node.id)) {
            let (id, path, dir) = (node.id, node.path.clone(), mount.dir(&node.path));
            let (failed, fault) = (Arc::clone(&self.failed), self.fault.clone());
            let task = move || {
                let is_there = || dir.id().is_ok_and(|now| now == id);
                let outcome = adopt(&path, &dir, is_there);
                if is_there() && fault.check(outcome).is_none() {
                    lock(&failed).insert(id);
                }
            };
            if !self.worker.try_submit(task) {
                lock(&self.failed).insert(id);
            }
        }
    }

    pub fn retry(&mut self, mount: &Mount, tree: &Tree) {
        let failed = std::mem::take(&mut *lock(&self.failed));
        if !failed.is_empty() {
            self.asked.retain(|id| !failed.contains(id));
            self.reconcile(mount, tree);
        }
    }
}

fn adopt(cgroup: &Path, dir: &Dir, is_there: impl Fn() -> bool) -> Result<()> {
    let (engine, id) = container_at(cgroup).context("it is no container")?;
    for pause in PAUSES_MS.into_iter().take_while(|_| is_there()) {
        std::thread::sleep(Duration::from_millis(pause));
        let Some(mut container) = engine.inspect(id)? else { return Ok(()) };
        match container.cgroup() {
            Some(own) if own == cgroup => {
                if !matches!(container.own_label(), Ok(None)) {
                    engine.drop_image_labels(&mut container)?;
                }
                return label(dir, &container);
            }
            Some(_) => return Ok(()),
            None => {}
        }
    }
    bail!("its engine has yet to tell of its process")
}

/// What `giveway label` has saved beats the container's own label.
fn label(dir: &Dir, container: &Container) -> Result<()> {
    let kept = LabelFile::of_container(container.name()).map_or(Ok(None), |file| file.label());
    let label = kept.transpose().or_else(|| container.own_label().transpose()).transpose();
    match label {
        Ok(Some(label)) if matches!(dir.label(), Ok(None)) => {
            dir.set_priority(label.priority)?;
            dir.set_label(Some(label.class))?;
        }
        Err(error) => warn!("the container {:?} counts as unlabelled: {error:#}", container.name()),
        _ => {}
    }
    dir.set_container(container.name())
}
