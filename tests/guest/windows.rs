//! Time windows.

use crate::support::*;

#[test]
fn batch_is_frozen_outside_its_window_and_an_operators_own_freeze_is_left_alone() -> Result<()> {
    no_agent();
    let window = |from: u32| {
        let at = |hours| run(&format!("env TZ=Asia/Kolkata date -d '{hours} hours ago' +%H:%M"));
        anyhow::Ok(format!(
            "[windows]\ntime_zone = 'Asia/Kolkata'\nopen = ['{}-{}']",
            at(from)?.trim(),
            at(from + 22)?.trim()
        ))
    };
    let (service, batch) = (labelled("service", Class::Latency)?, labelled("batch", Class::Batch)?);
    let paused = labelled("paused", Class::Batch)?;
    let _work = (service.load("hold 1")?, batch.load("hold 1")?, paused.load("hold 1")?);
    paused.set("cgroup.freeze", 1)?;
    let frozen = || {
        anyhow::Ok([&service, &batch, &paused].map(|cgroup| is_frozen(cgroup).is_ok_and(|is| is)))
    };

    let (file, arguments) = config(&window(3)?)?;
    let mut agent = Agent::start(&arguments)?;
    let status = agent.status()?;
    assert_eq!(
        (frozen()?, status.reclaimable.memory_bytes, status.controller.admitting),
        ([false, true, true], 0, false)
    );
    std::fs::write(&file, window(1)?)?;
    agent.reload()?;
    decision(&agent, Action::Admit)?;
    assert_eq!(frozen()?, [false, false, true]);

    std::fs::write(&file, window(3)?)?;
    agent.reload()?;
    await_file(&batch, "cgroup.freeze", |state| state == "1")?;
    stop_cleanly(&mut agent)?;
    assert_eq!(frozen()?, [false, false, true]);
    Ok(())
}
