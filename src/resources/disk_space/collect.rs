//! The file systems that batch writes to: how full they are, and what each job has added.

use std::collections::BTreeMap;
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use libbpf_rs::skel::{OpenSkel, SkelBuilder};
use libbpf_rs::{Link, MapCore, MapHandle, ProgramInput};
use nix::sys::stat::{major, minor};

use super::config::StorageConfig;
use super::monitor::{MINOR_BITS, Monitor};
use super::quota::Project;
use crate::kernel::bpf::space::{SpaceSkel, SpaceSkelBuilder};
use crate::kernel::bpf::{KnownKeys, intf, object_slot};
use crate::kernel::worker::Latest;
use crate::kernel::{Alarm, FileSearch};
use crate::model::snapshot::{FileSystem, JobSpace, Scratch};
use crate::model::{Id, IdSet};
use crate::text::unicode;
use crate::workloads::WorkloadIndex;

/// Open files are searched this often while processes become batch, and else for the rare descriptor
/// that is passed to a job.
const SEARCH_PERIOD: Duration = Duration::from_secs(10);
const SEARCH_PERIOD_AT_REST: Duration = Duration::from_secs(60);

/// And then by project.
type ScratchByDevice = BTreeMap<u64, BTreeMap<u32, Scratch>>;

pub struct SpaceProbe {
    _links: [Link; 3],
    search: FileSearch,
    searched_at: Option<Instant>,
    /// A process may have become batch since then.
    pub has_newcomers: bool,
    scratch: Latest<ScratchByDevice>,
    skel: SpaceSkel<'static>,
    keys: KnownKeys<intf::space_key>,
    /// The cgroups that had totals and were not in the tree, at the last reading.
    unknown_cgroups: IdSet,
    monitor: Monitor,
}

impl SpaceProbe {
    pub fn attach(labels: &MapHandle, alarm: Alarm) -> Result<SpaceProbe> {
        let mut open = SpaceSkelBuilder::default().open(object_slot())?;
        open.progs.scx_lib_init_probe.set_autoload(false);
        open.maps.labels.reuse_fd(labels.as_fd())?;
        open.maps.rodata_data.as_mut().context("the probe has no settings")?.page_bytes =
            procfs::page_size();
        let skel = open.load().context("the kernel refused the disk space probe")?;
        let progs = &skel.progs;
        Ok(SpaceProbe {
            // An inode must not be noted unless its end will be seen.
            _links: [
                progs.space_freed.attach()?,
                progs.space_created.attach()?,
                progs.space_opened.attach()?,
            ],
            search: FileSearch::new(progs.space_search.attach()?)?,
            monitor: Monitor::start(MapHandle::try_from(&skel.maps.space_new_devs)?, alarm)?,
            searched_at: None,
            has_newcomers: true,
            scratch: Latest::start("giveway-scratch")?,
            skel,
            keys: KnownKeys::default(),
            unknown_cgroups: IdSet::default(),
        })
    }

    pub fn read(
        &mut self,
        config: &StorageConfig,
        workloads: &WorkloadIndex,
        is_brief: bool,
    ) -> Result<Vec<FileSystem>> {
        let period = if self.has_newcomers { SEARCH_PERIOD } else { SEARCH_PERIOD_AT_REST };
        if self.searched_at.is_none_or(|time| time.elapsed() >= period)
            && !workloads.jobs.is_empty()
            && self.search.start()
        {
            (self.searched_at, self.has_newcomers) = (Some(Instant::now()), false);
        }
        let (mut space_by_job, mut scratch) = (self.space_by_job(workloads)?, self.scratch(config));
        let systems =
            self.monitor.read(config, is_brief, space_by_job.keys().chain(scratch.keys()).copied());
        let complete = |(device, system): (u64, FileSystem)| FileSystem {
            jobs: space_by_job.remove(&device).unwrap_or_default().into_values().collect(),
            scratch: scratch.remove(&device).unwrap_or_default().into_values().collect(),
            ..system
        };
        Ok(systems.into_iter().map(complete).collect())
    }

    /// Reading a quota waits while its file system is frozen, and the last reading then stands.
    fn scratch(&mut self, config: &StorageConfig) -> ScratchByDevice {
        let paths = config.scratch.clone();
        let read = |paths: Vec<_>| self.scratch.refresh(move || scratch_by_device(&paths));
        Some(paths).filter(|paths| !paths.is_empty()).and_then(read).unwrap_or_default()
    }

    /// By device and job. The totals of cgroups that have gone are dropped.
    fn space_by_job(
        &mut self,
        workloads: &WorkloadIndex,
    ) -> Result<BTreeMap<u64, BTreeMap<Id, JobSpace>>> {
        self.skel
            .progs
            .space_measure
            .test_run(ProgramInput::default())
            .context("cannot measure batch's files")?;
        let (mut space_by_job, mut gone) =
            (BTreeMap::<u64, BTreeMap<Id, JobSpace>>::new(), Vec::new());
        let map = &self.skel.maps.space_by_cgroup;
        let added = self.skel.maps.bss_data.as_ref().map_or(0, |globals| globals.entries_added);
        self.keys.for_each(map, added, |key, stats: &intf::space_stats| {
            match workloads.owners.get(&key.cgroup_id) {
                None => gone.push(*key),
                Some(owner) => {
                    let Some(job) = owner.job else { return };
                    let new = JobSpace { job, ..JobSpace::default() };
                    let space =
                        space_by_job.entry(key.device).or_default().entry(job).or_insert(new);
                    let add = |sum: &mut u64, signed: u64| {
                        *sum = sum.saturating_add(signed.cast_signed().max(0).cast_unsigned())
                    };
                    add(&mut space.added.bytes, stats.bytes);
                    add(&mut space.added.inodes, stats.inodes);
                    add(&mut space.unlinked.bytes, stats.unlinked_bytes);
                    add(&mut space.unlinked.inodes, stats.unlinked_inodes);
                }
            }
        })?;
        // One that is only newer than the tree is there the next time.
        let was_gone = |key: &intf::space_key| self.unknown_cgroups.contains(&key.cgroup_id);
        gone.iter()
            .filter(|key| was_gone(key))
            .for_each(|key| _ = map.delete(bytemuck::bytes_of(key)));
        self.unknown_cgroups = gone.iter().map(|key| key.cgroup_id).collect();
        Ok(space_by_job)
    }
}

/// `protections` says why any is missing.
fn scratch_by_device(paths: &[PathBuf]) -> ScratchByDevice {
    let read = |path: &Path| {
        let project = Project::of(path).ok()?;
        let (device, used) = (project.device().ok()?, project.used().ok()?);
        Some((
            major(device) << MINOR_BITS | minor(device),
            project.id,
            Scratch { path: unicode(path), used },
        ))
    };
    let mut all = ScratchByDevice::new();
    for (device, project, scratch) in paths.iter().filter_map(|path| read(path)) {
        all.entry(device).or_default().entry(project).or_insert(scratch);
    }
    all
}
