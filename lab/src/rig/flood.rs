//! Batch work that wants all of a disk.

use std::fs;

use anyhow::Result;
use nix::sys::signal::Signal;

use super::disk::{Disk, MOUNT};
use super::{Cgroup, Process, wait_until};

/// The ways of flooding. All use blocks of 4 KiB.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Flood {
    /// One reader, with 64 in flight.
    Reads,
    /// 32 threads, each with one direct write in flight.
    DirectWrites,
    /// To every other block of a file under `MOUNT`, so that none are merged.
    BufferedWrites,
}

/// It ends when dropped.
pub struct Flooding(Process);

impl Flood {
    /// Floods a disk through `path`, which is its node, a device above it, or a file on it. `wrapper`
    /// is a command such as `ionice`. Returns once the disk is busy.
    pub fn start(
        self,
        disk: &Disk,
        path: &str,
        cgroup: &Cgroup,
        wrapper: &str,
    ) -> Result<Flooding> {
        let direct = format!("--filename={path} --direct=1 --norandommap");
        let options = match self {
            Flood::Reads => format!("{direct} --rw=randread --ioengine=libaio --iodepth=64"),
            Flood::DirectWrites => format!("{direct} --rw=randwrite --numjobs=32"),
            Flood::BufferedWrites => {
                // The kernel's own throttle aims at 2 ms, so on these disks it would allow one write at a time.
                disk.set("wbt_lat_usec", "0")?;
                // An emulated CPU would take long to dirty the usual tenth of memory.
                fs::write("/proc/sys/vm/dirty_background_bytes", (2 << 20).to_string())?;
                fs::write("/proc/sys/vm/dirty_bytes", (16 << 20).to_string())?;
                format!("--filename={MOUNT}/flood --size=800M --rw=write:4k --invalidate=0")
            }
        };
        let fio = "fio --name=flood --thread --bs=4k --time_based --runtime=1h --output=/dev/null";
        let before = disk.completed()?;
        let flooding = Flooding(cgroup.start(&format!("{wrapper} {fio} {options}"))?);
        wait_until("the flood to begin", || Ok(disk.completed()? > before + 500))?;
        Ok(flooding)
    }
}

impl Flooding {
    /// The process that floods.
    pub fn pid(&self) -> u32 {
        self.0.pid()
    }
}

impl Drop for Flooding {
    fn drop(&mut self) {
        let _ = self.0.signal(Signal::SIGKILL).and_then(|()| self.0.wait());
    }
}
