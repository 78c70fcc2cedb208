//! On a MultiKueue manager, what is lent is the sum of the quotas of its workers.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, ensure};
use kube::Client;
use kube::api::ListParams;
use kube::config::{KubeConfigOptions, Kubeconfig};

use super::tenant::{self, Tenant};
use crate::kubernetes::{client_of, list};
use crate::scheduler::Amount;

/// A worker that is down delays the others' figures by this much.
const TIMEOUT: Duration = Duration::from_secs(3);

pub struct Workers {
    /// It has a kubeconfig for each. They may change at any time, as those of a mounted Secret do.
    dir: PathBuf,
    by_file: BTreeMap<PathBuf, Worker>,
}

struct Worker {
    /// With the kubeconfig that it was made from.
    client: Option<(Vec<u8>, Client)>,
    quota: Option<Amount>,
    /// If it has never answered, this is when it was first asked.
    answered_at: Instant,
}

impl Workers {
    pub fn new(dir: PathBuf) -> Workers {
        Workers { dir, by_file: BTreeMap::new() }
    }

    /// Asks them all. The error names the first that has failed.
    pub async fn poll(&mut self) -> Result<()> {
        let files = kubeconfigs_in(&self.dir).with_context(|| format!("{:?}", self.dir))?;
        self.by_file.retain(|file, _| files.contains(file));
        for file in files {
            let new = || Worker { client: None, quota: None, answered_at: Instant::now() };
            self.by_file.entry(file).or_insert_with(new);
        }
        let polls = self.by_file.iter_mut().map(|(file, worker)| async {
            let outcome = tokio::time::timeout(TIMEOUT, worker.poll(file)).await;
            let outcome = outcome.unwrap_or_else(|_| Err(anyhow!("it did not answer")));
            outcome.with_context(|| format!("{:?}", file.file_name().unwrap_or_default()))
        });
        futures::future::join_all(polls).await.into_iter().collect()
    }

    /// A worker that has been silent for `stale_after` lends nothing. Until then it lends what it last
    /// did, and the sum is `None` if that is unknown.
    pub fn lent(&self, stale_after: Duration) -> Option<Amount> {
        let fresh = self.by_file.values().filter(|it| it.answered_at.elapsed() < stale_after);
        fresh.map(|worker| worker.quota).sum::<Option<_>>().filter(|_| !self.by_file.is_empty())
    }
}

fn kubeconfigs_in(dir: &Path) -> Result<Vec<PathBuf>> {
    let files = giveway_common::files::visible_entries(dir)?;
    ensure!(!files.is_empty(), "it has no kubeconfig");
    Ok(files)
}

impl Worker {
    async fn poll(&mut self, file: &Path) -> Result<()> {
        let text = std::fs::read(file)?;
        let client = match &self.client {
            Some((known, client)) if *known == text => client.clone(),
            _ => {
                // The parser's own error can quote a line of the file, which may be a token.
                let kubeconfig =
                    Kubeconfig::read_from(file).ok().context("it is not a kubeconfig")?;
                let options = KubeConfigOptions::default();
                let client =
                    client_of(kube::Config::from_custom_kubeconfig(kubeconfig, &options).await?)?;
                self.client.insert((text, client)).1.clone()
            }
        };
        let tenants = list(&tenant::all(&client), &ListParams::default(), Tenant::of).await?;
        self.quota = Some(tenants.iter().map(|tenant| tenant.quota).sum());
        self.answered_at = Instant::now();
        Ok(())
    }
}
