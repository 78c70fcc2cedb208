//! Every NodeManager's account, the node that it is on, and the queue of those that need a step.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use anyhow::{Result, bail, ensure};

use super::names;
use super::plan::{Account, Outcome, SizeBound, Step};
use super::units::Units;
use crate::protocol::Confinement;
use crate::scheduler::{Amount, Appetite, Halt, Order, Queue, Reason, Setting, View};
use crate::yarn::Size;
use crate::yarn::api::{Masters, NodeManager, Rules, State};

/// A ResourceManager that has restarted lists a NodeManager only once that has found it again, with
/// its old size. They try every 30 s.
const MISSED_FOR: Duration = Duration::from_secs(90);
const DISOWNED_AFTER: Duration = Duration::from_secs(60);
const REMEMBERED_FOR: Duration = Duration::from_secs(600);

pub struct Listing {
    pub asked_at: Instant,
    pub rules: Rules,
    pub managers: Vec<NodeManager>,
    pub masters: Option<Masters>,
    pub has_waiting_work: bool,
}

/// A node whose link makes containers batch.
struct Host {
    confinement: Confinement,
    heard_at: Instant,
    order: Option<Order>,
    /// Whether any list has been searched for it.
    was_sought: bool,
    /// The id of its NodeManager.
    manager: Option<String>,
    /// How large the one that was last there may have been, and until when that counts.
    missed: Option<SizeBound>,
}

pub struct Ledger {
    started: Instant,
    /// From the last list.
    rules: Option<Rules>,
    /// Nothing is written while no list can be had.
    is_current: bool,
    accounts: HashMap<String, Account>,
    hosts: HashMap<String, Host>,
    queue: Queue,
    waited_at: Option<Instant>,
    /// A NodeManager that giveway does not size can take the largest container.
    has_large_node: bool,
}

impl Ledger {
    pub fn new(now: Instant) -> Ledger {
        let (accounts, hosts, queue) = Default::default();
        Ledger {
            started: now,
            rules: None,
            is_current: false,
            accounts,
            hosts,
            queue,
            waited_at: None,
            has_large_node: false,
        }
    }

    pub fn nodes(&self) -> Vec<String> {
        self.hosts.keys().cloned().collect()
    }

    pub fn has_work(&self) -> bool {
        self.is_current && !self.queue.is_empty()
    }

    pub fn needs_masters(&self, setting: &Setting) -> bool {
        self.rules.is_some_and(|rules| {
            self.accounts.values().any(|account| account.is_reclaiming(&rules, setting))
        })
    }

    pub fn check_preemption(&self) -> Result<()> {
        match self.accounts.iter().find(|(_, account)| account.ignores_preemption()) {
            Some((id, _)) => {
                bail!("YARN ends none on {id}, as under lazy preemption or the FIFO scheduler")
            }
            None => Ok(()),
        }
    }

    pub fn hear(&mut self, node: &str, confinement: Option<&Confinement>, now: Instant) {
        let Some(confinement) = confinement.cloned() else { return self.disown(node, now) };
        let new = Host {
            confinement: Confinement::default(),
            heard_at: now,
            order: None,
            was_sought: false,
            manager: None,
            missed: None,
        };
        let host = self.hosts.entry(node.to_owned()).or_insert(new);
        (host.confinement, host.heard_at) = (confinement, now);
    }

    /// What was lent is taken back before the NodeManager is left to its operator.
    fn disown(&mut self, node: &str, now: Instant) {
        let Some(host) = self.hosts.get_mut(node) else { return };
        host.confinement.problem = Some("no longer makes YARN's containers batch".into());
        let account = host.manager.as_ref().and_then(|id| self.accounts.get(id));
        let is_done = |rules: Rules| account.is_none_or(|account| !account.owes_closing(&rules));
        if now >= host.heard_at + DISOWNED_AFTER && self.rules.is_some_and(is_done) {
            self.hosts.remove(node);
        }
    }

