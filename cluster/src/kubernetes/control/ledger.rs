//! Every node's account, and the queue of those that need a step.

use std::collections::{HashMap, HashSet, VecDeque};
use std::time::{Duration, Instant};

use giveway_api::Class;
use giveway_common::backoff::Backoff;
use kube::ResourceExt;
use kube::runtime::watcher::Event;

use super::facts::{Identity, Node, NodeFacts};
use super::plan::{Account, Step};
use crate::kubernetes::class::Ruling;
use crate::kubernetes::pod::Pod;
use crate::scheduler::{Amount, Appetite, Order, Queue, Setting, View};

/// Notices beyond this are dropped, oldest first. The conditions still say the same.
const NOTICES_MAX: usize = 500;
pub const EVICTED: &str = "GivewayEvicted";
const RETRY_MIN: Duration = Duration::from_millis(200);
const RETRY_MAX: Duration = Duration::from_millis(3200);

#[derive(Default)]
struct Entry {
    account: Account,
    /// A step is under way, and no other starts until it ends.
    is_busy: bool,
    retry_at: Option<Instant>,
    /// This is present after a write has failed, until a step has any other outcome.
    backoff: Option<Backoff>,
}

/// An Event to be written.
pub struct Notice {
    pub kind: &'static str,
    pub about: Identity,
    pub is_warning: bool,
    pub reason: String,
    pub message: String,
}

pub enum Job {
    Step { node: String, facts: NodeFacts, step: Step },
    Notice(Notice),
}

pub enum Outcome {
    Published(NodeFacts),
    Evicted(String),
    NotEvicted(String),
    Failed,
}

#[derive(Default)]
pub struct Ledger {
    entries: HashMap<String, Entry>,
    queue: Queue,
    /// Those of evictions go before all else, and the rest after.
    eviction_notices: VecDeque<Notice>,
    notices: VecDeque<Notice>,
    /// What a fresh list has held so far. All else is dropped when it ends.
    listed_nodes: HashSet<String>,
    listed_pods: HashSet<String>,
    has_listed_nodes: bool,
    has_listed_pods: bool,
    warned_pods: HashSet<String>,
    /// Those that ask for batch resources and have no node yet, and when the last such left.
    waiting_pods: HashSet<String>,
    waited_at: Option<Instant>,
}

impl Ledger {
    pub fn is_synced(&self) -> bool {
        self.has_listed_nodes && self.has_listed_pods
    }

    pub fn has_work(&self) -> bool {
        self.is_synced()
            && !(self.queue.is_empty()
                && self.notices.is_empty()
                && self.eviction_notices.is_empty())
    }

    pub fn managed_nodes(&self) -> Vec<String> {
        let is_managed = |entry: &Entry| {
            entry.account.node.as_ref().is_some_and(|node| node.condition.is_some())
        };
        self.entries
            .iter()
            .filter(|(_, entry)| is_managed(entry))
            .map(|(name, _)| name.clone())
            .collect()
    }

    pub fn view(&self, node: &str, setting: &Setting) -> Option<View> {
        let waited_at =
            if self.waiting_pods.is_empty() { self.waited_at } else { Some(setting.now) };
        self.entries.get(node)?.account.view(Appetite::since(waited_at, setting), setting)
    }

    pub fn instruct(&mut self, node: &str, order: Order, setting: &Setting) {
        if let Some(entry) = self.entries.get_mut(node) {
            entry.account.order = Some(order);
            self.reconsider(node, setting);
        }
    }

    pub fn notify(&mut self, notice: Notice) {
        let notices =
            if notice.reason == EVICTED { &mut self.eviction_notices } else { &mut self.notices };
        if notices.len() == NOTICES_MAX {
            notices.pop_front();
        }
        notices.push_back(notice);
    }

