//! A guest on the cluster's network, as 10.77.0.2. It runs until the tests end.

use std::io::Write;
use std::path::Path;
use std::thread::{self, JoinHandle};
use std::time::Duration;

use anyhow::{Result, ensure};

use super::{HOST_ADDRESS, line, run};
use crate::rig::{wait_for, wait_until};
use crate::vm::{Ending, Machine};

/// The guest's name.
pub const NODE_NAME: &str = "guest";

/// A running guest.
pub struct Guest(Option<JoinHandle<Result<Ending>>>);

/// A process in the guest, killed when dropped.
pub struct Background<'a> {
    guest: &'a Guest,
    /// Its process id.
    pub pid: String,
}

impl Guest {
    /// Returns once it takes scripts. `init` is `systemd`, or anything else for none.
    pub fn start(kernel: &str, init: &str, memory_mib: u32) -> Result<Guest> {
        for (tap, address) in [("cluster", HOST_ADDRESS), ("line", "10.78.0.1")] {
            run(&format!("ip tuntap add {tap} mode tap"))?;
            run(&format!("ip address add {address}/24 dev {tap}"))?;
            run(&format!("ip link set {tap} up"))?;
        }
        let machine = Machine {
            lockstep: false,
            memory: memory_mib,
            disk: true,
            append: if init == "systemd" { "lab_init=/lib/systemd/systemd" } else { "" }.into(),
            taps: vec!["cluster".into(), "line".into()],
            // Most stay idle. The agent lends little of a node that is as fitful as this one.
            ..Machine::in_lockstep(kernel, "12")
        };
        let script = crate::checkout()?.join("lab/src/cluster/guest.sh");
        let command = [Path::new("bash"), &script, Path::new(init)]
            .map(|word| word.to_string_lossy().into_owned());
        // The test harness would hold back what `eprintln!` says, and nothing may ever join this thread.
        let report = |error: &anyhow::Error| _ = writeln!(std::io::stderr(), "{error:#}");
        let boot = move || {
            machine.run_with(&command, |line| println!("guest: {line}")).inspect_err(report)
        };
        let mut guest = Guest(Some(thread::spawn(boot)));
        guest.until("the guest to boot", || line::ask("true").is_ok())?;
        Ok(guest)
    }

    /// Fails at once if the guest stops first.
    pub fn until(&mut self, what: &str, is_so: impl Fn() -> bool) -> Result<()> {
        wait_until(what, || {
            let ending = self.0.take_if(|guest| guest.is_finished()).map(JoinHandle::join);
            ensure!(ending.is_none(), "the guest has stopped: {ending:?}");
            thread::sleep(Duration::from_secs(1));
            Ok(is_so())
        })
    }

    /// Runs a script as root.
    pub fn sh(&self, script: &str) -> Result<String> {
        line::ask(script).map(|output| output.trim().to_owned())
    }

    /// Starts a script that has no single quotes.
    pub fn background(&self, script: &str) -> Result<Background<'_>> {
        let pid = self.sh(&format!("sh -c '{script}' >/dev/null 2>&1 & echo $!"))?;
        Ok(Background { guest: self, pid })
    }

    /// Keeps threads busy in the cgroup of this directory.
    pub fn spin(&self, dir: &str, threads: u64) -> Result<Background<'_>> {
        self.background(&format!(
            "echo $$ > {dir}/cgroup.procs; exec giveway-lab load spin {threads}"
        ))
    }

    /// The share of one CPU that each of these cgroups gets, over a few seconds.
    pub fn cpus_used<const N: usize>(&self, paths: [impl AsRef<str>; N]) -> Result<[f64; N]> {
        let files =
            paths.each_ref().map(|path| format!("/sys/fs/cgroup{}/cpu.stat", path.as_ref()));
        let read = format!(
            r#"awk 'FNR == 1 {{ print $1 == "usage_usec" ? $2 / 1e6 : $1 }}' OFMT=%.3f /proc/uptime {}"#,
            files.join(" ")
        );
        let output = self.sh(&format!("sleep 0.5; {read}; sleep 3; {read}"))?;
        let numbers = output.lines().map(str::parse).collect::<Result<Vec<f64>, _>>()?;
        let (before, after) = numbers.split_at(N + 1);
        Ok(std::array::from_fn(|path| {
            (after[path + 1] - before[path + 1]) / (after[0] - before[0])
        }))
    }

    /// What `giveway status` says. On a busy machine, the whole guest can stall for longer than
    /// that command waits.
    pub fn agent(&self) -> Result<giveway_api::Status> {
        let json = wait_for("the agent to answer", || match self.sh("giveway status --json") {
            Err(error) if error.to_string().contains("did not answer within") => Ok(None),
            outcome => outcome.map(Some),
        })?;
        Ok(serde_json::from_str(&json)?)
    }
}

impl Drop for Background<'_> {
    fn drop(&mut self) {
        let _ = self.guest.sh(&format!("kill -9 {}", self.pid));
    }
}