    pub fn view(&self, node: &str, setting: &Setting) -> Option<View> {
        let host = self.hosts.get(node)?;
        let Some(rules) = self.rules.filter(|_| host.was_sought) else {
            let is_late = !self.is_current
                && setting.now >= self.started + setting.config.fleet.stale_after.duration();
            return Some(View {
                appetite: if is_late { Appetite::Sated } else { Appetite::Unheard },
                halt: Some(Halt::new(Reason::NoNodeManager, "YARN has yet to list its nodes")),
                ..View::default()
            });
        };
        let units = Units::of(&rules, &setting.config.yarn);
        let missed = host.missed.filter(|bound| setting.now < bound.until).map(|bound| bound.size);
        let offer = host.order.as_ref().map(|order| order.offer.clone());
        let offered = offer.clone().and_then(Result::ok).unwrap_or_default();
        let Some(account) = host.manager.as_ref().and_then(|id| self.accounts.get(id)) else {
            let coming = host.obstacle().is_none().then_some(units.floor);
            return Some(View {
                ceiling: Some(
                    units
                        .amount(missed.unwrap_or_default().max(coming.unwrap_or_default()))
                        .max(offered),
                ),
                appetite: Appetite::Closed,
                halt: Some(Halt::new(
                    Reason::NoNodeManager,
                    "YARN lists no NodeManager that is clearly this node's",
                )),
                ..View::default()
            });
        };
        let NodeManager { total, used, .. } = account.manager;
        let obstacle = account.obstacle().or_else(|| host.obstacle());
        let has_no_room = |offer: Amount| !offer.covers(units.amount(used.max(units.floor)));
        Some(View {
            advertised: units.amount(total.unwrap_or_default()),
            allocated: units.amount(used),
            ceiling: Some(units.amount(account.reach().max(units.floor)).max(offered)),
            // A job that is rejected never waits, so YARN could not ask for its share back.
            reserve: if self.has_large_node {
                Amount::default()
            } else {
                units.offer_for(largest_container(&rules, setting))
            },
            appetite: match obstacle {
                Some(_) => Appetite::Closed,
                None => Appetite::since(self.waited_at, setting),
            },
            halt: obstacle.or_else(|| {
                offer?.map_or_else(Some, |offer| has_no_room(offer).then(Halt::no_spare_capacity))
            }),
            ..View::default()
        })
    }

    pub fn instruct(&mut self, node: &str, mut order: Order, setting: &Setting) {
        let Some(host) = self.hosts.get_mut(node) else { return };
        order.offer = order.offer.and_then(|offer| host.obstacle().map_or(Ok(offer), Err));
        host.order = Some(order.clone());
        if let Some(id) = host.manager.clone() {
            self.accounts.entry(id.clone()).and_modify(|account| account.order = Some(order));
            self.reconsider(&id, setting);
        }
    }

    pub fn lose_touch(&mut self) {
        self.is_current = false;
    }

    pub fn learn(&mut self, listing: Listing, setting: &Setting) {
        (self.rules, self.is_current) = (Some(listing.rules), true);
        self.waited_at = listing.has_waiting_work.then_some(setting.now).or(self.waited_at);
        let mut before = std::mem::take(&mut self.accounts);
        for manager in listing.managers {
            let (id, mut account) = before
                .remove_entry(&manager.id)
                .unwrap_or_else(|| (manager.id.clone(), Account::default()));
            let masters = listing
                .masters
                .as_ref()
                .map(|all| all.get(&manager.web_address).cloned().unwrap_or_default());
            account.learn(manager, masters, listing.asked_at);
            self.accounts.insert(id, account);
        }
        for host in self.hosts.values_mut() {
            let gone = host.manager.as_ref().and_then(|id| before.get(id));
            host.missed = gone
                .map(|account| SizeBound { size: account.reach(), until: setting.now + MISSED_FOR })
                .or(host.missed);
        }
        self.assign(setting);
        let needed = largest_container(&listing.rules, setting);
        let mut others = self
            .accounts
            .values()
            .filter(|account| account.order.is_none())
            .map(|account| &account.manager);
        self.has_large_node = others.any(|other| {
            other.state == State::Running && other.total.is_some_and(|total| total.covers(needed))
        });
        self.hosts.retain(|_, host| {
            host.manager.is_some() || setting.now < host.heard_at + REMEMBERED_FOR
        });
        for id in Vec::from_iter(self.accounts.keys().cloned()) {
            self.reconsider(&id, setting);
        }
    }

