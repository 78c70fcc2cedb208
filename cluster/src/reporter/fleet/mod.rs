//! Computes each node's desired state from its last report and from the state of the whole fleet.

use std::collections::{BTreeMap, HashMap};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use giveway_api::Policy;
use tracing::{info, warn};

use super::overview::{Allocation, NodeSummary};
use super::split::{Portion, portion};
use crate::config::{Config, LiveConfig, Pool};
use crate::lock;
use crate::protocol::{ReportRequest, ReportResponse};
use crate::scheduler::{Amount, Blocker, DesiredState, LENDING, NodeView, Reason, Scheduler};

/// For how long a silent node that no scheduler has is still shown.
const REMEMBERED_FOR: Duration = Duration::from_secs(600);

pub struct Fleet {
    config: LiveConfig,
    schedulers: Vec<Arc<dyn Scheduler>>,
    started: Instant,
    state: Mutex<FleetState>,
}

#[derive(Default)]
struct FleetState {
    members: HashMap<String, Member>,
    degraded: Option<Degradation>,
}

/// A period in which no node takes new batch work, because too many suffered at once.
struct Degradation {
    until: Instant,
    why: String,
}

struct Member {
    ticket: String,
    /// If the node has never reported, this is when the reporter began to wait for it.
    last_report_at: Instant,
    request: Option<ReportRequest>,
}

/// Holds the ticket that the request should have had.
#[derive(Debug)]
pub struct WrongTicket(pub String);

/// The config, pool and scheduler views that apply to one node.
struct NodeContext<'a> {
    config: &'a Config,
    views: Vec<(&'a Arc<dyn Scheduler>, NodeView)>,
    pool: Option<&'a Pool>,
}

/// A ticket must be unique but need not be secret, because every request is authenticated.
fn new_ticket() -> String {
    format!("{:016x}", fastrand::u64(..))
}

impl Member {
    fn silent_since(last_report_at: Instant) -> Member {
        Member { ticket: new_ticket(), last_report_at, request: None }
    }

    fn is_stale(&self, config: &Config, now: Instant) -> bool {
        now >= self.last_report_at + config.fleet.stale_after.duration()
    }
}

impl Fleet {
    pub fn new(config: LiveConfig, schedulers: Vec<Arc<dyn Scheduler>>, now: Instant) -> Fleet {
        Fleet { config, schedulers, started: now, state: Mutex::default() }
    }

    pub fn receive(
        &self,
        request: ReportRequest,
        now: Instant,
    ) -> Result<ReportResponse, WrongTicket> {
        let (config, node) = (self.config.get(), request.node.clone());
        let FleetState { members, degraded } = &mut *lock(&self.state);
        let member = members.entry(node.clone()).or_insert_with(|| Member::silent_since(now));
        if request.ticket != member.ticket {
            return Err(WrongTicket(member.ticket.clone()));
        }
        self.schedulers.iter().for_each(|scheduler| scheduler.on_report(&request));
        let context = self.context(&config, &node);
        let is_in_force =
            [&request.policy_id, &request.report.policy_id] == [context.policy_id(); 2];
        let policy = (!is_in_force && !config.is_fallback)
            .then(|| context.pool.map_or_else(Policy::default, |pool| pool.policy.clone()));
        *member = Member { ticket: new_ticket(), last_report_at: now, request: Some(request) };
        context.set_desired(&node, context.desired(member, degraded, now));
        let leaving = self.schedulers.iter().flat_map(|it| it.leaving(&node)).collect();
        Ok(ReportResponse { ticket: member.ticket.clone(), policy, leaving })
    }

    /// Applies the changes that no report announces: stale nodes, a degraded fleet and a new
    /// config.
    pub fn resync(&self, now: Instant) {
        let config = self.config.get();
        let known: Vec<_> =
            self.schedulers.iter().flat_map(|scheduler| scheduler.nodes()).collect();
        let names: Vec<String> = {
            let mut state = lock(&self.state);
            for node in known {
                state.members.entry(node).or_insert_with(|| Member::silent_since(self.started));
            }
            state.update_degradation(&config, now);
            state.members.keys().cloned().collect()
        };
        // Lock for one node at a time, so that no report waits for the whole resync.
        for node in names {
            let FleetState { members, degraded } = &mut *lock(&self.state);
            let (context, Some(member)) = (self.context(&config, &node), members.get(&node)) else {
                continue;
            };
            if context.views.is_empty() && now >= member.last_report_at + REMEMBERED_FOR {
                members.remove(&node);
            } else {
                context.set_desired(&node, context.desired(member, degraded, now));
            }
        }
    }

