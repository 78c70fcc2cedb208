//! Arranges the CPUs into the scheduler's domains.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Context, Result, ensure};

use crate::kernel::bpf::intf;

const MAX_CPUS: usize = intf::limits_MAX_CPUS as usize;
const MAX_DOMAINS: usize = intf::limits_MAX_DOMAINS as usize;
const CPUS_PER_DOMAIN: usize = intf::limits_CPUS_PER_DOMAIN as usize;
const THREADS_MAX: usize = 8;
/// Caches that no more CPUs than this share are private ones. Ampere Altra reports no other.
const PRIVATE_CACHE_CPUS: usize = 2;
/// A little CPU has under this part of the greatest capacity. Cores of one kind differ by less.
const LITTLE_CAPACITY: f64 = 0.8;

/// An online CPU. The fields are in the order by which neighbours sort together.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Cpu {
    pub node: usize,
    pub cache: usize,
    pub core: usize,
    pub id: usize,
    pub capacity: usize,
}

/// Cores that share queues. Each is a list of CPU ids.
#[derive(Debug, PartialEq, Eq)]
pub struct Domain {
    pub node: usize,
    pub cores: Vec<Vec<usize>>,
}

#[derive(Debug)]
pub struct Layout {
    /// One more than the highest id that a CPU of this machine can have.
    pub cpu_ids: usize,
    /// The bits that each core takes in a mask: a power of two.
    pub threads_per_core: usize,
    pub domains: Vec<Domain>,
    pub little: BTreeSet<usize>,
}

impl Layout {
    pub fn of_this_host() -> Result<Layout> {
        let topology = scx_utils::Topology::new().context("cannot read the CPU topology")?;
        let cpus = topology.all_cpus.values().map(|cpu| Cpu {
            node: cpu.node_id,
            cache: cpu.llc_id,
            core: cpu.core_id,
            id: cpu.id,
            // The library's own guess takes AMD's ranking of equal cores for their speed.
            capacity: cpu.kernel_cpu_capacity.unwrap_or(0),
        });
        Layout::new(cpus.collect(), *scx_utils::NR_CPU_IDS)
    }

    /// One domain for each last-level cache. A cache with more CPUs than a mask has bits is
    /// split evenly, and if there are more caches than domains, neighbours share one.
    pub fn new(mut cpus: Vec<Cpu>, cpu_ids: usize) -> Result<Layout> {
        ensure!(
            cpu_ids <= MAX_CPUS,
            "this host can have {cpu_ids} CPUs, and the scheduler takes at most {MAX_CPUS}"
        );
        cpus.sort_unstable();
        let mut caches = cpus.chunk_by(|a, b| (a.node, a.cache) == (b.node, b.cache));
        if caches.all(|cache| cache.len() <= PRIVATE_CACHE_CPUS) {
            cpus.iter_mut().for_each(|cpu| cpu.cache = 0);
        }
        let greatest = cpus.iter().map(|cpu| cpu.capacity).max().unwrap_or(0) as f64;
        let little = cpus.iter().filter(|cpu| (cpu.capacity as f64) < LITTLE_CAPACITY * greatest);
        let little = little.map(|cpu| cpu.id).collect();
        let same_core = |a: &Cpu, b: &Cpu| (a.node, a.cache, a.core) == (b.node, b.cache, b.core);
        let cores: Vec<&[Cpu]> =
            cpus.chunk_by(same_core).flat_map(|core| core.chunks(THREADS_MAX)).collect();
        let widest = cores.iter().map(|core| core.len()).max().context("no CPU is online")?;
        let threads_per_core = widest.next_power_of_two();

        for caches_per_domain in (0..=MAX_CPUS.ilog2()).map(|power| 1 << power) {
            let domains = group(&cores, caches_per_domain, CPUS_PER_DOMAIN / threads_per_core);
            if domains.len() <= MAX_DOMAINS {
                return Ok(Layout { cpu_ids, threads_per_core, domains, little });
            }
        }
        anyhow::bail!("this host's CPUs do not fit in {MAX_DOMAINS} scheduling domains")
    }

    pub fn online(&self) -> usize {
        self.domains.iter().flat_map(|domain| &domain.cores).map(Vec::len).sum()
    }