    /// A NodeManager that restarts on a new port stays listed under the old one too, for minutes.
    /// The node's order goes to the one that was last healthy, and the others go to the floor.
    fn assign(&mut self, setting: &Setting) {
        let mut by_host: HashMap<String, Vec<(&String, &mut Account)>> = HashMap::new();
        for (id, account) in &mut self.accounts {
            by_host.entry(names::plain(&account.manager.host)).or_default().push((id, account));
        }
        let (listed, nodes) =
            (Vec::from_iter(by_host.keys().cloned()), Vec::from_iter(self.hosts.keys().cloned()));
        let pairs =
            names::pair(nodes.iter().map(String::as_str), listed.iter().map(String::as_str));
        let stray = || Some(Order::of(Err(Halt::new(Reason::Stale, "no link speaks for it"))));
        for (node, host) in &mut self.hosts {
            // A newcomer with the same short name does not part a node from its NodeManager.
            let earlier =
                host.manager.as_ref().and_then(|id| id.split(':').next()).map(names::plain);
            let name = pairs.get(node.as_str()).copied().or(earlier.as_deref());
            let mut entries = name.and_then(|name| by_host.remove(name)).unwrap_or_default();
            entries.sort_by_key(|(id, account)| (account.manager.checked_at, *id));
            (host.was_sought, host.manager) = (true, entries.last().map(|(id, _)| (*id).clone()));
            entries
                .pop()
                .into_iter()
                .for_each(|(_, account)| account.order.clone_from(&host.order));
            entries.into_iter().for_each(|(_, account)| account.order = stray());
        }
        let has_waited = setting.now >= self.started + setting.config.fleet.stale_after.duration();
        for (name, entries) in by_host {
            let is_claimed = has_waited
                && setting.config.yarn.nodes.iter().any(|pattern| {
                    [&name, names::short(&name)].iter().any(|name| pattern.matches(name))
                });
            entries
                .into_iter()
                .for_each(|(_, account)| account.order = stray().filter(|_| is_claimed));
        }
    }

    /// The step is worked out afresh, as it may have waited long in the queue.
    pub fn take_job(&mut self, setting: &Setting) -> Option<(String, Step)> {
        let rules = self.rules.filter(|_| self.is_current)?;
        while let Some(id) = self.queue.pop() {
            let Some(account) = self.accounts.get_mut(&id) else { continue };
            if let Some((_, step)) = account.next_step(&rules, setting) {
                account.writing = Some(step.size);
                return Some((id, step));
            }
        }
        None
    }

    pub fn finish(&mut self, id: &str, outcome: Outcome, setting: &Setting) {
        if let Some(account) = self.accounts.get_mut(id).filter(|account| account.writing.is_some())
        {
            account.finish(outcome, setting.now);
            self.reconsider(id, setting);
        }
    }

    /// YARN does not queue a container that is larger than every node. It refuses it, and a job
    /// that is refused one fails. Steps that are under way count as done.
    pub fn check_largest(&self, setting: &Setting) -> Result<()> {
        let Some(rules) =
            self.rules.filter(|_| self.accounts.values().any(|account| account.order.is_some()))
        else {
            return Ok(());
        };
        let needed = largest_container(&rules, setting);
        let running =
            self.accounts.values().filter(|account| account.manager.state == State::Running);
        let sizes = running.filter_map(|account| {
            account.manager.total.map(|total| account.writing.map_or(total, |new| new.min(total)))
        });
        let largest = sizes.fold(Size::default(), Size::max);
        ensure!(
            largest.covers(needed),
            "YARN rejects jobs whose containers are over {}, as no NodeManager is larger; it should take {needed}",
            largest.min(rules.maximum)
        );
        Ok(())
    }

    fn reconsider(&mut self, id: &str, setting: &Setting) {
        let Some((rules, account)) = self.rules.zip(self.accounts.get_mut(id)) else { return };
        account.observe(&Units::of(&rules, &setting.config.yarn), setting.now);
        self.queue.set(id, account.next_step(&rules, setting).map(|(urgency, _)| urgency));
    }
}

fn largest_container(rules: &Rules, setting: &Setting) -> Size {
    let config = &setting.config.yarn;
    Size {
        mib: config.largest_container_memory.map_or(rules.maximum.mib, |size| size.0),
        vcores: config
            .largest_container_vcores
            .map_or(rules.maximum.vcores, |count| count.0 as u64),
    }
}

impl Host {
    fn obstacle(&self) -> Option<Halt> {
        self.confinement
            .problem
            .as_ref()
            .map(|problem| Halt::new(Reason::Unconfined, format!("the link {problem}")))
    }
}

#[cfg(test)]
mod tests;
