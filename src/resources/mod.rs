//! A folder for each thing that batch shares with services. None imports another.

pub mod disk_io;
pub mod disk_space;
pub mod memory;

use anyhow::Result;

use crate::decide::{CacheGuard, Links, NumaGuard};
use crate::engine::{Controller, History, Resource};
use crate::sense::Probes;

/// The half of each resource that touches the kernel.
pub fn all(probes: &Probes) -> Result<Vec<Box<dyn Resource>>> {
    Ok(vec![
        Box::new(memory::Memory::new()?),
        Box::new(disk_io::DiskIo::new(probes.disk_stats()?)),
        Box::new(disk_space::DiskSpace::new(probes.labels()?)?),
    ])
}

/// The engine, with every resource's policy.
pub fn controller(history: History) -> Controller {
    Controller::new(
        history,
        vec![
            Box::<disk_io::policy::Disks>::default(),
            Box::<memory::policy::MemoryGuard>::default(),
            Box::<disk_space::policy::SpaceGuard>::default(),
            Box::<Links>::default(),
            Box::<CacheGuard>::default(),
            Box::<NumaGuard>::default(),
        ],
    )
}
