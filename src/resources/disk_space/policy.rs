//! Keeps batch from filling a file system, of bytes or of inodes. giveway never deletes a file.

use std::collections::BTreeMap;

use giveway_api::FileSystemUse;

use super::shortage::SpaceTracker;
use crate::engine::{Cause, Context, Harm, Policy, Proposal, Reason};
use crate::model::snapshot::{FileSystem, Scratch};
use crate::wire;

#[derive(Default)]
pub struct SpacePolicy {
    /// By mount, and then bytes or inodes.
    trackers: BTreeMap<(String, usize), SpaceTracker>,
    quotas: BTreeMap<String, [u64; 2]>,
}

impl Policy for SpacePolicy {
    fn plan(&mut self, context: &Context, _: &[Harm]) -> Proposal {
        let (config, mut out) = (&context.config.storage, Proposal::default());
        let (mut trackers, old_quotas) =
            (std::mem::take(&mut self.trackers), std::mem::take(&mut self.quotas));
        for system in
            context.snapshot.file_systems.iter().filter(|system| config.guards(&system.path))
        {
            let reserves = config.reserves(system.total);
            // Btrfs has no count of inodes.
            for kind in (0..2).filter(|&kind| reserves[kind] > 0) {
                let key = (system.path.clone(), kind);
                let mut watch = trackers.remove(&key).unwrap_or_default();
                let low = watch.plan(system, kind, reserves[kind], context, &mut out);
                out.refuse.extend(low.map(|evidence| (Reason::DiskSpace, Some(evidence))));
                self.trackers.insert(key, watch);
            }
            for scratch in &system.scratch {
                let quota = quota(system, scratch, reserves, old_quotas.get(&scratch.path));
                self.quotas.insert(scratch.path.clone(), quota);
            }
            out.resources.file_systems.push(wire!(FileSystemUse {
                path: system.path.clone(),
                available_bytes: system.available[0],
                reserve_bytes: reserves[0],
                batch_bytes: system
                    .jobs
                    .iter()
                    .map(|job| job.added[0])
                    .fold(0, u64::saturating_add),
                available_inodes: system.available[1],
            }));
        }
        if !self.trackers.values().any(SpaceTracker::is_short) {
            out.withdraw.push((Cause::Space, None));
        }
        out.limits.quotas.clone_from(&self.quotas);
        out
    }
}

/// It leaves half of the reserve, so that a job is frozen before its writes fail.
fn quota(
    system: &FileSystem,
    scratch: &Scratch,
    reserves: [u64; 2],
    old: Option<&[u64; 2]>,
) -> [u64; 2] {
    [0, 1].map(|kind| {
        let room =
            system.available[kind].saturating_sub(reserves[kind] / 2) / system.scratch.len() as u64;
        let new =
            if reserves[kind] == 0 { u64::MAX } else { scratch.used[kind].saturating_add(room) };
        let is_near = |old: &u64| old.abs_diff(new) <= (room / 16).max(reserves[kind] / 8);
        old.map(|old| old[kind]).filter(is_near).unwrap_or(new)
    })
}
