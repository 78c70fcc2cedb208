//! Throttle, pause and evict. The service's own signal says that it suffers whenever one job runs.

use std::os::unix::process::ExitStatusExt;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use tempfile::NamedTempFile;

use crate::support::*;

const OPERATORS_LIMIT: &str = "45000 50000";

struct Fixture {
    is_harmed: Arc<AtomicBool>,
    guilty_work: Process,
    _other_work: [Process; 2],
    guilty: Cgroup,
    innocent: Cgroup,
    _service: Cgroup,
    config: (NamedTempFile, String),
}

impl Fixture {
    fn new() -> Result<Fixture> {
        no_agent();
        let _service = labelled("service", Class::Latency)?;
        let (guilty, innocent) =
            (labelled("guilty", Class::Batch)?, labelled("innocent", Class::Batch)?);
        guilty.set("cpu.max", OPERATORS_LIMIT)?;
        let is_harmed = Arc::new(AtomicBool::new(true));
        let harmed = Arc::clone(&is_harmed);
        let url = serve_lag(
            &guilty,
            move |runs| if runs && harmed.load(Ordering::Relaxed) { 2 } else { 0 },
        )?;
        let signal = format!("{{ url = '{url}', series = 'lag', target = 1 }}");
        Ok(Fixture {
            is_harmed,
            guilty_work: guilty.load_under(IGNORING_SIGTERM, "spin 1")?,
            _other_work: [innocent.load("hold 1")?, _service.load("hold 1")?],
            config: config(&format!("[[service]]\npath = '/service'\nsignal = {signal}"))?,
            guilty,
            innocent,
            _service,
        })
    }

    fn agent(&self, flags: &str) -> Result<Agent> {
        Agent::start(&format!("{} {flags}", self.config.1))
    }

    fn assert_free(&self) -> Result<()> {
        assert_eq!(
            [self.guilty.get("cpu.max")?, self.guilty.get("cgroup.freeze")?],
            [OPERATORS_LIMIT, "0"]
        );
        Ok(())
    }
}

#[test]
fn the_culprit_is_throttled_paused_tested_asked_to_leave_and_killed() -> Result<()> {
    let mut fixture = Fixture::new()?;
    let mut agent = fixture.agent("--record /run/steps.jsonl")?;
    decision(&agent, Action::RequestEviction)?;
    let controller = agent.status()?.controller;
    assert_eq!((&*controller.evictions[0].cgroup, controller.admitting), ("/guilty", false));
    assert_eq!((fixture.guilty_work.ended()?, &*fixture.guilty.get("cgroup.freeze")?), (None, "0"));
    assert_eq!(fixture.guilty_work.wait()?.signal(), Some(9));
    decision(&agent, Action::Admit)?;

    let decisions = agent.explain()?.decisions;
    // Whether it is given CPU time to leave with depends on how much it has waited.
    let steps = decisions.iter().filter(|step| !step.detail.contains("so that it can leave"));
    let steps: Vec<_> = steps.map(|step| step.action.name()).collect();
    assert_eq!(
        steps.join(" "),
        "stop_admitting throttle throttle freeze ease request_eviction kill admit"
    );
    assert!(
        decisions
            .iter()
            .all(|step| step.cgroup.as_deref().is_none_or(|cgroup| cgroup == "/guilty"))
    );
    assert_eq!(fixture.innocent.get("cgroup.events")?, "populated 1\nfrozen 0");
    fixture.assert_free()?;
    let page = run("giveway explain")?;
    println!("{page}");
    for part in ["/guilty: paused", "/service: own signal 2, threshold 1", "culprits: /guilty 100%"]
    {
        assert_contains(&page, part);
    }

    stop_cleanly(&mut agent)?;
    let mut replayed = Vec::new();
    for line in run("giveway replay /run/steps.jsonl --json")?.lines() {
        let steps = serde_json::from_str::<serde_json::Value>(line)?["decisions"].take();
        replayed.extend(serde_json::from_value::<Vec<Decision>>(steps)?);
    }
    assert_eq!(replayed, decisions);
    assert_contains(&run("giveway replay /run/steps.jsonl --config /dev/null")?, "Decisions: 0");
    Ok(())
}

