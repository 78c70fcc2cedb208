//! Matches the API's pods and the runtime's to their cgroups.

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Condvar, Mutex, PoisonError};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use giveway_api::{Class, Client};
use kube::ResourceExt;
use kube::runtime::watcher::Event;
use tracing::warn;

use super::layout::{self, Layout};
use super::nri::{Hook, Resources, Sandbox};
use super::treatment;
use crate::config::{Live, Pattern};
use crate::kubernetes::class::Ruling;
use crate::kubernetes::pod::{Pod, mirrored};
use crate::plugin::PodLocator;
use crate::{attributes, lock};
use giveway_common::fault::FaultLatch;

const PERIOD: Duration = Duration::from_secs(2);
/// While a new pod's cgroup is yet to be made. Without NRI, this is the race against its program.
const EAGER_PERIOD: Duration = Duration::from_millis(100);
const EAGER_FOR: Duration = Duration::from_secs(5);
/// For the pod's spec, and again for the agent. The runtime drops a plugin that takes 2 s.
const HOOK_TIMEOUT: Duration = Duration::from_millis(600);
/// The kubelet sets this itself, over whatever the pod's author wrote.
const SOURCE: &str = "kubernetes.io/config.source";

type Pods = HashMap<String, Arc<Pod>>;

pub struct Labeller {
    config: Live,
    agent: Client,
    /// Why no new batch pod may start, if none may.
    admission_block: Mutex<Option<String>>,
    layout: Mutex<Layout>,
    known: Mutex<Known>,
    changed: Condvar,
}

#[derive(Default)]
struct Known {
    pods: Pods,
    /// A fresh list, until it is whole.
    listing: Pods,
    is_dirty: bool,
}

fn full_name(pod: &Pod) -> String {
    format!("{}/{}", pod.namespace().unwrap_or_default(), pod.name_any())
}

impl Labeller {
    pub fn new(cgroup_root: PathBuf, config: Live, agent: Client) -> Labeller {
        let (layout, agent) = (Layout::under(cgroup_root).into(), agent.with_timeout(HOOK_TIMEOUT));
        Labeller {
            config,
            agent,
            admission_block: Mutex::default(),
            layout,
            known: Mutex::default(),
            changed: Condvar::new(),
        }
    }

    pub fn learn(&self, event: Event<Pod>) {
        let entry = |mut pod: Pod| {
            pod.metadata.managed_fields = None;
            (pod.uid().unwrap_or_default(), Arc::new(pod))
        };
        let known = &mut *lock(&self.known);
        match event {
            Event::Init => known.listing.clear(),
            Event::InitApply(pod) => known.listing.extend([entry(pod)]),
            Event::InitDone => known.pods = std::mem::take(&mut known.listing),
            Event::Apply(pod) => known.pods.extend([entry(pod)]),
            Event::Delete(pod) => drop(known.pods.remove(&entry(pod).0)),
        }
        known.is_dirty = true;
        self.changed.notify_all();
    }

    pub fn block_admission(&self, reason: Option<&str>) {
        *lock(&self.admission_block) = reason.map(str::to_owned);
    }

    pub fn patrol(&self, trouble: &FaultLatch) -> ! {
        let mut eager_until = Instant::now();
        loop {
            let pods = lock(&self.known).pods.clone();
            let uids = pods.iter().map(|(uid, pod)| mirrored(pod).unwrap_or(uid));
            let dirs = lock(&self.layout).pods_with(uids);
            let (mut outcome, mut period) = (Ok(()), PERIOD);
            for (uid, pod) in &pods {
                match dirs.get(mirrored(pod).unwrap_or(uid)) {
                    Some(dir) if mirrored(pod).is_none() || is_true_mirror(pod, dir) => {
                        outcome = outcome.and(self.treat(pod, dir).and(limit_containers(pod, dir)));
                    }
                    None if !has_started(pod) && Instant::now() < eager_until => {
                        period = EAGER_PERIOD
                    }
                    _ => {}
                }
            }
            trouble.check(outcome);
            let waited =
                self.changed.wait_timeout_while(lock(&self.known), period, |known| !known.is_dirty);
            if std::mem::take(&mut waited.unwrap_or_else(PoisonError::into_inner).0.is_dirty) {
                eager_until = Instant::now() + EAGER_FOR;
            }
        }
    }

    fn treat(&self, pod: &Pod, dir: &Path) -> Result<()> {
        let config = self.config.get();
        // What it was given under a good config stands.
        if config.is_stand_in
            && !pod.spec.uses_batch_resources()
            && attributes::name_of(dir).is_some()
        {
            return Ok(());
        }
        let class = Ruling::of(pod, &config.kubernetes).class;
        let mut limited = Ok(());
        if pod.spec.uses_batch_resources() {
            let weighed = treatment::weigh(dir, pod.spec.requests().cpu_millis);
            limited = treatment::limit(dir, pod.spec.limits()).and(weighed);
        }
        let is_evictable = mirrored(pod).is_none() && pod.metadata.deletion_timestamp.is_none();
        let spared = attributes::spare(dir, class == Some(Class::Batch) && is_evictable);
        attributes::label(dir, &full_name(pod), class, pod.spec.priority).and(spared).and(limited)
    }

