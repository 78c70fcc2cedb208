//! The hint that keeps a job away from a node where it has harmed a service.

use super::*;

#[test]
fn a_harmful_gang_prefers_another_node_and_is_not_blocked_without_one() -> Result<()> {
    let mut site = Site::start(0, SHORT_TIMEOUTS)?;
    site.install(hasty(), true)?;
    site.add_replica(&site.plane.take_webhook_address()?)?;
    ["empty", "busy"].iter().try_for_each(|node| site.add_node(node, EIGHT))?;
    let cluster = Cluster(site);
    cluster.plane.until_webhook_answers()?;
    let mut service =
        pod("web", json!({}), "", json!({ "requests": { "cpu": "900", "memory": "900Gi" } }));
    service["spec"]["nodeName"] = "busy".into();
    cluster.plane.create(&[service, gang(ANALYTICS, "etl", 1, 1000)])?;
    let next_pod = |after: &Value| {
        let is_next = |pod: &Value| {
            pod["metadata"]["labels"]["app"] == "etl"
                && pod["metadata"]["uid"] != after["metadata"]["uid"]
        };
        wait_for("a new pod", || Ok(cluster.pods()?.into_iter().find(is_next)))
    };
    // The node goes on lending, so only the hint can keep the next pod away.
    let requeue = |pod: &Value, is_harmful: bool| {
        let (node, mut removal) = removal_of(pod)?;
        removal["is_harmful"] = is_harmful.into();
        let reclaimable = json!({ "cpu_millis": EIGHT, "memory_bytes": 64u64 << 30 });
        let report = json!({ "version": 1, "reclaimable": reclaimable, "removals": [removal] });
        cluster.links.send(node, json!({ "report": report })).and_then(|_| next_pod(pod))
    };
    let first = next_pod(&Value::Null)?;
    let unhinted = requeue(&first, false)?;
    let hinted = requeue(&unhinted, true)?;
    cluster.plane.kubectl("cordon busy")?;
    let cornered = requeue(&hinted, false)?;
    let nodes = [&first, &unhinted, &hinted, &cornered].map(|pod| pod["spec"]["nodeName"].as_str());
    assert_eq!(nodes, ["empty", "empty", "busy", "empty"].map(Some));
    assert!(unhinted["spec"]["affinity"].is_null());

    let terms = &cornered["spec"]["affinity"]["nodeAffinity"]["preferredDuringSchedulingIgnoredDuringExecution"];
    let key = terms[0]["preference"]["matchExpressions"][0]["key"].as_str().context("no hint")?;
    cluster.plane.kubectl(&format!("label --overwrite node empty {key}=1000"))?;
    cluster.until("an old mark to go", || {
        Ok(cluster.plane.kubectl(&format!("get nodes -o name -l {key}"))?.is_empty())
    })?;
    cluster.assert_none_has_failed()
}
