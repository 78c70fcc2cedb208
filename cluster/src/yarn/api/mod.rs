//! The client of the ResourceManager's API.

mod kerberos;
mod options;
mod responses;
mod rest;
mod rmadmin;
mod site;

use std::collections::HashMap;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use anyhow::{Context, Result, ensure};
use reqwest::StatusCode;
use serde_json::{Value, json};

pub use options::YarnOptions;
pub use responses::{NodeManager, NodeManagerState};
use rest::{Rest, status_of};
use rmadmin::Rmadmin;
use site::Site;

use super::YarnAmount;
use super::container::ContainerId;

const CLUSTER: &str = "ws/v1/cluster";
/// By default, a master may stay this long after its application has finished.
const MASTER_EXIT_TIMEOUT: Duration = Duration::from_secs(600);

pub struct YarnClient {
    rest: Rest,
    site: Option<Site>,
    rmadmin: Rmadmin,
    /// Hadoop is older than 3.3, so REST cannot resize a node, and overcommit does not preempt.
    is_legacy: AtomicBool,
}

/// The scheduling settings of the active ResourceManager.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct SchedulerSettings {
    /// A NodeManager that registers with less is told to shut down.
    pub minimum: YarnAmount,
    pub maximum: YarnAmount,
    /// YARN is known to place containers by vcores as well as by memory.
    pub counts_vcores: bool,
    pub can_preempt: bool,
    pub is_fair_scheduler: bool,
    /// Its list of applications leaves out those that the caller may not see.
    pub filters_applications: bool,
}

impl SchedulerSettings {
    /// Whether it is unsafe to make a node smaller than its usage.
    pub fn must_not_overfill(&self) -> bool {
        self.is_fair_scheduler && self.can_preempt
    }
}

/// YARN's `overCommitTimeout` in milliseconds: when to preempt containers that do not fit a new
/// size.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum OvercommitTimeout {
    /// The node's last deadline stands, and YARN never clears one that has passed.
    Unchanged = -1,
    Immediate = 0,
    /// The containers stay for 24 days. Their application masters get a preemption notice.
    Distant = 0x7fff_ffff,
}

#[derive(Clone, Copy, Default)]
pub struct Activity {
    /// A container or an application waits for room.
    pub has_pending_work: bool,
    pub has_applications: bool,
}

/// The containers of application masters, by the web address of their NodeManager.
pub type Masters = HashMap<String, Vec<ContainerId>>;

impl YarnClient {
    /// Finds the active ResourceManager, to which all other calls then go.
    pub async fn connect(&self) -> Result<SchedulerSettings> {
        let version = self.rest.find_active().await?;
        let is_legacy = is_before_3_3(&version);
        self.is_legacy.store(is_legacy, Ordering::Relaxed);
        let number = async |name: &str, default: u64| match self.property(name).await? {
            Some(text) => text
                .trim()
                .parse::<u32>()
                .map(u64::from)
                .with_context(|| format!("{name} is {text:?}")),
            None => Ok(default),
        };
        let size = async |bound: &str, mib, vcores| {
            anyhow::Ok(YarnAmount {
                mib: number(&format!("yarn.scheduler.{bound}-allocation-mb"), mib).await?,
                vcores: number(&format!("yarn.scheduler.{bound}-allocation-vcores"), vcores)
                    .await?,
            })
        };
        let scheduler = self.property("yarn.resourcemanager.scheduler.class").await?;
        let filter = self.property("yarn.webapp.filter-entity-list-by-user").await?;
        let calculator = self.property("yarn.scheduler.capacity.resource-calculator").await?;
        let is_fair_scheduler = scheduler.is_some_and(|class| class.contains("FairScheduler"));
        Ok(SchedulerSettings {
            minimum: size("minimum", 1024, 1).await?.max(YarnAmount { mib: 1, vcores: 1 }),
            maximum: size("maximum", 8192, 4).await?,
            counts_vcores: is_fair_scheduler
                || calculator.is_some_and(|class| class.contains("DominantResourceCalculator")),
            can_preempt: !is_legacy,
            is_fair_scheduler,
            filters_applications: filter
                .is_some_and(|text| text.trim().eq_ignore_ascii_case("true")),
        })
    }

    /// Reads a property from the ResourceManager, or else from the site files. The ResourceManager
    /// does not serve capacity-scheduler.xml.
    async fn property(&self, name: &str) -> Result<Option<String>> {
        let from_site = || self.site.as_ref().map_or(Ok(None), |site| site.get(name));
        match self.rest.get::<Value>(&format!("conf?name={name}")).await {
            Ok(response) => {
                let value = response["property"]["value"].as_str();
                Ok(Some(value.context("/conf gave no value")?.to_owned()))
            }
            Err(error) if status_of(&error).is_some_and(|status| status.is_client_error()) => {
                // A wrong guess at the minimum could shut down every NodeManager.
                let (value, may_guess) = (from_site()?, !name.contains("minimum-allocation"));
                let unknown =
                    || error.context(format!("{name} is unknown, and --yarn-site must set it"));
                if value.is_some() || may_guess { Ok(value) } else { Err(unknown()) }
            }
            Err(error) => Err(error),
        }
    }

