//! The reporter beside real Kueue. KWOK plays the kubelets, and the tests write the nodes' reports.

mod antagonists;
mod federation;
mod gangs;
mod quota;

use std::collections::BTreeMap;
use std::time::Instant;

use giveway_lab::cluster::Site;
use giveway_lab::cluster::kueue::{SHORT_TIMEOUTS, gang};
use giveway_lab::command::output_of;

use crate::support::*;

const ANALYTICS: &str = "analytics";
const HADOOP: &str = "hadoop";
/// A node that lends this much has room for 8 pods of one CPU.
const EIGHT: u64 = 8600;

/// A site that prints its logs when it is dropped.
struct Cluster(Site);

impl std::ops::Deref for Cluster {
    type Target = Site;

    fn deref(&self) -> &Site {
        &self.0
    }
}

impl Drop for Cluster {
    fn drop(&mut self) {
        self.reporters.iter().for_each(|it| println!("A reporter logged:\n{}", it.daemon.log()));
    }
}

fn hasty() -> Value {
    json!({ "fleet": { "growth_interval": "1s" }, "kueue": { "grace": "5s" } })
}

/// A pod's node, and that node's request to evict it.
fn removal_of(pod: &Value) -> Result<(&str, Value)> {
    let (node, uid) =
        pod["spec"]["nodeName"].as_str().zip(pod["metadata"]["uid"].as_str()).context("no node")?;
    Ok((node, json!({ "cgroup": format!("/kubepods/besteffort/pod{uid}"), "why": "it harms web" })))
}

impl Cluster {
    fn start(number: u16, config: Value, flags: &str, nodes: &[(&str, u64)]) -> Result<Cluster> {
        let mut site = Site::start(number, SHORT_TIMEOUTS)?;
        site.install(config, false)?;
        site.add_replica(flags)?;
        nodes.iter().try_for_each(|&(name, millis)| site.add_node(name, millis))?;
        Ok(Cluster(site))
    }

    fn patch(&self, object: &str, patch: Value) -> Result<()> {
        let kind = if patch.is_array() { "json" } else { "merge" };
        let mut kubectl = self.plane.admin(&format!("kubectl patch {object} --type {kind} -p"));
        output_of(kubectl.arg(patch.to_string())).map(drop)
    }

    /// The pods that run and are not leaving.
    fn pods(&self) -> Result<Vec<Value>> {
        let mut list = self.plane.get("pods -A --field-selector status.phase=Running")?;
        let pods: Vec<Value> = serde_json::from_value(list["items"].take())?;
        Ok(pods.into_iter().filter(|pod| pod["metadata"]["deletionTimestamp"].is_null()).collect())
    }

    /// How many of those each gang has.
    fn running(&self) -> Result<BTreeMap<String, usize>> {
        let mut counts = BTreeMap::new();
        for pod in self.pods()? {
            *counts
                .entry(pod["metadata"]["labels"]["app"].as_str().unwrap_or("").to_owned())
                .or_default() += 1;
        }
        Ok(counts)
    }

    /// Waits until exactly these run.
    fn until_running(&self, gangs: &[(&str, usize)]) -> Result<()> {
        let wanted = BTreeMap::from_iter(gangs.iter().map(|&(name, pods)| (name.to_owned(), pods)));
        self.until(&format!("{gangs:?} to run"), || Ok(self.running()? == wanted))
    }

    /// Waits until the quota is what it should be for this share.
    fn until_quota(&self, tenant: &str, share: u64) -> Result<()> {
        let band = share - share / 50..=share;
        self.until(&format!("{tenant} to get {band:?}"), || Ok(band.contains(&self.quota(tenant)?)))
    }

    fn until(&self, what: &str, mut is_so: impl FnMut() -> Result<bool>) -> Result<()> {
        let start = Instant::now();
        while !is_so()? {
            if start.elapsed().as_secs() > 150 {
                let state =
                    self.plane.kubectl("get -A -o wide clusterqueues,workloads,jobs,pods")?;
                let quotas = [ANALYTICS, HADOOP].map(|tenant| self.quota(tenant).ok());
                anyhow::bail!(
                    "waited in vain for {what}, with {quotas:?}:\n{state}\n{}",
                    self.engines[0].log()
                );
            }
            sleep(0.25);
        }
        println!("{:5.1} s for {what}", start.elapsed().as_secs_f64());
        Ok(())
    }

    fn assert_none_has_failed(&self) -> Result<()> {
        let failures = self.plane.kubectl("get jobs -A -o jsonpath={.items[*].status.failed}")?;
        assert_eq!(failures.trim(), "");
        Ok(())
    }
}
