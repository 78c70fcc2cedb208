//! Quotas, and how tenants share them.

use super::*;

#[test]
fn quota_follows_what_is_lent_and_no_change_of_leader_alters_it() -> Result<()> {
    let mut cluster = Cluster::start(0, json!({}), "", &[("a", 10_000), ("b", 10_000)])?;
    let until_pool = |cluster: &Cluster, millis: u64| {
        cluster
            .until_quota(ANALYTICS, millis * 3 / 4)
            .and_then(|()| cluster.until_quota(HADOOP, millis / 4))
    };
    until_pool(&cluster, 19_000)?;
    for (lent, pool) in [(2000, 11_400), (30_000, 38_000)] {
        // A node may not grow within 30 s of its last change.
        sleep(if lent > 10_000 { 30.0 } else { 0.0 });
        let start = Instant::now();
        cluster.lend("b", lent)?;
        until_pool(&cluster, pool)?;
        println!(
            "The quotas followed a change to {lent} in {:.1} s",
            start.elapsed().as_secs_f64()
        );
    }

    let edits = |cluster: &Cluster| {
        cluster.plane.kubectl("get clusterqueues -o jsonpath={.items[*].metadata.generation}")
    };
    let before = edits(&cluster)?;
    cluster.0.add_replica("")?;
    // The new leader hears of the larger node only late.
    cluster.links.silence("b");
    cluster.0.reporters[0].daemon.process.stop()?;
    cluster.until_led()?;
    sleep(8.0);
    cluster.lend("b", 30_000)?;
    sleep(5.0);
    cluster.0.reporters[1].daemon.kill()?;
    cluster.0.add_replica("")?;
    sleep(25.0);
    assert_eq!(edits(&cluster)?, before);

    cluster.plane.create(&[pod("unqueued", json!({}), "", batch_resources(6000, 6000))])?;
    until_pool(&cluster, 32_000)?;
    cluster.plane.kubectl("delete pod unqueued --force").and(cluster.plane.kubectl("cordon b"))?;
    until_pool(&cluster, 9500)
}

#[test]
fn tenants_share_by_weight_borrow_and_give_back() -> Result<()> {
    let cluster = Cluster::start(0, hasty(), "", &[("a", EIGHT), ("b", EIGHT)])?;
    let until_pods = |analytics: usize, node_managers: usize| {
        cluster.until(&format!("{analytics} pods and {node_managers} NodeManagers"), || {
            let mut running = cluster.running()?;
            let found = running.remove("nodemanager").unwrap_or(0);
            Ok(found == node_managers && running.into_values().eq(vec![4; analytics / 4]))
        })
    };
    let submit =
        || cluster.plane.create(&["w", "x", "y", "z"].map(|name| gang(ANALYTICS, name, 4, 1000)));
    submit()?;
    until_pods(16, 0)?;

    let mut deployment = gang(HADOOP, "nodemanager", 1, 1000);
    let mut template = deployment["spec"]["template"].take();
    template["spec"]["restartPolicy"].take();
    (deployment["apiVersion"], deployment["kind"]) = ("apps/v1".into(), "Deployment".into());
    deployment["spec"] = json!({ "replicas": 10, "selector": { "matchLabels": { "app": "nodemanager" } }, "template": template });
    cluster.plane.create(&[deployment])?;
    until_pods(12, 4)?;
    cluster.assert_none_has_failed()?;
    cluster.plane.kubectl("delete jobs -n analytics --all")?;
    until_pods(0, 10)?;
    submit()?;
    until_pods(12, 4)?;

    cluster.patch("clusterqueue hadoop", json!({ "spec": { "fairSharing": { "weight": 3 } } }))?;
    until_pods(8, 8)?;
    ["a", "b"].iter().try_for_each(|node| cluster.lend(node, 4400))?;
    until_pods(4, 4)?;
    cluster.assert_none_has_failed()
}
