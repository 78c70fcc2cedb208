//! The history, and reports of what the agent really did.

use std::fs;

use crate::support::*;

const STATE: &str = "controller.state_dir = '/run/state'\n";

fn actions_in(line: &str) -> Result<String> {
    let json = json_of(line)?;
    let decisions = json.pointer("/recordings/0/decisions").unwrap_or(&json["decisions"]);
    Ok(decisions.as_array().into_iter().flatten().map(|step| step["action"].to_string()).collect())
}

#[test]
fn the_past_outlasts_a_kill_and_a_full_disk_and_has_what_was_really_decided() -> Result<()> {
    no_agent();
    run("mkdir -p /run/state").and(run("mount -t tmpfs -o size=8m,mode=755 none /run/state"))?;
    let (web, job, other) = (
        labelled("web", Class::Latency)?,
        labelled("job", Class::Batch)?,
        Cgroup::root().bare_child("other")?,
    );
    let busy = other.bare_child("busy")?;
    let _work = (
        web.load("service --rate 20 --seconds 9999")?,
        job.load("hold 1")?,
        busy.load("service --rate 50 --seconds 9999")?,
    );
    let (file, arguments) = config(&format!("{STATE}{}", closed_window()?))?;
    let mut agent = Agent::start(&format!("{arguments} --record /run/recording"))?;
    let refused = decision(&agent, Action::StopAdmitting)?;
    fs::write(&file, STATE)?;
    agent.reload()?;
    let explain = format!("{AS_NOBODY} giveway explain --history /run/state/history");
    wait_until("a frame", || {
        Ok(actions_in(&format!("{explain} --since -1h --json"))
            .is_ok_and(|it| it.contains("\"admit")))
    })?;

    assert!(run("dd if=/dev/zero of=/run/state/ballast").is_err());
    let has_problem = || Ok(agent.status()?.controller.problems.concat().contains("history"));
    wait_until("the full disk to be told of", has_problem)?;
    fs::remove_file("/run/state/ballast")?;
    wait_until("the history to go on", || Ok(!has_problem()?))?;
    kill(&mut agent)?;

    assert_contains(
        &run(&format!("{explain} --at @{}", refused.at_unix_ms / 1000))?,
        "no time window is open",
    );
    assert_contains(&refusal(&format!("{explain} --at yesterday")), "the nearest that it has is");
    let report = json_of("giveway report --history /run/state/history --json")?;
    assert_eq!(report["recordings"][0]["services"][0]["cgroup"], "/web");
    assert_contains(&report["recordings"][0]["busiest"].to_string(), "/other/busy");
    assert_contains(&actions_in("giveway report /run/recording --json")?, "stop_admitting");
    let replayed = json_of(&format!("giveway report /run/recording --json {arguments}"))?;
    assert_eq!(replayed["recordings"][0]["decisions_are_replayed"], true);
    assert!(!replayed["recordings"][0]["decisions"].to_string().contains("time window"));
    stop_cleanly(&mut Agent::start("--observe")?)
}
