//! A service that waits for batch's own IO, because they share a file. Holding batch back on the disk
//! must not hold the service up.

use giveway_lab::rig::disk::{Disk, Model, Mounted};
use giveway_lab::rig::flood::Flood;

use crate::support::*;

/// What batch does to the file, while it floods the disk.
const SHARING: [&str; 2] = [
    "sh -c 'sleep 1; dd if=/dev/zero bs=1M count=12 status=none >>/mnt/shared; sleep 600'",
    "sh -c 'while :; do dd if=/mnt/shared of=/dev/null bs=8M iflag=direct status=none; done'",
];

/// The service's slowest append, in seconds.
fn slowest_append(disk: &Disk, sharing: &str) -> Result<f64> {
    let _mounted = Mounted::ext4(&disk.path())?;
    run("dd if=/dev/zero of=/mnt/shared bs=1M count=16 conv=fsync status=none")?;
    let (service, batch) = (labelled("service", Class::Latency)?, labelled("batch", Class::Batch)?);
    let _reader = service.load(&format!("{} --seconds 600", disk.reader()))?;
    let _flooding = Flood::Reads.start(disk, &disk.path(), &batch, "")?;
    // Whatever giveway will do about the flood, it has done by then.
    sleep(if loaded_scheduler().is_some() { 4.0 } else { 0.0 });
    let _sharing = batch.start(sharing)?;
    let mut appender = service.load("append /mnt/shared --rate 3 --seconds 4")?;
    Ok(appender.result::<Latencies>()?.max_us() / 1e6)
}

#[test]
fn an_append_to_a_file_that_batch_writes_or_reads_is_not_held_up() -> Result<()> {
    no_agent();
    let models = [Model::FourChannels, Model::OneChannel, Model::DeepQueue];
    for model in models.into_iter().take(if is_long() { 3 } else { 1 }) {
        let disk = Disk::attach(model)?;
        for sharing in SHARING {
            let unprotected = if is_long() { slowest_append(&disk, sharing)? } else { 0.0 };
            let mut agent = Agent::start("")?;
            let slowest = slowest_append(&disk, sharing)?;
            println!("{model:?}, {sharing}: {unprotected:.3} s with no agent\n{}", agent.log());
            assert_within("the slowest append, s", slowest, ..unprotected.min(1.0) + 1.0);
            stop_cleanly(&mut agent)?;
        }
    }
    Ok(())
}