    pub async fn nodes(&self) -> Result<Vec<NodeManager>> {
        let route = format!("{CLUSTER}/nodes?states=RUNNING,UNHEALTHY,DECOMMISSIONING");
        Ok(self.rest.get::<responses::Nodes>(&route).await?.into())
    }

    async fn counts<const N: usize>(&self, names: [&str; N]) -> Result<[u64; N]> {
        let response: Value = self.rest.get(&format!("{CLUSTER}/metrics")).await?;
        Ok(names.map(|name| response["clusterMetrics"][name].as_u64().unwrap_or(0)))
    }

    pub async fn activity(&self) -> Result<Activity> {
        let [containers, pending, running] =
            self.counts(["containersPending", "appsPending", "appsRunning"]).await?;
        Ok(Activity {
            has_pending_work: containers + pending > 0,
            has_applications: pending + running > 0,
        })
    }

    async fn applications(&self, filter: &str) -> Result<Vec<responses::App>> {
        // The server may cache the list by its query, so make each query unique.
        let limit = fastrand::u32(1 << 30..1 << 31);
        let route = format!("{CLUSTER}/apps?{filter}&deSelects=resourceRequests&limit={limit}");
        Ok(self.rest.get::<responses::Apps>(&route).await?.into())
    }

    /// A finished master counts until it exits, because YARN would preempt a newer master before
    /// it.
    pub async fn masters(&self, settings: &SchedulerSettings) -> Result<Masters> {
        let mut apps = self.applications("states=ACCEPTED,RUNNING").await?;
        if settings.filters_applications {
            let ([running], listed) = (self.counts(["appsRunning"]).await?, apps.len() as u64);
            ensure!(
                listed >= running,
                "YARN shows {listed} of {running} applications; add the reporter to yarn.admin.acl"
            );
        }
        let since =
            (SystemTime::now() - MASTER_EXIT_TIMEOUT).duration_since(UNIX_EPOCH)?.as_millis();
        apps.extend(
            self.applications(&format!("states=FINISHED&finishedTimeBegin={since}")).await?,
        );
        responses::masters(apps)
    }

    pub async fn is_running_on(&self, container: &ContainerId, node: &str) -> Result<bool> {
        let (application, attempt) = (container.application(), container.attempt());
        let route =
            format!("{CLUSTER}/apps/{application}/appattempts/{attempt}/containers/{container}");
        match self.rest.get::<Value>(&route).await {
            // Hadoop 3.5 wraps it, and earlier releases do not.
            Ok(response) => {
                let info = response.get("container").unwrap_or(&response);
                Ok(info["assignedNodeId"] == node && info["containerState"] != "COMPLETE")
            }
            Err(error) if status_of(&error) == Some(StatusCode::NOT_FOUND) => Ok(false),
            Err(error) => Err(error),
        }
    }

    /// A successful response means only that the change is queued.
    pub async fn resize(
        &self,
        node: &str,
        size: YarnAmount,
        overcommit: OvercommitTimeout,
    ) -> Result<()> {
        ensure!(is_node_id(node), "{node:?} is not a node's id");
        if self.is_legacy.load(Ordering::Relaxed) {
            return self.rmadmin.resize(node, size).await;
        }
        let resource = json!({ "memory": size.mib, "vCores": size.vcores });
        let body = json!({ "resource": resource, "overCommitTimeout": overcommit as i32 });
        self.rest.post(&format!("{CLUSTER}/nodes/{node}/resource"), &body).await
    }
}

/// Vendors append their own numbers, as in `3.1.1.7.1.9.0-387`.
fn is_before_3_3(version: &str) -> bool {
    let mut parts = version.split(['.', '-']).map(|part| part.parse::<u32>().ok());
    parts.next().flatten().zip(parts.next().flatten()).is_some_and(|release| release < (3, 3))
}

/// A NodeManager chooses its own name, which goes into a URL or a command.
fn is_node_id(text: &str) -> bool {
    text.split_once(':').is_some_and(|(host, port)| {
        host.starts_with(|c: char| c.is_ascii_alphanumeric())
            && host.chars().all(|c| c.is_ascii_alphanumeric() || "-._".contains(c))
            && port.parse::<u16>().is_ok()
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn versions_compare_as_numbers() {
        let old = ["2.10.2", "3.2.4", "3.1.1.7.1.9.0-387", "3.3.0", "3.10.0-SNAPSHOT", "unknown"]
            .map(is_before_3_3);
        assert_eq!(old, [true, true, true, false, false, false]);
    }

    #[test]
    fn a_nodes_id_cannot_be_an_option_or_leave_its_route() {
        assert!(is_node_id("web-1.example.org:45454"));
        for id in ["-D:1", "../apps:1", "a:1?b", "a b:1", "a", "[::1]:1", ":1"] {
            assert!(!is_node_id(id), "{id}");
        }
    }
}
