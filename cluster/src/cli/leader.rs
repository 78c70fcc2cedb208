//! A term as the leader. Each starts from nothing.

use std::sync::Arc;
use std::time::Duration;

use futures::future::OptionFuture;
use kube::Client;
use tracing::{info, warn};

use crate::kubernetes::control::{Cluster, Lease};

use crate::reporter::Reporter;

use crate::scheduler::{Environment, Scheduler};
use crate::yarn::api::Api;
use crate::yarn::control::Yarn;

pub async fn contend(
    lease: &mut Lease,
    client: &Client,
    yarn: Option<&Arc<Api>>,
    reporter: &Reporter,
) {
    let shared = &reporter.shared;
    loop {
        // With YARN, the last leader goes on while nobody can say, and the links must be sent to it.
        let on_news = |is_held: Option<bool>| {
            reporter.set_leader_elsewhere(is_held.unwrap_or(yarn.is_some()))
        };
        lease.acquire(on_news).await;
        shared.set_lease_in_doubt(false);
        // The API server may only just have come up, and the config with it.
        for _ in (0..5).take_while(|_| shared.config.get().is_stand_in) {
            tokio::time::sleep(Duration::from_secs(1)).await;
        }
        let cluster = Arc::new(Cluster::new(client.clone(), Arc::clone(shared)));
        let term = async {
            cluster.synced().await;
            lead(reporter, Some(Arc::clone(&cluster)), yarn).await;
        };
        let tenure = hold(lease, yarn.is_some(), shared);
        tokio::select! { () = tenure => {}, () = cluster.run() => {}, () = term => {} }
        reporter.step_down();
        info!("standing by, as the Lease could not be renewed");
    }
}

/// An API server that is down must not stop YARN's capacity from following the nodes. So with YARN,
/// a term lasts until another replica is seen to hold the Lease.
async fn hold(lease: &mut Lease, has_yarn: bool, shared: &Environment) {
    loop {
        let is_lost = lease.hold().await;
        shared.set_lease_in_doubt(true);
        if is_lost || !has_yarn {
            return;
        }
        warn!("leading for YARN alone, as the Lease could not be renewed");
        if !lease.regain().await {
            return;
        }
        shared.set_lease_in_doubt(false);
        info!("leading for Kubernetes again");
    }
}

pub async fn lead(reporter: &Reporter, cluster: Option<Arc<Cluster>>, yarn: Option<&Arc<Api>>) {
    let yarn = yarn.map(|api| Arc::new(Yarn::new(Arc::clone(api), Arc::clone(&reporter.shared))));
    let schedulers: [Option<Arc<dyn Scheduler>>; 2] =
        [cluster.map(|cluster| cluster as _), yarn.clone().map(|yarn| yarn as _)];
    let schedulers = schedulers.into_iter().flatten().collect();
    tokio::join!(reporter.lead(schedulers), OptionFuture::from(yarn.as_deref().map(Yarn::run)));
}
