//! Loads the network probe, and reads what it has counted.

use std::fs::File;
use std::os::fd::{AsFd, AsRawFd};

use anyhow::{Context, Result};
use libbpf_rs::skel::{OpenSkel, SkelBuilder};
use libbpf_rs::{Link, MapHandle};

use super::Mount;
use super::bpf::probes::ProbesMaps;
use super::bpf::traffic::{TrafficSkel, TrafficSkelBuilder};
use super::bpf::{self, KnownKeys, intf};
use crate::model::{Duplex, Id};

pub struct TrafficProbe {
    _links: [Link; 3],
    pub skel: TrafficSkel<'static>,
    keys: KnownKeys<Id>,
}

/// What tells the shaper each packet's class.
pub struct Flows {
    pub tags: MapHandle,
    pub last_unhashed: MapHandle,
}

impl TrafficProbe {
    /// Its links let others' programs on the same cgroups run too.
    pub fn attach(shared: &ProbesMaps, mount: &Mount) -> Result<TrafficProbe> {
        let mut open = TrafficSkelBuilder::default().open(bpf::object_slot())?;
        open.progs.scx_lib_init_probe.set_autoload(false);
        open.maps.labels.reuse_fd(shared.labels.as_fd())?;
        open.maps.ancestors.reuse_fd(shared.ancestors.as_fd())?;
        let skel = open.load().context("the kernel refused the network probe")?;
        let (root, progs) = (File::open(mount.root().path())?, &skel.progs);
        let [sent, received] = [&progs.traffic_sent, &progs.traffic_received].map(|program| {
            program.attach_cgroup(root.as_raw_fd()).context("cannot attach to the root cgroup")
        });
        Ok(TrafficProbe {
            _links: [sent?, received?, progs.traffic_resent.attach()?],
            skel,
            keys: KnownKeys::default(),
        })
    }

    pub fn for_each(&self, visit: impl FnMut(&Id, &intf::net_stats)) -> Result<()> {
        let entries_added =
            self.skel.maps.bss_data.as_ref().map_or(0, |globals| globals.entries_added);
        self.keys.for_each(&self.skel.maps.net_by_cgroup, entries_added, visit)
    }

    pub fn flows(&self) -> Result<Flows> {
        let maps = &self.skel.maps;
        Ok(Flows {
            tags: MapHandle::try_from(&maps.flows)?,
            last_unhashed: MapHandle::try_from(&maps.last_unhashed)?,
        })
    }
}

/// The traffic of a cgroup's sockets.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct TrafficCounts {
    pub bytes: Duplex<u64>,
    pub retransmits: u64,
}

impl From<&intf::net_stats> for TrafficCounts {
    fn from(stats: &intf::net_stats) -> Self {
        let sum = |of: &dyn Fn(&intf::net_shard) -> u64| {
            stats.shards.iter().map(of).fold(0, u64::wrapping_add)
        };
        TrafficCounts {
            bytes: Duplex::from_fn(|direction| sum(&|shard| shard.bytes[direction as usize])),
            retransmits: sum(&|shard| shard.retransmits),
        }
    }
}
