//! The cached state of every NodeManager, the node that each runs on, and the work queue of those
//! that need a resize.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use anyhow::{Result, bail, ensure};

use super::anchor::Anchor;
use super::names;
use super::plan::{NodeManagerEntry, ResizeOutcome, SizeBound, Step};
use super::units::Units;
use crate::protocol::Confinement;
use crate::scheduler::{
    Amount, Blocker, Context, Demand, DesiredState, NodeView, Reason, WorkQueue,
};
use crate::yarn::YarnAmount;
use crate::yarn::api::{Activity, Masters, NodeManager, NodeManagerState, SchedulerSettings};

/// A ResourceManager that has restarted lists a NodeManager only once that has found it again, with
/// its old size. They try every 30 s.
const MISSING_FOR: Duration = Duration::from_secs(90);
const RELEASE_AFTER: Duration = Duration::from_secs(60);
const REMEMBERED_FOR: Duration = Duration::from_secs(600);

pub struct Listing {
    pub asked_at: Instant,
    pub settings: SchedulerSettings,
    pub managers: Vec<NodeManager>,
    pub masters: Option<Masters>,
    pub activity: Activity,
}

/// A node whose link makes containers batch.
struct LinkedNode {
    confinement: Confinement,
    last_report_at: Instant,
    desired: Option<DesiredState>,
    /// Whether the node has been looked up in any list from the ResourceManager.
    was_looked_up: bool,
    /// The id of its NodeManager.
    manager: Option<String>,
    /// The size that its last NodeManager may return with, after vanishing from the list.
    missing: Option<SizeBound>,
}

pub struct NodeManagerCache {
    started: Instant,
    /// The settings that came with the last list.
    settings: Option<SchedulerSettings>,
    /// Whether the last list succeeded. Nothing is written while lists fail.
    is_current: bool,
    entries: HashMap<String, NodeManagerEntry>,
    linked: HashMap<String, LinkedNode>,
    queue: WorkQueue,
    last_pending_at: Option<Instant>,
    /// A NodeManager that giveway does not size can take the largest container.
    has_large_node: bool,
    anchor: Anchor,
}

impl NodeManagerCache {
    pub fn new(now: Instant) -> NodeManagerCache {
        let (entries, linked, queue) = Default::default();
        NodeManagerCache {
            started: now,
            settings: None,
            is_current: false,
            entries,
            linked,
            queue,
            last_pending_at: None,
            has_large_node: false,
            anchor: Anchor::default(),
        }
    }

    pub fn nodes(&self) -> Vec<String> {
        self.linked.keys().cloned().collect()
    }

    pub fn has_work(&self) -> bool {
        self.is_current && !self.queue.is_empty()
    }

    pub fn needs_masters(&self, ctx: &Context) -> bool {
        self.settings.is_some_and(|settings| {
            self.entries.values().any(|entry| entry.is_reclaiming(&settings, ctx))
        })
    }

    pub fn check_preemption(&self) -> Result<()> {
        match self.entries.iter().find(|(_, entry)| entry.ignores_preemption()) {
            Some((id, _)) => {
                bail!(
                    "YARN preempts no container on {id}, as under lazy preemption or the FIFO scheduler"
                )
            }
            None => Ok(()),
        }
    }

    pub fn on_report(&mut self, node: &str, confinement: Option<&Confinement>, now: Instant) {
        let Some(confinement) = confinement.cloned() else { return self.release(node, now) };
        let new = LinkedNode {
            confinement: Confinement::default(),
            last_report_at: now,
            desired: None,
            was_looked_up: false,
            manager: None,
            missing: None,
        };
        let host = self.linked.entry(node.to_owned()).or_insert(new);
        if let Some(entry) = host.manager.as_ref().and_then(|id| self.entries.get_mut(id)) {
            entry.executors.update(&confinement, now);
        }
        (host.confinement, host.last_report_at) = (confinement, now);
    }

    pub fn leaving(&self, node: &str, now: Instant) -> Vec<String> {
        let entry = self.linked.get(node).and_then(|host| self.entries.get(host.manager.as_ref()?));
        entry
            .iter()
            .flat_map(|entry| entry.executors.leaving(now))
            .map(ToString::to_string)
            .collect()
    }

    /// Stops managing a node's NodeManager, once the capacity lent to it has been taken back.
    fn release(&mut self, node: &str, now: Instant) {
        let Some(host) = self.linked.get_mut(node) else { return };
        host.confinement.problem = Some("no longer makes YARN's containers batch".into());
        let entry = host.manager.as_ref().and_then(|id| self.entries.get(id));
        let is_done = |settings: SchedulerSettings| {
            entry.is_none_or(|entry| !entry.needs_shrinking(&settings))
        };
        if now >= host.last_report_at + RELEASE_AFTER && self.settings.is_some_and(is_done) {
            self.linked.remove(node);
        }
    }

