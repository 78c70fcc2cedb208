//! The policy and its enforcement, on the fake kernel.

use super::policy::SpacePolicy;
use super::*;
use crate::engine::fixture::{Fixture, JOB};
use crate::jobs::Jobs;
use crate::model::Space;
use crate::model::snapshot::{FileSystem, JobSpace, Scratch};

const GIB: u64 = 1 << 30;

fn fixture() -> Fixture {
    Fixture::new(SpacePolicy::default()).with_section::<StorageConfig>("")
}

/// The job has filled all but so many GiB of 100. The reserve is 5.
fn filled(left_gib: u64, scratch: &[&str]) -> impl Fn(&mut Snapshot) {
    move |host| {
        let [total, available, added] =
            [100, left_gib, 100 - left_gib].map(|gib| Space { bytes: gib * GIB, inodes: 0 });
        let jobs = vec![JobSpace { job: host.jobs[0].id, added, unlinked: Space::default() }];
        let scratch =
            scratch.iter().map(|&path| Scratch { path: path.into(), used: added }).collect();
        host.file_systems =
            vec![FileSystem { path: "/data".into(), total, available, jobs, scratch }];
    }
}

#[test]
fn a_job_that_keeps_filling_is_frozen_and_is_thawed_when_there_is_room() {
    let (mut host, mut jobs) = (fixture(), Jobs::default());
    let frozen = [9, 8, 7, 6, 5, 50].map(|left_gib| {
        let plan = host.plan(1, filled(left_gib, &[]));
        assert_eq!(jobs.reconcile(host.kernel.view(), &mut host.journal, &plan.jobs), []);
        host.kernel.read(JOB, "cgroup.freeze")
    });
    assert_eq!(frozen, ["0", "0", "0", "0", "1", "0"]);
}

#[test]
fn a_quota_leaves_half_the_reserve_and_one_that_cannot_be_set_is_reported() -> Result<()> {
    let (mut host, dir) = (fixture(), tempfile::tempdir()?);
    let path = dir.path().to_string_lossy();
    let plan = host.plan(1, filled(20, &[&path]));
    assert_eq!(
        plan.limits.quotas[&*path],
        Space { bytes: 100 * GIB - 5 * GIB / 2, inodes: u64::MAX }
    );

    let mut space = DiskSpace::new(&StorageConfig::default(), Alarm::new()?)?;
    let failure = space.reconcile(&mut host.host(), &plan).remove(0);
    assert!(failure.step == Step::Quota && failure.cause.contains("project"), "{failure:?}");
    assert_eq!(space.reconcile(&mut host.host(), &Plan::default()), []);
    Ok(())
}
