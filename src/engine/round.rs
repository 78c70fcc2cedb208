//! One round of the controller: from a snapshot to a plan.

use anyhow::Result;
use giveway_api::{Action, Vitals};
use giveway_common::lending::{LendingConfig, Reading};

use super::Settings;
use super::admission::{Admission, Refusal};
use super::escalation::Escalation;
use super::eviction::Evictions;
use super::grace::Grace;
use super::pause::PausePolicy;
use super::queue::Room;
use super::resume::{ControllerState, Resumable};
use super::window::WindowPolicy;
use super::{Context, DemandHistory, Harm, Policy, Proposal};
use crate::model::snapshot::{Job, Service};
use crate::model::{Plan, Snapshot};

/// A longer gap between snapshots, such as a stopped agent's, counts as this. Nobody could see a
/// request to evict meanwhile, so its deadline must not run out.
const INTERVAL_MS_MAX: u64 = 10_000;

/// The same snapshots and config always give the same plans.
pub struct Controller {
    now: u64,
    history: DemandHistory,
    policies: Vec<Box<dyn Policy>>,
    escalation: Escalation,
    evictions: Evictions,
    grace: Grace,
    admission: Admission,
    /// Those of the last snapshot that was not brief.
    vitals: Vec<Vitals>,
}

impl Controller {
    pub fn new(history: DemandHistory, mut policies: Vec<Box<dyn Policy>>) -> Controller {
        policies.push(Box::<WindowPolicy>::default());
        policies.push(Box::<PausePolicy>::default());
        let (now, escalation, evictions, grace, admission, vitals) = Default::default();
        Controller { now, history, policies, escalation, evictions, grace, admission, vitals }
    }

    pub fn history(&self) -> &DemandHistory {
        &self.history
    }

    pub fn vitals(&self) -> &[Vitals] {
        &self.vitals
    }

    fn parts(&mut self) -> impl Iterator<Item = &mut dyn Resumable> {
        let own: [&mut dyn Resumable; 4] =
            [&mut self.escalation, &mut self.evictions, &mut self.grace, &mut self.admission];
        own.into_iter().chain(self.policies.iter_mut().map(|it| &mut **it as &mut dyn Resumable))
    }

    pub fn save(&mut self) -> Result<ControllerState> {
        let now = self.now;
        let parts = self.parts().map(|part| Ok((part.name().to_owned(), part.save()?)));
        Ok(ControllerState { now, parts: parts.collect::<Result<_>>()? })
    }

