//! A rate-limited link between network namespaces, with a server at its far end.

use std::process::Command;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};

use super::{Cgroup, Process, wait_until};
use crate::command::{output_of, run};
use crate::load::Latencies;

/// Its rate, each way.
pub const MEGABITS: u32 = 100;
const FLOWS: u32 = 8;
const FLOOD_PORT: u16 = 7001;
const ASK_PORT: u16 = 7002;
const IN_PEER: &str = "nsenter --net=/run/netns/peer";

/// Where traffic starts, and which way the flood goes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Route {
    /// From behind a veth pair, and not from the host's own namespace.
    pub in_pod: bool,
    /// Or else IPv4.
    pub is_ipv6: bool,
    /// Batch receives, and does not send.
    pub receives: bool,
}

impl Route {
    fn wrapper(self) -> &'static str {
        if self.in_pod { "nsenter --net=/run/netns/pod" } else { "" }
    }

    fn peer(self, port: u16) -> String {
        format!("{}:{port}", if self.is_ipv6 { "[fd01::2]" } else { "10.1.0.2" })
    }

    /// Fills the link.
    pub fn flood(self, cgroup: &Cgroup) -> Result<Process> {
        let way = if self.receives { "--receive" } else { "" };
        let flood = format!("flood {FLOWS} {} {way}", self.peer(FLOOD_PORT));
        cgroup.load_under(self.wrapper(), &flood)
    }

    /// Times 400 requests a second.
    pub fn ask(self, cgroup: &Cgroup, seconds: f64, seed: u32) -> Result<Latencies> {
        let timing = format!("--threads 4 --rate 100 --seconds {seconds} --seed {seed}");
        cgroup
            .load_under(self.wrapper(), &format!("ask {} {timing}", self.peer(ASK_PORT)))?
            .result()
    }

    /// What the flood delivers during some work, without headers or retransmits, as a share of the link.
    pub fn share_during<T>(self, work: impl FnOnce() -> Result<T>) -> Result<(f64, T)> {
        let (before, start) = (self.delivered()?, Instant::now());
        let result = work()?;
        let bits = 8.0 * (self.delivered()? - before);
        Ok((bits / start.elapsed().as_secs_f64() / 1e6 / f64::from(MEGABITS), result))
    }

    /// As `share_during`, for a wait.
    pub fn share_over(self, time: Duration) -> Result<f64> {
        let wait = || {
            std::thread::sleep(time);
            Ok(())
        };
        Ok(self.share_during(wait)?.0)
    }

    /// It asks the sender, as a receiver's count leaves out all that waits behind a lost packet.
    fn delivered(self) -> Result<f64> {
        let (place, port) =
            if self.receives { (IN_PEER, "sport") } else { (self.wrapper(), "dport") };
        let sockets = run(&format!("{place} ss -Htin {port} = {FLOOD_PORT}"))?;
        let bytes_of = |socket: &str| {
            let field = |name| {
                let mut words = socket.split_whitespace();
                words.find_map(|word| word.strip_prefix(name)?.parse::<f64>().ok()).unwrap_or(0.0)
            };
            field("bytes_acked:") + field("sacked:") * field("mss:")
        };
        Ok(sockets.lines().map(bytes_of).sum())
    }
}

/// The device `uplink`. It is removed when dropped.
pub struct Link {
    _servers: [Process; 2],
    _peer: Cgroup,
}

impl Link {
    /// What an agent must be told of it.
    pub fn config() -> String {
        format!("[[network.link]]\nname = 'uplink'\nrate = '{MEGABITS}Mbit'\n")
    }

    /// Makes the namespaces, and starts the servers.
    pub fn lay() -> Result<Link> {
        ensure!(crate::vm::in_guest(), "this changes the network, so it runs only in a guest");
        let script = include_str!("link.sh");
        output_of(Command::new("sh").args(["-c", script, "link.sh", &MEGABITS.to_string()]))?;
        let peer = Cgroup::root().child("peer")?;
        let serve = |port| peer.load_under(IN_PEER, &format!("answer {port}"));
        Ok(Link { _servers: [serve(FLOOD_PORT)?, serve(ASK_PORT)?], _peer: peer })
    }

    /// Waits until an agent paces batch on it.
    pub fn await_shaper(&self) -> Result<()> {
        let programs = || run("bpftool net show dev uplink");
        wait_until("the shaper", || Ok(programs()?.contains("shape_received")))
    }
}

impl Drop for Link {
    fn drop(&mut self) {
        for what in
            ["link delete uplink", "link delete to-pod", "netns delete peer", "netns delete pod"]
        {
            let _ = run(&format!("ip {what}"));
        }
    }
}