    pub fn learn_of_node(&mut self, event: Event<Node>, setting: &Setting) {
        let (name, facts) = match event {
            Event::Init => return self.listed_nodes.clear(),
            Event::InitDone => {
                let listed = std::mem::take(&mut self.listed_nodes);
                let gone = self.entries.iter_mut().filter(|(name, _)| !listed.contains(*name));
                gone.for_each(|(_, entry)| entry.account.node = None);
                self.has_listed_nodes = true;
                return self.reconsider_all(setting);
            }
            Event::InitApply(node) => {
                self.listed_nodes.insert(node.name_any());
                (node.name_any(), Some(NodeFacts::from(node)))
            }
            Event::Apply(node) => (node.name_any(), Some(node.into())),
            Event::Delete(node) => (node.name_any(), None),
        };
        let entry = self.entries.entry(name.clone()).or_default();
        match (&entry.account.node, &facts) {
            (Some(old), Some(new)) if old.uid == new.uid => {
                // The answer to a write can arrive before the news of what came before it.
                if is_older(new, old) && self.listed_nodes.is_empty() {
                    return;
                } else if old.advertised.is_some()
                    && new.advertised != old.advertised
                    && !entry.is_busy
                {
                    entry.account.note_overwrite(setting.now);
                }
            }
            _ => (entry.account.order, entry.account.written_at) = (None, None),
        }
        if entry.account.node.as_ref().map(|old| &old.version)
            != facts.as_ref().map(|new| &new.version)
        {
            entry.account.in_flight = Amount::default();
        }
        (entry.account.node, entry.retry_at) = (facts, None);
        self.reconsider(&name, setting);
    }

    pub fn learn_of_pod(&mut self, event: Event<Pod>, setting: &Setting) {
        let (pod, is_there) = match event {
            // Until the list is whole, pods may be missing from the sums.
            Event::Init => {
                self.has_listed_pods = false;
                return self.listed_pods.clear();
            }
            Event::InitDone => {
                let listed = std::mem::take(&mut self.listed_pods);
                for Entry { account, .. } in self.entries.values_mut() {
                    account.pods.retain(|uid, _| listed.contains(uid));
                    account.refusals.retain(|uid, _| listed.contains(uid));
                }
                self.warned_pods.retain(|uid| listed.contains(uid));
                self.waiting_pods.retain(|uid| listed.contains(uid));
                self.has_listed_pods = true;
                return self.reconsider_all(setting);
            }
            Event::InitApply(pod) => {
                self.listed_pods.extend(pod.uid());
                (pod, true)
            }
            Event::Apply(pod) => (pod, true),
            Event::Delete(pod) => (pod, false),
        };
        let (id, node) = (Identity::from(&pod), &pod.spec.node_name);
        let Ruling { class, warning } = Ruling::of(&pod, &setting.config.kubernetes);
        if is_there && node.is_empty() && pod.spec.uses_batch_resources() {
            self.waiting_pods.insert(id.uid.clone());
        } else if self.waiting_pods.remove(&id.uid) {
            self.waited_at = Some(setting.now);
        }
        if is_there && !node.is_empty() && class == Some(Class::Batch) {
            let pods = &mut self.entries.entry(node.clone()).or_default().account.pods;
            pods.insert(id.uid.clone(), (&pod).into());
        } else if let Some(Entry { account, .. }) = self.entries.get_mut(node) {
            account.pods.remove(&id.uid);
            account.refusals.remove(&id.uid);
        }
        // A new leader does not say again what the last one said.
        match warning.filter(|_| is_there) {
            Some(message) if self.warned_pods.insert(id.uid.clone()) && self.has_listed_pods => {
                self.notify(Notice {
                    kind: "Pod",
                    about: id,
                    is_warning: true,
                    reason: "GivewayClass".into(),
                    message,
                });
            }
            Some(_) => {}
            None => drop(self.warned_pods.remove(&id.uid)),
        }
        self.reconsider(node, setting);
    }

    /// The step is worked out afresh, as it may have waited long in the queue.
    pub fn take_job(&mut self, setting: &Setting) -> Option<Job> {
        if !self.is_synced() || setting.is_lease_in_doubt {
            return None;
        } else if let Some(notice) = self.eviction_notices.pop_front() {
            return Some(Job::Notice(notice));
        }
        while let Some(node) = self.queue.pop() {
            let Some(entry) = self.entries.get_mut(&node) else { continue };

            if let Some(((_, step), facts)) =
                entry.account.next_step(setting).zip(entry.account.node.clone())
            {
                if let Step::Publish { amount: Some(amount), .. } = step {
                    entry.account.in_flight = entry.account.in_flight.max(amount);
                }
                entry.is_busy = true;
                return Some(Job::Step { node, facts, step });
            }
        }
        self.notices.pop_front().map(Job::Notice)
    }

