//! Sorts the cgroups into services, pools and jobs.

use std::sync::Arc;

use giveway_api::Class;

use crate::model::{Classes, Id, IdMap, Tree};
use crate::text::unicode;

/// Whose work a cgroup's own tasks do.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Owner {
    pub service: Option<Id>,
    pub pool: Option<Id>,
    pub job: Option<Id>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Contents {
    /// Processes of its own.
    Processes,
    /// Some threads of a process that may have others elsewhere.
    Threads,
    OnlyCgroups,
}

/// A service, a pool or a job.
pub struct Workload {
    pub id: Id,
    pub path: Arc<str>,
    /// That of a job. A pool is its own.
    pub pool: Option<Id>,
}

#[derive(Default)]
pub struct WorkloadIndex {
    pub services: Vec<Workload>,
    pub pools: Vec<Workload>,
    pub jobs: Vec<Workload>,
    pub owners: IdMap<Owner>,
}

impl WorkloadIndex {
    /// Going down from a pool, a job is the first cgroup with a priority or with processes.
    /// Nothing that holds the agent is a pool or a job.
    pub fn of(
        tree: &Tree,
        classes: &Classes,
        agent: Option<Id>,
        contents: impl Fn(Id) -> Contents,
    ) -> Self {
        let above_agent: Vec<Id> =
            agent.into_iter().flat_map(|id| tree.ancestry(id)).map(|node| node.id).collect();
        let mut workloads = WorkloadIndex::default();
        workloads.owners.reserve(tree.len());
        for node in tree.iter() {
            let mut owner = node.parent.map(|parent| workloads.owner(parent)).unwrap_or_default();
            let class = classes.of(node.id).class;
            let workload = |pool| Workload { id: node.id, path: unicode(&node.path).into(), pool };
            if classes.is_service(node.id) {
                owner.service = Some(node.id);
                workloads.services.push(workload(None));
            } else if class != Class::Latency {
                owner.service = None;
            }
            let is_free =
                || !above_agent.contains(&node.id) && contents(node.id) != Contents::Threads;
            if class == Class::Batch
                && owner.pool.is_none()
                && classes.is_all_batch(node.id)
                && is_free()
            {
                owner.pool = Some(node.id);
                workloads.pools.push(workload(owner.pool));
            }
            let is_whole =
                || classes.priority(node.id).is_some() || contents(node.id) == Contents::Processes;
            if owner.pool.is_some() && owner.job.is_none() && is_whole() && is_free() {
                owner.job = Some(node.id);
                workloads.jobs.push(workload(owner.pool));
            }
            workloads.owners.insert(node.id, owner);
        }
        workloads
    }

    pub fn owner(&self, id: Id) -> Owner {
        self.owners.get(&id).copied().unwrap_or_default()
    }
}

#[cfg(test)]
impl WorkloadIndex {
    /// With processes in every leaf.
    pub fn of_leaves(tree: &Tree, classes: &Classes, agent: Option<Id>) -> Self {
        let is_leaf = |id| tree.get(id).is_some_and(|node| node.children.is_empty());
        WorkloadIndex::of(tree, classes, agent, |id| {
            if is_leaf(id) { Contents::Processes } else { Contents::OnlyCgroups }
        })
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::workloads::classify;

    #[test]
    fn a_priority_makes_one_job_of_a_subtree() {
        let mut tree =
            Tree::of(&["/jobs batch", "/jobs/a/x", "/jobs/a/y", "/jobs/b/x", "/jobs/b/y"]);
        tree.set_priority(tree.id_of("/jobs/b"), Some(0));
        let workloads = WorkloadIndex::of_leaves(&tree, &classify(&tree, &[]), None);
        let jobs: Vec<_> = workloads.jobs.iter().map(|job| &*job.path).collect();
        assert_eq!(jobs, ["/jobs/a/x", "/jobs/a/y", "/jobs/b"]);
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: prop::test_runner::RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn no_job_or_pool_holds_the_agent_or_anything_but_batch(
            lines in prop::collection::vec("(/[a-c]){1,4} (batch|batch|latency|normal|)", 0..20),
            with_priority in prop::collection::vec(1..30u64, 0..8),
            agent in 1..30u64,
        ) {
            let mut tree = Tree::of(&lines.iter().map(String::as_str).collect::<Vec<_>>());
            with_priority.into_iter().for_each(|id| _ = tree.set_priority(id, Some(0)));
            let classes = classify(&tree, &[]);
            let workloads = WorkloadIndex::of_leaves(&tree, &classes, Some(agent));
            for inside in workloads.jobs.iter().chain(&workloads.pools).flat_map(|top| tree.subtree(top.id)) {
                prop_assert!(classes.of(inside.id).class == Class::Batch && inside.id != agent);
            }
        }
    }
}
