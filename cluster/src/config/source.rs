//! Reloads the config when it is edited. A bad edit leaves the previous config in force.
//!
//! The source is polled. File notifications would miss a directory that appears later and a
//! symlink whose target is elsewhere, and would report a file that an editor has only just emptied.

use std::path::PathBuf;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use anyhow::{Context, Result};
use giveway_common::fault::FaultLatch;
use giveway_common::syntax;
use giveway_common::text::printable;
use tracing::info;

use super::Config;
use crate::lock;

const PERIOD: Duration = Duration::from_secs(2);

/// Where the config's text comes from.
pub trait Source: Send + Sync + 'static {
    /// Names the source in error messages.
    fn name(&self) -> String;

    fn read(&self) -> impl Future<Output = Result<String>> + Send;
}

/// A config file. Without a path, every setting has its default.
pub struct FileSource(pub Option<PathBuf>);

impl Source for FileSource {
    fn name(&self) -> String {
        self.0.as_ref().map(printable).unwrap_or_default()
    }

    async fn read(&self) -> Result<String> {
        self.0.as_deref().map_or(Ok(String::new()), syntax::read)
    }
}

/// A handle to the config that is currently in force.
#[derive(Clone)]
pub struct LiveConfig {
    config: Arc<Mutex<Arc<Config>>>,
    pub fault: FaultLatch,
}

impl LiveConfig {
    pub fn new(config: Config) -> LiveConfig {
        LiveConfig {
            config: Arc::new(Arc::new(config).into()),
            fault: FaultLatch::new("read the config"),
        }
    }

    /// Loads the config, and keeps reloading it in the background. A bad config at the start is an
    /// error unless `must_run` is set. Kubernetes needs that, because a pod can restart at any time
    /// after a bad edit.
    pub async fn watch(source: impl Source, must_run: bool) -> Result<LiveConfig> {
        let (live, mut in_force) = (LiveConfig::new(Config::fallback()), None);
        match live.reload(&source, &mut in_force).await {
            outcome if must_run => drop(live.fault.check(outcome)),
            outcome => outcome?,
        }
        let handle = live.clone();
        tokio::spawn(async move {
            loop {
                tokio::time::sleep(PERIOD).await;
                handle.fault.check(handle.reload(&source, &mut in_force).await);
            }
        });
        Ok(live)
    }

    async fn reload(&self, source: &impl Source, in_force: &mut Option<String>) -> Result<()> {
        let text = source.read().await.with_context(|| source.name())?;
        if in_force.as_ref() != Some(&text) {
            self.set(Config::parse(&text).with_context(|| source.name())?);
            in_force.replace(text).inspect(|_| info!("reloaded the config"));
        }
        Ok(())
    }

    pub fn get(&self) -> Arc<Config> {
        Arc::clone(&lock(&self.config))
    }

    pub fn set(&self, config: Config) {
        *lock(&self.config) = Arc::new(config);
    }
}
