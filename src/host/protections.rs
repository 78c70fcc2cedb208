//! Which of the protections in docs/isolation.md a host and a config allow, and why not the rest.

use std::path::Path;

use giveway_api::Protection;

use super::links::{self, Uplink};
use super::quota::Project;
use super::resctrl::Resctrl;
use crate::config::{Avoid, Config};
use crate::text::{printable, rate};
use crate::wire;

pub const NETWORK: &str = "network";
pub const DISK_SPACE: &str = "disk_space";
pub const PROJECT_QUOTAS: &str = "project_quotas";
pub const CACHE: &str = "cache";
pub const NUMA: &str = "numa";
pub const EXCLUSIVE_CPUS: &str = "exclusive_cpus";

/// What is slow to find out, and seldom changes.
#[derive(Clone, Default)]
pub struct Survey {
    pub links: Vec<Uplink>,
    pub protections: Vec<Protection>,
}

/// From what it covers, or why it is not active.
pub fn protection(name: &str, state: Result<String, String>) -> Protection {
    wire!(Protection {
        name: name.to_owned(),
        active: state.is_ok(),
        detail: state.unwrap_or_else(|why| why)
    })
}

pub fn memory_nodes() -> Vec<usize> {
    let list = std::fs::read_to_string("/sys/devices/system/node/has_memory").unwrap_or_default();
    scx_utils::read_cpulist(list.trim()).unwrap_or_default()
}

impl Survey {
    pub fn take(config: &Config) -> Survey {
        let links = if config.network.enabled {
            links::find(Path::new(links::DEVICES), &config.network)
        } else {
            Vec::new()
        };
        let when = |is_on: bool, setting: &str| {
            if is_on { Ok(()) } else { Err(format!("it is off ({setting})")) }
        };
        let storage = when(config.storage.enabled, "storage.enabled");
        let states = [
            (
                NETWORK,
                when(config.network.enabled, "network.enabled").and_then(|()| network(&links)),
            ),
            (
                DISK_SPACE,
                storage.clone().map(|()| "local file systems that batch writes to".into()),
            ),
            (
                PROJECT_QUOTAS,
                storage
                    .and(when(!config.storage.scratch.is_empty(), "storage.scratch"))
                    .and_then(|()| quotas(config)),
            ),
            (
                CACHE,
                when(config.cache.enabled, "cache.enabled")
                    .and_then(|()| cache(&config.cache.path)),
            ),
            (NUMA, when(config.numa.migrate, "numa.migrate").and_then(|()| numa())),
            (
                EXCLUSIVE_CPUS,
                when(config.numa.avoid != Avoid::Nothing, "numa.avoid")
                    .map(|()| "CPUs that a service has to itself".into()),
            ),
        ];
        Survey { links, protections: states.map(|(name, state)| protection(name, state)).into() }
    }
}

/// Active if any of its parts is.
fn any_of(parts: impl Iterator<Item = Result<String, String>>) -> Result<String, String> {
    let parts = Vec::from_iter(parts);
    let text =
        Vec::from_iter(parts.iter().map(|part| part.clone().unwrap_or_else(|why| why))).join("; ");
    if parts.iter().any(Result::is_ok) { Ok(text) } else { Err(text) }
}

fn network(links: &[Uplink]) -> Result<String, String> {
    if links.is_empty() {
        return Err("no physical link is up, and [[network.link]] can name another".into());
    }
    any_of(links.iter().map(|Uplink { name, rate: known, is_paced }| match known {
        Ok(bytes) if *is_paced => Ok(format!("{name} at {}", rate(*bytes))),
        Ok(bytes) => Ok(format!("{name} at {}, by early drops", rate(*bytes))),
        Err(why) => Err(format!("not {name}: {why}")),
    }))
}

fn quotas(config: &Config) -> Result<String, String> {
    any_of(config.storage.scratch.iter().map(|path| match Project::of(path) {
        Ok(project) => Ok(format!("{} (project {})", printable(path), project.id)),
        Err(error) => Err(format!("not {error:#}")),
    }))
}

fn cache(path: &Path) -> Result<String, String> {
    Resctrl::read(path)
        .map(|resctrl| resctrl.names().join(", "))
        .map_err(|error| format!("{error:#}"))
}

fn numa() -> Result<String, String> {
    match memory_nodes().len() {
        ..=1 => Err("this host has one node".into()),
        count => Ok(format!("{count} nodes")),
    }
}
