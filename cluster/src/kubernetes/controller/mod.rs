//! The Kubernetes controller, which runs in the reporter. It reconciles each Node's batch resources
//! with their desired state, and evicts pods.
//!
//! Watch events and desired states go into the `cache`. `plan` decides what a node needs next, and
//! the `writer` applies the most urgent actions at a limited rate. A standby runs the watches too, so
//! that it can lead at once. `kueue` passes the sum of what is lent on to Kueue.

mod cache;
mod eviction;
mod info;
pub mod kueue;
mod lease;
mod marks;
mod plan;
mod quota;
mod quota_writer;
#[cfg(test)]
pub mod simulated;
mod tokens;
mod uninstall;
mod writer;

use std::path::PathBuf;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use futures::future::OptionFuture;
use giveway_common::fault::FaultLatch;
use kube::runtime::watcher::{Config, Event};
use kube::{Client, ResourceExt};
use tokio::sync::Notify;

use cache::NodeCache;
use kueue::Kueue;
pub use lease::LeaderElector;
use quota::Claims;
pub use tokens::ServiceAccountTokens;
pub use uninstall::uninstall;

use super::antagonists::Antagonists;
use super::namespaces::NamespaceLimits;
use super::{pod, watch};
use crate::config::SchedulerKind;
use crate::lock;
use crate::scheduler::{Context, DesiredState, Environment, NodeView, Scheduler, Throttle};

pub struct KubernetesController {
    client: Client,
    env: Arc<Environment>,
    cache: Mutex<NodeCache>,
    claims: Mutex<Claims>,
    /// Without the webhook, there are none.
    limits: Option<NamespaceLimits>,
    kueue: Kueue,
    pub antagonists: Antagonists,
    throttle: Throttle,
    has_synced: Notify,
    node_watch_fault: FaultLatch,
    pod_watch_fault: FaultLatch,
    write_fault: FaultLatch,
    quota_fault: FaultLatch,
}

impl KubernetesController {
    pub fn new(
        client: Client,
        env: Arc<Environment>,
        limits: Option<NamespaceLimits>,
        workers: Option<PathBuf>,
    ) -> KubernetesController {
        KubernetesController {
            client,
            env,
            cache: Mutex::default(),
            claims: Mutex::default(),
            limits,
            kueue: Kueue::new(workers),
            antagonists: Antagonists::default(),
            throttle: Throttle::default(),
            has_synced: Notify::new(),
            node_watch_fault: FaultLatch::new("watch the nodes"),
            pod_watch_fault: FaultLatch::new("watch the pods"),
            write_fault: FaultLatch::new("write to Kubernetes"),
            quota_fault: FaultLatch::new("let a pod into its quota"),
        }
    }

    /// Keeps the caches up to date, and never returns.
    pub async fn watch(&self) {
        let nodes = watch(
            info::all_nodes(self.client.clone()),
            Config::default(),
            &self.node_watch_fault,
            |event| {
                if let Event::Apply(node) | Event::InitApply(node) = &event {
                    self.antagonists.note(node.labels());
                }
                self.with_cache(|cache, ctx| cache.on_node_event(event, ctx));
            },
        );

        let pods = async {
            // Only batch pods are cached, so a change to the QoS mapping needs a relist.
            loop {
                let qos = self.env.config.get().kubernetes.qos;
                let unchanged = async {
                    while self.env.config.get().kubernetes.qos == qos {
                        tokio::time::sleep(Duration::from_secs(1)).await;
                    }
                };
                let watching = watch(
                    pod::all(self.client.clone()),
                    Config::default().fields(pod::NON_TERMINATED),
                    &self.pod_watch_fault,
                    |event| {
                        if self.limits.is_some() {
                            lock(&self.claims).on_pod_event(&event);
                        }
                        self.with_cache(|cache, ctx| cache.on_pod_event(event, ctx));
                    },
                );
                tokio::select! { () = watching => {}, () = unchanged => {} }
            }
        };
        tokio::join!(nodes, pods, self.watch_kueue());
    }

    /// Starts a term as the leader. The future makes every write, until it is dropped.
    pub fn start_term(&self) -> impl Future<Output = ()> {
        self.with_cache(|cache, ctx| cache.start_term(ctx));
        lock(&self.claims).start_term();
        async {
            let quotas = self.limits.as_ref().map(|limits| self.enforce_quotas(limits));
            tokio::join!(
                OptionFuture::from(quotas),
                self.drive_kueue(),
                self.expire_marks(),
                self.write()
            );
        }
    }

    /// Waits until all nodes and pods have been listed. Before that, allocations are unknown.
    pub async fn synced(&self) {
        while !lock(&self.cache).is_synced() {
            self.has_synced.notified().await;
        }
    }

    fn with_cache<T>(&self, change: impl FnOnce(&mut NodeCache, &Context) -> T) -> T {
        let (config, mut cache) = (self.env.config.get(), lock(&self.cache));
        let (ctx, was_synced) = (self.env.context(&config), cache.is_synced());
        let outcome = change(&mut cache, &ctx);
        if cache.has_work() && !ctx.is_lease_in_doubt {
            self.throttle.wake();
        }
        if cache.is_synced() && !was_synced {
            tracing::info!("all nodes and pods have been listed");
            self.has_synced.notify_one();
        }
        outcome
    }
}

impl Scheduler for KubernetesController {
    fn kind(&self) -> SchedulerKind {
        SchedulerKind::Kubernetes
    }

    fn nodes(&self) -> Vec<String> {
        lock(&self.cache).managed_nodes()
    }

    fn view(&self, node: &str) -> Option<NodeView> {
        self.with_cache(|cache, ctx| cache.view(node, ctx))
    }

    fn set_desired(&self, node: &str, desired: DesiredState) {
        self.with_cache(|cache, ctx| cache.set_desired(node, desired, ctx));
    }

    fn problems(&self) -> Vec<String> {
        [&self.node_watch_fault, &self.pod_watch_fault, &self.write_fault, &self.quota_fault]
            .into_iter()
            .filter_map(FaultLatch::text)
            .chain(self.kueue.problems())
            .collect()
    }
}
