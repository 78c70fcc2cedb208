//! Jobs that are systemd units, when systemd or giveway stops them.

use super::queue::*;
use super::*;

/// It notes its SIGTERM in /run/operator/NAME.left, after it has done some work.
fn start_unit(name: &str, properties: &str, prefix: &str, work: &str) -> Result<()> {
    let script = format!(
        "trap '{work} touch {name}.left; exit' TERM; setsid sleep 876 & touch {name}.up; while :; do sleep 1; done"
    );
    std::fs::write(format!("/run/operator/{name}.sh"), script)?;
    sh(&format!(
        "rm -f {name}.up {name}.left; systemd-run -q -u {name} -d -p DefaultDependencies=no -p Description=Nightly {properties} {prefix} bash {name}.sh"
    ))?;
    wait_until("the unit's script", || Ok(has(&format!("{name}.up"))))
}

fn has(file: &str) -> bool {
    Path::new("/run/operator").join(file).exists()
}

fn children_left() -> Result<String> {
    sh("pgrep -fx 'sleep 876' || true")
}

#[test]
fn a_frozen_unit_says_so_and_can_be_stopped_with_its_handler() -> Result<()> {
    let queue = Queue::with("")?;
    // Its handler needs more CPU time than the short thaws of a frozen job give.
    start_unit("frozen", "-p TimeoutStopSec=60", "", "for i in {1..50000}; do :; done;")?;
    sh("giveway label frozen.service batch")?;
    let id = submit("alice", "-- sh -c 'echo up; exec sleep 999'")?;
    await_output(id, "up")?;
    let says_frozen = |unit: &str| {
        let page = sh(&format!("systemctl status {unit}"))?;
        anyhow::Ok(page.lines().take(1).any(|line| line.contains("frozen until a time window")))
    };
    let units = ["frozen.service".to_owned(), job(id)?.unit];
    for is_frozen in [true, false, true] {
        if is_frozen { queue.close_window("freeze") } else { queue.open_window() }?;
        for unit in &units {
            wait_until("the status to tell", || Ok(says_frozen(unit)? == is_frozen))?;
        }
    }
    assert_contains(&sh("journalctl --sync; journalctl -u frozen")?, "no longer frozen");

    sh(&format!("systemctl stop {}", units.join(" ")))?;
    assert!(has("frozen.left") && !sh("journalctl -u frozen")?.contains("timed out"));
    assert_eq!(await_state(id, JobState::Cancelled)?.exit_signal, Some(15));
    sh("giveway unlabel frozen.service").map(drop)
}

#[test]
fn what_exec_runs_in_a_service_ends_with_that_service() -> Result<()> {
    let _queue = Queue::with("")?;
    let class_of_child = || {
        let path = sh("cut -d: -f3 /proc/$(pgrep -fx 'sleep 876')/cgroup")?;
        anyhow::Ok((status()?.cgroup(path.trim()).map(|cgroup| cgroup.class), path))
    };
    let exec = "giveway exec --class batch --";
    start_unit("whole", "", exec, "")?;
    assert_eq!(class_of_child()?, (Some(Class::Batch), "/system.slice/whole.service\n".into()));
    sh("systemctl stop whole")?;
    assert_eq!((has("whole.left"), children_left()?), (true, "".into()));
    // The label went with the command.
    start_unit("whole", "", "", "")?;
    Client::default().sync()?;
    assert_eq!(class_of_child()?.0, Some(Class::Normal));
    sh("systemctl stop whole")?;

    std::fs::write("/run/operator/wrapper", format!("{exec} \"$@\"; true"))?;
    start_unit("part", "", "sh wrapper", "")?;
    assert_eq!(class_of_child()?.0, Some(Class::Batch));
    assert_eq!(
        status()?.cgroup("/system.slice/part.service").map(|it| it.class),
        Some(Class::Normal)
    );
    let first = children_left()?;
    sh("rm part.up; systemctl restart part")?;
    wait_until("only the second run's child", || {
        let now = children_left()?;
        Ok(has("part.up") && now.lines().count() == 1 && now != first)
    })?;
    sh("rm part.left; systemctl stop part")?;
    wait_until("its children to end", || Ok(has("part.left") && children_left()?.is_empty()))
}

#[test]
#[ignore = "in the long form only"]
fn an_evicted_unit_gets_its_signal_and_cpu_time_on_a_full_host() -> Result<()> {
    let queue = Queue::with("controller.grace = '30s'")?;
    // 3 s of CPU time is several times what the scheduler's floor gives batch in 30 s.
    let work = r#"perl -e "1 while (times)[0] + (times)[1] < 3";"#;
    start_unit("starved", "", "giveway exec --class batch --", work)?;
    let busy = labelled("busy", Class::Normal)?;
    let _load = busy.load("spin 4")?;
    queue.close_window("evict")?;
    wait_until("the unit to end", || Ok(sh("systemctl is-active starved").is_err()))?;
    let journal = sh("journalctl --sync; journalctl -u starved")?;
    println!("{journal}");
    assert_contains(&journal, "asked to leave within 30 s");
    // The fallback cannot lift `cpu.idle` for one job.
    if status()?.scheduler.mode == Mode::SchedExt {
        assert!(has("starved.left"));
        assert_contains(&journal, "so that it can leave");
    }
    Ok(())
}
