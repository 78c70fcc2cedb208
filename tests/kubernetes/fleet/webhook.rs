//! The webhook behind a real API server, with its LimitRanges, quotas and priorities.

use super::*;

impl Fixture {
    /// Its reporter serves the webhook, and this namespace has the batch profile.
    fn with_webhook(namespace: &str) -> Result<Fixture> {
        let mut fixture = Fixture::new(json!({}))?;
        fixture.install(json!({}))?;
        let metadata = json!({ "name": namespace, "labels": { "giveway/profile": "batch" } });
        fixture
            .plane()
            .create(&[json!({ "apiVersion": "v1", "kind": "Namespace", "metadata": metadata })])?;
        fixture.restart_webhook(namespace)?;
        Ok(fixture)
    }

    fn restart_webhook(&mut self, namespace: &str) -> Result<()> {
        let flags = self.plane().take_webhook_address()? + " --scratch-class far";
        self.reporters[0].daemon.process.stop()?;
        self.reporters[0] = Reporter::of_chart(self.plane(), 0, &flags)?;
        wait_until("the webhook to be called", || {
            let pod = self.plane().try_out(&in_namespace(namespace, "probe", json!({}), json!({})));
            Ok(pod.is_ok_and(|pod| pod["metadata"]["labels"]["giveway/class"] == "batch"))
        })
    }

    fn released(&self, namespace: &str) -> Result<usize> {
        let pods = self.plane().get(&format!("pods -n {namespace} -l giveway/class=batch"))?;
        let pods = pods["items"].as_array().into_iter().flatten();
        Ok(pods.filter(|pod| pod["spec"]["schedulingGates"].is_null()).count())
    }
}

fn in_namespace(namespace: &str, name: &str, labels: Value, resources: Value) -> Value {
    let mut pod = pod(name, labels, "", resources);
    pod["metadata"]["namespace"] = namespace.into();
    pod
}

fn ordinary(request: &str, limit: &str) -> Value {
    json!({ "requests": { "cpu": request, "memory": "64Mi" }, "limits": { "cpu": limit, "memory": "64Mi" } })
}

#[test]
fn batch_pods_are_converted_and_no_service_waits_for_a_webhook_that_hangs() -> Result<()> {
    let mut fixture = Fixture::with_webhook("profiled")?;
    let asking = |namespace, labels| in_namespace(namespace, "pod", labels, ordinary("500m", "2"));
    let batch =
        [asking("profiled", json!({})), asking("default", json!({ "giveway/profile": "Batch" }))];
    for mut pod in batch.clone() {
        let mut sidecar = container("sidecar", "", ordinary("500m", "2"));
        sidecar["restartPolicy"] = "Always".into();
        pod["spec"]["initContainers"] =
            json!([container("init", "", ordinary("500m", "2")), sidecar]);
        let pod = fixture.plane().try_out(&pod)?;
        let converted = json!({
            "requests": { BATCH_CPU: "500", BATCH_MEMORY: "64Mi" },
            "limits": { BATCH_CPU: "2k", BATCH_MEMORY: "64Mi" },
        });
        for path in ["containers/0", "initContainers/0", "initContainers/1"] {
            assert_eq!(pod.pointer(&format!("/spec/{path}/resources")), Some(&converted));
        }
        assert_eq!(
            [
                &pod["spec"]["priority"],
                &pod["spec"]["preemptionPolicy"],
                &pod["status"]["qosClass"]
            ],
            [&json!(-100), &json!("Never"), &json!("BestEffort")]
        );
    }

    fixture.reporters[0].daemon.process.signal(nix::sys::signal::Signal::SIGSTOP)?;
    let mut annotated = asking("profiled", json!({}));
    annotated["metadata"]["annotations"] = json!({ "Volcano.sh/qos-level": " LS" });
    let mut bare = in_namespace("default", "pod", json!({}), Value::Null);
    bare["metadata"]["labels"].take();
    for service in [
        bare,
        annotated,
        asking("default", json!({ "giveway/class": "latency" })),
        asking("profiled", json!({ "giveway/class": "latency" })),
        asking("profiled", json!({ "koordinator.sh/qosClass": "LS" })),
        asking("profiled", json!({ "spark-role": "driver" })),
        asking("profiled", json!({ "giveway/profile": "none" })),
        asking("kube-system", json!({ "giveway/profile": "batch" })),
    ] {
        // Any pod that is sent to the webhook is refused.
        assert_eq!(fixture.plane().try_out(&service)?["spec"]["priority"], 0);
    }
    fixture.reporters[0].daemon.kill()?;
    for pod in batch {
        assert_contains(
            &format!("{:#}", fixture.plane().try_out(&pod).unwrap_err()),
            "failed calling webhook",
        );
    }
    // Its successor has a certificate of its own.
    fixture.reporters[0].daemon.start_again()?;
    fixture.restart_webhook("profiled")
}

