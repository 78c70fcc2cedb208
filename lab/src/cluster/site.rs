//! One cluster with Kueue, the tenants of deploy/kueue, the chart, and nodes that KWOK plays.

use anyhow::Result;
use serde_json::{Value, json};

use super::{Daemon, FakeLinks, Plane, Reporter, kueue};
use crate::rig::wait_until;

/// Everything stops when it is dropped.
pub struct Site {
    /// The replicas that have been started.
    pub reporters: Vec<Reporter>,
    /// They report to every replica.
    pub links: FakeLinks,
    /// Kueue and KWOK.
    pub engines: [Daemon; 2],
    /// Its control plane.
    pub plane: Plane,
}

impl Site {
    /// Sites that run together need different numbers. The replacements are for Kueue's config.
    pub fn start(number: u16, replacements: &[(&str, &str)]) -> Result<Site> {
        let plane = Plane::start_numbered(number, false)?.with_controllers()?;
        let engines = [kueue::start(&plane, replacements)?, kueue::start_kwok(&plane)?];
        let links = FakeLinks::start(plane.dir().join("ca.crt").display().to_string());
        Ok(Site { reporters: Vec::new(), links, engines, plane })
    }

    /// Installs or upgrades the chart, whose own pods get no node.
    pub fn install(&self, config: Value, has_webhook: bool) -> Result<()> {
        let nowhere = json!({ "nodeSelector": { "nowhere": "true" } });
        let values = json!({ "config": config, "webhook": { "enabled": has_webhook }, "nodes": nowhere, "reporter": nowhere });
        self.plane.install_chart(&values)
    }

    /// Starts a replica, and waits until one leads.
    pub fn add_replica(&mut self, flags: &str) -> Result<()> {
        let replica = 30 * self.plane.number + self.reporters.len() as u16;
        let reporter = Reporter::of_chart(&self.plane, replica, flags)?;
        self.links.add_replica(&reporter.url);
        self.reporters.push(reporter);
        self.until_led()
    }

    /// Waits until a replica leads.
    pub fn until_led(&self) -> Result<()> {
        wait_until("a leader", || Ok(self.reporters.iter().any(|it| it.status().is_ok())))
    }

    /// Adds a node that lends this much CPU.
    pub fn add_node(&self, name: &str, millis: u64) -> Result<()> {
        let labels = json!({ "kubernetes.io/hostname": name, "kubernetes.io/os": "linux" });
        self.plane.create(&[json!({ "apiVersion": "v1", "kind": "Node", "metadata": { "name": name, "labels": labels } })])?;
        self.plane.kubectl(&format!("wait --for condition=Ready --timeout 5m node/{name}"))?;
        self.links.add_node(name, self.plane.link_token(name)?);
        self.lend(name, millis)
    }

    /// From now on, the node lends this much CPU, and plenty of memory.
    pub fn lend(&self, node: &str, millis: u64) -> Result<()> {
        let reclaimable = json!({ "cpu_millis": millis, "memory_bytes": 64u64 << 30 });
        self.links
            .send(node, json!({ "report": { "version": 1, "reclaimable": reclaimable } }))
            .map(drop)
    }

    /// A tenant's quota of batch CPU.
    pub fn quota(&self, tenant: &str) -> Result<u64> {
        let path = "{.spec.resourceGroups[0].flavors[0].resources[0].nominalQuota}";
        let text = self.plane.kubectl(&format!("get clusterqueue {tenant} -o jsonpath={path}"))?;
        Ok(text.replace('k', "000").replace('M', "000000").parse()?)
    }
}
