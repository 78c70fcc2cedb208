//! Jobs that are dumped with CRIU in place of a kill.

use super::queue::*;
use super::*;

/// A dump takes half of the grace period at most, and CRIU is slow under emulation.
pub const LONG_GRACE: &str = "controller.grace = '5m'\n";
/// It knows nothing of giveway. Each line depends on all that it has done, in 16 MiB of memory.
const COMPUTATION: &str = r#"
    use Digest::SHA 'sha256_hex'; $| = 1;
    ($pause, $state, $memory) = (shift, 'seed', '0123456789abcdef' x 2**20);
    for $round (1..90) {
        $state = sha256_hex($state, substr $memory, ($round - 1) * 2**17, 2**17);
        substr($memory, $round * 2**17, 64) = $state;
        print "round $round: $state\n";
        select undef, undef, undef, $pause;
    }"#;

/// Returns what an undisturbed run prints.
pub fn undisturbed() -> Result<String> {
    std::fs::write("/run/operator/compute", COMPUTATION)?;
    sh("perl compute 0")
}

/// Submits the computation from a folder, and evicts it once it is under way.
pub fn checkpointed(queue: &Queue, dir: &str) -> Result<Job> {
    undisturbed()?;
    let script = "giveway submit --detach --checkpoint -- perl /run/operator/compute 0.5";
    let id = sh_as("alice", &format!("cd {dir}; {script}"))?.trim().parse()?;
    await_output(id, "round 3:")?;
    evict(queue, id)
}

fn evict(queue: &Queue, id: u64) -> Result<Job> {
    queue.close_window("evict")?;
    let job = await_state(id, JobState::Queued)?;
    assert!(job.checkpoint.is_some(), "{}", story(&job));
    Ok(job)
}

#[test]
#[ignore = "in the long form only"]
fn a_computation_goes_on_after_two_checkpoints_which_only_root_can_read() -> Result<()> {
    let queue = Queue::with(LONG_GRACE)?;
    let first = checkpointed(&queue, "/home/alice")?;
    let open = "find /var/lib/giveway/checkpoints ! -user root -o -perm /077";
    assert_eq!((sh(open)?, sh("pgrep -x perl || true")?), ("".into(), "".into()));
    let resume = format!("giveway submit --resume {}", first.checkpoint.unwrap_or_default());
    assert_contains(&format!("{:?}", sh_as("bob", &resume)), "you have no checkpoint");

    let rounds = std::fs::read_to_string(&first.output)?.lines().count();
    queue.open_window()?;
    await_output(first.id, &format!("round {}:", rounds + 2))?;
    let restored =
        sh("grep -e Cap[EPA] -e ^Uid /proc/$(pgrep -x perl)/status | cut -f2 | sort -u")?;
    assert_eq!(restored, format!("0000000000000000\n{}\n", first.user));
    evict(&queue, first.id)?;
    queue.open_window()?;
    let done = await_state(first.id, JobState::Completed)?;
    println!("{}", sh(&format!("giveway jobs {}", done.id))?);
    assert_eq!(std::fs::read_to_string(&done.output)?, undisturbed()?);
    assert_eq!((done.attempts, sh("ls /var/lib/giveway/checkpoints")?), (3, "".into()));
    Ok(())
}

#[test]
#[ignore = "in the long form only"]
fn a_job_whose_images_are_damaged_starts_afresh_and_runs_once() -> Result<()> {
    let queue = Queue::with(LONG_GRACE)?;
    let job = checkpointed(&queue, "/home/alice")?;
    let before = std::fs::read_to_string(&job.output)?;
    sh("truncate -s 100 /var/lib/giveway/checkpoints/*/images/pages-*")?;
    queue.open_window()?;
    let done = await_state(job.id, JobState::Completed)?;
    assert_contains(&story(&done), "not restored, so it starts afresh: its image pages-");
    assert_eq!(std::fs::read_to_string(&job.output)?, before + &undisturbed()?);
    Ok(())
}

#[test]
#[ignore = "in the long form only"]
fn a_disk_that_fills_during_the_dump_leaves_the_job_its_signal_and_its_requeue() -> Result<()> {
    // The agent's own state is on that disk too.
    let queue = Queue::with(&format!("{LONG_GRACE}jobs.checkpoint_rate = '1MiB'"))?;
    sh("systemctl stop giveway; mkfs.ext4 -qF -m 0 /dev/vda 256M; mount /dev/vda /mnt
        cp -a /var/lib/giveway/. /mnt; umount /mnt; mount /dev/vda /var/lib/giveway
        systemctl start giveway")?;
    let script = r#"$| = 1; $memory = 'x'; $memory x= 2**25;
        if (open SAVED, 'saved') { print 'went on from ', <SAVED>; exit }
        $SIG{TERM} = sub { open OUT, '>saved'; print OUT length $memory; exit };
        print "up\n"; sleep 1 while 1"#;
    std::fs::write("/home/alice/saver", script)?;
    let id = submit("alice", "--checkpoint -- perl saver")?;
    await_output(id, "up")?;
    queue.close_window("evict")?;
    let dumped = "find /var/lib/giveway/checkpoints -name 'pages-*' -size +0";
    let dumping = await_job(id, "the dump to be under way", |job| {
        job.state == JobState::Queued
            || job.state == JobState::Stopping && sh(dumped).is_ok_and(|found| !found.is_empty())
    })?;
    assert_eq!(dumping.state, JobState::Stopping, "{}", story(&dumping));
    // It also takes the space that the failed dump gives back.
    let filler =
        "while :; do cat /dev/zero >>/var/lib/giveway/ballast 2>/dev/null || sleep 0.1; done";
    let filler = Process::start(&mut shell(filler)?)?;
    let requeued = await_state(id, JobState::Queued)?;
    drop(filler);
    println!("{}", story(&requeued));
    assert_contains(&story(&requeued), "not checkpointed: ");
    sh("rm /var/lib/giveway/ballast; systemctl restart giveway")?;
    queue.open_window()?;
    let done = await_state(id, JobState::Completed)?;
    assert_eq!(std::fs::read_to_string(&done.output)?, format!("up\nwent on from {}", 1 << 25));
    assert_eq!((done.attempts, sh("ls /var/lib/giveway/checkpoints")?), (2, "".into()));
    sh("systemctl stop giveway; cp -a /var/lib/giveway/jobs /run/operator/; umount /var/lib/giveway
        cp -a jobs /var/lib/giveway; systemctl start giveway")
    .map(drop)
}
