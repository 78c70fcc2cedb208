//! The Kubernetes integration. `host` runs in the link, and `controller` and `webhook` run in the
//! reporter. All classify pods with `class`.

mod antagonists;
mod class;
pub mod config_map;
pub mod controller;
pub mod hand_over;
pub mod host;
pub mod namespaces;
mod pod;
mod quantity;
mod slim;
pub mod webhook;

use std::fmt::Debug;
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use futures::StreamExt;
use giveway_common::fault::FaultLatch;
use kube::api::ListParams;
use kube::runtime::watcher::{self, Event};
use kube::{Api, Client, Resource};
use serde::de::DeserializeOwned;

const BATCH_CPU: &str = "kubernetes.io/batch-cpu";
const BATCH_MEMORY: &str = "kubernetes.io/batch-memory";
/// The name of a scheduling gate, and of the annotation that stays when the gate is lifted.
const QUOTA_GATE: &str = "giveway/quota";
const TIMEOUT: Duration = Duration::from_secs(10);
/// A watch that has been silent for longer is started again, in case its connection is dead.
const WATCH_SECONDS: u32 = 60;
const PAGE: u32 = 500;
const WATCH_PAUSE: Duration = Duration::from_secs(2);

pub async fn connect() -> Result<Client> {
    client_of(kube::Config::infer().await.context("cannot find a Kubernetes cluster")?)
}

fn client_of(mut config: kube::Config) -> Result<Client> {
    // kube's own retries would bypass the limit on writes, and would keep repeating a refused
    // eviction.
    config.default_retry = false;
    config.connect_timeout = Some(TIMEOUT);
    // Without this, a list could wait forever on a server that has vanished.
    config.read_timeout = Some(Duration::from_secs(WATCH_SECONDS.into()) + 2 * TIMEOUT);
    Ok(config.try_into()?)
}

/// Awaits an API call with a timeout. An error includes the API server's message.
async fn with_timeout<T>(call: impl Future<Output = kube::Result<T>>) -> Result<T> {
    match tokio::time::timeout(TIMEOUT, call).await.context("the API server did not answer")? {
        Err(kube::Error::Api(status)) => Err(anyhow!(ApiError(*status))),
        other => Ok(other?),
    }
}

#[derive(Debug)]
struct ApiError(kube::core::Status);

impl std::fmt::Display for ApiError {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&self.0.message)?;
        let mut causes = self.0.details.iter().flat_map(|details| &details.causes);
        causes.try_for_each(|cause| write!(f, " {}", cause.message))
    }
}

/// The HTTP status with which the API refused a call.
fn status_code(error: &anyhow::Error) -> Option<u16> {
    error.downcast_ref().map(|ApiError(status)| status.code)
}

/// Keeps only what `keep` makes of each object, a page at a time.
async fn list<K, T>(
    api: &Api<K>,
    which: &ListParams,
    keep: impl Fn(K) -> Option<T>,
) -> Result<Vec<T>>
where
    K: Clone + DeserializeOwned + Debug,
{
    let (mut which, mut all) = (which.clone().limit(PAGE), Vec::new());
    loop {
        let page = with_timeout(api.list(&which)).await?;
        all.extend(page.items.into_iter().filter_map(&keep));
        which.continue_token = page.metadata.continue_.filter(|token| !token.is_empty());
        if which.continue_token.is_none() {
            return Ok(all);
        }
    }
}

/// Passes each watch event to `on_event`, and retries forever.
async fn watch<K>(
    api: Api<K>,
    config: watcher::Config,
    fault: &FaultLatch,
    mut on_event: impl FnMut(Event<K>),
) where
    K: Resource + Clone + DeserializeOwned + Debug + Send + 'static,
{
    let mut events = watcher::watcher(api, config.timeout(WATCH_SECONDS)).boxed();
    let mut has_failed = false;
    loop {
        // A resumed watch is silent until something changes, so silence clears the fault.
        let event = match tokio::time::timeout(2 * TIMEOUT, events.next()).await {
            Ok(Some(event)) => event,
            Ok(None) => return,
            Err(_) => {
                if std::mem::take(&mut has_failed) {
                    fault.check(anyhow::Ok(()));
                }
                continue;
            }
        };
        match event {
            // `Init` comes before any request is made, so it does not prove that the watch works.
            Ok(Event::Init) => on_event(Event::Init),
            event => match fault.check(event) {
                Some(event) => on_event(event),
                None => {
                    has_failed = true;
                    tokio::time::sleep(WATCH_PAUSE.mul_f64(0.5 + fastrand::f64())).await;
                }
            },
        }
    }
}
