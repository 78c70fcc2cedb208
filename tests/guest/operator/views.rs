//! `top` in a terminal, `trace`, and `status`, each with hostile names.

use giveway_lab::released;
use giveway_lab::rig::disk::{Disk, Model};
use giveway_lab::rig::flood::Flood;
use serde_json::Value;

use super::*;

const SHOWN: &str = "/a\"'<b>\\u{1b}[2J\u{fffd}ff\\";

fn await_screen(keys: &str, part: &str) -> Result<String> {
    sh(&format!("tmux send-keys {keys}"))?;
    let screen = || Ok(Some(sh("tmux capture-pane -p")?).filter(|screen| screen.contains(part)));
    wait_for(part, screen)
        .map_err(|error| error.context(sh("tmux capture-pane -p").unwrap_or_default()))
}

#[test]
fn top_follows_its_keys_and_gives_the_terminal_back() -> Result<()> {
    installed()?;
    let _service = hostile_service()?;
    sh(&format!("tmux -u new -d -x 80 -y 24 \"sh -c '{AS_NOBODY} giveway top; echo ended $?; stty -a; sleep 600'\" >/dev/null 2>&1").replace("$?", "\\$?"))?;
    let screen = await_screen("s", "q quit")?;
    assert!(
        screen
            .lines()
            .skip(4)
            .take(2)
            .any(|line| line.starts_with(SHOWN) && line.contains("latency")),
        "{screen}"
    );
    let screen = await_screen("/ '<B' Enter Enter", &format!("lately, by {SHOWN}"))?;
    assert!(screen.contains("(1 cgroups;") && !screen.contains("system.slice"), "{screen}");
    sh("tmux resize-window -x 160 -y 50")?;
    assert_contains(&await_screen("c", "RUNQ P50")?, "MEMORY");
    assert_contains(&await_screen("q", "icanon")?, "ended 0");
    assert_contains(&sh("tmux capture-pane -p; tmux kill-session")?, " icanon");
    assert_contains(&refusal("giveway top"), "top needs a terminal");
    wait_until("a frame", || {
        Ok(sh("giveway report --since -20s --json").is_ok_and(|it| it.contains("<b>")))
    })?;
    sh(&format!(
        "tmux -u new -d -x 80 -y 24 '{AS_NOBODY} giveway top --until now' >/dev/null 2>&1"
    ))?;
    let time =
        |screen: &str| screen.lines().nth(2).unwrap_or_default().get(..22).map(str::to_owned);
    let last = await_screen("s", SHOWN)?;
    sh("tmux send-keys '<'")?;
    wait_until("an earlier frame", || Ok(time(&sh("tmux capture-pane -p")?) < time(&last)))?;
    sh("tmux kill-session")?;
    let histograms = sh("giveway status --histograms /sys/fs/cgroup/a*")?;
    assert_contains(&histograms, &format!("cgroup = {SHOWN}, run queue\n     usecs "));
    Ok(())
}

#[test]
fn trace_names_who_waited_behind_whom_counts_its_drops_and_leaves_nothing() -> Result<()> {
    installed()?;
    let (service, _process) = hostile_service()?;
    let rival = Cgroup::root().child("rival")?;
    let disk = Disk::attach(Model::OneChannel)?;
    let busy = (
        rival.load("spin 4")?,
        Flood::Reads.start(&disk, &disk.path(), &rival, "")?,
        service.load(&format!("{} --seconds 600", disk.reader()))?,
    );
    let trace = "giveway trace --cgroup /sys/fs/cgroup/a* --over 20us --duration 3s";
    let [json, text, _] = <[&str; 3]>::map(["--json", "", "--perfetto waits.json"], |how| {
        sh(&format!("{trace} {how}"))
    });
    drop(busy);
    let waits = json?.lines().map(serde_json::from_str).collect::<Result<Vec<Value>, _>>()?;
    let behind_rival = |kind: &str, command: &str| {
        waits.iter().any(|wait| {
            wait["kind"] == kind
                && wait["behind"]["cgroup"] == "/rival"
                && wait["behind"]["command"] == command
        })
    };
    let released = released::lines(include_str!("../../released/trace.jsonl"))?;
    assert_eq!(released::lost_fields(&released, &waits.clone().into()), [""; 0]);
    assert!(behind_rival("cpu", "giveway-lab") && behind_rival("disk", "fio"), "{waits:#?}");
    assert!(
        waits
            .iter()
            .all(|wait| wait["class"] == "latency" && wait["delay_ns"].as_u64() >= Some(20_000))
    );
    assert_contains(&text?, &format!("in {SHOWN} (latency)  behind "));
    let file: Value = serde_json::from_slice(&std::fs::read("/run/operator/waits.json")?)?;
    let events = file["traceEvents"].as_array().cloned().unwrap_or_default();
    let count = |phase: &str| events.iter().filter(|event| event["ph"] == phase).count();
    assert!(count("X") > 0 && count("b") > 0 && count("b") == count("e"));
    assert!(events.iter().any(|event| event["args"]["name"] == "x\x1b[2J\u{fffd}ff\""));

    // A reader that has stalled.
    let mut stalled = Process::start(
        shell("exec giveway trace --over 0 --only cpu --json 2>&1")?
            .stdout(std::process::Stdio::piped()),
    )?;
    stalled.line()?;
    stalled.signal(Signal::SIGSTOP)?;
    run("taskset -c 0 giveway-lab load ping-pong 8000")?;
    [Signal::SIGINT, Signal::SIGCONT].into_iter().try_for_each(|signal| stalled.signal(signal))?;
    while !stalled.line()?.contains(r#""kind":"dropped","count":"#) {}
    // It cannot end while its last round waits on a full pipe.
    while !stalled.line()?.ends_with(" dropped") {}
    assert!(stalled.wait()?.success());
    wait_until("its programs to go", || Ok(!run("bpftool prog")?.contains("trace_switch")))
}
