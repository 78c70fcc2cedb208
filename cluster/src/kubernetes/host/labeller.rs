//! Matches the API's pods and the runtime's to their cgroups.

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Condvar, Mutex, PoisonError};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use giveway_api::{Class, Client};
use giveway_common::fault::FaultLatch;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use k8s_openapi::jiff::Timestamp;
use kube::ResourceExt;
use kube::runtime::watcher::Event;
use tracing::warn;

use super::cgroup;
use super::layout::{self, Layout};
use super::nri::{NriContainer, NriHandler, Sandbox};
use crate::config::{LiveConfig, Pattern};
use crate::kubernetes::class::Classification;
use crate::kubernetes::pod::{Pod, PodStatus, mirror_uid};
use crate::plugin::PodLocator;
use crate::{attributes, lock};

const PERIOD: Duration = Duration::from_secs(2);
/// The period while a new pod has no cgroup yet. Without NRI, labelling races with its program.
const FAST_PERIOD: Duration = Duration::from_millis(100);
const FAST_FOR: Duration = Duration::from_secs(5);
/// How long to wait for the pod's spec, and again for the agent. The runtime drops a plugin that
/// takes 2 s.
const NRI_TIMEOUT: Duration = Duration::from_millis(600);
/// A terminating pod may run for its own grace period, but for no longer than this.
const GRACE_SECONDS_MAX: i64 = 600;
/// The kubelet tries a resize again within 90 s. One that keeps failing must not cost the fallback for good.
const RESIZE_TIMEOUT: Duration = Duration::from_secs(180);
/// The kubelet sets this itself, over whatever the pod's author wrote.
const SOURCE: &str = "kubernetes.io/config.source";

type Pods = HashMap<String, Arc<Pod>>;

pub struct Labeller {
    config: LiveConfig,
    agent: Client,
    /// Why no new batch pod may start, if none may.
    admission_block: Mutex<Option<String>>,
    is_dry_run: AtomicBool,
    layout: Mutex<Layout>,
    cache: Mutex<PodCache>,
    changed: Condvar,
}

#[derive(Default)]
struct PodCache {
    pods: Pods,
    /// The pods of a relist that is still in progress.
    listing: Pods,
    is_dirty: bool,
    /// A spec has been waited for in vain, and the watch has brought nothing since.
    is_lagging: bool,
}

fn full_name(pod: &Pod) -> String {
    format!("{}/{}", pod.namespace().unwrap_or_default(), pod.name_any())
}

impl Labeller {
    pub fn new(cgroup_root: PathBuf, config: LiveConfig, agent: Client) -> Labeller {
        let (layout, agent) = (Layout::under(cgroup_root).into(), agent.with_timeout(NRI_TIMEOUT));
        Labeller {
            config,
            agent,
            admission_block: Mutex::default(),
            is_dry_run: AtomicBool::default(),
            layout,
            cache: Mutex::default(),
            changed: Condvar::new(),
        }
    }

    pub fn on_pod_event(&self, event: Event<Pod>) {
        let entry = |mut pod: Pod| {
            pod.metadata.managed_fields = None;
            (pod.uid().unwrap_or_default(), Arc::new(pod))
        };
        let cache = &mut *lock(&self.cache);
        cache.is_lagging &= matches!(event, Event::Init);
        match event {
            Event::Init => cache.listing.clear(),
            Event::InitApply(pod) => cache.listing.extend([entry(pod)]),
            Event::InitDone => cache.pods = std::mem::take(&mut cache.listing),
            Event::Apply(pod) => cache.pods.extend([entry(pod)]),
            Event::Delete(pod) => drop(cache.pods.remove(&entry(pod).0)),
        }
        cache.is_dirty = true;
        self.changed.notify_all();
    }

    pub fn block_admission(&self, reason: Option<&str>) {
        *lock(&self.admission_block) = reason.map(str::to_owned);
    }

    pub fn set_dry_run(&self, is_dry_run: bool) {
        self.is_dry_run.store(is_dry_run, Ordering::Relaxed);
    }

    /// In a dry run, the batch resources and their limits may be another system's.
    fn sets_limits_of(&self, pod: &Pod) -> bool {
        pod.spec.uses_batch_resources() && !self.is_dry_run.load(Ordering::Relaxed)
    }

    pub fn run(&self, fault: &FaultLatch) -> ! {
        let mut fast_until = Instant::now();
        loop {
            let pods = lock(&self.cache).pods.clone();
            let uids = pods.iter().map(|(uid, pod)| mirror_uid(pod).unwrap_or(uid));
            let dirs = lock(&self.layout).pods_with(uids);
            let (mut outcome, mut period) = (Ok(()), PERIOD);
            for (uid, pod) in &pods {
                match dirs.get(mirror_uid(pod).unwrap_or(uid)) {
                    Some(dir) if mirror_uid(pod).is_none() || is_verified_mirror(pod, dir) => {
                        outcome = outcome
                            .and(self.reconcile_pod(pod, dir).and(self.limit_containers(pod, dir)));
                    }
                    None if !has_started(pod) && Instant::now() < fast_until => {
                        period = FAST_PERIOD
                    }
                    _ => {}
                }
            }
            fault.check(outcome);
            let waited =
                self.changed.wait_timeout_while(lock(&self.cache), period, |cache| !cache.is_dirty);
            if std::mem::take(&mut waited.unwrap_or_else(PoisonError::into_inner).0.is_dirty) {
                fast_until = Instant::now() + FAST_FOR;
            }
        }
    }

