//! The file systems that batch writes to: how full they are, and what each job has added.

use std::cell::LazyCell;
use std::collections::BTreeMap;
use std::io::Read;
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use giveway_common::lock;
use libbpf_rs::skel::{OpenSkel, SkelBuilder};
use libbpf_rs::{Iter, Link, MapCore, MapHandle, ProgramInput};
use nix::sys::stat::{major, makedev, minor};
use nix::sys::statvfs::statvfs;

use crate::config::Storage;
use crate::host::mounts;
use crate::host::quota::Project;
use crate::kernel::bpf::space::{SpaceSkel, SpaceSkelBuilder};
use crate::kernel::bpf::{self, Plain, intf};
use crate::kernel::worker::{DISK_TIMEOUT, Latest, Worker};
use crate::model::snapshot::{FileSystem, Holding, Scratch};
use crate::model::{Id, IdSet};
use crate::text::unicode;
use crate::workloads::Roster;

/// A file system is still watched for this long after batch has left it.
const WATCHED_FOR: Duration = Duration::from_secs(600);
const SEARCH_PERIOD: Duration = Duration::from_secs(10);
/// The search visits every open file of the host, so it rests for this many times as long as it took.
const SEARCH_REST: u32 = 200;
const MINOR_BITS: u32 = 20;

/// And then by project.
type ScratchByDevice = BTreeMap<u64, BTreeMap<u32, Scratch>>;

pub struct Space {
    _links: [Link; 3],
    search: Arc<Link>,
    searcher: Worker,
    search_rests_until: Arc<Mutex<Instant>>,
    searched_at: Option<Instant>,
    scratch: Latest<ScratchByDevice>,
    skel: SpaceSkel<'static>,
    /// The cgroups that had totals and were not in the tree, at the last reading.
    strangers: IdSet,
    /// By device: when batch was last there, and where it is mounted.
    watched: BTreeMap<u64, (Instant, Option<mounts::Place>)>,
    mount_changes: mounts::Changes,
}

impl Space {
    pub fn attach(labels: &MapHandle) -> Result<Space> {
        let mut open = SpaceSkelBuilder::default().open(bpf::object_slot())?;
        open.progs.scx_lib_init_probe.set_autoload(false);
        open.maps.labels.reuse_fd(labels.as_fd())?;
        open.maps.rodata_data.as_mut().context("the probe has no settings")?.page_bytes =
            procfs::page_size();
        let skel = open.load().context("the kernel refused the disk space probe")?;
        let progs = &skel.progs;
        Ok(Space {
            // An inode must not be noted unless its end will be seen.
            _links: [
                progs.space_freed.attach()?,
                progs.space_created.attach()?,
                progs.space_opened.attach()?,
            ],
            search: progs.space_search.attach()?.into(),
            searcher: Worker::start("giveway-search", 0, DISK_TIMEOUT)?,
            search_rests_until: Arc::new(Instant::now().into()),
            searched_at: None,
            scratch: Latest::start("giveway-scratch")?,
            skel,
            strangers: IdSet::default(),
            watched: BTreeMap::new(),
            mount_changes: mounts::Changes::watch(),
        })
    }

    pub fn read(&mut self, config: &Storage, roster: &Roster) -> Result<Vec<FileSystem>> {
        let now = Instant::now();
        let is_due = self.searched_at.is_none_or(|time| now >= time + SEARCH_PERIOD);
        if is_due {
            self.searched_at = Some(now);
            (!roster.jobs.is_empty()).then(|| self.search_open_files());
        }
        let (mut holdings, mut scratch) = (self.holdings(roster)?, self.scratch(config));
        let have_mounts_changed = self.mount_changes.take();
        let table = LazyCell::new(mounts::Table::read);
        let find = |device: u64| {
            table.find(makedev(device >> MINOR_BITS, device & ((1 << MINOR_BITS) - 1)))
        };
        for &device in holdings.keys().chain(scratch.keys()) {
            self.watched.entry(device).or_insert_with(|| (now, find(device))).0 = now;
        }
        self.watched.retain(|_, (time, _)| now < *time + WATCHED_FOR);
        let describe = |(&device, (_, place)): (&u64, &mut (Instant, Option<mounts::Place>))| {
            if is_due || place.as_ref().map_or(have_mounts_changed, |place| !place.is_still_there())
            {
                *place = find(device);
            }
            let (place, jobs) = (place.as_ref()?, holdings.remove(&device).unwrap_or_default());
            let figures = statvfs(&place.reached_by).ok()?;
            Some(FileSystem {
                path: unicode(&place.name),
                total: [figures.blocks() * figures.fragment_size(), figures.files()],
                available: [
                    figures.blocks_available() * figures.fragment_size(),
                    figures.files_available(),
                ],
                jobs: jobs.into_iter().map(|(job, added)| Holding { job, added }).collect(),
                scratch: scratch.remove(&device).unwrap_or_default().into_values().collect(),
            })
        };
        Ok(self.watched.iter_mut().filter_map(describe).collect())
    }

    /// Reading a quota waits while its file system is frozen, and the last reading then stands.
    fn scratch(&mut self, config: &Storage) -> ScratchByDevice {
        let paths = config.scratch.clone();
        let read =
            |paths: Vec<_>| self.scratch.refresh(Duration::ZERO, move || scratch_by_device(&paths));
        Some(paths).filter(|paths| !paths.is_empty()).and_then(read).unwrap_or_default()
    }

    fn search_open_files(&self) {
        let (search, rests_until) =
            (Arc::downgrade(&self.search), Arc::clone(&self.search_rests_until));
        self.searcher.offer(move || {
            let start = Instant::now();
            if start < *lock(&rests_until) {
                return;
            }
            // It prints nothing, and gives up each million files to be asked again.
            if let Some(Ok(mut walk)) = search.upgrade().map(|link| Iter::new(&link)) {
                while walk
                    .read(&mut [0])
                    .is_err_and(|error| error.kind() == std::io::ErrorKind::WouldBlock)
                {
                }
            }
            *lock(&rests_until) = start + start.elapsed() * SEARCH_REST;
        });
    }

    /// By device and job. The totals of cgroups that have gone are dropped.
    fn holdings(&mut self, roster: &Roster) -> Result<BTreeMap<u64, BTreeMap<Id, [u64; 2]>>> {
        self.skel
            .progs
            .space_measure
            .test_run(ProgramInput::default())
            .context("cannot measure batch's files")?;
        let (mut holdings, mut gone) = (BTreeMap::<u64, BTreeMap<Id, [u64; 2]>>::new(), Vec::new());
        let map = &self.skel.maps.space_by_cgroup;
        bpf::for_each(map, |key: &intf::space_key, stats: &intf::space_stats| {
            match roster.owners.get(&key.cgroup_id) {
                None => gone.push(*key),
                Some(owner) => {
                    let Some(job) = owner.job else { return };
                    let sums = holdings.entry(key.device).or_default().entry(job).or_default();
                    for (sum, signed) in sums.iter_mut().zip([stats.bytes, stats.inodes]) {
                        *sum = sum.saturating_add(signed.cast_signed().max(0).cast_unsigned());
                    }
                }
            }
        })?;
        // One that is only newer than the tree is there the next time.
        let was_gone = |key: &intf::space_key| self.strangers.contains(&key.cgroup_id);
        gone.iter().filter(|key| was_gone(key)).for_each(|key| _ = map.delete(key.as_bytes()));
        self.strangers = gone.iter().map(|key| key.cgroup_id).collect();
        Ok(holdings)
    }
}

/// The survey says why any is missing.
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
