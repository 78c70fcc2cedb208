//! Capacity is withdrawn when services need it.

use std::process::Stdio;
use std::time::Instant;

use super::*;

#[test]
fn admission_stops_when_online_load_rises() -> Result<()> {
    on_the_node(|cluster| {
        // A watermark just above what the agent expects, so that a few threads take the node past it.
        let cpu = |name: &str| {
            let explanation: Value =
                serde_json::from_str(&cluster.node.sh("giveway explain --json")?)?;
            explanation["cpu"][name].as_u64().context("the agent has no CPU budget")
        };
        let (expected, capacity) = (cpu("predicted")?, cpu("capacity")?);
        let (mark, mut tight) = (expected + 1200, values());
        tight["config"]["pool"][0]["cpu_watermark"] = format!("{}%", 100 * mark / capacity).into();

        // Under emulation, joining a cgroup and starting a program take seconds that are no part of
        // what is timed. So the load is a few shells that have stopped themselves.
        let dir = cluster.container_dir("web")?;
        let script = format!("echo $$ > {dir}/cgroup.procs; kill -STOP $$; {SPIN}");
        let load = (0..mark.div_ceil(1000)).map(|_| cluster.node.background(&script));
        let load = load.collect::<Result<Vec<_>>>()?;
        let pids = Vec::from_iter(load.iter().map(|shell| &*shell.pid)).join(" ");
        cluster.node.sh(&format!(
            "for pid in {pids}; do until grep -q stopped /proc/$pid/status; do sleep 0.1; done; done"
        ))?;

        cluster.plane.install_chart(&tight)?;
        let has_room = |millis: std::ops::Range<u64>| {
            cluster.offer(NODE_NAME).map(|offer| millis.contains(&offer.0) && offer.1 == "Lending")
        };
        // A small offer would not show that, because a new node's is still growing.
        wait_until("the watermark to be in force", || {
            sleep(1.0);
            Ok(cpu("reserve")? + mark + 1 >= capacity)
        })?;
        wait_until("the node to have a little room", || has_room(220..900))?;
        let path = format!("{{.status.allocatable.{}}}", BATCH_CPU.replace('.', r"\."));
        let mut watch = cluster.plane.admin(&format!(
            r#"timeout 120 kubectl get node {NODE_NAME} --watch -o 'jsonpath={path}{{"\n"}}'"#
        ));
        let mut offers = giveway_lab::rig::Process::start(watch.stdout(Stdio::piped()))?;
        let before = offers.line()?;

        let start = Instant::now();
        cluster.node.sh(&format!("kill -CONT {pids}"))?;
        // What etl holds.
        while offers.line().context("admission did not stop")? != "120" {}
        let seconds = start.elapsed().as_secs_f64();
        drop(load);
        println!(
            "Admission stopped {seconds:.2} s after the load began, from an offer of {before}"
        );
        offers.stop()?;
        cluster.event(NODE_NAME, "GivewayNoSpareCapacity")?;
        cluster.plane.install_chart(&values())?;
        wait_until("capacity to return", || has_room(220..u64::MAX))?;
        // Only now, or a miss would leave the tight watermark to the tests that follow.
        assert!(seconds < 3.0);
        Ok(())
    })
}
