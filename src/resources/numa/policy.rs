//! Moves batch's memory off a NUMA node that is short, and keeps batch off services' own CPUs.

use giveway_api::{ALL_BATCH, Action, Evidence, NodeUse, Signal};
use serde::{Deserialize, Serialize};

use super::config::NumaConfig;
use crate::engine::{Context, Harm, Policy, Proposal, rank};
use crate::model::snapshot::{Job, NumaNode};
use crate::model::{IdMap, Migration};
use crate::text::{bytes, cpu_list};
use crate::wire;

/// A job that holds less than one part in this of a node is not worth moving.
const NEGLIGIBLE_PARTS: u64 = 100;
/// Between moves, so that each is seen to be done.
const PAUSE_MS: u64 = 5_000;
/// Before the same job is moved again. It may be bound to the node, or keep filling it.
const JOB_COOLDOWN_MS: u64 = 60_000;

#[derive(Default, Serialize, Deserialize)]
pub struct NumaPolicy {
    moved_at: IdMap<u64>,
    cpus_for_batch: Option<String>,
}

impl Policy for NumaPolicy {
    fn plan(&mut self, context: &Context, _: &[Harm]) -> Proposal {
        let mut proposal = Proposal::default();
        self.plan_nodes(context, &mut proposal);
        self.avoid_cpus(context, &mut proposal);
        proposal
    }
}

impl NumaPolicy {
    fn plan_nodes(&mut self, context: &Context, proposal: &mut Proposal) {
        let config = context.config;
        let (nodes, now) = (&context.snapshot.nodes, context.now);
        let total = nodes.iter().map(|node| node.total).fold(0, u64::saturating_add);
        let reserve = |node: &NumaNode| node.share_of(config.lending.memory_reserve(total), total);
        let lent = context.lent.memory_bytes;
        proposal.resources.nodes = Vec::from_iter(nodes.iter().map(|node| {
            wire!(NodeUse {
                node: node.id as u32,
                total_bytes: node.total,
                available_bytes: node.available,
                batch_bytes: node.batch,
                reclaimable_bytes: node
                    .available
                    .saturating_add(node.batch)
                    .saturating_sub(reserve(node))
                    .min(lent),
                spilled_bytes: (node.spilled_bytes as f64 / context.snapshot.seconds()) as u64,
                is_short: node.available < reserve(node),
            })
        }));
        self.moved_at.retain(|_, time| now < *time + JOB_COOLDOWN_MS);
        let may_move = config.section::<NumaConfig>().migrate
            && !context.snapshot.services.is_empty()
            && self.moved_at.values().all(|time| now >= time + PAUSE_MS);
        // The other node keeps twice its reserve, so that it is not the next to be short.
        let room = |node: &NumaNode| node.available.saturating_sub(reserve(node).saturating_mul(2));
        if let Some(to) = nodes.iter().max_by_key(|node| room(node)).filter(|_| may_move) {
            for from in nodes.iter().filter(|node| node.available < reserve(node)) {
                if self.plan_migration(from, reserve(from), to, room(to), context, proposal) {
                    break;
                }
            }
        }
    }

    /// The smallest job that is enough, or else the largest that fits.
    fn plan_migration(
        &mut self,
        from: &NumaNode,
        reserve: u64,
        to: &NumaNode,
        room: u64,
        context: &Context,
        proposal: &mut Proposal,
    ) -> bool {
        let (needed, size) = (reserve.saturating_mul(2) - from.available, |job: &Job| {
            *job.movable_bytes.get(&from.id).unwrap_or(&0)
        });
        let fits = |job: &&Job| {
            (1 + from.total / NEGLIGIBLE_PARTS..=room).contains(&size(job))
                && !self.moved_at.contains_key(&job.id)
        };
        let best = context
            .snapshot
            .jobs
            .iter()
            .filter(fits)
            .min_by_key(|job| (size(job) < needed, size(job).abs_diff(needed)));
        let Some(job) = best else { return false };
        let evidence = wire!(Evidence {
            signal: Signal::MemoryAvailable,
            device: Some(format!("node {}", from.id)),
            measured: from.available as f64,
            threshold: Some(reserve as f64),
            culprits: rank(context.snapshot, |job| size(job) as f64).1,
        });
        proposal.reasons.add_decision(
            Action::Migrate,
            Some(&job.path),
            format!("{} moved to node {}", bytes(size(job)), to.id),
            Some(&evidence),
        );
        proposal.migration = Some(Migration { job: job.id, from: from.id, to: to.id });
        self.moved_at.insert(job.id, context.now);
        true
    }

    fn avoid_cpus(&mut self, context: &Context, proposal: &mut Proposal) {
        let cpus = context.snapshot.cpus_for_batch.as_ref();
        let list = cpus.map(|cpus| cpu_list(cpus));
        if std::mem::replace(&mut self.cpus_for_batch, list.clone()) != list {
            let (action, detail) = match &list {
                Some(list) => (
                    Action::AvoidCpus,
                    format!(
                        "batch is kept to CPUs {list}, as services have the rest to themselves"
                    ),
                ),
                None => (Action::Release, "batch may use every CPU again".to_owned()),
            };
            proposal.reasons.add_decision(action, None, detail, None);
        }
        let Some((cpus, list)) = cpus.zip(list) else { return };
        proposal.cpu_millis_max = Some(1000 * cpus.len() as u64);
        proposal
            .limits
            .cpus
            .extend(context.snapshot.pools.iter().map(|pool| (pool.id, list.clone())));
        proposal.reasons.add_restraint(
            Action::AvoidCpus,
            ALL_BATCH,
            format!("kept to CPUs {list}"),
        );
    }
}