    fn reconcile_pod(&self, pod: &Pod, dir: &Path) -> Result<()> {
        let config = self.config.get();
        // Keep the labels that the pod was given under a valid config.
        if config.is_fallback
            && !pod.spec.uses_batch_resources()
            && attributes::name_of(dir).is_some()
        {
            return Ok(());
        }
        let class = Classification::of(pod, &config.kubernetes).class;
        let limited = match self.sets_limits_of(pod) {
            true => cgroup::limit(dir, pod.spec.requests(), pod.spec.limits()),
            false => Ok(()),
        };
        let is_batch = class == Some(Class::Batch) && mirror_uid(pod).is_none();
        let is_stopping = is_batch && is_in_grace_period(pod, Timestamp::now());
        let is_spared = is_stopping || is_batch && pod.metadata.deletion_timestamp.is_none();
        let since = pod.status.as_ref().and_then(PodStatus::resizing_since);
        let is_resizing =
            is_batch && since.is_some_and(|since| since > Timestamp::now() - RESIZE_TIMEOUT);
        let marked = attributes::set_stopping(dir, is_stopping)
            .and(attributes::set_spared(dir, is_spared))
            .and(attributes::set_resizing(dir, is_resizing));
        attributes::label(dir, &full_name(pod), class, pod.spec.priority).and(marked).and(limited)
    }

    fn limit_containers(&self, pod: &Pod, dir: &Path) -> Result<()> {
        let mut started = pod.status.iter().flat_map(|status| status.container_ids());
        started.try_for_each(|(name, id)| self.limit_container(pod, dir, name, id))
    }

    fn limit_container(&self, pod: &Pod, dir: &Path, name: &str, id: &str) -> Result<()> {
        let mut containers = pod.spec.all_containers().filter(|_| self.sets_limits_of(pod));
        let found = containers
            .find(|it| it.name == name)
            .and_then(|it| Some((it, layout::container(dir, id)?)));
        let Some((container, dir)) = found else { return Ok(()) };
        // Under systemd, crun starts the program one level down, and it can see no limit above that.
        let inner = Some(dir.join("container")).filter(|inner| inner.join("memory.max").exists());
        let limit = |dir: PathBuf| cgroup::limit(&dir, container.requests(), container.limits());
        [dir].into_iter().chain(inner).try_for_each(limit)
    }

    /// Labels a pod that the API has not listed yet. The runtime knows only the labels that the pod
    /// started with, so they never replace those from the API.
    fn reconcile_sandbox(&self, sandbox: &Sandbox, dir: &Path) -> Result<()> {
        if attributes::name_of(dir).is_some() {
            return Ok(());
        }
        let classification = Classification::from_markers(&[&sandbox.labels, &sandbox.annotations]);
        let class =
            classification.restricted_to(&sandbox.namespace, &self.config.get().kubernetes).class;
        // Its spec may ask for batch resources, which would overrule a claim to latency.
        let class = class.filter(|&class| class == Class::Batch || is_static(sandbox));
        attributes::set_spared(dir, class == Some(Class::Batch) && !is_static(sandbox))?;
        attributes::label(dir, &sandbox.full_name(), class, 0)
    }

    fn dir_of(&self, sandbox: &Sandbox) -> Option<PathBuf> {
        lock(&self.layout).pods_with([sandbox.uid.as_str()].into_iter()).remove(&sandbox.uid)
    }

    fn spec_of(&self, sandbox: &Sandbox) -> Option<Arc<Pod>> {
        if is_static(sandbox) {
            let is_mirror = |pod: &&Arc<Pod>| {
                mirror_uid(pod) == Some(&sandbox.uid) && full_name(pod) == sandbox.full_name()
            };
            return lock(&self.cache).pods.values().find(is_mirror).cloned();
        }
        // The runtime calls its plugins for one container at a time, so any wait may delay a service.
        let marked = Classification::from_markers(&[&sandbox.labels, &sandbox.annotations]).class;
        let timeout =
            if marked.is_some_and(|it| it != Class::Batch) { Duration::ZERO } else { NRI_TIMEOUT };
        let is_due =
            |cache: &mut PodCache| !cache.is_lagging && !cache.pods.contains_key(&sandbox.uid);
        let waited = self.changed.wait_timeout_while(lock(&self.cache), timeout, is_due);
        let (mut cache, wait) = waited.unwrap_or_else(PoisonError::into_inner);
        cache.is_lagging |= wait.timed_out() && !timeout.is_zero();
        cache.pods.get(&sandbox.uid).cloned()
    }
}

fn has_started(pod: &Pod) -> bool {
    pod.status.as_ref().is_some_and(|status| status.container_ids().next().is_some())
}