    /// Each CPU's id, its domain, the index of its bit, and the mask of its core.
    pub fn places(&self) -> impl Iterator<Item = (usize, usize, usize, u64)> {
        self.domains.iter().enumerate().flat_map(move |(domain, Domain { cores, .. })| {
            cores.iter().enumerate().flat_map(move |(position, threads)| {
                let first = position * self.threads_per_core;
                let core = ((1 << threads.len()) - 1) << first;
                threads.iter().zip(first..).map(move |(&id, bit)| (id, domain, bit, core))
            })
        })
    }

    /// A bit for each domain in the same NUMA node as this one.
    pub fn same_node(&self, domain: usize) -> u64 {
        let node = self.domains[domain].node;
        (0..self.domains.len()).filter(|&d| self.domains[d].node == node).map(|d| 1 << d).sum()
    }
}

fn group(cores: &[&[Cpu]], caches_per_domain: usize, cores_max: usize) -> Vec<Domain> {
    let mut groups: BTreeMap<_, Vec<Vec<usize>>> = BTreeMap::new();
    let caches = cores.chunk_by(|a, b| (a[0].node, a[0].cache) == (b[0].node, b[0].cache));
    for (position, cache) in caches.enumerate() {
        let ids = cache.iter().map(|core| core.iter().map(|cpu| cpu.id).collect());
        groups.entry((cache[0][0].node, position / caches_per_domain)).or_default().extend(ids);
    }
    let mut domains = Vec::new();
    for ((node, _), cores) in groups {
        let size = cores.len().div_ceil(cores.len().div_ceil(cores_max));
        domains.extend(cores.chunks(size).map(|cores| Domain { node, cores: cores.to_vec() }));
    }
    domains
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Numbered as on x86: the first thread of every core, then the second.
    fn machine(nodes: usize, caches: usize, cores: usize, threads: usize) -> Vec<Cpu> {
        let all_cores = nodes * caches * cores;
        let cpu = |id| {
            let core = id % all_cores;
            Cpu { node: core / cores / caches, cache: core / cores, core, id, capacity: 1024 }
        };
        (0..all_cores * threads).map(cpu).collect()
    }

    fn sizes(cpus: Vec<Cpu>) -> Vec<usize> {
        let layout = Layout::new(cpus, MAX_CPUS).unwrap();
        layout.domains.iter().map(|domain| domain.cores.iter().map(Vec::len).sum()).collect()
    }

    #[test]
    fn siblings_get_neighbouring_bits_even_with_one_offline() {
        let mut cpus = machine(2, 1, 2, 2);
        cpus.retain(|cpu| cpu.id != 4);
        let layout = Layout::new(cpus, 8).unwrap();
        let first: Vec<_> = layout.places().filter(|place| place.1 == 0).collect();
        assert_eq!(first, [(0, 0, 0, 0b0001), (1, 0, 2, 0b1100), (5, 0, 3, 0b1100)]);
        assert_eq!((layout.online(), layout.same_node(1)), (7, 0b10));
    }

    #[test]
    fn a_large_cache_is_split_evenly() {
        assert_eq!(sizes(machine(2, 1, 56, 2)), [56; 4]);
    }

    #[test]
    fn small_caches_share_a_domain_only_when_there_are_too_many() {
        assert_eq!(sizes(machine(2, 32, 4, 2)), [8; 64]);
        assert_eq!(sizes(machine(2, 64, 4, 2)), [16; 64]);
        assert_eq!(sizes(machine(1, 256, 4, 1)), [16; 64]);
    }

    #[test]
    fn without_a_shared_cache_each_node_is_split_evenly() {
        assert_eq!(sizes(machine(2, 80, 1, 1)), [40; 4]);
        assert_eq!(sizes(machine(1, 32, 2, 1)), [64]);
    }

    #[test]
    fn only_a_much_slower_cpu_is_little() {
        let mut cpus = machine(1, 1, 4, 1);
        (cpus[1].capacity, cpus[3].capacity) = (980, 446);
        assert_eq!(Layout::new(cpus, 4).unwrap().little, [3].into());
    }

    #[test]
    fn too_many_cpus_are_refused_by_number() {
        let error = Layout::new(machine(1, 1, 4, 1), 1025).unwrap_err().to_string();
        assert_eq!(error, "this host can have 1025 CPUs, and the scheduler takes at most 1024");
    }
}
