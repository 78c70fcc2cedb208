//! Batch that holds a kernel lock which a service waits for.

use giveway_lab::rig::cpus;

use crate::support::*;

#[test]
fn a_lock_holder_gets_to_finish_while_services_fill_every_cpu() -> Result<()> {
    let agent = scheduler()?;
    let (batch, service) = (labelled("batch", Class::Batch)?, labelled("service", Class::Latency)?);
    let file = tempfile::NamedTempFile::new_in("/dev/shm")?;
    let file = file.path().display();
    let _work = (
        batch.load(&format!("scribble 2 {file}"))?,
        batch.load("spin 8")?,
        service.load(&format!("spin {}", cpus()))?,
    );
    let before = decisions(&agent, "lock_holder_turn")?;
    let mut writer = service.load(&format!("touch {file} --rate 50 --seconds 3"))?;
    let meter = Meter::start([&batch])?;
    let waits: Latencies = writer.result()?;
    assert_within("batch's part", meter.cpus()?[0] / cpus() as f64, ..0.03);
    assert_within("turns", (decisions(&agent, "lock_holder_turn")? - before) as f64, 1.0..);
    // Left to its floor, the holder would wait for 50 ms at a time.
    assert_within("p99 of the wait, us", waits.p99_us(), ..25_000.0);
    Ok(())
}

#[test]
fn locks_among_batch_tasks_earn_them_nothing() -> Result<()> {
    let agent = scheduler()?;
    let (batch, service) = (labelled("batch", Class::Batch)?, labelled("service", Class::Latency)?);
    let file = tempfile::NamedTempFile::new_in("/dev/shm")?;
    let _work = (
        batch.load(&format!("scribble 8 {}", file.path().display()))?,
        service.load(&format!("spin {}", cpus()))?,
    );
    let before = decisions(&agent, "lock_holder_turn")?;
    assert_within("batch's part", cpus_used([&batch], 1.0)?[0] / cpus() as f64, ..0.015);
    assert_eq!(decisions(&agent, "lock_holder_turn")?, before);
    Ok(())
}