#[test]
fn after_sigkill_at_any_step_nothing_stays_stuck() -> Result<()> {
    let mut fixture = Fixture::new()?;
    let mut agent = fixture.agent("")?;
    let all = [Action::StopAdmitting, Action::Throttle, Action::Freeze, Action::Ease];
    for &step in if is_long() { &all[..] } else { &all[2..3] } {
        decision(&agent, step)?;
        assert_eq!(
            fixture.guilty.get("cpu.max")? == OPERATORS_LIMIT,
            step == Action::StopAdmitting
        );
        kill(&mut agent)?;
        await_file(&fixture.guilty, "cpu.max", |limit| limit == OPERATORS_LIMIT)?;
        fixture.assert_free()?;
        fixture.is_harmed.store(false, Ordering::Relaxed);
        agent = fixture.agent("")?;
        assert_eq!(
            (agent.status()?.controller.evictions, fixture.guilty_work.ended()?),
            (vec![], None)
        );
        fixture.is_harmed.store(true, Ordering::Relaxed);
    }
    stop_cleanly(&mut agent)?;
    assert_eq!(oom_score_adj(&fixture.guilty_work)?, 0);
    fixture.assert_free()
}

#[test]
#[ignore = "in the long form only"]
fn with_the_guard_killed_too_even_a_restart_that_fails_frees_the_job() -> Result<()> {
    let fixture = Fixture::new()?;
    let mut agent = fixture.agent("")?;
    decision(&agent, Action::Freeze)?;
    agent.process.signal(Signal::SIGSTOP)?;
    run(&format!("pkill -9 -P {}", agent.process.pid()))?;
    kill(&mut agent)?;
    assert_ne!(fixture.guilty.get("cpu.max")?, OPERATORS_LIMIT);
    wait_until("the scheduler to go", || Ok(loaded_scheduler().is_none()))?;
    assert_contains(&refusal("giveway run --config /absent"), "/absent");
    fixture.assert_free()?;
    assert_eq!(fixture.guilty.get("cpu.idle")?, "1");
    stop_cleanly(&mut Agent::start("--observe")?)
}

#[test]
#[ignore = "in the long form only"]
fn an_overwritten_limit_is_repaired_and_the_operators_newer_one_is_kept() -> Result<()> {
    let fixture = Fixture::new()?;
    let mut agent = fixture.agent("")?;
    decision(&agent, Action::Freeze)?;
    fixture.guilty.set("cgroup.freeze", 0)?;
    fixture.guilty.set("cpu.max", "max 200000")?;
    agent.sync()?;
    let limit = fixture.guilty.get("cpu.max")?;
    assert!(is_frozen(&fixture.guilty)? && limit.ends_with("0 200000"), "{limit}");

    // Stricter than giveway's own.
    fixture.guilty.set("cpu.max", "1000 200000")?;
    agent.sync()?;
    assert_eq!(fixture.guilty.get("cpu.max")?, "1000 200000");

    // A service inside the job must not stay frozen with it.
    let guest = fixture.guilty.bare_child("guest")?;
    run("giveway label guilty/guest latency")?;
    assert_contains(&guest.get("cgroup.events")?, "frozen 0");
    stop_cleanly(&mut agent)?;
    assert_eq!(fixture.guilty.get("cpu.max")?, "1000 200000");
    Ok(())
}

#[test]
fn a_dry_run_decides_and_changes_nothing() -> Result<()> {
    let fixture = Fixture::new()?;
    let agent = fixture.agent("--dry-run")?;
    decision(&agent, Action::Freeze)?;
    fixture.assert_free()?;
    assert_eq!(
        (&*fixture.guilty.get("memory.max")?, oom_score_adj(&fixture.guilty_work)?),
        ("max", 0)
    );
    assert_contains(&run("giveway explain")?, "Would be in force:\n  /guilty: throttled");
    assert_contains(&agent.log(), "dry run: /guilty: paused");
    Ok(())
}