    pub fn degraded(&self) -> Option<String> {
        lock(&self.state).degraded.as_ref().map(|degraded| degraded.why.clone())
    }

    pub fn problems(&self) -> Vec<String> {
        self.schedulers.iter().flat_map(|scheduler| scheduler.problems()).collect()
    }

    pub fn nodes(&self, now: Instant) -> Vec<NodeSummary> {
        let (config, state) = (self.config.get(), lock(&self.state));
        let describe = |(name, member): (&String, &Member)| {
            let context = self.context(&config, name);
            let offer = context.desired(member, &state.degraded, now)?.offer;
            let blockers =
                Vec::from_iter(context.views.iter().filter_map(|(_, view)| view.blocker.as_ref()));
            let is_fully_blocked = blockers.len() == context.views.len();
            let blocker = offer
                .err()
                .or_else(|| blockers.first().copied().filter(|_| is_fully_blocked).cloned());
            // With two schedulers, one state cannot describe both, so other blockers become
            // problems.
            let unreported = blockers.iter().filter(|own| {
                own.reason != Reason::NoSpareCapacity
                    && blocker.as_ref().is_none_or(|reported| reported.reason != own.reason)
            });
            let problems = Vec::from_iter(unreported.map(|own| own.message.clone()));
            let request = member.request.as_ref().filter(|_| !member.is_stale(&config, now));
            let report = request.map(|request| &request.report);
            let allocation = |(scheduler, view): &(&Arc<dyn Scheduler>, NodeView)| {
                let NodeView { advertised, allocated, .. } = *view;
                (scheduler.kind().to_string(), Allocation { advertised, allocated })
            };
            Some(NodeSummary {
                name: name.clone(),
                pool: context.pool.map(|pool| pool.policy.pool.clone()).unwrap_or_default(),
                state: blocker.as_ref().map_or(LENDING, |blocker| blocker.reason.name()).to_owned(),
                why: blocker.map(|blocker| blocker.message),
                mode: report.map(|report| report.mode.name().to_owned()),
                suffering: report.is_some_and(|report| report.suffering),
                reclaimable: request.map(reclaimable).unwrap_or_default(),
                schedulers: context.views.iter().map(allocation).collect(),
                runq_p99_ns: report.and_then(|report| report.runq_p99_ns),
                io_p99_ns: report.and_then(|report| report.io_p99_ns),
                silent_ms: now.saturating_duration_since(member.last_report_at).as_millis() as u64,
                problems: request
                    .iter()
                    .flat_map(|request| request.problems.clone())
                    .chain(problems)
                    .collect(),
            })
        };
        state.members.iter().filter_map(describe).collect()
    }

    fn context<'a>(&'a self, config: &'a Config, node: &str) -> NodeContext<'a> {
        let views = self.schedulers.iter().filter_map(|s| Some((s, s.view(node)?)));
        let (views, none): (Vec<_>, _) = (views.collect(), BTreeMap::new());
        let labels = views.iter().map(|(_, view)| &*view.labels).find(|labels| !labels.is_empty());
        let pool = config.pools.iter().find(|pool| pool.matches(node, labels.unwrap_or(&none)));
        NodeContext { config, views, pool }
    }
}

fn reclaimable(request: &ReportRequest) -> Amount {
    let lent = &request.report.reclaimable;
    Amount { cpu_millis: lent.cpu_millis, memory_bytes: lent.memory_bytes }
}

