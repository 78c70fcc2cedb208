//! Missing sources, history, and harm that is not batch's doing.

use std::fs;

use crate::support::*;

#[test]
fn what_cannot_be_measured_is_named() -> Result<()> {
    no_agent();
    let _service = labelled("service", Class::Latency)?;
    let signal =
        "signal = { url = 'http://127.0.0.1:9723/metrics', series = 'absent', target = 1 }";
    let (_file, arguments) = config(&format!(
        "[[service]]\npath = '/service'\n{signal}\n[controller]\ncounters = 'off'"
    ))?;
    let _agent = Agent::start(&arguments)?;
    wait_until("the signal to be fetched", || {
        Ok(run("giveway explain")?.contains("no series absent"))
    })?;
    let page = run(&format!("{AS_NOBODY} giveway explain"))?;
    assert_contains(&page, "counters: the config turns them off");
    assert!(!page.contains("own signal") && !page.contains("cycles"), "{page}");
    Ok(())
}

#[test]
fn by_default_a_virtual_machines_counters_are_not_read() -> Result<()> {
    let _agent = agent()?;
    wait_until("the reason", || {
        Ok(run("giveway explain")?.contains("counters: this may be a virtual machine"))
    })
}

#[test]
#[ignore = "in the long form only"]
fn the_offer_survives_a_restart_and_a_damaged_history_is_set_aside() -> Result<()> {
    no_agent();
    let dir = tempfile::tempdir()?;
    let (_file, arguments) = config(&format!("[controller]\nstate_dir = {:?}", dir.path()))?;
    let offer = |agent: &Agent| anyhow::Ok(agent.status()?.reclaimable.memory_bytes as f64);
    let mut agent = Agent::start(&arguments)?;
    wait_until("the offer to grow", || Ok(offer(&agent)? > 120e6))?;
    stop_cleanly(&mut agent)?;
    let mut agent = Agent::start(&arguments)?;
    assert_within("the offer after a restart", offer(&agent)?, 120e6..);
    stop_cleanly(&mut agent)?;

    fs::write(dir.path().join("history.json"), "{\"version\":1,")?;
    let agent = Agent::start(&format!("{arguments} --observe"))?;
    assert_contains(&agent.log(), "it is damaged");
    assert_within("the offer with no history", offer(&agent)?, ..120e6);
    assert_eq!(
        fs::read_dir(&dir)?
            .flatten()
            .filter(|file| file.path().extension() == Some("bad".as_ref()))
            .count(),
        1
    );
    Ok(())
}

#[test]
fn a_service_that_overloads_itself_or_meets_its_own_limit_costs_batch_nothing() -> Result<()> {
    no_agent();
    let agent = Agent::start("")?;
    let (service, batch) = (labelled("service", Class::Latency)?, labelled("batch", Class::Batch)?);
    let _batch = batch.load_under("taskset -c 1", "spin 2")?;
    for (limit, load) in [("max", "spin 6"), ("10000 100000", "spin 1")] {
        service.set("cpu.max", limit)?;
        let _load = service.load_under("taskset -c 1", load)?;
        sleep(7.0);
        let explanation = agent.explain()?;
        assert_within(
            "the service's run-queue p99, s",
            explanation.services[0].signals[0].measured,
            0.002..,
        );
        assert_eq!(explanation.decisions, []);
    }
    Ok(())
}
