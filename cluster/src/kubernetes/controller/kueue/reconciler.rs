//! One round each second: set the quotas, and then requeue gangs.

use std::collections::HashSet;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use futures::StreamExt;
use giveway_common::text::{bytes, cpus};
use tracing::debug;

use super::gang::{Gang, GangId, Phase};
use super::quota::{self, Smoother};
use super::tenant::Tenant;
use super::{API_VERSION, PERIOD, State, excess};
use crate::kubernetes::controller::KubernetesController;
use crate::kubernetes::controller::cache::PendingEvent;
use crate::kubernetes::controller::eviction::is_outdated;
use crate::lock;
use crate::scheduler::Amount;

const WRITERS: usize = 8;
/// A stopped gang waits no longer than this for the quotas to be set.
const ACTIVATION_TIMEOUT: Duration = Duration::from_secs(60);

pub struct Reconciler<'a> {
    controller: &'a KubernetesController,
    smoother: Smoother,
    /// Since when gangs have held more than is lent.
    in_excess_since: Option<Instant>,
    quota_set_at: Instant,
}

impl<'a> Reconciler<'a> {
    pub fn new(controller: &'a KubernetesController) -> Reconciler<'a> {
        Reconciler {
            controller,
            smoother: Smoother::default(),
            in_excess_since: None,
            quota_set_at: Instant::now(),
        }
    }

    pub async fn run(mut self) {
        self.state().requests.clear();
        loop {
            tokio::time::sleep(PERIOD).await;
            if !self.controller.env.is_lease_in_doubt() {
                self.reconcile().await;
            }
        }
    }

    fn state(&self) -> std::sync::MutexGuard<'a, State> {
        lock(&self.controller.kueue.state)
    }

    async fn reconcile(&mut self) {
        let tenants = Vec::from_iter(self.state().tenants.iter().map(|(_, it)| it.clone()));
        // Work in a queue has no pods yet, and YARN would otherwise keep what it has borrowed.
        if tenants.iter().any(|tenant| tenant.has_pending_work) {
            self.controller.with_cache(|cache, ctx| cache.note_demand(ctx.now));
        }
        self.state().drop_old_deadlines();
        let leaving = self.state().leaving();
        let lent = (!tenants.is_empty()).then(|| self.lent(&leaving)).flatten();
        let mut is_quota_set = tenants.is_empty();
        if let Some(least) = lent.and_then(|lent| self.smoother.add(Instant::now(), lent)) {
            let outcome = self.set_quotas(&shares(&tenants, least)).await;
            is_quota_set = self.state().quota_fault.check(outcome).is_some();
        }
        // A gang that left before its quota was lowered would be let in again.
        match lent.filter(|_| is_quota_set) {
            Some(lent) => self.request_victims(&shares(&tenants, lent), lent, &leaving),
            None => self.in_excess_since = None,
        }
        if is_quota_set {
            self.quota_set_at = Instant::now();
        }
        self.requeue(is_quota_set || self.quota_set_at.elapsed() > ACTIVATION_TIMEOUT).await;
    }

    /// Returns `None` until every node, or every worker, has been heard from or has gone stale.
    fn lent(&self, leaving: &HashSet<GangId>) -> Option<Amount> {
        if self.controller.kueue.workers.is_some() {
            return self.state().lent_by_workers;
        }
        self.controller.with_cache(|cache, ctx| {
            let supplies =
                cache.states().map(|(_, state)| Some(state.supply(leaving, ctx)?.for_gangs));
            supplies.sum::<Option<_>>().filter(|_| cache.is_synced())
        })
    }

