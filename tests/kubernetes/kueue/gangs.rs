//! Which gangs leave, and that none is left in part.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use super::*;

/// Runs a test, and returns the longest time for which a gang had some but not all of these many pods.
fn longest_in_part(
    cluster: &Cluster,
    pods: usize,
    test: impl FnOnce() -> Result<()>,
) -> Result<f64> {
    let is_over = AtomicBool::new(false);
    let watch = || {
        let (mut since, mut longest) = (BTreeMap::new(), 0.0f64);
        while !is_over.load(Relaxed) {
            let mut partial = cluster.running()?;
            partial.retain(|_, running| *running < pods);
            since.retain(|name, _| partial.contains_key(name));
            for name in partial.into_keys() {
                longest = longest
                    .max(since.entry(name).or_insert_with(Instant::now).elapsed().as_secs_f64());
            }
            sleep(0.25);
        }
        anyhow::Ok(longest)
    };
    std::thread::scope(|scope| {
        let (watcher, outcome) = (scope.spawn(watch), explained(test, || {}));
        is_over.store(true, Relaxed);
        outcome.and(watcher.join().ok().context("the watcher has panicked")?)
    })
}

#[test]
fn whole_gangs_are_requeued_by_priority_and_least_work_and_none_fails() -> Result<()> {
    let mut cluster = Cluster::start(0, hasty(), "", &[("a", EIGHT), ("b", EIGHT)])?;
    let class = json!({ "apiVersion": "kueue.x-k8s.io/v1beta2", "kind": "WorkloadPriorityClass", "metadata": { "name": "high" }, "value": 10 });
    cluster.plane.create(&[class])?;
    let all = ["old", "young", "urgent", "youngest-urgent"].map(|name| (name, 4));
    let lend = |millis| ["a", "b"].iter().try_for_each(|node| cluster.lend(node, millis));
    let event_of = |gang: &str| {
        let workloads = cluster.plane.kubectl("get workloads -n analytics -o name")?;
        let name = workloads
            .lines()
            .filter_map(|it| it.split_once('/'))
            .find(|it| it.1.starts_with(&format!("job-{gang}-")));
        cluster.plane.event(name.context("no such Workload")?.1, "GivewayEvicted")
    };
    let longest = longest_in_part(&cluster, 4, || {
        for (index, (name, _)) in all.iter().enumerate() {
            let mut job = gang(ANALYTICS, name, 4, 1000);
            if name.ends_with("urgent") {
                job["metadata"]["labels"]["kueue.x-k8s.io/priority-class"] = "high".into();
            }
            cluster.plane.create(&[job])?;
            cluster.until_running(&all[..=index])?;
            sleep(2.0);
        }
        lend(6800)?;
        cluster.until_running(&[all[0], all[2], all[3]])?;
        assert_contains(
            &event_of("young")?,
            "Requeued: gangs hold 16.00 CPUs and 1.00 GiB, and 13.60 CPUs and",
        );
        lend(4800)?;
        cluster.until_running(&all[2..])?;

        let is_asked_for = |pod: &Value| pod["metadata"]["labels"]["app"] == "urgent";
        let doomed = Vec::from_iter(cluster.pods()?.into_iter().filter(is_asked_for));
        let (node, removal) = removal_of(&doomed[0])?;
        let report = json!({ "version": 1, "not_admitting_because": "batch has harmed a service", "removals": [removal] });
        cluster.links.send(node, json!({ "report": report }))?;
        assert_eq!(event_of("urgent")?, format!("Requeued: on {node}, it harms web"));
        let is_old =
            |it: &Value| doomed.iter().any(|old| old["metadata"]["uid"] == it["metadata"]["uid"]);
        cluster.until("the whole gang to stop", || Ok(!cluster.pods()?.iter().any(is_old)))?;
        sleep(8.0);
        let events = cluster
            .plane
            .kubectl("get events -A -o name --field-selector reason=GivewayEvicted")?;
        assert_eq!(events.lines().count(), 3, "no gang is let into the room that it has left");
        lend(EIGHT)?;
        cluster.until_running(&all)
    })?;
    println!("The longest that a gang ran in part was {longest:.1} s");
    assert!(longest < 30.0, "that is longer than a pod's grace period");
    cluster.assert_none_has_failed()?;
    assert_eq!(cluster.reporters[0].status()?["problems"], json!([]));

    cluster.0.reporters[0].daemon.process.stop()?;
    output_of(
        &mut cluster.plane.admin("env KUBECONFIG=giveway-reporter.conf giveway-cluster uninstall"),
    )?;
    assert_eq!((cluster.running()?.len(), cluster.quota(ANALYTICS)?), (0, 0));
    assert_eq!(
        cluster.plane.kubectl("get workloads -A -o jsonpath={.items[*].spec.active}")?,
        "true true true true"
    );
    cluster.assert_none_has_failed()
}

#[test]
fn a_gang_that_fits_its_quota_and_not_the_nodes_does_not_stay_in_part() -> Result<()> {
    let cluster = Cluster::start(0, hasty(), "", &[("a", EIGHT), ("b", EIGHT)])?;
    let wide = [gang(ANALYTICS, "wide", 3, 5000)];
    let longest = longest_in_part(&cluster, 3, || {
        cluster.plane.create(&wide)?;
        cluster.until_running(&[("wide", 2)])?;
        cluster.until_running(&[])
    })?;
    println!("With a timeout of 15 s, it ran in part for {longest:.1} s");
    assert!(longest < 30.0);
    cluster.assert_none_has_failed()?;
    cluster.plane.kubectl("delete job -n analytics wide")?;

    // With a topology, Kueue checks the nodes first.
    cluster.plane.apply("deploy/kueue/topology.yaml")?;
    sleep(2.0);
    cluster
        .plane
        .create(&wide)
        .and_then(|()| cluster.plane.create(&[gang(ANALYTICS, "narrow", 2, 500)]))?;
    cluster.until_running(&[("narrow", 2)])?;
    sleep(5.0);
    assert_eq!(cluster.plane.kubectl("get pods -n analytics -l app=wide -o name")?, "");
    cluster.lend("a", 2 * EIGHT)?;
    cluster.until_running(&[("narrow", 2), ("wide", 3)])
}