#[test]
fn a_namespace_with_a_quota_and_a_limit_range_runs_batch_pods_and_cannot_exceed_either()
-> Result<()> {
    let fixture = Fixture::with_webhook("tenant")?;
    let object = |kind, spec| json!({ "apiVersion": "v1", "kind": kind, "metadata": { "name": "own", "namespace": "tenant" }, "spec": spec });
    let range = json!({
        "type": "Container",
        "min": { "cpu": "10m" },
        "max": { "cpu": "4" },
        "default": { "cpu": "300m", "memory": "32Mi" },
        "defaultRequest": { "cpu": "200m", "memory": "32Mi" },
    });
    fixture.plane().create(&[
        object("LimitRange", json!({ "limits": [range] })),
        json!({ "apiVersion": "v1", "kind": "LimitRange", "metadata": { "name": "empty" }, "spec": { "limits": [] } }),
        object("ResourceQuota", json!({ "hard": { "requests.cpu": "2", "limits.memory": "1Gi" } })),
    ])?;
    let asking = |name: &str, resources| in_namespace("tenant", name, json!({}), resources);
    let admitted = wait_for("the quota to be in force", || {
        let pod = fixture.plane().try_out(&asking("pod", json!({}))).ok();
        Ok(pod.filter(|pod| pod["spec"]["schedulingGates"].is_array()))
    })?;
    let resources = |pod: Value| pod["spec"]["containers"][0]["resources"].clone();
    assert_eq!(
        resources(admitted)["requests"],
        json!({ "cpu": "10m", "memory": "0", BATCH_CPU: "200", BATCH_MEMORY: "32Mi" })
    );
    let mut direct = asking("direct", batch_resources(500, 2000));
    direct["metadata"]["labels"]["giveway/profile"] = "none".into();
    assert_eq!(resources(fixture.plane().try_out(&direct)?)["limits"]["cpu"], "2");
    for (resources, complaint) in [
        (ordinary("1", "5"), "maximum cpu usage"),
        (batch_resources(500, 5000), "maximum cpu usage"),
        (ordinary("5m", "1"), "minimum cpu usage"),
        (json!({ "limits": { "memory": "2Gi" } }), "exceeded quota"),
    ] {
        assert_contains(
            &format!("{:#}", fixture.plane().try_out(&asking("pod", resources)).unwrap_err()),
            complaint,
        );
    }

    let pods = (0..5).map(|index| asking(&format!("pod-{index}"), ordinary("500m", "1")));
    fixture.plane().create(&Vec::from_iter([direct].into_iter().chain(pods)))?;
    assert_contains(&fixture.event("pod-4", "GivewayQuota")?, "ResourceQuota own");
    assert_eq!(fixture.released("tenant")?, 4);
    for change in [
        json!({ "spec": { "schedulingGates": null } }),
        json!({ "metadata": { "annotations": null } }),
    ] {
        let refusal = fixture
            .plane()
            .kubectl(&format!("patch pod -n tenant pod-4 -p '{change}'"))
            .unwrap_err();
        assert_contains(&format!("{refusal:#}"), "only giveway may remove");
    }
    fixture.plane().kubectl("delete pod -n tenant direct")?;
    wait_until("the next pod's turn", || Ok(fixture.released("tenant")? == 4))?;

    let service =
        in_namespace("tenant", "web", json!({ "giveway/class": "latency" }), ordinary("900m", "1"));
    fixture.plane().create(&[service])?;
    assert_contains(&fixture.event("pod-2", "GivewayEvicted")?, "ResourceQuota own");
    wait_until("the rest to fit", || Ok(fixture.released("tenant")? == 2))
}

#[test]
#[ignore = "in the long form only"]
fn a_batch_pods_scratch_is_a_claim_that_goes_with_the_pod_even_while_giveway_is_down() -> Result<()>
{
    let mut fixture = Fixture::with_webhook("scratching")?;
    let mut pod = in_namespace("scratching", "job", json!({}), ordinary("1", "1"));
    pod["spec"]["volumes"] = json!([
        { "name": "plain" },
        { "name": "sized", "emptyDir": { "sizeLimit": "3Gi" } },
        { "name": "fast", "emptyDir": { "medium": "Memory" } },
    ]);
    fixture.plane().create(&[pod])?;
    fixture.reporters[0].daemon.kill()?;
    let claims = || {
        let columns =
            "n:.metadata.name,c:.spec.storageClassName,s:.spec.resources.requests.storage";
        let table = fixture
            .plane()
            .kubectl(&format!("get pvc -n scratching --no-headers -o custom-columns={columns}"))?;
        anyhow::Ok(Vec::from_iter(table.split_whitespace()).join(" "))
    };
    wait_until("two claims", || Ok(claims()? == "job-plain far 10Gi job-sized far 3Gi"))?;
    fixture.plane().kubectl("delete pod -n scratching job")?;
    wait_until("the claims to go", || Ok(claims()?.is_empty()))
}