fn is_static(sandbox: &Sandbox) -> bool {
    sandbox.annotations.get(SOURCE).is_some_and(|source| source != "api")
}

/// Anyone who can create a pod can make it claim to mirror another. Only the kubelet writes a status.
fn is_verified_mirror(pod: &Pod, dir: &Path) -> bool {
    pod.status
        .iter()
        .flat_map(|status| status.container_ids())
        .any(|(_, id)| layout::container(dir, id).is_some())
}

fn is_in_grace_period(pod: &Pod, now: Timestamp) -> bool {
    let (meta, now) = (&pod.metadata, now.as_second());
    let began = |end: &Time| {
        end.0.as_second().saturating_sub(meta.deletion_grace_period_seconds.unwrap_or(0))
    };
    meta.deletion_timestamp
        .as_ref()
        .is_some_and(|end| now < began(end).saturating_add(GRACE_SECONDS_MAX))
}

impl PodLocator for Labeller {
    /// A pod that was labelled earlier is found even while the API server is down.
    fn pods_named(&self, pattern: &Pattern) -> Vec<PathBuf> {
        let is_match = |dir: &PathBuf| {
            attributes::name_of(dir)
                .is_some_and(|name| pattern.matches(&String::from_utf8_lossy(&name)))
        };
        lock(&self.layout).pods_with(std::iter::empty()).into_values().filter(is_match).collect()
    }
}

impl NriHandler for Labeller {
    fn synchronize(&self, sandboxes: &[Sandbox]) {
        let dirs =
            lock(&self.layout).pods_with(sandboxes.iter().map(|sandbox| sandbox.uid.as_str()));
        for sandbox in sandboxes {
            if let Some(Err(error)) =
                dirs.get(&sandbox.uid).map(|dir| self.reconcile_sandbox(sandbox, dir))
            {
                warn!("cannot label a pod: {error:#}");
            }
        }
    }

    /// Only a batch container is ever refused. The kubelet then retries it.
    fn create_container(&self, sandbox: &Sandbox) -> Result<()> {
        let (pod, dir) = (self.spec_of(sandbox), self.dir_of(sandbox));
        let reconciled =
            dir.as_deref().context("its cgroup cannot be found").and_then(|dir| match &pod {
                Some(pod) => self.reconcile_pod(pod, dir),
                None => self.reconcile_sandbox(sandbox, dir),
            });
        let class = match &pod {
            Some(pod) => Classification::of(pod, &self.config.get().kubernetes).class,
            None => dir.as_deref().is_some_and(attributes::is_batch).then_some(Class::Batch),
        };
        if class != Some(Class::Batch) || self.is_dry_run.load(Ordering::Relaxed) {
            return Ok(());
        }
        // A static pod must be able to start with no API server.
        if !is_static(sandbox) {
            reconciled.context("giveway cannot make this pod batch")?;
            let pod = pod
                .as_ref()
                .context("giveway has yet to learn this batch pod's limits from the API server")?;
            // The scheduler can fill the place of a pod that has ended before the reporter takes it away.
            if let Some(why) = lock(&self.admission_block).as_ref().filter(|_| !has_started(pod)) {
                bail!("giveway starts no new batch pod on this node for now: {why}");
            }
        }
        // If the agent is stalled or down, it reads the label when it recovers.
        let _ = self.agent.sync();
        Ok(())
    }

    fn start_container(&self, sandbox: &Sandbox, container: &NriContainer) -> Result<()> {
        let pod = self.spec_of(sandbox).filter(|pod| self.sets_limits_of(pod));
        let Some((pod, dir)) = pod.and_then(|pod| Some((pod, self.dir_of(sandbox)?))) else {
            return Ok(());
        };
        self.limit_container(&pod, &dir, &container.name, &container.id)
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_terminating_pod_has_ten_minutes_at_most() {
        let began: Timestamp = "2026-01-01T00:00:00Z".parse().unwrap();
        let metadata = json!({ "deletionTimestamp": "2026-01-02T00:00:00Z", "deletionGracePeriodSeconds": 86_400 });
        let pod = serde_json::from_value(json!({ "metadata": metadata, "spec": {} })).unwrap();
        let after = |seconds| is_in_grace_period(&pod, began + Duration::from_secs(seconds));
        assert_eq!([0, 599, 600].map(after), [true, true, false]);
    }

    #[tokio::test]
    async fn a_watch_that_is_down_is_waited_for_once_and_never_by_a_service() {
        let config = LiveConfig::watch(crate::config::FileSource(None), true).await.unwrap();
        let labeller = Labeller::new(PathBuf::new(), config, Client::default());
        let is_lagging = || lock(&labeller.cache).is_lagging;
        let service = Sandbox {
            labels: [("giveway/class".into(), "latency".into())].into(),
            ..Sandbox::default()
        };
        assert!(labeller.spec_of(&service).is_none() && !is_lagging());
        assert!(labeller.spec_of(&Sandbox::default()).is_none() && is_lagging());
        labeller.on_pod_event(Event::Init);
        assert!(is_lagging());
        labeller.on_pod_event(Event::InitDone);
        assert!(!is_lagging());
    }
}
