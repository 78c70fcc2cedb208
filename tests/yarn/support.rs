//! Ways to set YARN up and to read it.

pub use giveway_lab::cluster::{
    Authority, Daemon, Guest, HOST_ADDRESS, Hadoop, NODE_NAME, Reporter,
};
use giveway_lab::command::output_of;

pub use crate::kubernetes::*;

/// The minimum allocation, in MiB.
pub const FLOOR: u64 = 128;
/// For the reporter.
pub const PACE: &str = "fleet.growth_interval = '1s'";

/// With one queue.
pub const FAIR_SCHEDULER: &str = "
    yarn-site yarn.resourcemanager.scheduler.class=org.apache.hadoop.yarn.server.resourcemanager.scheduler.fair.FairScheduler
    yarn-site yarn.scheduler.fair.user-as-default-queue=false
    yarn-site yarn.scheduler.increment-allocation-mb=128";

pub fn hadoop(settings: &str) -> Result<Hadoop> {
    let hadoop = Hadoop::new(&std::env::var(giveway_lab::suite::RELEASE_VARIABLE)?, settings)?;
    let allocations =
        "<allocations><queueMaxAMShareDefault>-1</queueMaxAMShareDefault></allocations>";
    hadoop.write("fair-scheduler.xml", allocations).map(|()| hadoop)
}

pub trait Yarn {
    fn hadoop(&self) -> &Hadoop;

    /// Starts the ResourceManager, and a NodeManager that is not giveway's and is kept full. While
    /// there is one that large, a job waits for room instead of being rejected.
    fn start_busy(&self) -> Result<[Daemon; 2]> {
        let mut manager = self.hadoop().start_resource_manager("rm")?;
        let mut own = self.hadoop().start_node_manager("own", &[])?;
        manager.until(|| self.hadoop().call("info", None).is_ok())?;
        own.until(|| self.size("own").is_some())?;
        self.hadoop().run_command(1024, "sleep 100000")?;
        self.until_holds("own", 1)?;
        Ok([manager, own])
    }

    /// In MiB, as the scheduler has it.
    fn size(&self, host: &str) -> Option<u64> {
        let node = self.hadoop().node(host);
        (node["usedMemoryMB"].as_i64()? + node["availMemoryMB"].as_i64()?).try_into().ok()
    }

    fn until_size(&self, host: &str, mib: u64) -> Result<()> {
        wait_until(&format!("{host} to have {mib} MiB"), || Ok(self.size(host) == Some(mib)))
    }

    fn containers(&self, host: &str) -> u64 {
        self.hadoop().node(host)["numContainers"].as_u64().unwrap_or(0)
    }

    fn until_holds(&self, host: &str, containers: u64) -> Result<()> {
        wait_until(&format!("{host} to hold {containers}"), || {
            Ok(self.containers(host) == containers)
        })
    }

    /// Waits for its end, and checks that it has succeeded at its first attempt.
    fn until_succeeded(&self, application: &str) -> Result<Value> {
        let ended = || {
            Ok(Some(self.hadoop().application(application)?)
                .filter(|app| app["finalStatus"] != "UNDEFINED"))
        };
        let report = wait_for("the job to end", ended)?;
        assert_eq!(
            (&report["finalStatus"], &report["numAMContainerPreempted"]),
            (&json!("SUCCEEDED"), &json!(0)),
            "{report}"
        );
        Ok(report)
    }

    /// Shows the end of each log, if a test has failed.
    fn describe(&self) {
        let script = "for log in *.log */logs/*/*/stderr; do echo \"--- $log\"; grep -v TRACE $log | grep -v http.requests | tail -n 8 | cut -c1-300; done";
        let mut sh = std::process::Command::new("sh");
        println!(
            "{}",
            output_of(sh.args(["-c", script]).current_dir(self.hadoop().dir())).unwrap_or_default()
        );
    }
}

impl Yarn for Hadoop {
    fn hadoop(&self) -> &Hadoop {
        self
    }
}

/// A command that prints each exit status that a MapReduce master has been told of.
pub fn exit_statuses(hadoop: &Hadoop) -> String {
    format!(
        "cat {}/*/logs/*/*01/stderr | grep -o 'exit_status: -*[0-9]*' | cut -d' ' -f2 | sort -u",
        hadoop.dir().display()
    )
}
