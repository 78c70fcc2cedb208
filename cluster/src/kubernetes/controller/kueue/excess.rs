//! Puts the gangs and the nodes' pods together, to find the gangs that must leave.

use std::collections::{HashMap, HashSet};

use k8s_openapi::jiff::Timestamp;

use super::gang::{Gang, GangId};
use super::tenant::Tenant;
use super::victims::{self, Candidate, Excess};
use crate::kubernetes::controller::cache::NodeCache;
use crate::scheduler::{Amount, Context};

/// `holding` has the gangs that hold quota and are not yet stopping.
pub fn victims(
    holding: &[(&GangId, &Gang)],
    leaving: &HashSet<GangId>,
    shares: &[(&Tenant, Amount)],
    cache: &NodeCache,
    ctx: &Context,
) -> Vec<GangId> {
    let tenants: HashMap<_, _> =
        shares.iter().enumerate().map(|(at, (it, _))| (&it.name, at)).collect();
    // One more stands for any queue that is no longer a tenant.
    let mut held = vec![Amount::default(); shares.len() + 1];
    let now = Timestamp::now();
    let mut candidates = Vec::from_iter(holding.iter().map(|(_, gang)| {
        let tenant = tenants.get(&gang.tenant).copied().unwrap_or(shares.len());
        held[tenant] = held[tenant].zip(gang.usage, u64::saturating_add);
        let seconds = gang.admitted_at.map_or(0, |time| now.duration_since(time).as_secs().max(0));
        Candidate {
            tenant,
            priority: gang.priority,
            work: gang.usage.cpu_millis.saturating_mul(seconds as u64),
            usage: gang.usage,
            // A worker's own reporter chooses among the gangs that run there.
            is_waiting: !gang.is_remote,
            pods: Vec::new(),
        }
    }));
    let gangs: HashMap<_, _> = holding.iter().enumerate().map(|(at, &(id, _))| (id, at)).collect();
    let mut nodes = Vec::new();
    for (_, state) in cache.states() {
        let shortfall = state.supply(leaving, ctx).unwrap_or_default().shortfall;
        for pod in state.pods.values().filter(|pod| !pod.is_terminating) {
            let Some(&index) = pod.gang.as_ref().and_then(|id| gangs.get(id)) else { continue };
            candidates[index].is_waiting = false;
            candidates[index]
                .pods
                .extend((!shortfall.is_zero()).then_some((nodes.len(), pod.requests)));
        }
        nodes.push(shortfall);
    }
    let lent = || shares.iter().map(|&(_, share)| share);
    let excess = Excess {
        fleet: held.iter().copied().sum::<Amount>().minus(lent().sum()),
        tenants: held
            .iter()
            .zip(lent().chain([Amount::default()]))
            .map(|(held, share)| held.minus(share))
            .collect(),
        nodes,
    };
    victims::choose(&candidates, excess).into_iter().map(|index| holding[index].0.clone()).collect()
}
