//! Follows the config as it is edited. A bad edit leaves the old one in force.

use std::path::PathBuf;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use anyhow::{Context, Result};
use giveway_common::syntax;
use giveway_common::text::printable;
use k8s_openapi::api::core::v1::ConfigMap;
use kube::Api;
use tracing::info;

use super::Config;
use crate::kubernetes::in_time;
use crate::lock;
use giveway_common::fault::FaultLatch;

const KEY: &str = "cluster.toml";
const PERIOD: Duration = Duration::from_secs(2);

pub enum Source {
    Defaults,
    File(PathBuf),
    /// A mounted ConfigMap lags by a minute, which is too slow for `drain`.
    ConfigMap(Box<Api<ConfigMap>>, String),
}

#[derive(Clone)]
pub struct Live {
    config: Arc<Mutex<Arc<Config>>>,
    pub trouble: FaultLatch,
}

impl Source {
    async fn read(&self) -> Result<String> {
        match self {
            Source::Defaults => Ok(String::new()),
            Source::File(path) => syntax::read(path),
            Source::ConfigMap(api, name) => {
                let text = in_time(api.get(name)).await?.data.and_then(|mut data| data.remove(KEY));
                syntax::decode(text.with_context(|| format!("it has no key {KEY}"))?.into_bytes())
            }
        }
    }

    fn name(&self) -> String {
        match self {
            Source::Defaults => String::new(),
            Source::File(path) => printable(path),
            Source::ConfigMap(_, name) => format!("the ConfigMap {}", printable(name)),
        }
    }

    async fn refresh(&self, live: &Live, in_force: &mut Option<String>) -> Result<()> {
        let text = self.read().await.with_context(|| self.name())?;
        if in_force.as_ref() != Some(&text) {
            live.set(Config::parse(&text).with_context(|| self.name())?);
            in_force.replace(text).inspect(|_| info!("reloaded the config"));
        }
        Ok(())
    }

    /// A bad config at the start is an error, unless the program `must_run`. In a cluster it must: a
    /// bad edit goes unnoticed until a pod restarts, and pods restart at any time.
    pub async fn follow(self, must_run: bool) -> Result<Live> {
        let (live, mut in_force) = (Live::of(Config::stand_in()), None);
        match self.refresh(&live, &mut in_force).await {
            outcome if must_run => drop(live.trouble.check(outcome)),
            outcome => outcome?,
        }
        let follower = live.clone();
        tokio::spawn(async move {
            loop {
                tokio::time::sleep(PERIOD).await;
                follower.trouble.check(self.refresh(&follower, &mut in_force).await);
            }
        });
        Ok(live)
    }
}

impl Live {
    pub fn of(config: Config) -> Live {
        Live {
            config: Arc::new(Arc::new(config).into()),
            trouble: FaultLatch::new("read the config"),
        }
    }

    pub fn get(&self) -> Arc<Config> {
        Arc::clone(&lock(&self.config))
    }

    pub fn set(&self, config: Config) {
        *lock(&self.config) = Arc::new(config);
    }
}
