//! `giveway-cluster reporter`. All that it knows, it learns again from the next reports.

pub mod fleet;
mod listener;
mod metrics;
pub mod overview;
mod routes;
pub mod split;
mod tls;

use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use clap::Args;
use kube::Api;
use tokio::net::TcpListener;
use tracing::info;

use fleet::Fleet;
use routes::Office;

use crate::cli::{leader, stop_signal};
use crate::config::{Config, Live, Source};
use crate::kubernetes::control::{Lease, Tokens};
use crate::scheduler::{Budget, Setting, Tally};
use crate::{kubernetes, lock, yarn};

#[derive(Args)]
pub struct Options {
    /// Where to listen with TLS. Every route there needs a token or a client certificate
    #[arg(long, value_name = "ADDRESS", default_value = "0.0.0.0:9724")]
    listen: SocketAddr,
    /// Where on loopback to serve the status and metrics to anyone
    #[arg(long, value_name = "ADDRESS", default_value = "127.0.0.1:9725")]
    local_listen: SocketAddr,
    #[command(flatten)]
    tls: tls::Files,
    /// The cluster's config. Edits take effect within seconds
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    /// Offer the capacity to Kubernetes, and take links' tokens
    #[arg(long)]
    kubernetes: bool,
    /// Read the config from the key cluster.toml of this ConfigMap
    #[arg(long, value_name = "NAME", requires = "kubernetes", conflicts_with = "config")]
    config_map: Option<String>,
    /// The Lease that replicas contend for
    #[arg(long, value_name = "NAME", default_value = "giveway")]
    lease: String,
    /// The links' service account, in the reporter's own namespace
    #[arg(long, value_name = "NAME", default_value = "giveway-link")]
    link_account: String,
    #[command(flatten)]
    pub yarn: yarn::api::Access,
}

/// What outlasts a term as the leader.
pub struct Shared {
    pub identity: String,
    pub config: Live,
    pub budget: Budget,
    pub tally: Tally,
    /// Present while this replica leads.
    pub fleet: Mutex<Option<Arc<Fleet>>>,
    /// Another replica has lately renewed the Lease.
    pub has_leader_elsewhere: AtomicBool,
    /// This replica leads on for YARN, though it cannot renew the Lease.
    pub is_lease_in_doubt: AtomicBool,
}

impl Shared {
    pub fn new(identity: String, config: Live) -> Arc<Shared> {
        let (budget, tally, fleet, has_leader_elsewhere, is_lease_in_doubt) = Default::default();
        Arc::new(Shared {
            identity,
            config,
            budget,
            tally,
            fleet,
            has_leader_elsewhere,
            is_lease_in_doubt,
        })
    }

    pub fn setting<'a>(&self, config: &'a Config) -> Setting<'a> {
        let now = Instant::now();
        Setting {
            config,
            now,
            may_evict: self.budget.spent(now) < config.fleet.evictions_per_minute.0,
            is_lease_in_doubt: self.is_lease_in_doubt.load(Ordering::Relaxed),
        }
    }
}

pub async fn run(options: Options) -> Result<()> {
    ensure!(
        options.kubernetes || options.tls.client_ca.is_some(),
        "no node could prove who it is: give --kubernetes or --client-ca"
    );
    ensure!(
        options.local_listen.ip().is_loopback(),
        "--local-listen has no authentication, so it must be on loopback"
    );
    let acceptor = tls::Acceptor::follow(options.tls)?;
    let yarn = options.yarn.open()?.map(Arc::new);
    let client = if options.kubernetes { Some(kubernetes::connect().await?) } else { None };
    let source = match (options.config, options.config_map.zip(client.clone())) {
        (Some(file), _) => Source::File(file),
        (_, Some((name, client))) => {
            Source::ConfigMap(Api::default_namespaced(client).into(), name)
        }
        _ => Source::Defaults,
    };
    let identity = format!("{}_{:08x}", crate::cli::host_name()?, fastrand::u32(..));
    let shared = Shared::new(identity, source.follow(options.kubernetes).await?);

    let tokens = client.clone().map(|client| Tokens::follow(client, &options.link_account));
    let router = Office::router(Arc::clone(&shared), tokens);
    let cannot = |address| format!("cannot listen on {address}");
    let public = listener::bind(options.listen).with_context(|| cannot(options.listen))?;
    let local = TcpListener::bind(options.local_listen).await;
    let local = local.with_context(|| cannot(options.local_listen))?;
    info!(identity = shared.identity, address = %public.local_addr()?, "the reporter is running");
    tokio::spawn(listener::serve(public, Some(acceptor), router.clone()));
    tokio::spawn(listener::serve(local, None, router));

    let Some(client) = client else {
        let term = leader::lead(&shared, None, yarn.as_ref());
        return tokio::select! { () = term => Ok(()), stop = stop_signal() => stop };
    };
    let mut lease = Lease::new(client.clone(), options.lease, shared.identity.clone());
    let terms = leader::contend(&mut lease, &client, yarn.as_ref(), &shared);
    tokio::select! { () = terms => {}, stop = stop_signal() => stop? }
    *lock(&shared.fleet) = None;
    lease.release().await;
    Ok(())
}
