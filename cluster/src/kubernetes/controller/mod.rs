//! The Kubernetes controller, which runs in the reporter. It reconciles each Node's batch resources
//! with their desired state, and evicts pods.
//!
//! Watch events and desired states go into the `cache`. `plan` decides what a node needs next, and
//! the `writer` applies the most urgent actions at a limited rate.

mod cache;
mod eviction;
mod info;
mod lease;
mod plan;
mod quota;
mod quota_writer;
#[cfg(test)]
pub mod simulated;
mod tokens;
mod uninstall;
mod writer;

use std::sync::{Arc, Mutex};
use std::time::Duration;

use futures::future::OptionFuture;
use giveway_common::fault::FaultLatch;
use kube::Client;
use kube::runtime::watcher::Config;
use tokio::sync::Notify;

use cache::NodeCache;
pub use lease::LeaderElector;
use quota::Claims;
pub use tokens::ServiceAccountTokens;
pub use uninstall::uninstall;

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
    throttle: Throttle,
    has_synced: Notify,
    node_watch_fault: FaultLatch,
    pod_watch_fault: FaultLatch,
    write_fault: FaultLatch,
    quota_fault: FaultLatch,
}

impl KubernetesController {
    pub fn new(client: Client, env: Arc<Environment>) -> KubernetesController {
        KubernetesController {
            client,
            env,
            cache: Mutex::default(),
            claims: Mutex::default(),
            throttle: Throttle::default(),
            has_synced: Notify::new(),
            node_watch_fault: FaultLatch::new("watch the nodes"),
            pod_watch_fault: FaultLatch::new("watch the pods"),
            write_fault: FaultLatch::new("write to Kubernetes"),
            quota_fault: FaultLatch::new("let a pod into its quota"),
        }
    }

    /// Runs until it is dropped, which stops every watch and write. Without the webhook, there are no `limits`.
    pub async fn run(&self, limits: Option<&NamespaceLimits>) {
        let nodes = watch(
            info::all_nodes(self.client.clone()),
            Config::default(),
            &self.node_watch_fault,
            |event| {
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
                        if limits.is_some() {
                            lock(&self.claims).on_pod_event(&event);
                        }
                        self.with_cache(|cache, ctx| cache.on_pod_event(event, ctx));
                    },
                );
                tokio::select! { () = watching => {}, () = unchanged => {} }
            }
        };
        let quotas = OptionFuture::from(limits.map(|limits| self.enforce_quotas(limits)));
        tokio::join!(nodes, pods, quotas, self.write());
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
            .collect()
    }
}
