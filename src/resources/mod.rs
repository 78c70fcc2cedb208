//! A folder for each thing that batch shares with services. None imports another.

pub mod disk_io;
pub mod disk_space;
pub mod memory;

use anyhow::Result;

use crate::decide::{CachePolicy, NetworkPolicy, NumaPolicy};
use crate::engine::{Controller, History, Resource};
use crate::kernel::{Alarm, Mount};
use crate::sense::Probes;

/// The half of each resource that touches the kernel.
pub fn all(probes: &Probes, mount: &Mount, alarm: &Alarm) -> Result<Vec<Box<dyn Resource>>> {
    Ok(vec![
        Box::new(memory::Memory::new(mount.clone())?),
        Box::new(disk_io::DiskIo::new(probes.disk_stats()?)?),
        Box::new(disk_space::DiskSpace::new(probes.labels()?, alarm.clone())?),
    ])
}

/// The engine, with every resource's policy.
pub fn controller(history: History) -> Controller {
    Controller::new(
        history,
        vec![
            Box::<disk_io::policy::DiskPolicy>::default(),
            Box::<memory::policy::MemoryPolicy>::default(),
            Box::<disk_space::policy::SpacePolicy>::default(),
            Box::<NetworkPolicy>::default(),
            Box::<CachePolicy>::default(),
            Box::<NumaPolicy>::default(),
        ],
    )
}
