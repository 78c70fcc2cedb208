//! One node for both, with Kubernetes' real scheduler and no kubelet.

use super::*;

/// With a mebibyte for each thousandth of a CPU, so that both schedulers' figures compare.
fn config() -> Value {
    let nowhere = json!({ "nodeSelector": { "nowhere": "true" } });
    let config =
        json!({ "fleet": { "growth_interval": "1s" }, "yarn": { "memory_per_vcore": "1000MiB" } });
    json!({ "config": config, "nodes": nowhere, "reporter": nowhere, "webhook": { "enabled": false } })
}

fn add_node(plane: &Plane) -> Result<()> {
    let status = json!({ "capacity": { "pods": "10" }, "allocatable": { "pods": "10" } });
    plane.create(&[json!({ "apiVersion": "v1", "kind": "Node", "metadata": { "name": "web" }, "status": status })])
}

#[test]
fn capacity_moves_from_one_to_the_other_and_either_can_be_down() -> Result<()> {
    on_yarn(&hadoop("")?, |yarn| {
        let mut plane = Plane::start_whole(false)?;
        let [mut manager, _own] = yarn.start_busy()?;
        let _web = yarn.start_node_manager("web", &[])?;
        yarn.until_size("web", 1024)?;
        plane.install_chart(&config())?;
        add_node(&plane)?;
        let flags = format!("--yarn http://{HOST_ADDRESS}:8088");
        let reporter = Reporter::of_chart(&plane, 0, &flags)?;
        let lender = Lender::of(reporter, &plane.authority)?;
        let lend = |amount| lender.report(lending(amount, amount));
        // Kubernetes is read on both sides of YARN, so that the two figures held at one moment.
        let until_split = |plane: &Plane, lent: u64, is_done: &dyn Fn(u64, u64) -> bool| {
            wait_until("the capacity to move", || {
                let (before, containers, after) =
                    (plane.offer("web")?.0, yarn.size("web").unwrap_or(0), plane.offer("web")?.0);
                assert!(
                    before != after || after + containers <= lent,
                    "{after} + {containers} > {lent}"
                );
                Ok(is_done(after, containers))
            })
        };
        lend(2048)?;
        until_split(&plane, 2048, &|pods, containers| pods > 900 && containers == 1024)?;

        let mut large = pod("large", json!({}), "", batch_resources(1500, 1500));
        large["spec"]["tolerations"] = json!([{ "operator": "Exists" }]);
        plane.create(&[large])?;
        until_split(&plane, 2048, &|pods, containers| pods >= 1500 && containers < 600)?;
        wait_until("the pod to be placed", || {
            Ok(plane.get("pod large")?["spec"]["nodeName"] == "web")
        })?;

        // These want more than YARN's share, and wait until the pod has ended.
        let jobs = [yarn.run_command(1024, "sleep 1000")?, yarn.run_command(768, "sleep 1000")?];
        sleep(3.0);
        assert_eq!(yarn.containers("web"), 0);
        plane.kubectl("delete pod large --force")?;
        // The node is larger than its share only until both have started, which a poll can miss.
        until_split(&plane, 2048, &|_, _| yarn.containers("web") == 2)?;
        jobs.iter().try_for_each(|job| yarn.kill(job))?;
        until_split(&plane, 2048, &|pods, containers| pods > 900 && containers == 1024)?;

        let standby = Reporter::of_chart(&plane, 1, &flags)?;
        plane.apiserver.kill()?;
        wait_until("the Lease to be in doubt", || {
            Ok(lender.reporter.daemon.log().contains("leading for YARN alone"))
        })?;
        // It must send links on, and not keep them waiting.
        assert_contains(&format!("{:#}", standby.status().unwrap_err()), "not the leader");
        drop(standby);
        lend(1500)?;
        wait_until("YARN to shrink", || Ok(yarn.size("web") < Some(600)))?;
        lend(4096)?;
        yarn.until_size("web", 2048)?;
        plane.apiserver.start_again()?;
        plane.await_apiserver()?;
        until_split(&plane, 4096, &|pods, _| pods > 1900)?;

        manager.kill()?;
        lender.until_says("cannot list YARN's nodes")?;
        lend(3048)?;
        wait_until("Kubernetes to shrink", || Ok((900..=1000).contains(&plane.offer("web")?.0)))
    })
}
