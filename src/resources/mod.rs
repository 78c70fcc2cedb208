//! A folder for each thing that batch shares with services. None imports another, and this file is
//! the only list of them. docs/adding-a-resource.md describes their common shape.

pub mod cpu;
pub mod disk_io;
pub mod disk_space;
pub mod llc;
pub mod memory;
pub mod network;
pub mod numa;

use anyhow::Result;
use giveway_api::{Protection, Status};
use giveway_common::metrics::Page;

use crate::engine::{Controller, DemandHistory, Resource, Settings};
use crate::kernel::{Alarm, Debugfs, Journal, Mount, View};

/// The half of each resource that touches the kernel.
pub struct Resources {
    /// The agent has this one by name, to hand it the classes and to ask it for the scheduler's state.
    pub cpu: cpu::Cpu,
    pub others: Vec<Box<dyn Resource>>,
}

impl Resources {
    pub fn new(
        config: &Settings,
        observe: bool,
        mount: &Mount,
        alarm: &Alarm,
    ) -> Result<Resources> {
        let others: Vec<Box<dyn Resource>> = vec![
            Box::new(memory::Memory::new()?),
            Box::new(disk_io::DiskIo::new(disk_io::BLOCK_DEVICES.as_ref())?),
            Box::new(network::Network::new(config.section())?),
            Box::new(disk_space::DiskSpace::new(config.section(), alarm.clone())?),
            Box::new(llc::Llc::new(config.section())?),
            Box::new(numa::Numa::new()?),
        ];
        Ok(Resources { cpu: cpu::Cpu::new(observe, mount.is_whole(), Debugfs::mount())?, others })
    }

    pub fn iter_mut(&mut self) -> impl Iterator<Item = &mut dyn Resource> {
        let others = self.others.iter_mut().map(|resource| resource.as_mut() as &mut dyn Resource);
        [&mut self.cpu as &mut dyn Resource].into_iter().chain(others)
    }
}

/// The engine, with every resource's policy.
pub fn controller(history: DemandHistory) -> Controller {
    Controller::new(
        history,
        vec![
            Box::<cpu::policy::CpuPolicy>::default(),
            Box::<cpu::smt::SmtPolicy>::default(),
            Box::<disk_io::policy::DiskPolicy>::default(),
            Box::<memory::policy::MemoryPolicy>::default(),
            Box::<disk_space::policy::SpacePolicy>::default(),
            Box::<network::policy::NetworkPolicy>::default(),
            Box::<llc::policy::CachePolicy>::default(),
            Box::<numa::policy::NumaPolicy>::default(),
        ],
    )
}

/// A failure of one resource does not keep the others from their turn.
pub fn free_jobs(view: View, journal: &mut Journal) -> Result<()> {
    let outcomes = [
        cpu::Cpu::free_jobs(view, journal),
        memory::Memory::free_jobs(view, journal),
        disk_io::DiskIo::free_jobs(view, journal),
        network::Network::free_jobs(view, journal),
        llc::Llc::free_jobs(view, journal),
        numa::Numa::free_jobs(view, journal),
        disk_space::DiskSpace::free_jobs(view, journal),
    ];
    outcomes.into_iter().collect()
}

/// The protections that depend on the host or the config, for `giveway doctor`.
pub fn protections(config: &Settings) -> Vec<Protection> {
    [
        cpu::protections(config.section()),
        network::protections(config.section()),
        disk_space::protections(config.section()),
        llc::protections(config.section()),
        numa::protections(config.section()),
    ]
    .concat()
}

pub fn add_metrics(page: &mut Page, status: &Status) {
    cpu::metrics::add(page, status);
    disk_io::metrics::add(page, status);
    disk_space::metrics::add(page, status);
    network::metrics::add(page, status);
    llc::metrics::add(page, status);
    numa::metrics::add(page, status);
}
