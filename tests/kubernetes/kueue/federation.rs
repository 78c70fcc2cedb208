//! A MultiKueue manager with two workers.

use giveway_lab::cluster::kueue::NAMESPACE as KUEUE;

use super::*;

/// Gives the manager's Kueue an administrator's kubeconfig, and its reporter one that only reads.
fn join(
    manager: &Cluster,
    name: &str,
    worker: &Cluster,
    kubeconfigs: &std::path::Path,
) -> Result<()> {
    let flattened =
        |file: &str| worker.plane.kubectl(&format!("config view --flatten --kubeconfig {file}"));
    let secret = json!({ "kubeconfig": flattened("admin.conf")? });
    let metadata = json!({ "name": name, "namespace": KUEUE });
    manager.plane.create(&[
        json!({ "apiVersion": "v1", "kind": "Secret", "metadata": metadata, "stringData": secret }),
    ])?;
    worker.plane.kubectl("create serviceaccount -n giveway manager")?;
    worker.plane.kubectl("create clusterrolebinding manager --clusterrole giveway-viewer --serviceaccount giveway:manager")?;
    worker.plane.kubeconfig_of("manager")?;
    std::fs::write(kubeconfigs.join(name), flattened("manager.conf")?)?;
    let never = json!({ "reclaimWithinCohort": "Never", "withinClusterQueue": "Never" });
    worker.patch("clusterqueue analytics hadoop", json!({ "spec": { "preemption": never } }))
}

/// Has every pod that runs on a worker succeed. Returns how many did.
fn finish(workers: &[&Cluster]) -> Result<usize> {
    let mut count = 0;
    for worker in workers {
        for pod in worker.pods()? {
            let pod = format!(
                "pod -n {} {} --subresource status",
                pod["metadata"]["namespace"], pod["metadata"]["name"]
            );
            worker.patch(&pod, json!({ "status": { "phase": "Succeeded" } }))?;
            count += 1;
        }
    }
    Ok(count)
}

#[test]
fn jobs_follow_the_capacity_under_one_quota_and_outlive_a_cluster() -> Result<()> {
    let kubeconfigs = tempfile::tempdir()?;
    let manager =
        Cluster::start(0, hasty(), &format!("--kueue-workers {:?}", kubeconfigs.path()), &[])?;
    let (east, mut west) = (
        Cluster::start(1, hasty(), "", &[("e", EIGHT)])?,
        Cluster::start(2, hasty(), "", &[("w", 0)])?,
    );
    join(&manager, "east", &east, kubeconfigs.path())
        .and_then(|()| join(&manager, "west", &west, kubeconfigs.path()))?;
    manager.plane.apply("deploy/kueue/manager.yaml")?;
    let checks = json!({ "admissionChecks": [{ "name": "workers" }] });
    manager.patch(
        "clusterqueue analytics hadoop",
        json!({ "spec": { "admissionChecksStrategy": checks } }),
    )?;
    let limit = "/spec/resourceGroups/0/flavors/0/resources/0/borrowingLimit";
    manager.patch("clusterqueue hadoop", json!([{ "op": "add", "path": limit, "value": 0 }]))?;
    let until_pool = |workers: &[&Cluster]| {
        manager.until("the manager to have its workers' quota", || {
            let sum =
                |cluster: &Cluster| anyhow::Ok(cluster.quota(ANALYTICS)? + cluster.quota(HADOOP)?);
            let pool = workers.iter().map(|it| sum(it)).sum::<Result<u64>>()?;
            Ok(pool > 0 && (pool - pool / 45..=pool).contains(&sum(&manager)?))
        })
    };
    let until_complete = |jobs: &str| {
        manager
            .plane
            .kubectl(&format!("wait -n analytics --for condition=Complete --timeout 2m {jobs}"))
            .map(drop)
    };

    manager.plane.create(&[gang(ANALYTICS, "first", 4, 1000)])?;
    east.until_running(&[("first", 4)])?;
    west.lend("w", 2 * EIGHT)?;
    manager.plane.create(&[gang(ANALYTICS, "second", 6, 1000)])?;
    west.until_running(&[("second", 6)])?;
    until_pool(&[&east, &west])?;

    // Its share of both clusters is 6 CPUs, and they have room for 14.
    manager
        .plane
        .create(&["h1", "h2", "h3", "h4", "h5"].map(|name| gang(HADOOP, name, 2, 1000)))?;
    let of_hadoop = || anyhow::Ok(east.pods()?.len() + west.pods()?.len() - 10);
    manager.until("hadoop to fill its quota", || Ok(of_hadoop()? >= 6))?;
    sleep(8.0);
    assert_eq!(of_hadoop()?, 6);
    manager.plane.kubectl("delete jobs -n hadoop --all")?;

    let mut draining = hasty();
    draining["drain"] = true.into();
    east.install(draining, false)?;
    west.until_running(&[("first", 4), ("second", 6)])?;
    assert_eq!(finish(&[&east, &west])?, 10);
    until_complete("job/first job/second")?;

    manager.plane.create(&[gang(ANALYTICS, "third", 3, 1000)])?;
    west.until_running(&[("third", 3)])?;
    east.install(hasty(), false)?;
    west.0.plane.apiserver.kill()?;
    east.until_running(&[("third", 3)])?;
    until_pool(&[&east])?;
    assert_contains(
        &manager.reporters[0].status_page("")?,
        r#"cannot read a worker cluster's quota: "west""#,
    );
    assert_eq!(finish(&[&east])?, 3);
    until_complete("job/third")?;
    // Its copy has run on, unseen.
    west.0.plane.apiserver.start_again().and_then(|()| west.0.plane.await_apiserver())?;
    west.until("the copy to be deleted", || {
        Ok(west.plane.kubectl("get jobs -A -o name")?.is_empty())
    })?;
    assert_eq!(
        manager.plane.kubectl("get jobs -n analytics -o jsonpath={.items[*].status.succeeded}")?,
        "4 6 3"
    );
    manager.assert_none_has_failed()
}
