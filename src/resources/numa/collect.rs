//! Each NUMA node's memory, and batch's part of it.

use std::collections::BTreeMap;
use std::fs;

use crate::engine::Sources;
use crate::kernel::View;
use crate::kernel::host_stats::memory_nodes;
use crate::model::snapshot::{Job, NumaNode};
use crate::model::{Id, IdMap};
use crate::workloads::resident_bytes;

/// memory.numa_stat is costly, so a second reads those of this many pools, in turn.
const POOL_READS: usize = 16;

/// Bytes, by node.
pub type ByNode = BTreeMap<usize, u64>;

#[derive(Default)]
pub struct Nodes {
    spilled_pages: ByNode,
    /// What each pool holds, and the round in which that was read.
    pools: IdMap<(ByNode, u64)>,
    round: u64,
}

fn file(node: usize, name: &str) -> Option<String> {
    fs::read_to_string(format!("/sys/devices/system/node/node{node}/{name}")).ok()
}

/// The number after a word.
fn figure(text: &str, word: &str) -> Option<u64> {
    text.split_whitespace().skip_while(|each| *each != word).nth(1)?.parse().ok()
}

/// The sum of these kinds of a cgroup's memory.
fn bytes_by_node(id: Id, kinds: &[&str], view: View) -> Option<ByNode> {
    let stat = view.mount.dir(&view.tree.get(id)?.path).read("memory.numa_stat").ok()??;
    let lines = stat
        .lines()
        .filter_map(|line| line.split_once(' '))
        .filter(|(kind, _)| kinds.contains(kind));
    let mut by_node = ByNode::new();
    for (node, bytes) in lines
        .flat_map(|(_, nodes)| nodes.split(' '))
        .filter_map(|entry| entry.strip_prefix('N')?.split_once('='))
    {
        *by_node.entry(node.parse().ok()?).or_default() += bytes.parse::<u64>().ok()?;
    }
    Some(by_node)
}

/// What moving a job's processes would take off each node. One without the memory controller is
/// taken to be spread as its pool is.
pub fn movable(job: &Job, view: View) -> ByNode {
    let as_its_pool = || {
        let mut by_node = bytes_by_node(job.pool, &["anon"], view)?;
        let share = (resident_bytes(view, job.id) as f64
            / by_node.values().sum::<u64>().max(1) as f64)
            .min(1.0);
        by_node.values_mut().for_each(|bytes| *bytes = (*bytes as f64 * share) as u64);
        Some(by_node)
    };
    bytes_by_node(job.id, &["anon"], view).or_else(as_its_pool).unwrap_or_default()
}

impl Nodes {
    /// Empty on a host with one node.
    pub fn read(&mut self, &Sources { view, workloads, .. }: &Sources) -> Vec<NumaNode> {
        let nodes = memory_nodes();
        if nodes.len() < 2 {
            return Vec::new();
        }
        self.round += 1;
        self.pools.retain(|&id, _| workloads.owner(id).pool == Some(id));
        let mut turns = Vec::from_iter(
            workloads
                .pools
                .iter()
                .map(|pool| (self.pools.get(&pool.id).map(|known| known.1), pool.id)),
        );
        turns.sort_unstable();
        for (_, id) in turns.into_iter().take(POOL_READS) {
            self.pools.insert(
                id,
                (bytes_by_node(id, &["anon", "shmem"], view).unwrap_or_default(), self.round),
            );
        }
        let describe = |id: usize| {
            let (memory, spilled) =
                (file(id, "meminfo")?, figure(&file(id, "numastat")?, "numa_foreign")?);
            let sum = |words: &[&str]| {
                Some(words.iter().map(|word| figure(&memory, word)).sum::<Option<u64>>()? << 10)
            };
            let before = self.spilled_pages.insert(id, spilled).unwrap_or(spilled);
            Some(NumaNode {
                id,
                total: sum(&["MemTotal:"])?,
                available: sum(&["MemFree:", "Active(file):", "Inactive(file):", "SReclaimable:"])?,
                batch: self.pools.values().filter_map(|(by_node, _)| by_node.get(&id)).sum(),
                spilled_bytes: spilled.saturating_sub(before) * procfs::page_size(),
            })
        };
        nodes.into_iter().filter_map(describe).collect()
    }
}