    pub fn view(&self, node: &str, ctx: &Context) -> Option<NodeView> {
        let host = self.linked.get(node)?;
        let Some(settings) = self.settings.filter(|_| host.was_looked_up) else {
            let is_late = !self.is_current
                && ctx.now >= self.started + ctx.config.fleet.stale_after.duration();
            return Some(NodeView {
                demand: if is_late { Demand::Idle } else { Demand::Unknown },
                blocker: Some(Blocker::new(
                    Reason::NoNodeManager,
                    "YARN has yet to list its nodes",
                )),
                ..NodeView::default()
            });
        };
        let units = Units::of(&settings, &ctx.config.yarn);
        let missing = host.missing.filter(|bound| ctx.now < bound.until).map(|bound| bound.size);
        let offer = host.desired.as_ref().map(|desired| desired.offer.clone());
        let offered = offer.clone().and_then(Result::ok).unwrap_or_default();
        let Some(entry) = host.manager.as_ref().and_then(|id| self.entries.get(id)) else {
            let coming = host.blocker().is_none().then_some(units.floor);
            let size = missing.unwrap_or_default().max(coming.unwrap_or_default());
            return Some(NodeView {
                ceiling: Some(units.amount(size).max(offered)),
                demand: Demand::Blocked,
                blocker: Some(Blocker::new(
                    Reason::NoNodeManager,
                    "YARN lists no NodeManager that is clearly this node's",
                )),
                ..NodeView::default()
            });
        };
        let NodeManager { total, used, .. } = entry.manager;
        let blocker = entry.blocker().or_else(|| host.blocker());
        let has_no_room = |offer: Amount| !offer.covers(units.amount(used.max(units.floor)));
        Some(NodeView {
            advertised: units.amount(total.unwrap_or_default()),
            allocated: units.amount(used),
            ceiling: Some(units.amount(entry.max_size().max(units.floor)).max(offered)),
            // A rejected job is never pending, so YARN would show no demand to get its share back.
            reserve: if self.has_large_node {
                Amount::default()
            } else {
                units.offer_for(largest_container(&settings, ctx))
            },
            demand: match blocker {
                Some(_) => Demand::Blocked,
                None => Demand::since(self.last_pending_at, ctx),
            },
            blocker: blocker.or_else(|| {
                offer?
                    .map_or_else(Some, |offer| has_no_room(offer).then(Blocker::no_spare_capacity))
            }),
            ..NodeView::default()
        })
    }

    pub fn set_desired(&mut self, node: &str, mut desired: DesiredState, ctx: &Context) {
        let Some(host) = self.linked.get_mut(node) else { return };
        desired.offer = desired.offer.and_then(|offer| host.blocker().map_or(Ok(offer), Err));
        host.desired = Some(desired.clone());
        if let Some(id) = host.manager.clone() {
            self.entries.entry(id.clone()).and_modify(|entry| entry.desired = Some(desired));
            self.requeue(&id, ctx);
        }
    }

    pub fn invalidate(&mut self) {
        self.is_current = false;
    }

    pub fn update(&mut self, listing: Listing, ctx: &Context) {
        (self.settings, self.is_current) = (Some(listing.settings), true);
        self.last_pending_at =
            listing.activity.has_pending_work.then_some(ctx.now).or(self.last_pending_at);
        let mut before = std::mem::take(&mut self.entries);
        for manager in listing.managers {
            let (id, mut entry) = before
                .remove_entry(&manager.id)
                .unwrap_or_else(|| (manager.id.clone(), NodeManagerEntry::default()));
            let masters = listing
                .masters
                .as_ref()
                .map(|all| all.get(&manager.web_address).cloned().unwrap_or_default());
            entry.update(manager, masters, listing.asked_at);
            self.entries.insert(id, entry);
        }
        for host in self.linked.values_mut() {
            let gone = host.manager.as_ref().and_then(|id| before.get(id));
            host.missing = gone
                .map(|entry| SizeBound { size: entry.max_size(), until: ctx.now + MISSING_FOR })
                .or(host.missing);
        }
        self.assign(ctx);
        let needed = largest_container(&listing.settings, ctx);
        let is_starting = ctx.now < self.started + ctx.config.fleet.stale_after.duration();
        let units = Units::of(&listing.settings, &ctx.config.yarn);
        self.anchor.choose(
            &mut self.entries,
            listing.activity.has_applications.then_some(needed),
            is_starting,
            &units,
        );
        let mut unmanaged = self.entries.values().filter(|entry| entry.desired.is_none());
        self.has_large_node = unmanaged.any(|NodeManagerEntry { manager, .. }| {
            manager.state == NodeManagerState::Running
                && manager.total.is_some_and(|total| total.covers(needed))
        });
        self.linked.retain(|_, host| {
            host.manager.is_some() || ctx.now < host.last_report_at + REMEMBERED_FOR
        });
        for id in Vec::from_iter(self.entries.keys().cloned()) {
            self.requeue(&id, ctx);
        }
    }

