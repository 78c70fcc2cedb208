//! Ways to make and read objects.

use std::path::Path;

pub use anyhow::{Context, Result};
pub use giveway_lab::cluster::{NAMESPACE, NODE_NAME, Plane};
pub use giveway_lab::rig::{wait_for, wait_until};
pub use giveway_lab::suite::is_long;
pub use serde_json::{Value, json};

pub const BATCH_CPU: &str = "kubernetes.io/batch-cpu";
pub const BATCH_MEMORY: &str = "kubernetes.io/batch-memory";

pub fn sleep(seconds: f64) {
    std::thread::sleep(std::time::Duration::from_secs_f64(seconds));
}

#[track_caller]
pub fn assert_contains(text: &str, part: &str) {
    assert!(text.contains(part), "{part:?} is not in:\n{text}");
}

/// Runs a test, and calls `describe` if it fails.
pub fn explained(test: impl FnOnce() -> Result<()>, describe: impl FnOnce()) -> Result<()> {
    let outcome = std::panic::catch_unwind(std::panic::AssertUnwindSafe(test));
    outcome
        .unwrap_or_else(|_| Err(anyhow::anyhow!("an assertion failed")))
        .inspect_err(|_| describe())
}

pub fn container(name: &str, script: &str, resources: Value) -> Value {
    let command = ["busybox", "sh", "-c", script];
    json!({ "name": name, "image": giveway_lab::cluster::TEST_IMAGE, "command": command, "resources": resources })
}

/// With 64 MiB.
pub fn batch_resources(request_millis: u64, limit_millis: u64) -> Value {
    let amounts = |millis: u64| json!({ BATCH_CPU: millis, BATCH_MEMORY: "64Mi" });
    json!({ "requests": amounts(request_millis), "limits": amounts(limit_millis) })
}

/// Its labels include `app=NAME`.
pub fn pod(name: &str, mut labels: Value, script: &str, resources: Value) -> Value {
    labels["app"] = name.into();
    json!({
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": { "name": name, "labels": labels },
        "spec": {
            "containers": [container("main", script, resources)],
            "terminationGracePeriodSeconds": 1,
            "automountServiceAccountToken": false,
        },
    })
}

/// Lets the first container of a pod's spec run the node's own programs, and see these folders too.
pub fn show_hosts_programs(spec: &mut Value, more: &[&Path]) {
    let shown = ["/usr", "/bin", "/lib", "/lib64", "/etc"]
        .map(Path::new)
        .into_iter()
        .chain(more.iter().copied());
    let volume = |(index, path)| {
        let name = format!("v{index}");
        (
            json!({ "name": name, "hostPath": { "path": path } }),
            json!({ "name": name, "mountPath": path }),
        )
    };
    let (volumes, mounts): (Vec<_>, Vec<_>) = shown.enumerate().map(volume).unzip();
    (spec["volumes"], spec["containers"][0]["volumeMounts"]) = (volumes.into(), mounts.into());
}

impl Reading for Plane {
    fn plane(&self) -> &Plane {
        self
    }
}

pub trait Reading {
    fn plane(&self) -> &Plane;

    /// The batch CPU that a node advertises, and its condition's reason.
    fn offer(&self, node: &str) -> Result<(u64, String)> {
        let status = &self.plane().get(&format!("node {node}"))?["status"];
        let text = status["allocatable"][BATCH_CPU].as_str().unwrap_or("0").replace('k', "000");
        let mut conditions = status["conditions"].as_array().into_iter().flatten();
        let ours = conditions.find(|condition| condition["type"] == "GivewayLending");
        Ok((text.parse()?, ours.and_then(|c| c["reason"].as_str()).unwrap_or_default().to_owned()))
    }

    /// Waits for a reason, and returns the CPU that is advertised with it.
    fn offer_when(&self, node: &str, reason: &str) -> Result<u64> {
        let offer =
            || Ok(Some(self.offer(node)?).filter(|offer| offer.1 == reason).map(|offer| offer.0));
        wait_for(&format!("{node} to be {reason}"), offer)
            .with_context(|| format!("it is {:?}", self.offer(node)))
    }

    /// Waits for an Event, and returns its message.
    fn event(&self, about: &str, reason: &str) -> Result<String> {
        let query =
            format!("events -A --field-selector involvedObject.name={about},reason={reason}");
        wait_for(&format!("{reason} on {about}"), || {
            Ok(self.plane().get(&query)?["items"][0]["message"].as_str().map(str::to_owned))
        })
    }

    /// A busy kubelet may hear of a pod before it hears of the capacity that the scheduler has just seen,
    /// and then fails the pod. This replaces such a pod, as its Job would.
    fn until_running(&self, name: &str) -> Result<()> {
        let (plane, mut state) = (self.plane(), Value::Null);
        let wait = format!("wait --for condition=Ready --timeout 5s pod/{name}");
        let outcome = wait_until(&format!("{name} to run"), || {
            if plane.kubectl(&wait).is_ok() {
                return Ok(true);
            }
            let Ok(mut pod) = plane.get(&format!("pod {name}")) else { return Ok(false) };
            state = pod["status"].take();
            if state["reason"]
                .as_str()
                .is_some_and(|it| it.starts_with("OutOfkubernetes.io/batch-"))
            {
                println!("The kubelet has refused {name}: {}", state["message"]);
                pod["metadata"] = json!({ "name": name, "labels": pod["metadata"]["labels"] });
                pod["spec"]["nodeName"].take();
                plane.kubectl(&format!("delete pod {name}"))?;
                let pod = [pod];
                wait_until("its replacement to be admitted", || Ok(plane.create(&pod).is_ok()))?;
            }
            Ok(false)
        });
        outcome.with_context(|| {
            format!("the pod has {state}, and the node {:?}", self.offer(NODE_NAME))
        })
    }

    fn until_webhook_answers(&self) -> Result<()> {
        let probe = pod("probe", json!({}), "", batch_resources(100, 100));
        wait_until("the webhook", || {
            Ok(self.plane().try_out(&probe).is_ok_and(|it| it["spec"]["priority"] == -100))
        })
    }

    fn is_leaving(&self, pod: &str) -> Result<bool> {
        Ok(self.plane().get(&format!("pod {pod}"))?["metadata"]["deletionTimestamp"].is_string())
    }

    /// Forbids a pod's eviction, through a budget of the same name.
    fn protect(&self, pod: &str) -> Result<()> {
        self.plane()
            .kubectl(&format!("create pdb {pod} --selector app={pod} --min-available 1"))?;
        let counted =
            || Ok(self.plane().get(&format!("pdb {pod}"))?["status"]["currentHealthy"] == 1);
        wait_until("the budget to count its pod", counted)
    }
}

pub fn line_with(log: &Path, words: &str) -> Option<String> {
    std::fs::read_to_string(log).ok()?.lines().find(|line| line.contains(words)).map(str::to_owned)
}
