//! One round of the controller: from a snapshot to a plan.

use giveway_api::Vitals;

use super::admission::{Admission, Refusal};
use super::detect::Detector;
use super::escalation::Ladder;
use super::eviction::Evictions;
use super::window::WindowPolicy;
use super::{Context, History, Policy, Proposal};
use crate::config::Config;
use crate::model::snapshot::Service;
use crate::model::{Plan, Snapshot};
use crate::wire;

/// A longer gap between snapshots, such as a stopped agent's, counts as this. Nobody could see a
/// request to evict meanwhile, so its deadline must not run out.
const INTERVAL_MS_MAX: u64 = 10_000;

/// The same snapshots and config always give the same plans.
pub struct Controller {
    now: u64,
    history: History,
    policies: Vec<Box<dyn Policy>>,
    escalation: Ladder,
    evictions: Evictions,
    admission: Admission,
}

impl Controller {
    pub fn new(history: History, mut policies: Vec<Box<dyn Policy>>) -> Controller {
        policies.insert(0, Box::<Detector>::default());
        policies.push(Box::<WindowPolicy>::default());
        let (now, escalation, evictions, admission) = Default::default();
        Controller { now, history, policies, escalation, evictions, admission }
    }

    pub fn history(&self) -> &History {
        &self.history
    }

    /// Proposals are merged so that the strictest wins, whatever their order. A job is frozen if any
    /// wants that, and gets the lowest CPU limit and the earliest deadline. The node lends the least
    /// that any allows, and admits nothing if any refuses.
    pub fn decide(&mut self, snapshot: &Snapshot, config: &Config) -> Plan {
        self.now += snapshot.interval_ms.min(INTERVAL_MS_MAX);
        let (now, mut plan) = (self.now, Plan::default());
        self.history.lend(snapshot, &config.lending, &mut plan);
        plan.services = snapshot.services.iter().map(vitals_of).collect();
        let (jobs, lent) =
            (&snapshot.jobs.iter().map(|job| (job.id, job)).collect(), &plan.reclaimable());
        let context = &Context { now, snapshot, config, jobs, lent, evictions: &self.evictions };

        let mut harms = Vec::new();
        for policy in &mut self.policies {
            policy.feedback(&snapshot.failures);
            harms.extend(policy.detect(context, &mut plan.services));
        }
        let mut proposals =
            Vec::from_iter(self.policies.iter_mut().map(|policy| policy.plan(context, &harms)));
        let mut steps = Proposal::default();
        for harm in &harms {
            let is_treated = proposals.iter().any(|other| other.treating.contains(&harm.evidence));
            if !is_treated && !self.escalation.climb(harm, context, &mut steps) {
                self.policies.iter_mut().for_each(|policy| policy.excuse(now, harm));
            }
        }
        self.escalation.descend(context, &plan.services, &mut steps);
        self.escalation.impose(context, &mut steps);
        proposals.insert(0, steps);

        // Withdrawals come first, so that none undoes another policy's new request.
        for &(cause, job) in proposals.iter().flat_map(|proposal| &proposal.withdraw) {
            self.evictions.withdraw(cause, job);
        }
        let mut refusals = Vec::new();
        for proposal in proposals {
            self.merge(proposal, &mut refusals, &mut plan);
        }
        self.evictions.impose(
            now,
            snapshot.at_unix_ms,
            config.controller.grace.ms(),
            jobs,
            &mut plan,
        );
        plan.is_suffering |=
            !plan.evictions.is_empty() && refusals.iter().any(|(reason, _)| reason.is_shortage());
        self.admission.decide(now, config.controller.calm.ms(), refusals, &mut plan);
        plan.reasons.decisions.iter_mut().for_each(|step| step.at_unix_ms = snapshot.at_unix_ms);
        plan
    }

    fn merge(&mut self, proposal: Proposal, refusals: &mut Vec<Refusal>, plan: &mut Plan) {
        plan.limits.merge(proposal.limits);
        plan.reclaim.extend(proposal.reclaim);
        plan.migration = plan.migration.or(proposal.migration);
        plan.jobs.cpu_max.extend(proposal.cpu_max);
        plan.jobs.freeze.extend(proposal.freeze);
        proposal.evict.into_iter().for_each(|request| self.evictions.request(request));
        refusals.extend(proposal.refuse);
        let budgets = [&mut plan.cpu, &mut plan.memory];
        for (budget, most) in
            budgets.into_iter().zip([proposal.cpu_millis_max, proposal.memory_bytes_max])
        {
            if let Some((budget, most)) = budget.as_mut().zip(most) {
                budget.reclaimable = budget.reclaimable.min(most);
            }
        }
        plan.is_suffering |= proposal.is_suffering;

        let (all, own) = (&mut plan.resources, proposal.resources);
        all.links.extend(own.links);
        all.file_systems.extend(own.file_systems);
        all.nodes.extend(own.nodes);
        all.cache = all.cache.take().or(own.cache);
        plan.reasons.decisions.extend(proposal.reasons.decisions);
        plan.reasons.restraints.extend(proposal.reasons.restraints);
    }
}

fn vitals_of(service: &Service) -> Vitals {
    wire!(Vitals {
        cgroup: service.path.clone(),
        cpu_millis: service.usage.cpu_millis,
        memory_bytes: service.usage.memory.as_ref().map(|memory| memory.current),
        pressure: service.usage.pressure.clone(),
    })
}