    /// Returns whether an eviction has been refused for the first time.
    pub fn finish(&mut self, node: &str, outcome: Outcome, setting: &Setting) -> bool {
        let Some(entry) = self.entries.get_mut(node) else { return false };
        let account = &mut entry.account;
        let failures = std::mem::take(&mut account.failures);
        let mut backoff = entry.backoff.take();
        let mut is_first_refusal = false;
        match outcome {
            Outcome::Published(new) => {
                (account.written_at, account.in_flight) = (Some(setting.now), Amount::default());
                if account
                    .node
                    .as_ref()
                    .is_some_and(|old| old.uid == new.uid && !is_older(&new, old))
                {
                    account.node = Some(new);
                }
            }
            Outcome::Evicted(uid) => {
                drop(account.pods.entry(uid).and_modify(|pod| pod.is_leaving = true))
            }
            Outcome::NotEvicted(uid) if account.pods.contains_key(&uid) => {
                is_first_refusal = account.record_refusal(uid, setting.now) == 1;
            }
            Outcome::NotEvicted(_) => {}
            // The first retry is at once: most failures are a clash with the kubelet's own write.
            Outcome::Failed => {
                account.failures = failures.saturating_add(1);
                entry.retry_at = backoff.as_mut().map(|backoff| setting.now + backoff.next_delay());
                entry.backoff = backoff.or_else(|| Some(Backoff::new(RETRY_MIN, RETRY_MAX)));
            }
        }
        entry.is_busy = false;
        self.reconsider(node, setting);
        is_first_refusal
    }

    fn reconsider_all(&mut self, setting: &Setting) {
        for node in Vec::from_iter(self.entries.keys().cloned()) {
            self.reconsider(&node, setting);
        }
    }

    fn reconsider(&mut self, node: &str, setting: &Setting) {
        let Some(entry) = self.entries.get_mut(node).filter(|entry| !entry.is_busy) else { return };
        let is_due = entry.retry_at.is_none_or(|time| setting.now >= time);
        let urgency =
            entry.account.next_step(setting).filter(|_| is_due).map(|(urgency, _)| urgency);
        self.queue.set(node, urgency);
        if entry.account.node.is_none() && entry.account.pods.is_empty() {
            self.entries.remove(node);
        }
    }
}

/// Versions that are not numbers cannot be compared, and the last to arrive wins.
fn is_older(one: &NodeFacts, other: &NodeFacts) -> bool {
    let number = |facts: &NodeFacts| facts.version.parse::<u128>().ok();
    number(one).zip(number(other)).is_some_and(|(one, other)| one < other)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::config::Config;
    use crate::kubernetes::BATCH_CPU;
    #[test]
    fn nothing_is_written_until_the_pods_are_known_and_then_withdrawals_go_first() {
        let (config, mut ledger) = (Config::default(), Ledger::default());
        let setting = &Setting {
            config: &config,
            now: Instant::now(),
            may_evict: true,
            is_lease_in_doubt: false,
        };
        for (name, offer) in
            [("grows", 9000), ("falls", 100), ("grows-too", 9000), ("falls-too", 100)]
        {
            let node = json!({ "metadata": { "name": name }, "spec": {}, "status": { "capacity": { BATCH_CPU: "1k" } } });
            ledger.learn_of_node(Event::InitApply(serde_json::from_value(node).unwrap()), setting);
            let offer = Ok(Amount { cpu_millis: offer, memory_bytes: 1 << 30 });
            ledger.instruct(name, Order::of(offer), setting);
        }
        ledger.learn_of_node(Event::InitDone, setting);
        assert!(ledger.take_job(setting).is_none());
        ledger.learn_of_pod(Event::InitDone, setting);
        let served = std::iter::from_fn(|| match ledger.take_job(setting)? {
            Job::Step { node, .. } => Some(node[..5].to_owned()),
            Job::Notice(_) => None,
        });
        assert_eq!(Vec::from_iter(served), ["falls", "falls", "grows", "grows"]);
    }
}