impl FleetState {
    /// Nodes that have yet to report count towards the total. Otherwise the first few reports to a
    /// new leader would decide.
    fn update_degradation(&mut self, config: &Config, now: Instant) {
        let fresh = || self.members.values().filter(|member| !member.is_stale(config, now));
        let reports = fresh().filter_map(|member| Some(&member.request.as_ref()?.report));
        let suffering = reports.filter(|report| report.suffering && !report.dry_run).count();
        let (all, fleet) = (fresh().count(), &config.fleet);
        if suffering >= fleet.degrade_nodes_min.0.max(1)
            && suffering as f64 >= fleet.degrade_at.0 * all as f64
        {
            let why = format!("{suffering} of {all} nodes suffered at once");
            if self.degraded.is_none() {
                warn!("no node takes new batch work: {why}");
            }
            // Keep the first message, or each change in the count would rewrite every Node.
            self.degraded.get_or_insert(Degradation { until: now, why }).until =
                now + fleet.degrade_for.duration();
        } else if self.degraded.take_if(|degraded| now >= degraded.until).is_some() {
            info!("the fleet has recovered, and takes batch work again");
        }
    }
}

impl NodeContext<'_> {
    fn policy_id(&self) -> &str {
        self.pool.map_or("", |pool| &pool.policy.id)
    }

    fn set_desired(&self, node: &str, desired: Option<DesiredState>) {
        let Some(whole) = desired else { return };
        let sharing = self.pool.and_then(|pool| pool.sharing).unwrap_or(self.config.sharing);
        for (scheduler, view) in &self.views {
            let mut desired = whole.clone();
            let other = self.views.iter().find(|(other, _)| other.kind() != scheduler.kind());
            if let (Ok(lent), Some((_, other))) = (&whole.offer, other) {
                let share = sharing.share_of(scheduler.kind());
                let Portion { offer, keep } =
                    portion(*lent, share, sharing.may_borrow, view, other);
                (desired.offer, desired.keep) = (Ok(offer), Some(keep));
            }
            scheduler.set_desired(node, desired);
        }
    }

    /// Returns `None` until a new leader has a report from the node or finds it stale. The node is
    /// left unchanged meanwhile.
    fn desired(
        &self,
        member: &Member,
        degraded: &Option<Degradation>,
        now: Instant,
    ) -> Option<DesiredState> {
        let blocked = |reason, why: &str, drain| {
            Some(DesiredState { drain, ..DesiredState::of(Err(Blocker::new(reason, why))) })
        };

        let drain = member.request.as_ref().is_some_and(|request| !request.is_agent_unheard)
            && (self.config.drain || self.pool.is_some_and(|pool| pool.drain));
        if member.request.as_ref().is_some_and(|request| request.report.dry_run) {
            return blocked(Reason::DryRun, "the agent only observes, or is in a dry run", false);
        } else if member.is_stale(self.config, now) {
            return blocked(Reason::Stale, "the node has stopped reporting", drain);
        }
        let request = member.request.as_ref()?;
        let report = &request.report;
        // A node with no policy waits, because its pool's policy may be a dry run. One with an
        // older policy keeps lending, or each edit would stop the whole pool.
        if report.policy_id.is_empty()
            && self.pool.is_some()
            && request.policy_error.is_none()
            && report.not_admitting_because.is_none()
        {
            return blocked(
                Reason::PolicyPending,
                "the agent does not have its pool's policy yet",
                false,
            );
        }
        let blocker = if drain {
            Some(Blocker::new(Reason::Draining, "all batch work is being evicted"))
        } else if let Some(why) = &report.not_admitting_because {
            Some(Blocker::new(Reason::NotAdmitting, why))
        } else if self.config.is_fallback {
            Some(Blocker::new(Reason::BadConfig, "the reporter has started without a good config"))
        } else if let Some(Degradation { why, .. }) = degraded {
            Some(Blocker::new(Reason::FleetDegraded, why))
        } else {
            let refusal = |why| format!("the agent refuses its pool's policy: {why}");
            request
                .policy_error
                .as_ref()
                .map(|why| Blocker::new(Reason::PolicyRefused, refusal(why)))
        };
        let desired = DesiredState::of(blocker.map_or(Ok(reclaimable(request)), Err));
        Some(DesiredState { removals: report.removals.clone(), drain, ..desired })
    }
}

#[cfg(test)]
mod tests;
