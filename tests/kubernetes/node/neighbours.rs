//! Others that write to a batch pod's cgroups: a second NRI plugin, and the kubelet.

use giveway_lab::cluster::fetched;

use super::*;

#[test]
#[ignore = "in the long form only"]
fn a_second_nri_plugin_that_sets_the_same_limits_stops_no_container() -> Result<()> {
    on_the_node(|cluster| {
        let plugin = fetched("nri-plugin")?.join("plugin");
        let _plugin = cluster
            .node
            .background(&format!("exec {} >/node/plugin.log 2>&1", plugin.display()))?;
        let log = || cluster.node.sh("cat /node/plugin.log");
        wait_until("the plugin to register", || Ok(log()?.contains("Started plugin")))?;
        cluster.run_batch("shared", REST)?;
        assert_contains(&log()?, "adjusted shared");
        assert_eq!(cluster.first_words("shared", "main")?, "70000 100000 67108864 1");
        cluster.plane.kubectl("delete pod shared").map(drop)
    })
}

#[test]
#[ignore = "in the long form only"]
fn a_batch_pod_is_resized_in_place_and_is_idle_again_afterwards() -> Result<()> {
    on_the_node(|cluster| {
        let asking = |cpu| json!({ "requests": { "cpu": cpu } });
        cluster.plane.create(&[pod(
            "growing",
            json!({ "giveway/class": "batch" }),
            REST,
            asking("100m"),
        )])?;
        cluster.until_running("growing")?;
        let is_idle = || {
            let path = cluster.cgroup("growing")?.path;
            anyhow::Ok(cluster.node.sh(&format!("cat /sys/fs/cgroup{path}/cpu.idle"))? == "1")
        };
        wait_until("the pod to be idle", is_idle)?;
        let patch =
            json!({ "spec": { "containers": [{ "name": "main", "resources": asking("900m") }] } });
        cluster.plane.kubectl(&format!("patch pod growing --subresource resize -p '{patch}'"))?;
        wait_until("the new request to be in force", || {
            let pod = cluster.plane.get("pod growing")?;
            Ok(pod["status"]["containerStatuses"][0]["resources"] == asking("900m"))
        })?;
        wait_until("the pod to be idle again", is_idle)?;
        cluster.plane.kubectl("delete pod growing").map(drop)
    })
}
