//! The reporter receives every node's reports, and tells each scheduler what to advertise. It stores
//! nothing: a new leader learns the state of the fleet from the next reports.

pub mod fleet;
mod listener;
mod metrics;
pub mod overview;
mod routes;
pub mod split;
pub mod tls;

use std::net::SocketAddr;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use giveway_common::fault::FaultLatch;
use rustls::server::ResolvesServerCert;
use tokio::net::TcpListener;
use tracing::info;

use fleet::Fleet;
use routes::AppState;

use crate::auth::TokenAuthenticator;
use crate::config::LiveConfig;
use crate::lock;
use crate::scheduler::{Environment, Scheduler};

const RESYNC_PERIOD: Duration = Duration::from_secs(1);

/// One replica of the reporter, which either leads or stands by.
pub struct Reporter {
    identity: String,
    pub env: Arc<Environment>,
    pub webhook_fault: FaultLatch,
    /// This is present only while the replica leads.
    fleet: Mutex<Option<Arc<Fleet>>>,
    /// Whether another replica has recently renewed the Lease.
    has_leader_elsewhere: AtomicBool,
}

impl Reporter {
    pub fn new(identity: String, config: LiveConfig) -> Reporter {
        let (fleet, has_leader_elsewhere) = Default::default();
        let webhook_fault = FaultLatch::new("publish the webhook's certificate");
        Reporter {
            identity,
            env: Arc::new(Environment::new(config)),
            webhook_fault,
            fleet,
            has_leader_elsewhere,
        }
    }

    /// Binds both listeners, and serves them in the background.
    pub async fn serve(
        self: &Arc<Self>,
        public: SocketAddr,
        local: SocketAddr,
        acceptor: tls::Acceptor,
        tokens: Option<Arc<dyn TokenAuthenticator>>,
    ) -> Result<()> {
        let router = AppState::router(Arc::clone(self), tokens);
        let cannot = |address| format!("cannot listen on {address}");
        let public = listener::bind(public).with_context(|| cannot(public))?;
        let local = TcpListener::bind(local).await.with_context(|| cannot(local))?;
        info!(identity = self.identity, address = %public.local_addr()?, "the reporter is running");
        tokio::spawn(listener::serve(public, Some(acceptor), listener::OF_LINKS, router.clone()));
        tokio::spawn(listener::serve(local, None, listener::OF_LOOPBACK, router));
        Ok(())
    }

    /// Starts to accept reports, and resyncs the fleet until this future is dropped.
    pub async fn lead(&self, schedulers: Vec<Arc<dyn Scheduler>>) {
        let fleet = Arc::new(Fleet::new(self.env.config.clone(), schedulers, Instant::now()));
        *lock(&self.fleet) = Some(Arc::clone(&fleet));
        info!("leading");
        loop {
            tokio::time::sleep(RESYNC_PERIOD).await;
            let fleet = Arc::clone(&fleet);
            let _ = tokio::task::spawn_blocking(move || fleet.resync(Instant::now())).await;
        }
    }

    /// Stops accepting reports, and forgets the fleet.
    pub fn step_down(&self) {
        *lock(&self.fleet) = None;
    }

    pub fn set_leader_elsewhere(&self, is_elsewhere: bool) {
        self.has_leader_elsewhere.store(is_elsewhere, Ordering::Relaxed);
    }
}

/// Binds the webhook's listener, and serves it in the background.
pub fn serve_webhook(
    address: SocketAddr,
    certificates: Arc<dyn ResolvesServerCert>,
    router: axum::Router,
) -> Result<()> {
    let socket = listener::bind(address).with_context(|| format!("cannot listen on {address}"))?;
    let acceptor = tls::Acceptor::resolving(certificates)?;
    tokio::spawn(listener::serve(socket, Some(acceptor), listener::OF_API_SERVERS, router));
    Ok(())
}
