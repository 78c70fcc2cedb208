//! What a snapshot holds, against the kernel's own files. It runs on every kernel, because the
//! cgroup walk reads kernel structures that differ between them.

use serde_json::Value;

use crate::support::*;

fn snapshots(path: &str) -> Result<Vec<Value>> {
    let text = std::fs::read_to_string(path)?;
    Ok(text.lines().skip(1).filter_map(|line| serde_json::from_str(line).ok()).collect())
}

fn number(value: &Value) -> f64 {
    value.as_f64().unwrap_or(0.0)
}

#[test]
fn usage_pressure_and_software_counters_are_recorded_for_the_right_cgroups() -> Result<()> {
    no_agent();
    let (_file, arguments) = config("[controller]\ncounters = 'software'")?;
    let mut agent = Agent::start(&format!("{arguments} --record /run/cgroup_stats.jsonl"))?;
    let (service, pool) = (labelled("service", Class::Latency)?, labelled("pool", Class::Batch)?);
    let (job, _empty) = (pool.bare_child("job")?, pool.bare_child("empty")?);
    sleep(2.5);
    let _work = (service.load_under("taskset -c 1", "spin 2")?, job.load("hold 32")?);
    let has_pressure = |all: &Vec<Value>| {
        number(&all[all.len() - 1]["services"][0]["usage"]["pressure"]["cpu"]) > 0.5
    };
    wait_until("pressure", || Ok(has_pressure(&snapshots("/run/cgroup_stats.jsonl")?)))?;
    service.set("cgroup.kill", 1)?;
    let so_far = snapshots("/run/cgroup_stats.jsonl")?.len();
    let all = wait_for("two more", || {
        Ok(Some(snapshots("/run/cgroup_stats.jsonl")?).filter(|all| all.len() > so_far + 2))
    })?;

    let total = |of: &dyn Fn(&Value) -> f64| all.iter().map(of).sum::<f64>();
    let stat = service.get("cpu.stat")?;
    let used_us: f64 = stat.split_whitespace().nth(1).unwrap_or_default().parse()?;
    let recorded_us =
        total(&|s| number(&s["services"][0]["usage"]["cpu_millis"]) * number(&s["interval_ms"]));
    assert_near("the service's CPU, us", recorded_us, used_us, 0.05);
    let clock_ns = total(&|s| number(&s["services"][0]["usage"]["counters"]["cycles"]));
    assert_near("its CPU by the software clock, us", clock_ns / 1e3, used_us, 0.1);
    let faults = total(&|s| number(&s["jobs"][0]["usage"]["counters"]["cache_misses"]));
    assert_within("the job's page faults", faults, 16.0..20_000.0);

    let last = &all[all.len() - 1];
    assert_eq!(
        (last["jobs"].as_array().map(Vec::len), last["jobs"][0]["path"].as_str()),
        (Some(1), Some("/pool/job"))
    );
    let current = pool.get("memory.current")?.parse()?;
    assert_near("the pool's memory", number(&last["pools"][0]["memory"]["current"]), current, 0.05);
    assert_eq!(
        (&last["jobs"][0]["usage"]["memory"], &last["missing"]),
        (&Value::Null, &Value::Null)
    );
    stop_cleanly(&mut agent)?;
    assert_contains(&run("giveway replay /run/cgroup_stats.jsonl")?, "Lent on average: ");
    Ok(())
}
