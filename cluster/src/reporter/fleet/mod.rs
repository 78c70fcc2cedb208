//! From each node's last report, and the state of all the rest, to an order.

use std::collections::{BTreeMap, HashMap};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use giveway_api::Policy;
use tracing::{info, warn};

use super::overview::{Holding, Node};
use super::split::{Portion, portion};
use crate::config::{Config, Live, Pool};
use crate::lock;
use crate::protocol::{Letter, Reply};
use crate::scheduler::{Amount, Halt, LENDING, Order, Reason, Scheduler, View};

/// For how long a silent node that no scheduler has is still shown.
const REMEMBERED_FOR: Duration = Duration::from_secs(600);

pub struct Fleet {
    config: Live,
    schedulers: Vec<Arc<dyn Scheduler>>,
    started: Instant,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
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
    /// Or when the silence began.
    heard_at: Instant,
    letter: Option<Letter>,
}

/// The ticket that the letter should have had.
#[derive(Debug)]
pub struct WrongTicket(pub String);

/// All that bears on one node.
struct Case<'a> {
    config: &'a Config,
    views: Vec<(&'a Arc<dyn Scheduler>, View)>,
    pool: Option<&'a Pool>,
}

/// It need only be new. The letter that bears it has been authenticated.
fn new_ticket() -> String {
    format!("{:016x}", fastrand::u64(..))
}

impl Member {
    fn silent_since(heard_at: Instant) -> Member {
        Member { ticket: new_ticket(), heard_at, letter: None }
    }

    fn is_stale(&self, config: &Config, now: Instant) -> bool {
        now >= self.heard_at + config.fleet.stale_after.duration()
    }
}

impl Fleet {
    pub fn new(config: Live, schedulers: Vec<Arc<dyn Scheduler>>, now: Instant) -> Fleet {
        Fleet { config, schedulers, started: now, state: Mutex::default() }
    }

    pub fn receive(&self, letter: Letter, now: Instant) -> Result<Reply, WrongTicket> {
        let (config, node) = (self.config.get(), letter.node.clone());
        let State { members, degraded } = &mut *lock(&self.state);
        let member = members.entry(node.clone()).or_insert_with(|| Member::silent_since(now));
        if letter.ticket != member.ticket {
            return Err(WrongTicket(member.ticket.clone()));
        }
        self.schedulers.iter().for_each(|scheduler| scheduler.hear(&letter));
        let case = self.case(&config, &node);
        let is_in_force = [&letter.policy_id, &letter.report.policy_id] == [case.policy_id(); 2];
        let policy = (!is_in_force && !config.is_stand_in)
            .then(|| case.pool.map_or_else(Policy::default, |pool| pool.policy.clone()));
        *member = Member { ticket: new_ticket(), heard_at: now, letter: Some(letter) };
        case.instruct(&node, case.order(member, degraded, now));
        Ok(Reply { ticket: member.ticket.clone(), policy })
    }

    /// Finds what no report announces: silence, a suffering fleet, and a new config.
    pub fn review(&self, now: Instant) {
        let config = self.config.get();
        let known: Vec<_> =
            self.schedulers.iter().flat_map(|scheduler| scheduler.nodes()).collect();
        let names: Vec<String> = {
            let mut state = lock(&self.state);
            for node in known {
                state.members.entry(node).or_insert_with(|| Member::silent_since(self.started));
            }
            state.gauge_suffering(&config, now);
            state.members.keys().cloned().collect()
        };
        // A node at a time, so that no report waits for the whole round.
        for node in names {
            let State { members, degraded } = &mut *lock(&self.state);
            let (case, Some(member)) = (self.case(&config, &node), members.get(&node)) else {
                continue;
            };
            if case.views.is_empty() && now >= member.heard_at + REMEMBERED_FOR {
                members.remove(&node);
            } else {
                case.instruct(&node, case.order(member, degraded, now));
            }
        }
    }

    pub fn degraded(&self) -> Option<String> {
        lock(&self.state).degraded.as_ref().map(|degraded| degraded.why.clone())
    }

    pub fn problems(&self) -> Vec<String> {
        self.schedulers.iter().flat_map(|scheduler| scheduler.problems()).collect()
    }

    pub fn nodes(&self, now: Instant) -> Vec<Node> {
        let (config, state) = (self.config.get(), lock(&self.state));
        let describe = |(name, member): (&String, &Member)| {
            let case = self.case(&config, name);
            let offer = case.order(member, &state.degraded, now)?.offer;
            let halts =
                Vec::from_iter(case.views.iter().filter_map(|(_, view)| view.halt.as_ref()));
            let is_shut = halts.len() == case.views.len();
            let halt = offer.err().or_else(|| halts.first().copied().filter(|_| is_shut).cloned());
            // With two schedulers, the state does not tell of both.
            let untold = halts.iter().filter(|own| {
                own.reason != Reason::NoSpareCapacity
                    && halt.as_ref().is_none_or(|told| told.reason != own.reason)
            });
            let problems = Vec::from_iter(untold.map(|own| own.message.clone()));
            let letter = member.letter.as_ref().filter(|_| !member.is_stale(&config, now));
            let report = letter.map(|letter| &letter.report);
            let holding = |(scheduler, view): &(&Arc<dyn Scheduler>, View)| {
                let View { advertised, allocated, .. } = *view;
                (scheduler.kind().to_string(), Holding { advertised, allocated })
            };
            Some(Node {
                name: name.clone(),
                pool: case.pool.map(|pool| pool.policy.pool.clone()).unwrap_or_default(),
                state: halt.as_ref().map_or(LENDING, |halt| halt.reason.name()).to_owned(),
                why: halt.map(|halt| halt.message),
                mode: report.map(|report| report.mode.name().to_owned()),
                suffering: report.is_some_and(|report| report.suffering),
                reclaimable: letter.map(reclaimable).unwrap_or_default(),
                schedulers: case.views.iter().map(holding).collect(),
                runq_p99_ns: report.and_then(|report| report.runq_p99_ns),
                io_p99_ns: report.and_then(|report| report.io_p99_ns),
                silent_ms: now.saturating_duration_since(member.heard_at).as_millis() as u64,
                problems: letter
                    .iter()
                    .flat_map(|letter| letter.problems.clone())
                    .chain(problems)
                    .collect(),
            })
        };
        state.members.iter().filter_map(describe).collect()
    }

