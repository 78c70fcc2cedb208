//! A pod that keeps harming a service has to go.

use super::*;

/// The harm is staged: web's own signal is bad whenever the pod `guilty` runs.
#[test]
#[ignore = "in the long form only"]
fn lasting_interference_evicts_the_right_pod_and_capacity_returns() -> Result<()> {
    on_the_node(|cluster| {
        cluster.run_batch("guilty", SPIN)?;
        if is_long() {
            cluster.protect("guilty")?;
        }
        let dir = format!("/sys/fs/cgroup{}", cluster.cgroup("guilty")?.path);
        let events = format!("{dir}/cgroup.events");
        cluster.node.sh("mkdir -p /run/signal; echo lag 0 > /run/signal/lag")?;
        let _server =
            cluster.node.background("exec busybox httpd -f -p 127.0.0.1:7001 -h /run/signal")?;
        // A throttled task that has been told to freeze does not run, but can take 100 ms to count as frozen.
        // Two looks in a row must find it free, so that a short thaw does not pass for harm.
        let _signal = cluster.node.background(&format!(
            r#"while sleep 0.3; do lag=0; last=$b; if read a < {events} && read b < {dir}/cgroup.freeze && [ "$a $last $b" = "populated 1 0 0" ]; then lag=2; fi; echo lag $lag 1<> /run/signal/lag; done"#
        ))?;
        assert_eq!(cluster.offer_when(NODE_NAME, "NotAdmitting")?, 220);
        cluster.plane.create(&[pod("waiting", json!({}), REST, batch_resources(150, 150))])?;
        cluster.event("waiting", "FailedScheduling")?;
        // This one asks for nothing, so the scheduler places it.
        cluster.plane.create(&[pod(
            "held",
            json!({ "giveway/class": "batch" }),
            REST,
            json!({}),
        )])?;
        assert_contains(
            &cluster.event("held", "Failed")?,
            "no new batch pod on this node for now: batch has harmed",
        );

        if is_long() {
            cluster.event("guilty", "GivewayEvictionRefused")?;
            wait_until("it to be held", || {
                Ok(cluster.node.sh("giveway explain")?.contains("has not evicted it"))
            })?;
            // It is thawed for a moment twice a second.
            wait_until("it to be frozen", || {
                Ok(cluster.node.sh(&format!("cat {events}"))?.contains("frozen 1"))
            })?;
            assert_eq!(cluster.node.agent()?.controller.actions.get("kill"), None);
            cluster.plane.kubectl("delete pdb guilty")?;
        }
        let message = cluster.event("guilty", "GivewayEvicted")?;
        println!("{message}");
        assert_contains(&message, "it harms default/web: own signal 2, threshold 1");
        cluster.plane.kubectl("wait --for delete --timeout 200s pod/guilty")?;
        assert!(!cluster.is_leaving("etl")? && !cluster.is_leaving("web")?);
        let is_placed = || Ok(cluster.plane.get("pod waiting")?["spec"]["nodeName"] == NODE_NAME);
        wait_until("the waiting pod to be placed", is_placed)?;
        cluster.until_running("held")?;
        cluster.plane.kubectl("delete pod waiting held --wait=false").map(drop)
    })
}
