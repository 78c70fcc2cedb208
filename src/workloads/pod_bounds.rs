//! What a kubelet keeps from batch pods, although the host has it to spare.

use super::WorkloadIndex;
use super::memory_stats::parse;
use crate::kernel::View;
use crate::kernel::host_stats::parse_list;
use crate::model::Id;
use crate::model::snapshot::Memory;

/// The CPUs that no container has to itself. If the agent is in a pod, the kubelet gives it just those.
pub fn shared_cpus(view: View, agent: Option<Id>) -> Option<Vec<usize>> {
    let agent = agent.filter(|&id| view.tree.ancestry(id).any(|node| node.name.is_some()))?;
    let list = view.mount.dir(&view.tree.get(agent)?.path).read("cpuset.cpus.effective").ok()??;
    Some(parse_list(&list))
}

/// Lowers what is available to what a `memory.max` around all pods and all batch leaves, such as that
/// of `kubepods`. Inside it, batch can run services out of memory while the host has plenty.
pub fn bound_by_shared_limit(view: View, workloads: &WorkloadIndex, host: &mut Memory) {
    let left = |id: Id| {
        let dir = view.mount.dir(&view.tree.get(id)?.path);
        let number = |file| dir.read(file).ok()??.parse::<u64>().ok();
        let limit = number("memory.max").filter(|&limit| limit < host.total)?;
        let current = number("memory.current")?;
        // Cache only adds to what is left, and memory.stat is costly.
        (limit.saturating_sub(current) < host.available).then_some(())?;
        Some(limit.saturating_sub(parse(&dir.read("memory.stat").ok()??, current).held()))
    };
    let least = around_all(view, workloads).into_iter().filter_map(left).min();
    host.available = host.available.min(least.unwrap_or(u64::MAX));
}

/// The cgroups above every pool and every cgroup that an orchestrator has named, but for those that are all batch.
fn around_all(view: View, workloads: &WorkloadIndex) -> Vec<Id> {
    let mut named = view.tree.unordered().filter(|node| node.name.is_some()).map(|node| node.id);
    let above = |id| view.tree.ancestry(id).skip(1).map(|node| node.id);
    let Some(first) = named.next() else { return Vec::new() };
    let mut common = Vec::from_iter(above(first).filter(|&id| !view.may_restrain(id)));
    for inner in named.chain(workloads.pools.iter().map(|pool| pool.id)) {
        common.retain(|&id| above(inner).any(|other| other == id));
    }
    common
}

#[cfg(test)]
mod tests {
    use anyhow::Result;

    use super::*;
    use crate::kernel::fake::FakeKernel;
    use crate::workloads::{Contents, classify};

    /// The host has 60 of 100 bytes available. `/pods` holds 50, of which 10 are cache, and may hold 70.
    fn available(cgroups: &[&str], named: &[&str]) -> Result<u64> {
        let mut kernel = FakeKernel::with(cgroups);
        for path in named {
            kernel.tree.set_name(kernel.id(path), Some("pod".into()));
            kernel.dir(path).write("memory.max", "5")?;
        }
        kernel.classes = classify(&kernel.tree, &[]);
        for (file, text) in [("max", "70"), ("current", "50"), ("stat", "inactive_file 10")] {
            std::fs::write(kernel.dir("/pods").path().join(format!("memory.{file}")), text)?;
        }
        let workloads =
            WorkloadIndex::of(&kernel.tree, &kernel.classes, None, |_| Contents::OnlyCgroups);
        let mut host = Memory { total: 100, available: 60 };
        bound_by_shared_limit(kernel.view(), &workloads, &mut host);
        Ok(host.available)
    }

    #[test]
    fn only_a_limit_around_all_pods_and_all_batch_counts() -> Result<()> {
        assert_eq!(available(&["/pods/a/web"], &["/pods/a/web"])?, 30);
        assert_eq!(
            available(&["/pods/web", "/pods/b/etl batch"], &["/pods/web", "/pods/b/etl"])?,
            30
        );
        assert_eq!(available(&["/pods/web", "/backup batch"], &["/pods/web"])?, 60);
        assert_eq!(available(&["/pods/web", "/pods/etl batch"], &[])?, 60);
        Ok(())
    }
}
