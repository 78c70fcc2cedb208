//! Capacity is withdrawn when services need it.

use std::process::Stdio;
use std::time::Instant;

use super::*;

/// The offer of a node that admits nothing: what etl holds.
const CLOSED: &str = "120";
/// Four threads take a node that expects this many thousandths of a CPU past its watermark.
const EXPECTED_MAX: u64 = 2700;

impl Cluster {
    fn cpu_budget(&self, figure: &str) -> Result<u64> {
        self.explanation()?["cpu"][figure].as_u64().context("the agent has no CPU budget")
    }

    fn until_it_has_room(&self) -> Result<()> {
        wait_until("the node to have room", || {
            self.offer(NODE_NAME).map(|offer| offer.0 >= 220 && offer.1 == "Lending")
        })
    }

    /// Starts the agent again, without what it has learned of demand.
    fn make_agent_forget(&self) -> Result<()> {
        let before = self.node.agent()?.agent.pid;
        self.kill_all_in(&self.own_pod("agent")?, "giveway")?;
        self.node.sh("rm -f /var/lib/giveway/history.json")?;
        wait_until("a new agent to make a prediction", || {
            Ok(self.node.agent().is_ok_and(|status| status.agent.pid != before)
                && self.cpu_budget("predicted").is_ok())
        })
    }

    /// The load must outdo what the agent expects, and each of its threads takes the machine's cores
    /// from the reporter. On a slow machine, eight keep the reporter from reaching the API server.
    fn low_prediction(&self) -> Result<u64> {
        wait_for("the agent to expect little", || {
            // The prediction is never under the last second's use, so a burst would raise a single reading.
            let mut expected = u64::MAX;
            for _ in 0..3 {
                sleep(1.0);
                expected = expected.min(self.cpu_budget("predicted")?);
            }
            if expected <= EXPECTED_MAX {
                return Ok(Some(expected));
            }
            println!("The agent expects {expected} thousandths of a CPU, so it starts afresh");
            self.make_agent_forget().map(|()| None)
        })
    }

    /// Sets a watermark just above what the agent expects, so that a few threads take the node past
    /// it. Returns it in thousandths of a CPU, once it is in force.
    fn set_tight_watermark(&self) -> Result<u64> {
        let (expected, capacity) = (self.low_prediction()?, self.cpu_budget("capacity")?);
        let percent = (100 * (expected + 1200)).div_ceil(capacity);
        let (mark, mut tight) = (capacity * percent / 100, values());
        tight["config"]["pool"][0]["cpu_watermark"] = format!("{percent}%").into();
        self.plane.install_chart(&tight)?;
        // A small offer would not show that, because a new node's is still growing.
        wait_until("the watermark to be in force", || {
            sleep(1.0);
            Ok((self.cpu_budget("reserve")? + mark).abs_diff(capacity) <= 1)
        })?;
        Ok(mark)
    }

    /// The seconds from a rise in online load until the API shows that the node admits nothing.
    fn time_withdrawal(&self) -> Result<f64> {
        let mark = self.set_tight_watermark()?;
        // Under emulation, joining a cgroup and starting a program take seconds that are no part of
        // what is timed. So the load is a few shells that have stopped themselves.
        let dir = self.container_dir("web")?;
        let script = format!("echo $$ > {dir}/cgroup.procs; kill -STOP $$; {SPIN}");
        let load = (0..mark.div_ceil(1000)).map(|_| self.node.background(&script));
        let load = load.collect::<Result<Vec<_>>>()?;
        let pids = Vec::from_iter(load.iter().map(|shell| &*shell.pid)).join(" ");
        self.node.sh(&format!(
            "for pid in {pids}; do until grep -q stopped /proc/$pid/status; do sleep 0.1; done; done"
        ))?;

        self.until_it_has_room()?;
        let path = format!("{{.status.allocatable.{}}}", BATCH_CPU.replace('.', r"\."));
        let mut watch = self.plane.admin(&format!(
            r#"timeout 300 kubectl get node {NODE_NAME} --watch -o 'jsonpath={path}{{"\n"}}'"#
        ));
        let mut offers = giveway_lab::rig::Process::start(watch.stdout(Stdio::piped()))?;
        // The node's own bursts can close it too, and then the load would change nothing.
        let before = wait_for("an offer", || Ok(Some(offers.line()?).filter(|it| it != CLOSED)))?;

        let start = Instant::now();
        self.node.sh(&format!("kill -CONT {pids}"))?;
        while offers.line().context("admission did not stop")? != CLOSED {}
        let (seconds, threads) = (start.elapsed().as_secs_f64(), load.len());
        drop(load);
        println!(
            "{threads} threads stopped admission in {seconds:.2} s, from an offer of {before}"
        );
        offers.stop()?;
        Ok(seconds)
    }
}

#[test]
fn admission_stops_when_online_load_rises() -> Result<()> {
    on_the_node(|cluster| {
        // It has seen the pods start, which takes many emulated CPUs.
        cluster.make_agent_forget()?;
        // The load's vCPUs compete with the rest of the guest and with the control plane for the
        // machine's cores, so one time alone says little.
        let times = (0..3).map(|_| cluster.time_withdrawal()).collect::<Result<Vec<_>>>();
        // First of all, or a failure would leave the tight watermark to the tests that follow.
        cluster.plane.install_chart(&values())?;
        let mut times = times?;
        cluster.event(NODE_NAME, "GivewayNoSpareCapacity")?;
        cluster.until_it_has_room()?;
        times.sort_by(f64::total_cmp);
        assert!(times[1] < 3.0, "the median of {times:.2?} s");
        Ok(())
    })
}
