//! `giveway-cluster reporter`: its flags, and the choice of schedulers.

use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Result, ensure};
use clap::Args;

use super::{host_name, leader, stop_signal};
use crate::config::{FileSource, LiveConfig};
use crate::kubernetes::config_map::ConfigMapSource;
use crate::kubernetes::controller::{KubernetesController, LeaderElector, ServiceAccountTokens};
use crate::kubernetes::namespaces::NamespaceLimits;
use crate::kubernetes::webhook::{self, Certificates};
use crate::reporter::{self, Reporter, tls};
use crate::{kubernetes, yarn};

#[derive(Args)]
pub struct ReporterOptions {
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
    /// Serve this MutatingWebhookConfiguration, behind a Service of the same name
    #[arg(long, value_name = "NAME", requires = "kubernetes")]
    webhook: Option<String>,
    /// Where the webhook listens. Most firewalls let an API server reach the kubelet's port
    #[arg(long, value_name = "ADDRESS", default_value = "0.0.0.0:10250")]
    webhook_listen: SocketAddr,
    /// The PriorityClass that the webhook gives to batch pods
    #[arg(long, value_name = "NAME", default_value = "giveway-batch")]
    priority_class: String,
    /// On a MultiKueue manager: a folder with a kubeconfig for each worker, whose quotas are added up
    #[arg(long, value_name = "FOLDER", requires = "kubernetes")]
    kueue_workers: Option<PathBuf>,
    #[command(flatten)]
    scratch: webhook::RemoteScratch,
    #[command(flatten)]
    pub yarn: yarn::api::YarnOptions,
}

pub async fn run(options: ReporterOptions) -> Result<()> {
    ensure!(
        options.kubernetes || options.tls.client_ca.is_some(),
        "no node could prove who it is: give --kubernetes or --client-ca"
    );
    ensure!(
        options.local_listen.ip().is_loopback(),
        "--local-listen has no authentication, so it must be on loopback"
    );
    let acceptor = tls::Acceptor::watch(options.tls)?;
    let yarn = options.yarn.into_client()?.map(Arc::new);
    let client = if options.kubernetes { Some(kubernetes::connect().await?) } else { None };
    let identity = format!("{}_{:08x}", host_name()?, fastrand::u32(..));
    let config = match options.config_map.zip(client.clone()) {
        Some((name, client)) => LiveConfig::watch(ConfigMapSource { client, name }, true).await?,
        None => LiveConfig::watch(FileSource(options.config), options.kubernetes).await?,
    };
    let reporter = Arc::new(Reporter::new(identity.clone(), config));
    let tokens = client
        .clone()
        .map(|client| ServiceAccountTokens::watch(client, &options.link_account) as _);
    reporter.serve(options.listen, options.local_listen, acceptor, tokens).await?;

    let Some(client) = client else {
        let leading = leader::lead(&reporter, None, yarn.as_ref());
        return tokio::select! { () = leading => Ok(()), stop = stop_signal() => stop };
    };
    let limits = options.webhook.is_some().then(|| NamespaceLimits::watch(&client));
    let env = Arc::clone(&reporter.env);
    let controller = Arc::new(KubernetesController::new(
        client.clone(),
        env,
        limits.clone(),
        options.kueue_workers,
    ));
    let watcher = Arc::clone(&controller);
    tokio::spawn(async move { watcher.watch().await });
    if let Some((name, limits)) = options.webhook.zip(limits) {
        let certificates =
            Certificates::rotate(client.clone(), name, reporter.webhook_fault.clone());
        let router = webhook::router(
            limits,
            options.priority_class,
            options.scratch,
            controller.antagonists.clone(),
        );
        reporter::serve_webhook(options.webhook_listen, certificates, router)?;
    }
    let mut lease = LeaderElector::new(client, options.lease, identity);
    let election = leader::run_election(&mut lease, &controller, yarn.as_ref(), &reporter);
    tokio::select! { () = election => {}, stop = stop_signal() => stop? }
    reporter.step_down();
    lease.release().await;
    Ok(())
}
