//! `tools/bench --fleet`: two reporters, a real API server, and the simulated nodes of
//! cluster/examples/swarm.

use std::time::Instant;

use anyhow::{Context, Result, ensure};
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use serde_json::{Value, json};

use crate::cluster::{
    Plane, Reporter, curl, etcd_url, fetched, is_isolated, kueue, rerun_isolated,
};
use crate::command::{built, output_of};

const SWARM_VARIABLE: &str = "GIVEWAY_SWARM";
const PODS_PER_NODE: u32 = 40;
const POD_MILLIS: u32 = 100;
/// etcd takes 128 writes in one transaction.
const NODES_PER_TRANSACTION: usize = 3;

pub fn measure(nodes: u32) -> Result<()> {
    if !is_isolated() {
        fetched("kueue")?;
        // Left alone, the API server grows past 20 GiB with 400,000 pods.
        let swarm = built("build --example", "swarm")?;
        return rerun_isolated(&[(SWARM_VARIABLE, &swarm), ("GOMEMLIMIT", "15GiB")]);
    }
    let mut plane = Plane::start(false)?;
    // With tenants, the reporter adds up the whole fleet each second.
    kueue::install_crds(&plane).and_then(|()| plane.apply("deploy/kueue/tenants.yaml"))?;
    eprintln!("Storing {} batch pods", nodes * PODS_PER_NODE);
    store_pods(&plane, nodes)?;
    plane.install_chart(&json!({}))?;
    let (mut reporters, start) = (Vec::new(), Instant::now());
    for replica in 0..2 {
        let flags =
            format!("--webhook giveway-webhook --webhook-listen 127.0.0.1:{}", 9850 + replica);
        let mut reporter = Reporter::of_chart(&plane, replica, &flags)?;
        reporter.daemon.until(|| plane.kubectl("get -n giveway lease giveway").is_ok())?;
        reporters.push(reporter);
    }
    for reporter in &mut reporters {
        while !reporter.daemon.log().contains("all nodes and pods have been listed") {
            ensure!(reporter.daemon.process.ended()?.is_none(), "{}", reporter.daemon.log());
            ensure!(
                plane.apiserver.process.ended()?.is_none(),
                "the API server has died, perhaps for lack of memory"
            );
            ensure!(start.elapsed().as_secs() < 1800, "no list in time: {}", reporter.daemon.log());
            std::thread::sleep(std::time::Duration::from_secs(1));
        }
    }
    println!("Both replicas had listed the pods after {:.0} s.", start.elapsed().as_secs_f64());

    let mut swarm = plane.admin("env");
    swarm.arg(std::env::var(SWARM_VARIABLE)?).args([
        "--ca",
        "ca.crt",
        "--signing-key",
        "signing.key",
    ]);
    swarm.args(["--reporter", "https://localhost", "--nodes", &nodes.to_string()]);
    swarm.args(["--held-millis", &(PODS_PER_NODE * POD_MILLIS).to_string()]);
    for reporter in &reporters {
        let (address, pid) =
            (reporter.url.trim_start_matches("https://"), reporter.daemon.process.pid());
        swarm.args(["--address", address, "--pid", &pid.to_string()]);
    }
    let logs = || String::from_iter(reporters.iter().map(|it| it.daemon.log()));
    ensure!(
        swarm.status()?.success(),
        "the fleet's benchmark has failed. The reporters logged:\n{}",
        logs()
    );
    Ok(())
}

/// Makes one running pod through the API, and writes its copies straight to etcd, which is much quicker.
fn store_pods(plane: &Plane, nodes: u32) -> Result<()> {
    plane.kubectl("create serviceaccount default")?;
    let mut pod = kueue::gang("default", "GANG", 1, POD_MILLIS.into())["spec"]["template"].take();
    (pod["apiVersion"], pod["kind"], pod["spec"]["nodeName"]) =
        ("v1".into(), "Pod".into(), "the-node".into());
    pod["metadata"] = json!({
        "name": "the-name",
        "labels": { "app": "the-gang", "giveway/class": "batch", "kueue.x-k8s.io/podset": "main" },
        "annotations": { "kueue.x-k8s.io/workload": "job-the-gang-4f2a9" },
    });
    plane.create(&[pod])?;
    let time = "2026-01-01T00:00:00Z";
    let conditions = ["Initialized", "Ready", "ContainersReady", "PodScheduled"]
        .map(|kind| json!({ "type": kind, "status": "True", "lastTransitionTime": time }));
    let container = json!({
        "name": "work", "image": "work", "imageID": format!("work@sha256:{:064}", 0), "ready": true, "restartCount": 0,
        "containerID": format!("containerd://{:064}", 0), "state": { "running": { "startedAt": time } },
    });
    let status = json!({ "phase": "Running", "startTime": time, "conditions": conditions, "containerStatuses": [container] });
    let mut patch = plane
        .admin("kubectl patch pod the-name --subresource status -o json --show-managed-fields -p");
    let mut pod: Value =
        serde_json::from_str(&output_of(patch.arg(json!({ "status": status }).to_string()))?)?;
    plane.kubectl("delete pod the-name --force")?;
    pod["metadata"].as_object_mut().context("no metadata")?.remove("resourceVersion");
    pod["metadata"]["uid"] = "the-uid".into();
    let template = pod.to_string();
    let write = |index: u32| {
        let gang = format!("nightly-report-{}", index % (nodes * PODS_PER_NODE / 10));
        let name = format!("{gang}-{index:06}");
        let pod = (template.replace("the-name", &name).replace("the-gang", &gang))
            .replace("the-uid", &format!("00000000-0000-4000-8000-{index:012}"))
            .replace("the-node", &format!("node-{}", index / PODS_PER_NODE));
        let key = BASE64_STANDARD.encode(format!("/registry/pods/default/{name}"));
        json!({ "request_put": { "key": key, "value": BASE64_STANDARD.encode(pod) } })
    };
    for pods in Vec::from_iter(0..nodes * PODS_PER_NODE)
        .chunks(NODES_PER_TRANSACTION * PODS_PER_NODE as usize)
    {
        let writes = json!({ "success": Vec::from_iter(pods.iter().copied().map(write)) });
        let (status, answer) =
            curl(&format!("{}/v3/kv/txn", etcd_url(0)), "", Some(&writes.to_string()))?;
        ensure!(status == 200, "etcd answered {status}: {answer}");
    }
    Ok(())
}