    fn case<'a>(&'a self, config: &'a Config, node: &str) -> Case<'a> {
        let views = self.schedulers.iter().filter_map(|s| Some((s, s.view(node)?)));
        let (views, none): (Vec<_>, _) = (views.collect(), BTreeMap::new());
        let labels = views.iter().map(|(_, view)| &*view.labels).find(|labels| !labels.is_empty());
        let pool = config.pools.iter().find(|pool| pool.has(node, labels.unwrap_or(&none)));
        Case { config, views, pool }
    }
}

fn reclaimable(letter: &Letter) -> Amount {
    let lent = &letter.report.reclaimable;
    Amount { cpu_millis: lent.cpu_millis, memory_bytes: lent.memory_bytes }
}

impl State {
    /// Nodes that have not been heard yet count as well, or a new leader's first few would decide.
    fn gauge_suffering(&mut self, config: &Config, now: Instant) {
        let fresh = || self.members.values().filter(|member| !member.is_stale(config, now));
        let reports = fresh().filter_map(|member| Some(&member.letter.as_ref()?.report));
        let suffering = reports.filter(|report| report.suffering && !report.dry_run).count();
        let (all, fleet) = (fresh().count(), &config.fleet);
        if suffering >= fleet.degrade_nodes_min.0.max(1)
            && suffering as f64 >= fleet.degrade_at.0 * all as f64
        {
            let why = format!("{suffering} of {all} nodes suffered at once");
            if self.degraded.is_none() {
                warn!("no node takes new batch work: {why}");
            }
            // The first words stay, or each change in the count would rewrite every node.
            self.degraded.get_or_insert(Degradation { until: now, why }).until =
                now + fleet.degrade_for.duration();
        } else if self.degraded.take_if(|degraded| now >= degraded.until).is_some() {
            info!("the fleet has recovered, and takes batch work again");
        }
    }
}

impl Case<'_> {
    fn policy_id(&self) -> &str {
        self.pool.map_or("", |pool| &pool.policy.id)
    }

    fn instruct(&self, node: &str, order: Option<Order>) {
        let Some(whole) = order else { return };
        let sharing = self.pool.and_then(|pool| pool.sharing).unwrap_or(self.config.sharing);
        for (scheduler, view) in &self.views {
            let mut order = whole.clone();
            let other = self.views.iter().find(|(other, _)| other.kind() != scheduler.kind());
            if let (Ok(lent), Some((_, other))) = (&whole.offer, other) {
                let share = sharing.share_of(scheduler.kind());
                let Portion { offer, keep } =
                    portion(*lent, share, sharing.may_borrow, view, other);
                (order.offer, order.keep) = (Ok(offer), Some(keep));
            }
            scheduler.instruct(node, order);
        }
    }

    /// `None` while a new leader has yet to hear from the node, which is then left as it is.
    fn order(
        &self,
        member: &Member,
        degraded: &Option<Degradation>,
        now: Instant,
    ) -> Option<Order> {
        let halted = |reason, why: &str, drain| {
            Some(Order { drain, ..Order::of(Err(Halt::new(reason, why))) })
        };

        let drain = member.letter.as_ref().is_some_and(|letter| !letter.is_agent_unheard)
            && (self.config.drain || self.pool.is_some_and(|pool| pool.drain));
        if member.letter.as_ref().is_some_and(|letter| letter.report.dry_run) {
            return halted(Reason::DryRun, "the agent only observes, or is in a dry run", false);
        } else if member.is_stale(self.config, now) {
            return halted(Reason::Stale, "the node has stopped reporting", drain);
        }
        let letter = member.letter.as_ref()?;
        let report = &letter.report;
        // Its policy may be a dry run. Under an older one it goes on, or each edit would close the pool.
        if report.policy_id.is_empty()
            && self.pool.is_some()
            && letter.policy_error.is_none()
            && report.not_admitting_because.is_none()
        {
            return halted(
                Reason::PolicyPending,
                "the agent does not have its pool's policy yet",
                false,
            );
        }
        let halt = if drain {
            Some(Halt::new(Reason::Draining, "all batch work is being evicted"))
        } else if let Some(why) = &report.not_admitting_because {
            Some(Halt::new(Reason::NotAdmitting, why))
        } else if self.config.is_stand_in {
            Some(Halt::new(Reason::BadConfig, "the reporter has started without a good config"))
        } else if let Some(Degradation { why, .. }) = degraded {
            Some(Halt::new(Reason::FleetDegraded, why))
        } else {
            let refusal = |why| format!("the agent refuses its pool's policy: {why}");
            letter.policy_error.as_ref().map(|why| Halt::new(Reason::PolicyRefused, refusal(why)))
        };
        let order = Order::of(halt.map_or(Ok(reclaimable(letter)), Err));
        Some(Order { removals: report.removals.clone(), drain, ..order })
    }
}

#[cfg(test)]
mod tests;
