//! The CPUs that services have to themselves.

use std::collections::{BTreeMap, BTreeSet};

use super::config::{Avoid, NumaConfig};
use crate::engine::Sources;
use crate::kernel::host_stats::{parse_list, read_list};
use crate::model::Id;

/// The CPUs that are left for batch, if any must be avoided. It reads a file of every cgroup.
pub fn cpus_for_batch(sources: &Sources) -> Option<Vec<usize>> {
    let &Sources { config, view, workloads, online_cpus: online, .. } = sources;
    let avoid =
        Some(config.section::<NumaConfig>().avoid).filter(|&avoid| avoid != Avoid::Nothing)?;
    // Each CPU's claimants. A cgroup that is not part of a service counts as `None`.
    let mut claims: BTreeMap<usize, BTreeSet<Option<Id>>> = BTreeMap::new();
    let mut claim_below = BTreeSet::new();
    for node in Vec::from_iter(view.tree.iter()).into_iter().rev() {
        let (dir, owner) = (view.mount.dir(&node.path), workloads.owner(node.id));
        let cpus = parse_list(&dir.read("cpuset.cpus").ok().flatten().unwrap_or_default());
        // A parent only bounds its children's claims, and a pool's may be giveway's own.
        let is_claim =
            !cpus.is_empty() && !claim_below.contains(&node.id) && owner.pool != Some(node.id);
        if is_claim && !online.iter().all(|cpu| cpus.contains(cpu)) {
            cpus.into_iter()
                .for_each(|cpu| _ = claims.entry(cpu).or_default().insert(owner.service));
        }
        claim_below.extend(node.parent.filter(|_| is_claim || claim_below.contains(&node.id)));
    }
    claims.retain(|_, claimants| claimants.len() == 1 && !claimants.contains(&None));
    let mut taken = BTreeSet::from_iter(claims.into_keys());
    if avoid == Avoid::Nodes {
        let nodes = read_list("/sys/devices/system/node/has_cpu");
        let whole = nodes
            .into_iter()
            .map(|node| read_list(&format!("/sys/devices/system/node/node{node}/cpulist")));
        let wider = BTreeSet::from_iter(
            whole.filter(|cpus| cpus.iter().any(|cpu| taken.contains(cpu))).flatten(),
        );
        // With a service on every node, batch still has the CPUs between them.
        if online.iter().any(|cpu| !wider.contains(cpu)) {
            taken.extend(wider);
        }
    }
    let left = Vec::from_iter(online.iter().copied().filter(|cpu| !taken.contains(cpu)));
    (!left.is_empty() && left.len() < online.len()).then_some(left)
}
