//! In the reporter: keeps each Node's batch resources at its order, and evicts.
//!
//! Watches and orders go into the `ledger`. `plan` says what a node needs next, and the `writer`
//! does the most urgent of that, at a limited rate.

mod facts;
mod lease;
mod ledger;
mod plan;
#[cfg(test)]
pub mod simulated;
mod tokens;
mod writer;

use std::sync::{Arc, Mutex};
use std::time::Duration;

use kube::Client;
use tokio::sync::Notify;

pub use lease::Lease;
use ledger::Ledger;

pub use tokens::Tokens;

use super::{pod, watch};
use crate::config::SchedulerKind;
use crate::lock;
use crate::scheduler::{Environment, Order, Pace, Scheduler, Setting, View};
use giveway_common::fault::FaultLatch;

pub struct Cluster {
    client: Client,
    shared: Arc<Environment>,
    ledger: Mutex<Ledger>,
    pace: Pace,
    has_synced: Notify,
    node_watch_fault: FaultLatch,
    pod_watch_fault: FaultLatch,
    write_fault: FaultLatch,
}

impl Cluster {
    pub fn new(client: Client, shared: Arc<Environment>) -> Cluster {
        Cluster {
            client,
            shared,
            ledger: Mutex::default(),
            pace: Pace::default(),
            has_synced: Notify::new(),
            node_watch_fault: FaultLatch::new("watch the nodes"),
            pod_watch_fault: FaultLatch::new("watch the pods"),
            write_fault: FaultLatch::new("write to Kubernetes"),
        }
    }

    /// Never ends. Dropping it stops every watch and write.
    pub async fn run(&self) {
        let nodes =
            watch(facts::all_nodes(self.client.clone()), "", &self.node_watch_fault, |event| {
                self.edit(|ledger, setting| ledger.learn_of_node(event, setting));
            });

        let pods = async {
            // Only batch pods are kept, so a change in which are batch takes a fresh list.
            loop {
                let qos = self.shared.config.get().kubernetes.qos;
                let unchanged = async {
                    while self.shared.config.get().kubernetes.qos == qos {
                        tokio::time::sleep(Duration::from_secs(1)).await;
                    }
                };
                let watching = watch(
                    pod::all(self.client.clone()),
                    pod::LIVING,
                    &self.pod_watch_fault,
                    |event| {
                        self.edit(|ledger, setting| ledger.learn_of_pod(event, setting));
                    },
                );
                tokio::select! { () = watching => {}, () = unchanged => {} }
            }
        };
        tokio::join!(nodes, pods, self.write());
    }

    /// Until every node and pod is known, nobody can say what is allocated.
    pub async fn synced(&self) {
        while !lock(&self.ledger).is_synced() {
            self.has_synced.notified().await;
        }
    }

    fn edit<T>(&self, change: impl FnOnce(&mut Ledger, &Setting) -> T) -> T {
        let (config, mut ledger) = (self.shared.config.get(), lock(&self.ledger));
        let (setting, was_synced) = (self.shared.setting(&config), ledger.is_synced());
        let outcome = change(&mut ledger, &setting);
        if ledger.has_work() && !setting.is_lease_in_doubt {
            self.pace.wake();
        }
        if ledger.is_synced() && !was_synced {
            self.has_synced.notify_one();
        }
        outcome
    }
}

impl Scheduler for Cluster {
    fn kind(&self) -> SchedulerKind {
        SchedulerKind::Kubernetes
    }

    fn nodes(&self) -> Vec<String> {
        lock(&self.ledger).managed_nodes()
    }

    fn view(&self, node: &str) -> Option<View> {
        self.edit(|ledger, setting| ledger.view(node, setting))
    }

    fn instruct(&self, node: &str, order: Order) {
        self.edit(|ledger, setting| ledger.instruct(node, order, setting));
    }

    fn problems(&self) -> Vec<String> {
        [&self.node_watch_fault, &self.pod_watch_fault, &self.write_fault]
            .into_iter()
            .filter_map(FaultLatch::text)
            .collect()
    }
}
