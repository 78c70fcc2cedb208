//! What the agent and the link do to the containers of a NodeManager that is a systemd service.

use std::time::Instant;

use giveway_api::Class;

use crate::host::{Fixture, WEB};
use crate::support::*;

const NODE_MANAGER: &str = "/system.slice/nodemanager.service";

impl Fixture {
    /// Waits for so many, and returns their cgroups, each with its priority.
    fn confined(&self, application: &str, count: usize) -> Result<Vec<(String, String)>> {
        let find = || {
            let cgroups = self
                .guest
                .agent()?
                .cgroups
                .into_iter()
                .filter(|cgroup| cgroup.name.as_deref() == Some(application));
            Ok(Some(Vec::from_iter(cgroups)).filter(|cgroups| cgroups.len() == count))
        };
        let with_priority = |cgroup: giveway_api::Cgroup| {
            assert_eq!(cgroup.class, Class::Batch);
            let read = format!(
                "getfattr --absolute-names --only-values -n trusted.giveway.priority /sys/fs/cgroup{}",
                cgroup.path
            );
            Ok((cgroup.path, self.guest.sh(&read)?))
        };
        wait_for("the containers to be batch", find)?.into_iter().map(with_priority).collect()
    }

    /// The job spins, on a CPU that a service then wants.
    fn see_a_container_give_way(&self, job: &str) -> Result<()> {
        let (path, priority) = self.confined(job, 1)?.remove(0);
        assert_eq!(priority, "1000000");
        let has_started = format!(
            "for pid in $(cat /sys/fs/cgroup{path}/cgroup.procs); do cat /proc/$pid/comm; done"
        );
        wait_until("the container to spin", || {
            Ok(self.guest.sh(&has_started).unwrap_or_default().contains("giveway-lab"))
        })?;
        let [alone] = self.guest.cpus_used([&path])?;
        let _service = self.guest.background(&format!(
            "echo $$ > {WEB}/cgroup.procs; exec taskset -c 5 giveway-lab load spin 1"
        ))?;
        sleep(1.0);
        let [container, service] = self.guest.cpus_used([path.as_str(), "/web"])?;
        println!(
            "The container had {alone:.2} of a CPU alone, and {container:.2} beside a service that had {service:.2}"
        );
        assert!(alone > 0.5 && container < 0.1 && service > 0.8);
        let status = self.guest.agent()?;
        assert_eq!(status.scheduler.mode, giveway_api::Mode::SchedExt);
        assert_eq!(status.cgroup(NODE_MANAGER).map(|cgroup| cgroup.class), Some(Class::Normal));
        Ok(())
    }

    fn see_the_daemons_io_give_way(&self) -> Result<()> {
        for unit in ["nodemanager", "datanode"] {
            let threads = format!(
                "ionice -p $(cat /sys/fs/cgroup/system.slice/{unit}.service/cgroup.threads) | sort -u"
            );
            wait_until("every thread's IO to be idle", || Ok(self.guest.sh(&threads)? == "idle"))?;
        }
        Ok(())
    }

    /// A container has been moved out of the NodeManager's unit.
    fn see_the_limit_on_processes_follow(&self) -> Result<()> {
        let read = || self.guest.sh("cat /sys/fs/cgroup/hadoop-yarn/pids.max");
        assert_eq!(read()?, self.guest.sh(&format!("cat /sys/fs/cgroup{NODE_MANAGER}/pids.max"))?);
        self.guest.sh("systemctl set-property --runtime nodemanager TasksMax=54321")?;
        wait_until("the new limit", || Ok(read()? == "54321"))
    }

    /// Sets a watermark just above what the agent expects, so that a few threads take the node past
    /// it. Returns it in thousandths of a CPU.
    fn set_tight_watermark(&self) -> Result<u64> {
        let explanation: Value = serde_json::from_str(&self.guest.sh("giveway explain --json")?)?;
        let [expected, capacity] =
            ["predicted", "capacity"].map(|name| explanation["cpu"][name].as_u64().unwrap_or(0));
        let mark = expected + 1500;
        self.set_watermark(100 * mark / capacity).map(|()| mark)
    }

