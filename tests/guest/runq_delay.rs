//! The run-queue probe, against the kernel's own count.

use std::fs;
use std::os::unix::fs::MetadataExt;

use giveway_lab::rig::Process;

use crate::support::*;

/// Stops a process, and returns its threads' total wait and number of waits, from schedstat.
fn stop_and_read(process: &Process) -> Result<[f64; 2]> {
    process.signal(Signal::SIGSTOP)?;
    let tasks: Vec<_> =
        fs::read_dir(format!("/proc/{}/task", process.pid()))?.collect::<Result<_, _>>()?;
    let mut totals = [0.0; 2];
    for task in tasks {
        wait_until("a thread to stop", || {
            Ok(fs::read_to_string(task.path().join("stat"))?.contains(") T "))
        })?;
        let schedstat = fs::read_to_string(task.path().join("schedstat"))?;
        for (total, field) in totals.iter_mut().zip(schedstat.split_whitespace().skip(1)) {
            *total += field.parse::<f64>()?;
        }
    }
    Ok(totals)
}

fn assert_agrees_with_schedstat(agent: &Agent) -> Result<()> {
    let (service, rival) =
        (labelled("service", Class::Latency)?, labelled("rival", Class::Normal)?);
    let sleepers = service.load("service --threads 6 --rate 50 --work-us 2000 --seconds 600")?;
    let spinners = rival.load("switch-affinity 8")?;
    let read = || {
        let kernel = [stop_and_read(&sleepers)?, stop_and_read(&spinners)?];
        anyhow::Ok((kernel, [status_of(agent, &service)?.runq, status_of(agent, &rival)?.runq]))
    };
    let before = read()?;
    sleepers.signal(Signal::SIGCONT)?;
    spinners.signal(Signal::SIGCONT)?;
    sleep(1.5);
    let after = read()?;
    for (i, name) in ["sleepers", "spinners"].iter().enumerate() {
        let (old, new) = (&before.1[i], &after.1[i]);
        let (total_ns, count) =
            (new.all.total_ns - old.all.total_ns, new.all.count - old.all.count);
        assert_near(
            &format!("the {name}' delay, ns"),
            total_ns as f64,
            after.0[i][0] - before.0[i][0],
            0.05,
        );
        assert_near(
            &format!("the {name}' waits"),
            count as f64,
            after.0[i][1] - before.0[i][1],
            0.05,
        );
        assert_eq!(new.all.histogram.iter().map(|bucket| bucket.count).sum::<u64>(), new.all.count);
    }
    Ok(())
}

fn entries(map: &str) -> Result<usize> {
    let dump: serde_json::Value =
        serde_json::from_str(&run(&format!("bpftool -j map dump name {map}"))?)?;
    Ok(dump.as_array().map_or(0, Vec::len))
}

#[test]
fn total_delay_agrees_with_schedstat() -> Result<()> {
    assert_agrees_with_schedstat(&*agent()?)
}

#[test]
fn under_observe_delay_is_measured_and_blamed_and_nothing_is_changed() -> Result<()> {
    no_agent();
    let agent = Agent::start("--observe")?;
    assert_agrees_with_schedstat(&agent)?;
    for (class, blame) in [(Class::Batch, 0.7..1.001), (Class::Normal, 0.0..0.001)] {
        let (victim, rival) = (labelled("victim", Class::Latency)?, labelled("rival", class)?);
        let _spinners = (
            rival.load_under("taskset -c 1", "spin 2")?,
            victim.load_under("taskset -c 1", "spin 1")?,
        );
        sleep(1.0);
        let runq = status_of(&agent, &victim)?.runq;
        assert_within(
            &format!("the part behind {class}"),
            runq.behind_batch_ns as f64 / runq.all.total_ns as f64,
            blame,
        );
        assert!(runq.after_preemption.total_ns > 2 * runq.after_wakeup.total_ns, "{runq:?}");
        assert_eq!((rival.get("cpu.idle")?.as_str(), loaded_scheduler()), ("0", None));
    }
    Ok(())
}

#[test]
fn a_removed_cgroup_frees_its_entries_and_leaves_its_counts_to_its_parent() -> Result<()> {
    let agent = agent()?;
    let parent = Cgroup::root().bare_child("parent")?;
    agent.process.signal(Signal::SIGSTOP)?;
    for index in 0..20 {
        output_of(&mut parent.bare_child(format!("brief-{index}"))?.command("sleep 0.01")?)?;
    }
    assert_within("entries while the agent is stopped", entries("runq_by_cgroup")? as f64, 21.0..);
    agent.process.signal(Signal::SIGCONT)?;
    assert_within(
        "the parent's wake-ups",
        status_of(&agent, &parent)?.runq.after_wakeup.count as f64,
        20.0..,
    );
    wait_until("only the root's entries to be left", || {
        Ok(entries("runq_by_cgroup")? + entries("ancestors")? <= 2)
    })
}

#[test]
fn a_busy_cgroup_is_counted_on_each_cpu_and_no_wait_is_lost() -> Result<()> {
    let agent = agent()?;
    let parent = Cgroup::root().bare_child("parent")?;
    let busy = parent.bare_child("busy")?;
    let pair = busy.start("giveway-lab load ping-pong 100000000")?;
    let key = format!("\"cgroup_id\": {},", fs::metadata(busy.dir())?.ino());
    let has_entries = || anyhow::Ok(run("bpftool map dump name runq_by_cpu")?.contains(&key));
    // With no drain, the buckets fill however slowly this guest runs.
    agent.process.signal(Signal::SIGSTOP)?;
    wait_until("an entry of a CPU's own", has_entries)?;
    agent.process.signal(Signal::SIGCONT)?;
    sleep(1.5);
    let [_, waits] = stop_and_read(&pair)?;
    drop((pair, busy));
    assert_near("the waits", status_of(&agent, &parent)?.runq.all.count as f64, waits, 0.02);
    wait_until("its entries to be freed", || Ok(!has_entries()?))
}
