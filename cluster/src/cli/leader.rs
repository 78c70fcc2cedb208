//! A term as the leader. Each starts from nothing.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use futures::future::OptionFuture;
use kube::Client;
use tracing::{info, warn};

use crate::kubernetes::control::{Cluster, Lease};
use crate::lock;
use crate::reporter::Shared;
use crate::reporter::fleet::Fleet;
use crate::scheduler::Scheduler;
use crate::yarn::api::Api;
use crate::yarn::control::Yarn;

pub async fn contend(
    lease: &mut Lease,
    client: &Client,
    yarn: Option<&Arc<Api>>,
    shared: &Arc<Shared>,
) {
    loop {
        // With YARN, the last leader goes on while nobody can say, and the links must be sent to it.
        let on_news = |is_held: Option<bool>| {
            shared.has_leader_elsewhere.store(is_held.unwrap_or(yarn.is_some()), Ordering::Relaxed)
        };
        lease.acquire(on_news).await;
        shared.is_lease_in_doubt.store(false, Ordering::Relaxed);
        // The API server may only just have come up, and the config with it.
        for _ in (0..5).take_while(|_| shared.config.get().is_stand_in) {
            tokio::time::sleep(Duration::from_secs(1)).await;
        }
        let cluster = Arc::new(Cluster::new(client.clone(), Arc::clone(shared)));
        let term = async {
            cluster.synced().await;
            lead(shared, Some(Arc::clone(&cluster)), yarn).await;
        };
        let tenure = hold(lease, yarn.is_some(), shared);
        tokio::select! { () = tenure => {}, () = cluster.run() => {}, () = term => {} }
        *lock(&shared.fleet) = None;
        info!("standing by, as the Lease could not be renewed");
    }
}

/// An API server that is down must not stop YARN's capacity from following the nodes. So with YARN,
/// a term lasts until another replica is seen to hold the Lease.
async fn hold(lease: &mut Lease, has_yarn: bool, shared: &Shared) {
    loop {
        let is_lost = lease.hold().await;
        shared.is_lease_in_doubt.store(true, Ordering::Relaxed);
        if is_lost || !has_yarn {
            return;
        }
        warn!("leading for YARN alone, as the Lease could not be renewed");
        if !lease.regain().await {
            return;
        }
        shared.is_lease_in_doubt.store(false, Ordering::Relaxed);
        info!("leading for Kubernetes again");
    }
}

pub async fn lead(shared: &Arc<Shared>, cluster: Option<Arc<Cluster>>, yarn: Option<&Arc<Api>>) {
    let yarn = yarn.map(|api| Arc::new(Yarn::new(Arc::clone(api), Arc::clone(shared))));
    let schedulers: [Option<Arc<dyn Scheduler>>; 2] =
        [cluster.map(|cluster| cluster as _), yarn.clone().map(|yarn| yarn as _)];
    let schedulers = schedulers.into_iter().flatten().collect();
    let fleet = Arc::new(Fleet::new(shared.config.clone(), schedulers, Instant::now()));
    *lock(&shared.fleet) = Some(Arc::clone(&fleet));
    info!("leading");
    let reviews = async {
        loop {
            tokio::time::sleep(Duration::from_secs(1)).await;
            let fleet = Arc::clone(&fleet);
            let _ = tokio::task::spawn_blocking(move || fleet.review(Instant::now())).await;
        }
    };
    tokio::join!(reviews, OptionFuture::from(yarn.as_deref().map(Yarn::run)));
}