    /// The runtime has the labels that the pod started with, so they never replace the API's.
    fn treat_unlisted(&self, sandbox: &Sandbox, dir: &Path) -> Result<()> {
        if attributes::name_of(dir).is_some() {
            return Ok(());
        }
        let ruling = Ruling::as_marked(&[&sandbox.labels, &sandbox.annotations]);
        let class = ruling.within(&sandbox.namespace, &self.config.get().kubernetes).class;
        // Its spec may ask for batch resources, which would overrule a claim to latency.
        let class = class.filter(|&class| class == Class::Batch || is_static(sandbox));
        attributes::spare(dir, class == Some(Class::Batch) && !is_static(sandbox))?;
        attributes::label(dir, &sandbox.full_name(), class, 0)
    }

    fn dir_of(&self, sandbox: &Sandbox) -> Option<PathBuf> {
        lock(&self.layout).pods_with([sandbox.uid.as_str()].into_iter()).remove(&sandbox.uid)
    }

    fn spec_of(&self, sandbox: &Sandbox) -> Option<Arc<Pod>> {
        if is_static(sandbox) {
            let is_its = |pod: &&Arc<Pod>| {
                mirrored(pod) == Some(&sandbox.uid) && full_name(pod) == sandbox.full_name()
            };
            return lock(&self.known).pods.values().find(is_its).cloned();
        }
        let is_unknown = |known: &mut Known| !known.pods.contains_key(&sandbox.uid);
        let waited = self.changed.wait_timeout_while(lock(&self.known), HOOK_TIMEOUT, is_unknown);
        waited.unwrap_or_else(PoisonError::into_inner).0.pods.get(&sandbox.uid).cloned()
    }
}

fn has_started(pod: &Pod) -> bool {
    pod.status.as_ref().is_some_and(|status| status.container_ids().next().is_some())
}

fn is_static(sandbox: &Sandbox) -> bool {
    sandbox.annotations.get(SOURCE).is_some_and(|source| source != "api")
}

/// Anyone who can create a pod can make it claim to mirror another. Only the kubelet writes a status.
fn is_true_mirror(pod: &Pod, dir: &Path) -> bool {
    pod.status
        .iter()
        .flat_map(|status| status.container_ids())
        .any(|(_, id)| layout::container(dir, id).is_some())
}

fn limit_containers(pod: &Pod, dir: &Path) -> Result<()> {
    let started = pod
        .status
        .iter()
        .filter(|_| pod.spec.uses_batch_resources())
        .flat_map(|status| status.container_ids());
    let found = started.filter_map(|(name, id)| {
        Some((
            pod.spec.all_containers().find(|container| container.name == name)?,
            layout::container(dir, id)?,
        ))
    });
    found.into_iter().try_for_each(|(container, dir)| treatment::limit(&dir, container.limits()))
}

impl PodLocator for Labeller {
    /// A pod that was labelled earlier is found even while the API server is down.
    fn pods_named(&self, pattern: &Pattern) -> Vec<PathBuf> {
        let is_it = |dir: &PathBuf| {
            attributes::name_of(dir)
                .is_some_and(|name| pattern.matches(&String::from_utf8_lossy(&name)))
        };
        lock(&self.layout).pods_with(std::iter::empty()).into_values().filter(is_it).collect()
    }
}

impl Hook for Labeller {
    fn meet(&self, sandboxes: &[Sandbox]) {
        let dirs =
            lock(&self.layout).pods_with(sandboxes.iter().map(|sandbox| sandbox.uid.as_str()));
        for sandbox in sandboxes {
            if let Some(Err(error)) =
                dirs.get(&sandbox.uid).map(|dir| self.treat_unlisted(sandbox, dir))
            {
                warn!("cannot label a pod: {error:#}");
            }
        }
    }

    /// Only a batch container is ever held up. The kubelet tries it again.
    fn prepare(&self, sandbox: &Sandbox, container: &str) -> Result<Option<Resources>> {
        let (pod, dir) = (self.spec_of(sandbox), self.dir_of(sandbox));
        let treated =
            dir.as_deref().context("its cgroup cannot be found").and_then(|dir| match &pod {
                Some(pod) => self.treat(pod, dir),
                None => self.treat_unlisted(sandbox, dir),
            });
        let class = match &pod {
            Some(pod) => Ruling::of(pod, &self.config.get().kubernetes).class,
            None => dir.as_deref().is_some_and(attributes::is_batch).then_some(Class::Batch),
        };
        if class != Some(Class::Batch) {
            return Ok(None);
        }
        // A static pod must be able to start with no API server.
        if !is_static(sandbox) {
            treated.context("giveway cannot make this pod batch")?;
            let pod = pod
                .as_ref()
                .context("giveway has yet to learn this batch pod's limits from the API server")?;
            // The scheduler can fill the place of a pod that has ended before the reporter takes it away.
            if let Some(why) = lock(&self.admission_block).as_ref().filter(|_| !has_started(pod)) {
                bail!("giveway starts no new batch pod on this node for now: {why}");
            }
        }
        // An agent that is stalled or away reads the label when it is back.
        let _ = self.agent.sync();
        let spec = pod.as_ref().map(|pod| &pod.spec).filter(|spec| spec.uses_batch_resources());
        let found =
            spec.and_then(|spec| spec.all_containers().find(|known| known.name == container));
        Ok(found
            .map(|container| Resources::of(container.requests().cpu_millis, container.limits())))
    }
}
