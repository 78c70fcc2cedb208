//! The chart and deploy/yarn's NodeManager pod, on a real node that both schedulers use.

use giveway_api::Class;
use giveway_lab::cluster::{Node, TEST_IMAGE};

use crate::support::*;

/// The example, with the guest's own Java and Hadoop in place of an image that has them.
fn node_manager(plane: &Plane, yarn: &Hadoop) -> Result<Value> {
    let example = giveway_lab::checkout()?.join("deploy/yarn/nodemanager-pod.yaml");
    let mut set: Value = serde_json::from_str(
        &plane.kubectl(&format!("create --dry-run=server -o json -f {example:?}"))?,
    )?;
    let hadoop = giveway_lab::cluster::fetched("hadoop")?;
    let spec = &mut set["spec"]["template"]["spec"];
    show_hosts_programs(spec, &[&hadoop, yarn.dir()]);
    let container = &mut spec["containers"][0];
    container["image"] = TEST_IMAGE.into();
    container["command"] =
        json!(["/usr/bin/taskset", "-c", "0,1", yarn.dir().join("yarn"), "nodemanager"]);
    Ok(set)
}

#[test]
fn kubernetes_and_yarn_both_place_work_on_one_node() -> Result<()> {
    let (yarn, plane) = (hadoop("")?, Plane::start_whole(true)?);
    let _daemons = yarn.start_busy()?;
    let mut node =
        Node::start(&plane, &std::env::var(giveway_lab::suite::KERNEL_VARIABLE)?, "systemd", 4096)?;
    plane.kubectl("create namespace hadoop")?;
    plane.kubectl(&format!("create namespace {NAMESPACE}"))?;
    plane.kubectl(&format!(
        "create configmap -n {NAMESPACE} hadoop --from-file {:?}",
        yarn.dir().join("yarn-site.xml")
    ))?;
    plane.install_chart(&json!({
        "config": { "fleet": { "growth_interval": "2s" } },
        "reporter": { "replicas": 1 },
        "yarn": {
            "reporterArgs": ["--yarn-site=/etc/hadoop/conf/yarn-site.xml"],
            "configMap": "hadoop",
            "nodeManagerPod": "hadoop/nodemanager-*",
        },
    }))?;
    node.serve_dns(&plane)?;
    let status = || {
        plane.kubectl(&format!(
            "exec -n {NAMESPACE} deploy/giveway-reporter -- giveway-cluster status --json"
        ))
    };
    let test = || {
        let etl = pod("etl", json!({}), "exec busybox sleep 1000000", batch_resources(200, 200));
        plane.until_webhook_answers()?;
        plane.create(&[node_manager(&plane, &yarn)?, etl])?;
        let is_sized = || Ok(yarn.size(NODE_NAME).is_some_and(|mib| mib != 1024));
        wait_until("the NodeManager to be sized", is_sized)?;
        let job = yarn.run_command(256, "sleep 100000")?;
        plane.until_running("etl")?;
        let named = |name: &str| {
            let is_it = |cgroup: &giveway_api::Cgroup| {
                cgroup.name.as_ref().is_some_and(|own| own.starts_with(name))
            };
            wait_for(name, || Ok(node.agent()?.cgroups.into_iter().find(is_it)))
        };
        let (container, pod, manager) =
            (named(&job)?, named("default/etl")?, named("hadoop/nodemanager")?);
        assert_eq!(
            [container.class, pod.class, manager.class],
            [Class::Batch, Class::Batch, Class::Normal]
        );
        let programs = format!(
            "for pid in $(cat /sys/fs/cgroup{}/cgroup.procs); do cat /proc/$pid/comm; done",
            container.path
        );
        wait_until("the container's program", || {
            Ok(node.sh(&programs).unwrap_or_default().contains("sleep"))
        })?;

        let overview: Value = serde_json::from_str(&status()?)?;
        let (lent, held) =
            (&overview["nodes"][0]["reclaimable"], &overview["nodes"][0]["schedulers"]);
        println!("The node lends {lent}, of which {held}");
        assert_eq!(
            [
                &held["kubernetes"]["allocated"]["memory_bytes"],
                &held["yarn"]["allocated"]["memory_bytes"]
            ],
            [64 << 20, 256 << 20]
        );
        Ok(())
    };
    explained(test, || {
        yarn.describe();
        let logs = node.sh("tail -n 15 /node/log/*/*/*.log | cut -c1-300");
        [plane.kubectl("get pods,events -A"), status(), logs]
            .iter()
            .for_each(|report| println!("{}", report.as_deref().unwrap_or("")));
    })
}
