//! The chart's upgrade and its removal. This is the last test, as it leaves no giveway on the node.

use giveway_lab::command::output_of;

use super::*;

#[test]
#[ignore = "in the long form only"]
fn an_upgrade_keeps_protection_and_an_uninstall_leaves_nothing() -> Result<()> {
    on_the_node(|cluster| {
        cluster.plane.create(&[pod(
            "marked",
            json!({ "giveway/class": "batch" }),
            REST,
            json!({}),
        )])?;
        cluster.until_running("marked")?;
        let idle = format!("/sys/fs/cgroup{}/cpu.idle", cluster.cgroup("marked")?.path);
        let sentry = cluster.node.background(&format!(
            "while read idle < {idle} && [ $idle = 1 ]; do sleep 0.1; done"
        ))?;
        let (old, mut changed) = (cluster.own_pod("agent")?, values());
        changed["agent"]["timeZone"] = "Europe/Berlin".into();
        cluster.plane.install_chart(&changed)?;
        cluster
            .plane
            .kubectl(&format!("wait -n {NAMESPACE} --for delete --timeout 300s pod/{old}"))?;
        wait_until("the next agent", || Ok(cluster.node.agent().is_ok()))?;
        cluster
            .node
            .sh(&format!("grep -q State:.[^Z] /proc/{}/status", sentry.pid))
            .context("protection paused")?;

        output_of(&mut cluster.plane.admin(&format!("helm uninstall -n {NAMESPACE} giveway")))?;
        assert_eq!(cluster.plane.kubectl("get pod etl --ignore-not-found")?, "");
        let is_undone = format!(
            "cat /sys/kernel/sched_ext/state {idle}; getfattr -R -m giveway.undo /sys/fs/cgroup"
        );
        wait_until("the agent to undo its changes", || {
            Ok(cluster.node.sh(&is_undone).is_ok_and(|it| it == "disabled\n0"))
        })?;
        // By now the kubelet has written the Node's status again.
        sleep(15.0);
        let status = cluster.plane.get(&format!("node {NODE_NAME}"))?["status"].take();
        for part in ["capacity", "allocatable", "conditions"] {
            assert!(!status[part].to_string().contains("batch"), "{}", status[part]);
        }
        Ok(())
    })
}
