//! Project quotas on scratch directories.

use std::fs;

use crate::support::*;

fn make_scratch() -> Result<()> {
    fs::create_dir("/mnt/scratch")?;
    run("chattr +P -p 4711 /mnt/scratch").map(drop)
}

/// Under a quota, a directory reports that as its size.
fn has_quota() -> Result<bool> {
    Ok(bytes_at("/mnt/scratch")?[0] < bytes_at("/mnt")?[0])
}

/// Reads or writes the quota of that project.
fn quotactl(command: libc::c_int, mut quota: libc::dqblk) -> Result<libc::dqblk> {
    const PROJECT_QUOTA: libc::c_int = 2;
    let command = libc::QCMD(command, PROJECT_QUOTA);
    // SAFETY: both commands take a dqblk.
    let code =
        unsafe { libc::quotactl(command, c"/dev/vda".as_ptr(), 4711, (&raw mut quota).cast()) };
    Ok(nix::Error::result(code).map(|_| quota)?)
}

#[test]
#[ignore = "in the long form only"]
fn a_quota_spares_a_wider_project_and_an_operators_soft_limit() -> Result<()> {
    no_agent();
    for mkfs in ["mkfs.ext4 -qF -m 0 -O quota,project", "mkfs.xfs -qf"] {
        let _mounted = Scratch::mount(mkfs, "prjquota")?;
        make_scratch()?;
        fs::create_dir("/mnt/scratch/part")?;
        let (_file, arguments) = config("storage.scratch = ['/mnt/scratch/part']")?;
        let mut agent = Agent::start(&arguments)?;
        let (is_active, why) = protection(&agent, "project_quotas")?;
        assert!(!is_active && why.contains("its parent is in the same project"), "{why}");
        stop_cleanly(&mut agent)?;

        // SAFETY: it is all integers.
        let none: libc::dqblk = unsafe { std::mem::zeroed() };
        let soft = libc::dqblk { dqb_isoftlimit: 1, dqb_valid: libc::QIF_LIMITS, ..none };
        quotactl(libc::Q_SETQUOTA, soft)?;
        let deadline = quotactl(libc::Q_GETQUOTA, none)?.dqb_itime;
        sleep(1.5);
        let (_file, arguments) = config("storage.scratch = ['/mnt/scratch']")?;
        let mut agent = Agent::start(&arguments)?;
        wait_until("the quota", has_quota)?;
        stop_cleanly(&mut agent)?;
        let after = quotactl(libc::Q_GETQUOTA, none)?;
        assert!(deadline > 0 && !has_quota()?);
        assert_eq!((after.dqb_isoftlimit, after.dqb_itime), (1, deadline));
    }
    Ok(())
}

#[test]
#[ignore = "in the long form only"]
fn a_quota_stops_one_large_allocation_and_is_gone_after_a_crash() -> Result<()> {
    no_agent();
    for mkfs in ["mkfs.ext4 -qF -m 0 -O quota,project", "mkfs.xfs -qf"] {
        let _mounted = Scratch::mount(mkfs, "prjquota")?;
        make_scratch()?;
        let (_file, arguments) = config("storage.scratch = ['/mnt/scratch']")?;
        let (batch, mut agent) = (labelled("batch", Class::Batch)?, Agent::start(&arguments)?);
        assert_eq!(
            protection(&agent, "project_quotas")?,
            (true, "/mnt/scratch (project 4711)".into())
        );
        wait_until("the quota", has_quota)?;
        // Root is exempt from quotas on ext4.
        let grab = format!(
            "setpriv --bounding-set -sys_resource fallocate -l {} /mnt/scratch/all",
            bytes_at("/mnt")?[1]
        );
        assert!(!batch.command(&grab)?.output()?.status.success());
        assert_within("MiB left", (bytes_at("/mnt")?[1] >> 20) as f64, 15.0..);
        fs::remove_file("/mnt/scratch/all")?;
        kill(&mut agent)?;
        // The quota is the project's, and outlasts its directory.
        fs::remove_dir("/mnt/scratch")?;
        make_scratch()?;
        assert!(has_quota()?);
        let mut agent = Agent::start("--observe")?;
        assert!(!has_quota()? && xattr::list("/mnt")?.count() == 0);
        stop_cleanly(&mut agent)?;
    }
    Ok(())
}
