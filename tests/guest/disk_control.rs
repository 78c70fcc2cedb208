//! The disk loop, on a disk that does 500 IOs a second. `tools/bench` has its latencies.

use giveway_lab::rig::disk::{Disk, Model, Mounted};
use giveway_lab::rig::flood::Flood;

use crate::support::*;

fn is_limited(io_max: &str) -> bool {
    io_max.contains("iops=") && !io_max.contains("iops=max")
}

#[test]
fn each_kind_of_flood_is_limited_while_the_service_reads_and_no_longer() -> Result<()> {
    no_agent();
    for flood in [Flood::Reads, Flood::BufferedWrites, Flood::DirectWrites]
        .into_iter()
        .take(if is_long() { 3 } else { 2 })
    {
        let (agent, disk) = (Agent::start("")?, Disk::attach(Model::OneChannel)?);
        let _mounted = Mounted::ext4(&disk.path())?;
        let (service, batch) =
            (labelled("service", Class::Latency)?, labelled("batch", Class::Batch)?);
        let _flooding = flood.start(&disk, &disk.path(), &batch, "")?;
        let reader = service.load(&format!("{} --seconds 600", disk.reader()))?;
        let step = decision(&agent, Action::LimitDisk)?;
        let evidence = step.evidence.unwrap_or_default();
        assert_eq!(
            (evidence.device.as_deref(), &*evidence.culprits[0].cgroup),
            (Some(disk.name), "/batch")
        );
        await_file(&batch, "io.max", is_limited)?;
        sleep(2.0);
        assert_within(
            &format!("{flood:?}: IOPS while limited"),
            disk.iops_during(|| Ok(sleep(3.0)))?.0,
            ..485.0,
        );
        drop(reader);
        await_file(&batch, "io.max", str::is_empty)?;
        decision(&agent, Action::ReleaseDisk)?;
    }
    Ok(())
}

#[test]
fn the_operators_limit_is_never_loosened_and_is_back_after_sigkill() -> Result<()> {
    no_agent();
    let (mut agent, disk) = (Agent::start("")?, Disk::attach(Model::OneChannel)?);
    let (service, batch) = (labelled("service", Class::Latency)?, labelled("batch", Class::Batch)?);
    let operators = format!("{} rbps=max wbps=4096 riops=max wiops=max", disk.numbers()?);
    batch.set("io.max", &operators)?;
    let _flooding = Flood::Reads.start(&disk, &disk.path(), &batch, "")?;
    let reader = service.load(&format!("{} --seconds 600", disk.reader()))?;
    decision(&agent, Action::LimitDisk)?;
    kill(&mut agent)?;
    let limit = batch.get("io.max")?;
    assert!(is_limited(&limit) && limit.contains(" wbps=4096 "), "{limit}");
    drop(reader);
    let mut agent = Agent::start("")?;
    assert_eq!(batch.get("io.max")?, operators);
    stop_cleanly(&mut agent)?;
    assert_eq!(batch.get("io.max")?, operators);
    Ok(())
}

#[test]
#[ignore = "in the long form only"]
fn a_service_that_floods_the_disk_itself_costs_batch_nothing() -> Result<()> {
    no_agent();
    let (agent, disk) = (Agent::start("")?, Disk::attach(Model::OneChannel)?);
    let (service, batch) = (labelled("service", Class::Latency)?, labelled("batch", Class::Batch)?);
    service.load(&format!("{} --seconds 3", disk.reader()))?.result::<Latencies>()?;
    let _flooding = Flood::Reads.start(&disk, &disk.path(), &service, "")?;
    let _reader = batch.load(&format!("{} --seconds 600", disk.reader()))?;
    sleep(8.0);
    let explanation = agent.explain()?;
    let on_disk = explanation.services[0].signals.iter().find(|signal| signal.device.is_some());
    assert_within(
        "the service's disk p99, s",
        on_disk.map_or(0.0, |signal| signal.measured),
        0.05..,
    );
    assert_eq!(explanation.decisions, []);
    Ok(())
}