    /// Returns the parts that start afresh.
    pub fn resume(&mut self, state: &ControllerState) -> Vec<&'static str> {
        self.now = state.now;
        let afresh = |part: &mut dyn Resumable| {
            let outcome = state.parts.get(part.name()).and_then(|saved| part.resume(saved).ok());
            outcome.is_none().then(|| Resumable::name(&*part))
        };
        self.parts().filter_map(afresh).collect()
    }

    /// Proposals are merged so that the strictest wins, whatever their order. A job is frozen if any
    /// wants that, and gets the lowest CPU limit and the earliest deadline. The node lends the least
    /// that any allows, and admits nothing if any refuses.
    pub fn decide(&mut self, snapshot: &Snapshot, config: &Settings) -> Plan {
        self.now += snapshot.interval_ms.min(INTERVAL_MS_MAX);
        let (now, mut plan) = (self.now, Plan { is_paused: snapshot.is_paused, ..Plan::default() });
        self.lend(snapshot, &config.lending, &mut plan);
        let (jobs, lent) =
            (&snapshot.jobs.iter().map(|job| (job.id, job)).collect(), &plan.reclaimable());
        let context = &Context { now, snapshot, config, jobs, lent, evictions: &self.evictions };

        let (mut harms, calm_ms) = (Vec::new(), config.controller.calm.ms());
        self.policies.iter_mut().for_each(|policy| policy.feedback(&snapshot.failures));
        if !snapshot.is_brief() || self.vitals.is_empty() {
            self.vitals.resize_with(snapshot.services.len(), Vitals::default);
            self.vitals.iter_mut().zip(&snapshot.services).for_each(renew);
        }
        for policy in self.policies.iter_mut().filter(|_| !snapshot.is_brief()) {
            harms.extend(policy.detect(context, &mut self.vitals));
        }
        self.escalation.suppressions.apply(now, calm_ms, &self.vitals, &mut harms);
        let mut proposals =
            Vec::from_iter(self.policies.iter_mut().map(|policy| policy.plan(context, &harms)));
        let is_unhandled =
            |harm: &&Harm| !proposals.iter().any(|other| other.handled.contains(&harm.evidence));
        let unhandled = Vec::from_iter(harms.iter().filter(is_unhandled));
        proposals.insert(0, self.escalation.plan(context, &unhandled, &self.vitals));

        // Withdrawals come first, so that none undoes another policy's new request.
        for &(cause, job) in proposals.iter().flat_map(|proposal| &proposal.withdraw) {
            self.evictions.withdraw(cause, job);
        }
        let mut refusals = Vec::new();
        for proposal in proposals {
            self.merge(proposal, &mut refusals, &mut plan);
        }
        let grace_ms = config.controller.grace.ms();
        self.evictions.propose(now, snapshot, grace_ms, jobs, &mut plan);
        self.grace.apply(now, grace_ms, snapshot, &self.evictions.asked(), &mut plan);
        for job in snapshot.awaited.iter().filter_map(|id| jobs.get(id)) {
            let detail = "let run for now, as others wait for its file lock";
            plan.reasons.add_restraint(Action::Ease, &job.path, detail);
        }
        plan.is_suffering |=
            !plan.evictions.is_empty() && refusals.iter().any(|(reason, _)| reason.is_shortage());
        self.admission.decide(now, calm_ms, refusals, &mut plan);
        plan.reasons.decisions.iter_mut().for_each(|step| step.at_unix_ms = snapshot.at_unix_ms);
        plan
    }

    /// What submitted jobs can have, after the round that has given this plan.
    pub fn room(
        &self,
        snapshot: &Snapshot,
        plan: &Plan,
        config: &Settings,
        is_submitted: impl Fn(&Job) -> bool,
    ) -> Room {
        let submitted = snapshot.jobs.iter().filter(|job| is_submitted(job));
        let held: u64 = submitted.filter_map(|job| Some(job.usage.memory.as_ref()?.held())).sum();
        let held_by_others = snapshot.held_by_batch().saturating_sub(held);
        let (cpu_millis, memory) =
            self.history.outlook(plan.cpu.as_ref(), plan.memory.as_ref(), &config.lending);
        Room {
            refusal: plan.not_admitting_because.clone(),
            total_memory_bytes: plan.memory.as_ref().map_or(0, |budget| budget.capacity),
            cpu_millis,
            memory_bytes: memory
                .into_iter()
                .map(|spare| spare.saturating_sub(held_by_others))
                .collect(),
            window: config.windows.open_at(snapshot.at_unix_ms),
            ..Room::default()
        }
    }

    fn lend(&mut self, snapshot: &Snapshot, config: &LendingConfig, plan: &mut Plan) {
        let (unix_ms, seconds) = (snapshot.at_unix_ms, snapshot.seconds());
        let reading = |capacity, online| Reading { unix_ms, seconds, capacity, online };
        let cpu = snapshot.cpu.as_ref().map(|it| reading(it.capacity, it.online));
        let memory =
            snapshot.memory.as_ref().map(|it| reading(it.total, snapshot.online_memory(it)));
        plan.cpu = cpu.map(|cpu| self.history.lend_cpu(cpu, config));
        plan.memory = memory.map(|memory| self.history.lend_memory(memory, config));
    }

    fn merge(&mut self, proposal: Proposal, refusals: &mut Vec<Refusal>, plan: &mut Plan) {
        plan.limits.merge(proposal.limits);
        plan.reclaim.extend(proposal.reclaim);
        plan.migration = plan.migration.or(proposal.migration);
        plan.jobs.cpu_max.extend(proposal.cpu_max);
        for (id, freeze) in proposal.freeze {
            let merged = plan.jobs.freeze.entry(id).or_insert(freeze);
            *merged = freeze.max(*merged);
        }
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

/// It reuses their memory, as a host can have thousands of services.
fn renew((vitals, Service { path, usage, .. }): (&mut Vitals, &Service)) {
    path.as_ref().clone_into(&mut vitals.cgroup);
    vitals.cpu_millis = usage.cpu_millis;
    vitals.memory_bytes = usage.memory.as_ref().map(|memory| memory.current);
    vitals.pressure.clone_from(&usage.pressure);
    vitals.signals.clear();
}
