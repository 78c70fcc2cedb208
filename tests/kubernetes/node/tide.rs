//! A HorizontalPodAutoscaler takes a node back from batch, and gives it up again.

use std::time::Instant;

use super::*;

fn deployment(mut pod: Value, replicas: u64) -> Value {
    let name = pod["metadata"]["name"].take();
    let template =
        json!({ "metadata": { "labels": pod["metadata"]["labels"] }, "spec": pod["spec"] });
    let spec = json!({ "replicas": replicas, "selector": { "matchLabels": { "app": name } }, "template": template });
    json!({ "apiVersion": "apps/v1", "kind": "Deployment", "metadata": { "name": name }, "spec": spec })
}

impl Cluster {
    fn until_replicas(&self, name: &str, field: &str, count: u64) -> Result<Instant> {
        let has = || {
            Ok(self
                .plane
                .get(&format!("deployment {name}"))?
                .pointer(field)
                .and_then(Value::as_u64)
                .unwrap_or(0)
                == count)
        };
        wait_until(&format!("{field} of {name} to be {count}"), has).map(|()| Instant::now())
    }
}

/// The autoscaler is moved by its bounds, since the cluster has no metrics server.
#[test]
#[ignore = "in the long form only"]
fn a_services_new_replicas_preempt_batch_which_returns_when_they_go() -> Result<()> {
    const READY: &str = "/status/readyReplicas";
    on_the_node(|cluster| {
        let cpus = |count: &str| json!({ "requests": { "cpu": count } });
        cluster.plane.create(&[
            deployment(pod("shop", json!({ "giveway/class": "latency" }), REST, cpus("3")), 1),
            deployment(pod("lent", json!({ "giveway/profile": "batch" }), SPIN, cpus("100m")), 1),
            // These hold the rest of the node's ordinary CPUs.
            deployment(pod("marked", json!({ "giveway/class": "batch" }), REST, cpus("4")), 2),
        ])?;
        for (name, count) in [("shop", 1), ("lent", 1), ("marked", 2)] {
            cluster.until_replicas(name, READY, count)?;
        }
        cluster.plane.kubectl("autoscale deployment shop --min 3 --max 3")?;
        let scaled = cluster.until_replicas("shop", "/spec/replicas", 3)?;
        let running = cluster.until_replicas("shop", READY, 3)?;
        println!(
            "Two new replicas ran {:.1?} after the autoscaler had asked for them",
            running - scaled
        );
        cluster.until_replicas("marked", READY, 0)?;
        cluster.until_replicas("lent", READY, 1)?;

        cluster
            .plane
            .kubectl(r#"patch hpa shop -p '{"spec":{"minReplicas":1,"maxReplicas":1}}'"#)?;
        cluster.until_replicas("marked", READY, 2)?;
        cluster
            .plane
            .kubectl("delete --cascade=foreground hpa/shop deploy/shop deploy/lent deploy/marked")
            .map(drop)
    })
}
