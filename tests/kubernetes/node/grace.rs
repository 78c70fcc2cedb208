//! A pod that is frozen, and then evicted.

use super::*;

/// A window that opens in six hours.
fn closed(when_closed: &str) -> Value {
    let hour = std::time::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs() / 3600 + 6;
    let open = format!("{:02}:00-{0:02}:30", hour % 24);
    let mut values = values();
    let policy = &mut values["config"]["pool"][0]["policy"];
    policy["windows"] = json!({ "open": [open], "when_closed": when_closed });
    policy["controller"]["grace"] = "5s".into();
    values
}

#[test]
#[ignore = "in the long form only"]
fn a_frozen_pod_outlasts_its_probes_and_has_its_own_grace_period() -> Result<()> {
    on_the_node(|cluster| {
        let script = "trap '[ -e /handed-over ]; exit $?' TERM; while :; do busybox sleep 1; done";
        let resources =
            json!({ "requests": { "cpu": "100m" }, "limits": { "cpu": "500m", "memory": "64Mi" } });
        let mut careful =
            witness(pod("careful", json!({ "giveway/profile": "batch" }), script, resources));
        // The finalizer keeps its last status. It succeeds only if its hook has run to the end.
        careful["metadata"]["finalizers"] = json!(["example.org/kept"]);
        let spec = &mut careful["spec"];
        (spec["terminationGracePeriodSeconds"], spec["restartPolicy"]) =
            (120.into(), "Never".into());
        let run = |script| json!({ "exec": { "command": ["busybox", "sh", "-c", script] } });
        let main = &mut spec["containers"][0];
        main["livenessProbe"] = run("busybox sleep 0.2");
        (main["livenessProbe"]["periodSeconds"], main["livenessProbe"]["failureThreshold"]) =
            (2.into(), 1.into());
        main["lifecycle"]["preStop"] = run("busybox sleep 40; echo > /handed-over");
        cluster.plane.create(&[careful])?;
        cluster.until_running("careful")?;
        assert_eq!(cluster.first_words("careful", "main")?, "50000 100000 67108864 1");
        cluster.protect("etl")?;

        cluster.plane.install_chart(&closed("freeze"))?;
        let events = format!("cat /sys/fs/cgroup{}/cgroup.events", cluster.cgroup("careful")?.path);
        wait_until("it to be frozen", || Ok(cluster.node.sh(&events)?.contains("frozen 1")))?;
        cluster.event("careful", "Unhealthy")?;
        sleep(10.0);
        cluster.plane.install_chart(&closed("evict"))?;
        let status = wait_for("it to end", || {
            let status = cluster.plane.get("pod careful")?["status"].take();
            Ok(Some(status).filter(|it| it["phase"] != "Running"))
        })?;
        cluster.plane.install_chart(&values())?;
        cluster.offer_when(NODE_NAME, "Lending")?;
        cluster.plane.kubectl("delete pdb etl")?;
        cluster.plane.kubectl(r#"patch pod careful -p '{"metadata":{"finalizers":null}}'"#)?;
        assert_eq!(status["phase"], "Succeeded");
        assert_contains(&status["conditions"].to_string(), "DisruptionTarget");
        Ok(())
    })
}
