//! A job moves from one host to another. The test runs in two guests in turn, which share only a disk.

use crate::operator::checkpoints::{LONG_GRACE, checkpointed, undisturbed};
use crate::operator::queue::*;
use crate::operator::sh;
use crate::support::*;

#[test]
fn a_computation_that_one_guest_checkpoints_is_finished_by_another() -> Result<()> {
    let is_first = run("blkid /dev/vda").is_err();
    if is_first {
        run("mkfs.ext4 -q /dev/vda")?;
    }
    run("sh -ec 'mkdir /data; mount /dev/vda /data'")?;
    let queue = Queue::with(&format!("{LONG_GRACE}jobs.checkpoint_dir = '/data/checkpoints'"))?;
    let expected = undisturbed()?;
    if is_first {
        sh("install -d -o alice /data/work")?;
        let job = checkpointed(&queue, "/data/work")?;
        let so_far = std::fs::read_to_string(&job.output)?;
        assert!(expected.starts_with(&so_far) && so_far != expected, "{so_far}");
        std::fs::write("/data/name", job.checkpoint.unwrap_or_default())?;
        // This host goes down with the job in its queue.
        std::mem::forget(queue);
        return sh("umount /data").map(drop);
    }
    let resume = "giveway submit --resume $(cat /data/name)";
    sh_as("alice", resume)?;
    println!("{}", sh("giveway jobs 1")?);
    assert_eq!(sh("cat /data/work/*.out")?, expected);
    assert_contains(&format!("{:?}", sh_as("alice", resume)), "you have no checkpoint");
    Ok(())
}
