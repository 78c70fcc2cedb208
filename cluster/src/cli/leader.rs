//! Leader election. A standby keeps only its watches on Kubernetes, so each term starts afresh.

use std::sync::Arc;
use std::time::Duration;

use futures::future::OptionFuture;
use tracing::{info, warn};

use crate::kubernetes::controller::{KubernetesController, LeaderElector};
use crate::reporter::Reporter;
use crate::scheduler::{Environment, Scheduler};
use crate::yarn::api::YarnClient;
use crate::yarn::controller::YarnController;

pub async fn run_election(
    lease: &mut LeaderElector,
    kubernetes: &Arc<KubernetesController>,
    yarn: Option<&Arc<YarnClient>>,
    reporter: &Reporter,
) {
    let env = &reporter.env;
    loop {
        // With YARN, the previous leader continues while the Lease is unreadable, so links are sent
        // on to it.
        let on_observed = |is_held: Option<bool>| {
            reporter.set_leader_elsewhere(is_held.unwrap_or(yarn.is_some()))
        };
        lease.acquire(on_observed).await;
        env.set_lease_in_doubt(false);
        // The API server may have only just started, so wait briefly for the ConfigMap to be read.
        for _ in (0..5).take_while(|_| env.config.get().is_fallback) {
            tokio::time::sleep(Duration::from_secs(1)).await;
        }
        let writing = kubernetes.start_term();
        let leading = async {
            kubernetes.synced().await;
            lead(reporter, Some(Arc::clone(kubernetes)), yarn).await;
        };
        let renewal = keep_lease(lease, yarn.is_some(), env);
        tokio::select! { () = renewal => {}, () = writing => {}, () = leading => {} }
        reporter.step_down();
        info!("standing by, as the Lease could not be renewed");
    }
}

/// Returns when the term ends. YARN must still be resized while the API server is down, so with
/// YARN a term lasts until another replica is seen to hold the Lease.
async fn keep_lease(lease: &mut LeaderElector, has_yarn: bool, env: &Environment) {
    loop {
        let is_lost = lease.renew_until_lost().await;
        env.set_lease_in_doubt(true);
        if is_lost || !has_yarn {
            return;
        }
        warn!("leading for YARN alone, as the Lease could not be renewed");
        if !lease.reacquire().await {
            return;
        }
        env.set_lease_in_doubt(false);
        info!("leading for Kubernetes again");
    }
}

pub async fn lead(
    reporter: &Reporter,
    kubernetes: Option<Arc<KubernetesController>>,
    yarn: Option<&Arc<YarnClient>>,
) {
    let yarn =
        yarn.map(|api| Arc::new(YarnController::new(Arc::clone(api), Arc::clone(&reporter.env))));
    let schedulers: [Option<Arc<dyn Scheduler>>; 2] =
        [kubernetes.map(|kubernetes| kubernetes as _), yarn.clone().map(|yarn| yarn as _)];
    let schedulers = schedulers.into_iter().flatten().collect();
    tokio::join!(
        reporter.lead(schedulers),
        OptionFuture::from(yarn.as_deref().map(YarnController::run))
    );
}
