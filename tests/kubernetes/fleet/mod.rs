//! The reporter against the control plane, under the chart's RBAC. The nodes have no kubelets.

mod chart;
mod control;
mod security;
mod webhook;

use std::sync::{Mutex, MutexGuard, PoisonError};

use giveway_lab::cluster::{FakeLinks, Reporter};
use giveway_lab::command::output_of;

use crate::support::*;

static PLANE: Mutex<Option<Plane>> = Mutex::new(None);

/// A clean cluster, and one reporter that leads it.
pub struct Fixture {
    plane: MutexGuard<'static, Option<Plane>>,
    reporters: Vec<Reporter>,
    links: FakeLinks,
}

impl Reading for Fixture {
    fn plane(&self) -> &Plane {
        self.plane.as_ref().expect("the plane is running")
    }
}

fn lending(cpu_millis: u64) -> Value {
    json!({ "version": 1, "reclaimable": { "cpu_millis": cpu_millis, "memory_bytes": 1u64 << 30 } })
}

fn report_request(node: &str, ticket: &Value, report: &Value) -> String {
    json!({ "version": 1, "node": node, "ticket": ticket.as_str().unwrap_or(""), "report": report })
        .to_string()
}

impl Fixture {
    fn new(config: Value) -> Result<Fixture> {
        let mut plane = PLANE.lock().unwrap_or_else(PoisonError::into_inner);
        if plane.is_none() {
            *plane = Some(Plane::start_whole(false)?);
        }
        let ca =
            plane.iter().map(|plane| plane.dir().join("ca.crt").display().to_string()).collect();
        let mut fixture = Fixture { plane, reporters: Vec::new(), links: FakeLinks::start(ca) };
        fixture.plane().kubectl("delete --force --wait=false --all pdb,pods,nodes,events")?;
        fixture
            .plane()
            .kubectl(&format!("delete -n {NAMESPACE} --ignore-not-found lease giveway"))?;
        fixture.configure(config)?;

        fixture.add_replica()?;
        wait_until("the reporter to lead", || Ok(fixture.reporters[0].status().is_ok()))?;
        Ok(fixture)
    }

    fn configure(&self, config: Value) -> Result<()> {
        self.install(json!({ "config": config, "webhook": { "enabled": false } }))
    }

    /// The chart's pods are kept off the nodes, where nothing would run them.
    fn install(&self, mut values: Value) -> Result<()> {
        values["config"]["fleet"]["growth_interval"] = "1s".into();
        for part in ["nodes", "reporter"] {
            values[part]["nodeSelector"] = json!({ "nowhere": "true" });
        }
        self.plane().install_chart(&values)
    }

    fn file(&self, name: &str) -> String {
        self.plane().dir().join(name).display().to_string()
    }

    fn add_replica(&mut self) -> Result<()> {
        let reporter = Reporter::of_chart(self.plane(), self.reporters.len() as u16, "")?;
        self.links.add_replica(&reporter.url);
        self.reporters.push(reporter);
        Ok(())
    }

    fn add_node(&self, name: &str, labels: Value) -> Result<()> {
        self.plane().create(&[json!({ "apiVersion": "v1", "kind": "Node", "metadata": { "name": name, "labels": labels } })])?;
        self.links.add_node(name, self.plane().link_token(name)?);
        Ok(())
    }

    /// Sends it now, and from now on.
    fn report(&self, node: &str, report: Value) -> Result<Value> {
        self.links.send(node, json!({ "report": report }))
    }

    /// Puts a pod on a node as if its kubelet ran it. Returns a request for its removal.
    fn run_pod(&self, name: &str, node: &str, resources: Value) -> Result<Value> {
        let mut pod = pod(name, json!({}), "", resources);
        (pod["spec"]["nodeName"], pod["spec"]["tolerations"]) =
            (node.into(), json!([{ "operator": "Exists" }]));
        self.plane().create(&[pod])?;
        let ready = json!([{ "type": "Ready", "status": "True" }]);
        let patch = json!({ "status": { "phase": "Running", "startTime": "2026-01-01T00:00:00Z", "conditions": ready } });
        let mut kubectl = self.plane().admin(&format!(
            "kubectl patch pod {name} --subresource status -o jsonpath={{.metadata.uid}} -p"
        ));
        let uid = output_of(kubectl.arg(patch.to_string()))?;
        Ok(json!({ "cgroup": format!("/kubepods/besteffort/pod{uid}"),  "why": "it harms web" }))
    }

    fn until_advertised(&self, node: &str, millis: u64) -> Result<()> {
        wait_until(&format!("{node} to advertise {millis}"), || Ok(self.offer(node)?.0 == millis))
    }
}

impl Drop for Fixture {
    fn drop(&mut self) {
        self.reporters
            .iter()
            .for_each(|reporter| println!("A reporter logged:\n{}", reporter.daemon.log()));
    }
}
