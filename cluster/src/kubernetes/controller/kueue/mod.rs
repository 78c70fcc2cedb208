//! Gives Kueue quotas that follow what is lent, and requeues whole gangs when that falls.
//! docs/reference/kueue.md is the reference.
//!
//! giveway is not in the path of admission. `quota` and `victims` decide, `tenant` and `gang` read and
//! write Kueue's objects, and `reconciler` ties them together once a second.

mod excess;
mod gang;
pub mod quota;
mod reconciler;
mod store;
mod tenant;
mod uninstall;
pub mod victims;
mod workers;

use std::collections::{HashMap, HashSet};
use std::path::PathBuf;
use std::sync::Mutex;
use std::time::{Duration, Instant};

use anyhow::Result;
use giveway_common::fault::FaultLatch;
use k8s_openapi::jiff::{SignedDuration, Timestamp};
use kube::core::{ApiResource, GroupVersionKind};
use kube::runtime::watcher::Config;
use kube::{Client, ResourceExt};
use tokio::time::sleep;

use gang::{Gang, Phase};
pub use gang::{GangId, POD_SET_LABEL};
use reconciler::Reconciler;
use store::Store;
use tenant::Tenant;
pub use uninstall::withdraw;
use workers::Workers;

use super::KubernetesController;
use crate::kubernetes::{status_code, watch, with_timeout};
use crate::lock;
use crate::scheduler::Amount;

/// The ResourceFlavor that stands for lent capacity.
const FLAVOR: &str = "giveway";
const API_VERSION: &str = "kueue.x-k8s.io/v1beta2";
const PERIOD: Duration = Duration::from_secs(1);
const DISCOVERY_PERIOD: Duration = Duration::from_secs(10);
/// With `waitForPodsReady`, Kueue has given a gang the condition `PodsReady` long before this.
const CHECKED_WITHIN: SignedDuration = SignedDuration::from_secs(60);

/// How long Kueue has to stop a gang, before its pods are evicted one by one.
const STOP_TIMEOUT: Duration = Duration::from_secs(60);

pub struct Kueue {
    workers: Option<PathBuf>,
    state: Mutex<State>,
}

struct State {
    tenants: Store<String, Tenant>,
    gangs: Store<GangId, Gang>,
    /// The gangs that a node wants gone, and why. Each has been counted against the cap on evictions.
    requests: HashMap<GangId, String>,
    /// When Kueue's time to stop each gang ends.
    deadlines: HashMap<GangId, Instant>,
    lent_by_workers: Option<Amount>,
    /// The API server has said that it has no Kueue.
    is_absent: bool,
    queue_fault: FaultLatch,
    workload_fault: FaultLatch,
    quota_fault: FaultLatch,
    requeue_fault: FaultLatch,
    worker_fault: FaultLatch,
}

impl Default for State {
    fn default() -> State {
        State {
            tenants: Store::default(),
            gangs: Store::default(),
            requests: HashMap::new(),
            deadlines: HashMap::new(),
            lent_by_workers: None,
            is_absent: false,
            queue_fault: FaultLatch::new("watch Kueue's ClusterQueues"),
            workload_fault: FaultLatch::new("watch Kueue's Workloads"),
            quota_fault: FaultLatch::new("set a quota in Kueue"),
            requeue_fault: FaultLatch::new("requeue a gang"),
            worker_fault: FaultLatch::new("read a worker cluster's quota"),
        }
    }
}

impl State {
    fn leaving(&self) -> HashSet<GangId> {
        let stopping = self.gangs.iter().filter(|(_, gang)| gang.phase == Phase::Stopping);
        stopping.map(|(id, _)| id).chain(self.requests.keys()).cloned().collect()
    }

    fn ask_to_requeue(&mut self, id: &GangId, why: String, now: Instant) -> Requeue {
        let listed = self.gangs.items.as_ref();
        match listed.map(|all| all.get(id).filter(|gang| !gang.is_lone_pod)) {
            None if self.is_absent => Requeue::Impossible,
            Some(None) => Requeue::Impossible,
            Some(Some(gang)) if gang.phase == Phase::Holding && !self.requests.contains_key(id) => {
                self.requests.insert(id.clone(), why);
                self.deadlines.insert(id.clone(), now + STOP_TIMEOUT);
                Requeue::Requested
            }
            // It is stopping already, or the Workloads have yet to be listed.
            _ if now < *self.deadlines.entry(id.clone()).or_insert(now + STOP_TIMEOUT) => {
                Requeue::Awaited
            }
            _ => Requeue::Impossible,
        }
    }

    /// A gang that has left gets its whole time again, if it is admitted and asked again.
    fn drop_old_deadlines(&mut self) {
        if self.gangs.items.is_some() {
            let leaving = self.leaving();
            self.deadlines.retain(|id, _| leaving.contains(id));
        }
    }
}

#[derive(Debug, PartialEq)]
enum Requeue {
    Requested,
    Awaited,
    Impossible,
}

fn kind(kind: &str) -> ApiResource {
    let (group, version) = API_VERSION.split_once('/').unwrap_or_default();
    ApiResource::from_gvk(&GroupVersionKind::gvk(group, version, kind))
}

async fn is_installed(client: &Client) -> Result<bool> {
    match with_timeout(client.list_api_group_resources(API_VERSION)).await {
        Err(error) if status_code(&error) == Some(404) => Ok(false),
        outcome => outcome.map(|_| true),
    }
}

impl Kueue {
    /// On a MultiKueue manager, `workers` is a folder of kubeconfigs.
    pub fn new(workers: Option<PathBuf>) -> Kueue {
        Kueue { workers, state: Mutex::default() }
    }