    /// No quota rises before the others have fallen, so their sum is never more than is lent.
    async fn set_quotas(&self, shares: &[(&Tenant, Amount)]) -> Result<()> {
        let changes = shares.iter().map(|&(tenant, share)| {
            (tenant, quota::next_quota(tenant.quota, share).max(tenant.least_quota))
        });
        let (rises, falls): (Vec<_>, Vec<_>) = changes
            .filter(|(tenant, quota)| tenant.quota != *quota)
            .partition(|(tenant, quota)| quota.covers(tenant.quota));
        let set = |(tenant, quota): (&Tenant, Amount)| {
            let (tenant, client) = (tenant.clone(), &self.controller.client);
            debug!(tenant.name, ?quota, "setting a quota");
            async move { tenant.set_quota(client, quota).await.context(tenant.name) }
        };
        for changes in [falls, rises] {
            let writes = futures::stream::iter(changes).map(set).buffer_unordered(WRITERS);
            writes.collect::<Vec<_>>().await.into_iter().collect::<Result<()>>()?;
        }
        Ok(())
    }

    fn request_victims(
        &mut self,
        shares: &[(&Tenant, Amount)],
        lent: Amount,
        leaving: &HashSet<GangId>,
    ) {
        let (env, now) = (&self.controller.env, Instant::now());
        let State { gangs, requests, .. } = &mut *self.state();
        let stays = |(id, gang): &(&GangId, &Gang)| {
            gang.phase == Phase::Holding && !requests.contains_key(id)
        };
        let holding = Vec::from_iter(gangs.iter().filter(stays));
        let held: Amount = holding.iter().map(|(_, gang)| gang.usage).sum();
        self.in_excess_since = (!lent.covers(held)).then(|| self.in_excess_since.unwrap_or(now));
        let config = env.config.get();
        if self.in_excess_since.is_none_or(|since| now < since + config.kueue.grace.duration()) {
            return;
        }
        let describe =
            |it: Amount| format!("{} and {}", cpus(it.cpu_millis), bytes(it.memory_bytes));
        let why = format!("gangs hold {}, and {} are lent", describe(held), describe(lent));
        let victims = self
            .controller
            .with_cache(|cache, ctx| excess::victims(&holding, leaving, shares, cache, ctx));
        for id in victims {
            if !env.context(&config).may_evict {
                return;
            }
            env.budget.spend(now);
            requests.insert(id, why.clone());
        }
        self.in_excess_since = None;
    }

    async fn requeue(&self, may_activate: bool) {
        let mut steps = Vec::new();
        {
            let State { gangs, requests, .. } = &mut *self.state();
            requests.retain(|id, why| {
                let gang = gangs.items.as_ref().and_then(|all| all.get(id));
                let gang = gang.filter(|gang| gang.phase == Phase::Holding);
                steps.extend(gang.map(|gang| (gang.clone(), Some(why.clone()))));
                gang.is_some()
            });
            let stopped =
                gangs.iter().filter(|(_, gang)| may_activate && gang.phase == Phase::Stopped);
            steps.extend(stopped.map(|(_, gang)| (gang.clone(), None)));
        }
        let writes = futures::stream::iter(steps).map(|(gang, why)| self.take_step(gang, why));
        let outcomes = writes.buffer_unordered(WRITERS).collect::<Vec<_>>().await;
        let failure = outcomes.into_iter().filter_map(Result::err).find(|it| !is_outdated(it));
        self.state().requeue_fault.check(failure.map_or(Ok(()), Err));
    }

    /// With a reason it stops the gang, and without one it puts it back in its queue.
    async fn take_step(&self, gang: Gang, why: Option<String>) -> Result<()> {
        let Some(why) = why else { return gang.set_active(&self.controller.client, true).await };
        gang.set_active(&self.controller.client, false).await?;
        self.controller.env.counters.evictions.add("done");
        let event = PendingEvent::eviction(gang.object, format!("Requeued: {why}"));
        self.controller.record_eviction(PendingEvent {
            api_version: API_VERSION,
            kind: "Workload",
            ..event
        });
        Ok(())
    }
}

fn shares(tenants: &[Tenant], lent: Amount) -> Vec<(&Tenant, Amount)> {
    let weight = |tenant: &Tenant| if tenant.is_complete() { tenant.weight } else { 0.0 };
    tenants.iter().zip(quota::shares(lent, &Vec::from_iter(tenants.iter().map(weight)))).collect()
}
