//! Real Kueue, and KWOK, which plays the kubelet of every node.

use std::fs;

use anyhow::{Context, Result};
use serde_json::{Value, json};

use super::{Daemon, Plane, fetched};
use crate::command::output_of;

/// Kueue's namespace.
pub const NAMESPACE: &str = "kueue-system";
/// Changes to deploy/kueue/config.yaml, for tests.
pub const SHORT_TIMEOUTS: &[(&str, &str)] = &[
    ("timeout: 2m", "timeout: 15s"),
    ("recoveryTimeout: 30s", "recoveryTimeout: 15s"),
    ("backoffBaseSeconds: 30", "backoffBaseSeconds: 10"),
    ("workerLostTimeout: 5m", "workerLostTimeout: 20s"),
];

/// Kueue's kinds of object, without Kueue.
pub fn install_crds(plane: &Plane) -> Result<()> {
    output_of(plane.admin("kubectl create -f").arg(fetched("kueue")?.join("crds")))?;
    plane.kubectl("wait --for condition=Established --timeout 5m crd --all").map(drop)
}

/// With deploy/kueue/config.yaml after these replacements, and with no limit on its calls to the API.
pub fn start(plane: &Plane, replacements: &[(&str, &str)]) -> Result<Daemon> {
    let (tools, port) = (fetched("kueue")?, 9443 + plane.number);
    install_crds(plane)?;
    plane.kubectl(&format!("create namespace {NAMESPACE}"))?;
    plane.authority.issue("tls", "IP:127.0.0.1")?;
    let config = fs::read_to_string(crate::checkout()?.join("deploy/kueue/config.yaml"))?;
    let config = replacements.iter().fold(config, |text, (old, new)| text.replace(old, new));
    let own = format!(
        "webhook: {{port: {port}, certDir: .}}
internalCertManagement: {{enable: false}}
leaderElection: {{leaderElect: false}}
metrics: {{bindAddress: '0'}}
health: {{healthProbeBindAddress: '0'}}
clientConnection: {{qps: -1}}
controller: {{groupKindConcurrency: {{Job.batch: 5, Pod: 5, Workload.kueue.x-k8s.io: 5}}}}
integrations: {{frameworks: [batch/job, pod, deployment]}}
featureGates: {{VisibilityOnDemand: false}}
"
    );
    fs::write(plane.dir().join("kueue.yaml"), config + &own)?;
    // It insists on a certificate in /etc, so it gets an /etc of its own.
    let line = format!(
        "unshare --mount sh -c 'mount -t tmpfs none /etc && mkdir -p /etc/kueue/metrics/certs && \
         cp tls.* /etc/kueue/metrics/certs && exec \"$0\" --config kueue.yaml --kubeconfig admin.conf --zap-log-level error' {:?}",
        tools.join("kueue")
    );
    let mut kueue = Daemon::start(plane.dir(), "kueue", &line)?;
    kueue.until(|| std::net::TcpStream::connect(("127.0.0.1", port)).is_ok())?;

    let mut convert = plane.admin("kubectl create --dry-run=client -o json -f");
    let configurations = output_of(convert.arg(tools.join("webhooks.yaml")))?;
    let authority = output_of(&mut plane.admin("base64 -w0 ca.crt"))?;
    for configuration in serde_json::Deserializer::from_str(&configurations).into_iter::<Value>() {
        let mut configuration = configuration?;
        for webhook in configuration["webhooks"].as_array_mut().context("no webhooks")? {
            let path = webhook["clientConfig"]["service"]["path"].as_str().context("no path")?;
            webhook["clientConfig"] =
                json!({ "url": format!("https://127.0.0.1:{port}{path}"), "caBundle": authority });
        }
        plane.create(&[configuration])?;
    }
    for file in ["deploy/kueue/flavor.yaml", "deploy/kueue/tenants.yaml"] {
        kueue.until(|| plane.apply(file).is_ok())?;
    }
    Ok(kueue)
}

/// Under it, a pod runs at once and until it is deleted.
pub fn start_kwok(plane: &Plane) -> Result<Daemon> {
    let tools = fetched("kueue")?;
    let stages = [
        "node/fast/node-initialize",
        "node/heartbeat-with-lease/node-heartbeat-with-lease",
        "pod/fast/pod-ready",
        "pod/fast/pod-delete",
    ];
    let stages = stages.map(|it| format!("--config {:?}", tools.join(format!("stages/{it}.yaml"))));
    let line = format!(
        "env HOME=. {:?} --kubeconfig admin.conf --manage-all-nodes --node-lease-duration-seconds 40 --cidr 10.0.0.1/16 {}",
        tools.join("kwok"),
        stages.join(" ")
    );
    Daemon::start(plane.dir(), "kwok", &line)
}

/// A Job for a tenant's queue. Each pod asks for this much batch CPU, and one failed pod fails it.
pub fn gang(tenant: &str, name: &str, pods: u32, millis: u64) -> Value {
    let amounts =
        json!({ "kubernetes.io/batch-cpu": millis, "kubernetes.io/batch-memory": "64Mi" });
    let container = json!({ "name": "work", "image": "work", "resources": { "requests": amounts, "limits": amounts } });
    let template = json!({
        "metadata": { "labels": { "app": name } },
        "spec": { "restartPolicy": "Never", "containers": [container] },
    });
    json!({
        "apiVersion": "batch/v1",
        "kind": "Job",
        "metadata": { "name": name, "namespace": tenant, "labels": { "kueue.x-k8s.io/queue-name": "lent" } },
        "spec": { "parallelism": pods, "completions": pods, "backoffLimit": 0, "template": template },
    })
}