    pub fn problems(&self) -> Vec<String> {
        let state = lock(&self.state);
        let faults = [
            &state.queue_fault,
            &state.workload_fault,
            &state.quota_fault,
            &state.requeue_fault,
            &state.worker_fault,
        ];
        let incomplete = state.tenants.iter().filter(|(_, it)| !it.is_complete()).map(|(name, _)| {
            format!("the ClusterQueue {name} gets no quota, as its flavor {FLAVOR} must cover both CPU and memory")
        });
        let floored =
            state.tenants.iter().filter(|(_, it)| !it.least_quota.is_zero()).map(|(name, _)| {
                format!("the quota of the ClusterQueue {name} cannot fall under its lendingLimit")
            });
        let checked_by = Timestamp::now() - CHECKED_WITHIN;
        let is_unchecked = |gang: &Gang| {
            gang.may_run_in_part && gang.admitted_at.is_some_and(|time| time < checked_by)
        };
        let unchecked = state.gangs.iter().any(|(_, gang)| is_unchecked(gang));
        let unchecked =
            unchecked.then(|| "gangs can run in part, as Kueue's waitForPodsReady is off".into());
        faults
            .into_iter()
            .filter_map(FaultLatch::text)
            .chain(incomplete)
            .chain(floored)
            .chain(unchecked)
            .collect()
    }
}

impl KubernetesController {
    /// Runs for a term.
    pub(super) async fn drive_kueue(&self) {
        Reconciler::new(self).run().await
    }

    /// Runs on every replica, and watches nothing while the cluster has no Kueue.
    pub(super) async fn watch_kueue(&self) {
        let until_installed_is = async |wanted| loop {
            if let Ok(is_installed) = is_installed(&self.client).await {
                lock(&self.kueue.state).is_absent = !is_installed;
                if is_installed == wanted {
                    return;
                }
            }
            sleep(DISCOVERY_PERIOD).await;
        };
        loop {
            until_installed_is(true).await;
            let watching = async {
                tokio::join!(self.watch_queues(), self.watch_workloads(), self.poll_workers())
            };
            tokio::select! { _ = watching => {}, () = until_installed_is(false) => {} }
            *lock(&self.kueue.state) = State::default();
        }
    }

    async fn watch_queues(&self) {
        let (state, fault) = (&self.kueue.state, lock(&self.kueue.state).queue_fault.clone());
        let on_event = |event| lock(state).tenants.apply(event, ResourceExt::name_any, Tenant::of);
        watch(tenant::all(&self.client), Config::default(), &fault, on_event).await
    }

    /// Until there is a tenant, it watches only for gangs that an earlier leader has left stopped.
    async fn watch_workloads(&self) {
        let (state, fault) = (&self.kueue.state, lock(&self.kueue.state).workload_fault.clone());
        let on_event = |event| lock(state).gangs.apply(event, GangId::of_workload, Gang::of);
        let until = async |is_so: fn(&State) -> bool| {
            while !is_so(&lock(state)) {
                sleep(PERIOD / 4).await;
            }
        };
        until(|state| state.tenants.items.is_some()).await;
        let marked = Config::default().labels(gang::REQUEUE_LABEL);
        tokio::select! {
            biased;
            () = until(|state| state.tenants.iter().next().is_some()) => {},
            () = watch(gang::all(&self.client), marked, &fault, on_event) => {},
        }
        lock(state).gangs = Store::default();
        watch(gang::all(&self.client), Config::default(), &fault, on_event).await
    }

    async fn poll_workers(&self) {
        let Some(mut workers) = self.kueue.workers.clone().map(Workers::new) else { return };
        loop {
            let outcome = workers.poll().await;
            lock(&self.kueue.state).worker_fault.check(outcome);
            let stale_after = self.env.config.get().fleet.stale_after.duration();
            lock(&self.kueue.state).lent_by_workers = workers.lent(stale_after);
            sleep(PERIOD).await;
        }
    }

    /// Returns whether the eviction of one of its pods should wait for Kueue to stop the gang. The caller
    /// has spent from the cap on evictions at `spent_at`. A gang counts once, however many pods it has.
    pub(super) fn ask_to_requeue(&self, id: &GangId, why: String, spent_at: Instant) -> bool {
        let answer = lock(&self.kueue.state).ask_to_requeue(id, why, spent_at);
        if answer == Requeue::Awaited {
            self.env.budget.refund(spent_at);
        }
        answer != Requeue::Impossible
    }
}

#[cfg(test)]
mod tests {
    use super::gang::tests::gang;
    use super::*;

    #[test]
    fn kueue_has_a_minute_to_stop_a_gang_each_time_that_it_has_been_admitted() {
        let (mut state, id, start) = (State::default(), GangId::new(None, "job"), Instant::now());
        let mut ask = |condition: Option<&str>, minutes| {
            state.gangs.items = condition.map(|condition| {
                [(id.clone(), gang(true, false, Some(FLAVOR), condition).unwrap())].into()
            });
            state.requests.retain(|_, _| condition == Some("Admitted"));
            state.drop_old_deadlines();
            state.ask_to_requeue(&id, String::new(), start + minutes * STOP_TIMEOUT)
        };
        assert_eq!(ask(None, 0), Requeue::Awaited);
        assert_eq!(ask(Some("Admitted"), 5), Requeue::Requested);
        assert_eq!(ask(Some("Evicted"), 5), Requeue::Awaited);
        assert_eq!(ask(Some("Evicted"), 6), Requeue::Impossible);
        assert_eq!(ask(Some("Admitted"), 9), Requeue::Requested);
        assert_eq!(ask(Some("Admitted"), 9), Requeue::Awaited);
        assert_eq!(ask(Some("Admitted"), 10), Requeue::Impossible);
    }
}