    /// Returns the load, which leaves the node nothing to lend.
    fn see_capacity_fall(&self) -> Result<impl Drop + '_> {
        // A burst raises the prediction for a moment, and a watermark that is set then is too high.
        let (mark, before) = wait_for("a watermark that leaves a little room", || {
            let mark = self.set_tight_watermark()?;
            sleep(15.0);
            let is_tight = self.guest.agent()?.reclaimable.cpu_millis < 1000;
            let size = self.size(NODE_NAME).filter(|mib| (2 * FLOOR..1000).contains(mib));
            Ok(size.filter(|_| is_tight).map(|size| (mark, size)))
        })?;
        let start = Instant::now();
        let load = self.guest.spin(WEB, mark.div_ceil(1000))?;
        self.until_size(NODE_NAME, FLOOR)?;
        let seconds = start.elapsed().as_secs_f64();
        println!(
            "YARN's capacity fell from {before} MiB to the floor {seconds:.2} s after the load began"
        );
        assert!(seconds < 3.0);
        Ok(load)
    }

    fn see_mapreduce_survive(&self) -> Result<()> {
        self.set_watermark(100)?;
        let job = self.yarn.run_mapreduce(
            2,
            "touch /node/map-$CONTAINER_ID; until [ -e /node/end ]; do sleep 1; done",
        )?;
        wait_until("both maps to run", || {
            Ok(self.guest.sh("ls /node | grep -c ^map- || true")? == "2")
        })?;
        let priorities =
            Vec::from_iter(self.confined(&job, 3)?.into_iter().map(|(_, priority)| priority));
        assert_eq!(priorities, ["1000000", "0", "0"]);
        let load = self.see_capacity_fall()?;
        self.until_holds(NODE_NAME, 1)?;
        drop(load);
        self.confined(&job, 1)?;
        self.guest.sh("touch /node/end")?;
        self.set_watermark(100)?;
        self.until_succeeded(&job)?;
        assert_contains(&self.guest.sh(&exit_statuses(&self.yarn))?, "-102");
        Ok(())
    }

    /// The NodeManager makes the cgroups. Hadoop's setuid program has a stand-in.
    fn see_the_linux_executor(&self) -> Result<()> {
        let settings = [
            "container-executor.class=org.apache.hadoop.yarn.server.nodemanager.LinuxContainerExecutor",
            "resource.cpu.enabled=true",
            "linux-container-executor.cgroups.v2.enabled=true",
            "linux-container-executor.path=HOME/bin/container-executor",
        ];
        let flags =
            String::from_iter(settings.map(|setting| format!(" -Dyarn.nodemanager.{setting}")));
        self.yarn.write("linux-yarn", &format!("#!/bin/sh\nexec DIR/yarn \"$@\"{flags}\n"))?;
        let old = self.yarn.node(NODE_NAME)["id"].take();
        self.guest.sh(&format!(
            "cat {:?}/linux-yarn > /opt/hadoop/bin/yarn; systemctl restart nodemanager",
            self.yarn.dir()
        ))?;
        wait_until("the NodeManager to be back", || {
            Ok(![&old, &Value::Null].contains(&&self.yarn.node(NODE_NAME)["id"]))
        })?;
        let job = self.yarn.run_command(256, &spinner()?)?;
        self.see_a_container_give_way(&job)?;
        let is_the_links =
            "getfattr -n trusted.giveway.link.made /sys/fs/cgroup/hadoop-yarn/container_*";
        assert_contains(
            &format!("{:#}", self.guest.sh(is_the_links).unwrap_err()),
            "No such attribute",
        );
        Ok(())
    }
}

fn spinner() -> Result<String> {
    Ok(format!(
        "taskset -c 5 {} load spin 1",
        giveway_lab::command::find_program("giveway-lab")?.display()
    ))
}

#[test]
fn a_job_runs_on_what_is_lent_gives_way_and_is_taken_back() -> Result<()> {
    let (fixture, start) = (Fixture::new("")?, Instant::now());
    let _cluster = fixture.yarn.start_busy()?;
    let say = |what: &str| println!("{what}, after {} s", start.elapsed().as_secs());
    let test = || {
        fixture.until_size(NODE_NAME, FLOOR)?;
        say("The NodeManager is at the floor");
        let job = fixture.yarn.run_command(256, &spinner()?)?;
        sleep(3.0);
        assert_eq!(
            (fixture.yarn.application(&job)?["state"].as_str(), fixture.containers(NODE_NAME)),
            (Some("ACCEPTED"), 0)
        );
        fixture.set_watermark(100)?;
        fixture.see_a_container_give_way(&job)?;
        fixture.see_the_daemons_io_give_way()?;
        fixture.see_the_limit_on_processes_follow()?;
        fixture.yarn.kill(&job)?;
        fixture.confined(&job, 0)?;
        say("Its container has given way, and its cgroup has gone");
        fixture.see_mapreduce_survive()?;
        say("A MapReduce job has survived preemption");
        fixture.see_the_linux_executor()
    };
    explained(test, || fixture.describe())
}