    /// Matches NodeManagers to nodes. One that restarts on a new port stays listed under the old
    /// port for minutes. The most recently healthy entry gets the node's desired state, and the
    /// others shrink to the floor.
    fn assign(&mut self, ctx: &Context) {
        let mut by_host: HashMap<String, Vec<(&String, &mut NodeManagerEntry)>> = HashMap::new();
        for (id, entry) in &mut self.entries {
            by_host.entry(names::normalize(&entry.manager.host)).or_default().push((id, entry));
        }
        let (listed, nodes) =
            (Vec::from_iter(by_host.keys().cloned()), Vec::from_iter(self.linked.keys().cloned()));
        let pairs =
            names::pair(nodes.iter().map(String::as_str), listed.iter().map(String::as_str));
        let orphaned = || {
            Some(DesiredState::of(Err(Blocker::new(
                Reason::Stale,
                "no link reports for this NodeManager",
            ))))
        };
        for (node, host) in &mut self.linked {
            // Keep an earlier match even if a new host has the same short name.
            let earlier =
                host.manager.as_ref().and_then(|id| id.split(':').next()).map(names::normalize);
            let name = pairs.get(node.as_str()).copied().or(earlier.as_deref());
            let mut on_host = name.and_then(|name| by_host.remove(name)).unwrap_or_default();
            on_host.sort_by_key(|(id, entry)| (entry.manager.checked_at, *id));
            (host.was_looked_up, host.manager) =
                (true, on_host.last().map(|(id, _)| (*id).clone()));
            if let Some((_, newest)) = on_host.pop() {
                newest.desired.clone_from(&host.desired);
                newest.executors.update(&host.confinement, ctx.now);
            }
            on_host.into_iter().for_each(|(_, entry)| entry.desired = orphaned());
        }
        let has_waited = ctx.now >= self.started + ctx.config.fleet.stale_after.duration();
        for (name, on_host) in by_host {
            let is_claimed = has_waited
                && ctx.config.yarn.nodes.iter().any(|pattern| {
                    [&name, names::short(&name)].iter().any(|name| pattern.matches(name))
                });
            on_host
                .into_iter()
                .for_each(|(_, entry)| entry.desired = orphaned().filter(|_| is_claimed));
        }
    }

    /// Pops the most urgent work. It is planned again here, because it may have been queued for
    /// long.
    pub fn next_work(&mut self, ctx: &Context) -> Option<(String, Step)> {
        let settings = self.settings.filter(|_| self.is_current)?;
        while let Some(id) = self.queue.pop() {
            let Some(entry) = self.entries.get_mut(&id) else { continue };
            if let Some((_, step)) = entry.next_step(&settings, ctx) {
                entry.begin(&step, ctx.now);
                self.requeue(&id, ctx);
                return Some((id, step));
            }
        }
        None
    }

    pub fn finish(&mut self, id: &str, outcome: ResizeOutcome, ctx: &Context) {
        if let Some(entry) = self.entries.get_mut(id).filter(|entry| entry.writing.is_some()) {
            entry.finish(outcome, ctx.now);
            self.requeue(id, ctx);
        }
    }

    /// Fails if no NodeManager can fit the largest container. YARN rejects such a container instead
    /// of queueing it, and its job fails. Resizes in progress count as done.
    pub fn check_largest(&self, ctx: &Context) -> Result<()> {
        let Some(settings) =
            self.settings.filter(|_| self.entries.values().any(|entry| entry.desired.is_some()))
        else {
            return Ok(());
        };
        let needed = largest_container(&settings, ctx);
        let running =
            self.entries.values().filter(|entry| entry.manager.state == NodeManagerState::Running);
        let sizes = running.filter_map(NodeManagerEntry::settled_size);
        let largest = sizes.fold(YarnAmount::default(), YarnAmount::max);
        ensure!(
            largest.covers(needed),
            "YARN rejects jobs whose containers are over {}, as no NodeManager is larger; it should take {needed}",
            largest.min(settings.maximum)
        );
        Ok(())
    }

    fn requeue(&mut self, id: &str, ctx: &Context) {
        let Some((settings, entry)) = self.settings.zip(self.entries.get_mut(id)) else { return };
        entry.observe(&settings, ctx);
        self.queue.set(id, entry.next_step(&settings, ctx).map(|(urgency, _)| urgency));
    }
}

fn largest_container(settings: &SchedulerSettings, ctx: &Context) -> YarnAmount {
    let config = &ctx.config.yarn;
    YarnAmount {
        mib: config.largest_container_memory.map_or(settings.maximum.mib, |size| size.0),
        vcores: config
            .largest_container_vcores
            .map_or(settings.maximum.vcores, |count| count.0 as u64),
    }
}

impl LinkedNode {
    fn blocker(&self) -> Option<Blocker> {
        self.confinement
            .problem
            .as_ref()
            .map(|problem| Blocker::new(Reason::Unconfined, format!("the link {problem}")))
    }
}

#[cfg(test)]
mod tests;
