//! Each cgroup's class, and where the `cpu.idle` fallback belongs.

use std::collections::BTreeSet;

use giveway_api::{Class, Origin};

use super::{Id, IdMap, IdSet, Node};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Assignment {
    pub class: Class,
    pub origin: Origin,
}

#[derive(Debug, Default)]
pub struct Classes {
    pub assigned: IdMap<Assignment>,
    pub priorities: IdMap<i32>,
    /// The tops of the subtrees that hold nothing but batch. `cpu.idle` any higher would also
    /// hold back a service inside.
    pub all_batch_roots: BTreeSet<Id>,
    /// All the cgroups of those subtrees.
    pub all_batch: IdSet,
    /// The ancestors of those tops.
    pub above_batch: IdSet,
    /// The `normal` cgroups whose IO is batch's, each with the one that has the mark.
    pub batch_io: IdMap<Id>,
    /// The lowest cgroup that holds every latency cgroup, and its ancestors. Empty if there is none.
    pub above_all_services: Vec<Id>,
}

impl Classes {
    pub fn of(&self, id: Id) -> Assignment {
        self.assigned.get(&id).copied().unwrap_or_default()
    }

    /// A cgroup's own priority, from its attribute or else its rule.
    pub fn priority(&self, id: Id) -> Option<i32> {
        self.priorities.get(&id).copied()
    }

    /// Whether it is `latency` by a label or a rule of its own.
    pub fn is_service(&self, id: Id) -> bool {
        matches!(
            self.of(id),
            Assignment { class: Class::Latency, origin: Origin::Label | Origin::Rule }
        )
    }

    /// Whether it and all below it are batch.
    pub fn is_all_batch(&self, id: Id) -> bool {
        self.all_batch.contains(&id)
    }

    /// Whether its disk and network traffic gives way.
    pub fn has_batch_io(&self, id: Id) -> bool {
        self.of(id).class == Class::Batch || self.batch_io.contains_key(&id)
    }

    pub fn batch_io_roots(&self) -> impl Iterator<Item = Id> {
        self.batch_io.iter().filter(|(id, root)| id == root).map(|(&id, _)| id)
    }

    /// The batch cgroups whose memory must be told apart: the tops, and jobs with a priority.
    pub fn accounted(&self) -> BTreeSet<Id> {
        let jobs = self.priorities.keys().filter(|&&id| self.is_all_batch(id));
        jobs.chain(&self.all_batch_roots).copied().collect()
    }

    /// `cpu.idle` acts only among siblings, so it does nothing for a service outside the parent.
    pub fn fallback_falls_short(&self, node: &Node) -> bool {
        self.all_batch_roots.contains(&node.id)
            && !self.above_all_services.is_empty()
            && node.parent.is_some_and(|parent| !self.above_all_services.contains(&parent))
    }

    /// The cgroups that the kernel side must know of. It works out the rest by inheritance.
    pub fn sources(&self) -> impl Iterator<Item = (Id, Class)> {
        let is_source = |origin| matches!(origin, Origin::Label | Origin::Rule);
        let sources = self.assigned.iter().filter(move |&(id, assignment)| {
            is_source(assignment.origin)
                || self.all_batch_roots.contains(id)
                || self.batch_io.get(id) == Some(id)
        });
        sources.map(|(&id, assignment)| (id, assignment.class))
    }
}
