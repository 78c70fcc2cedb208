//! Lending, and taking back.

use std::time::Instant;

use giveway_lab::command::output_of;

use super::*;

#[test]
fn a_job_waits_for_capacity_and_succeeds_though_its_containers_are_preempted() -> Result<()> {
    on_yarn(&hadoop("")?, |yarn| {
        let _cluster = yarn.start_busy()?;
        let lender = Lender::start(yarn, SITE, "yarn.reclaim_after = '6s'")?;
        lender.lend(0)?;
        let _web = yarn.start_node_manager("web", &[])?;
        yarn.until_size("web", FLOOR)?;
        let dir = yarn.dir().display();
        let job = yarn.run_mapreduce(
            3,
            &format!("touch {dir}/map-$CONTAINER_ID; until [ -e {dir}/end ]; do sleep 0.3; done"),
        )?;
        sleep(3.0);
        assert_eq!(
            (yarn.application(&job)?["state"].as_str(), yarn.containers("web")),
            (Some("ACCEPTED"), 0)
        );

        lender.lend(2048)?;
        let sh = |script: &str| output_of(std::process::Command::new("sh").args(["-c", script]));
        let maps = wait_for("three maps", || {
            let names = sh(&format!("ls {dir} | sed -n s/^map-//p"))?;
            Ok(Some(Vec::from_iter(names.lines().map(str::to_owned)))
                .filter(|maps| maps.len() == 3))
        })?;
        assert_eq!(yarn.size("own"), Some(1024));

        // The node asks for the middle map, for the master, and for one that is on another node.
        let (master, stranger) = (
            maps[0].rsplit_once('_').context("no id")?.0.to_owned() + "_000001",
            maps[0].replace("_0002_", "_0001_").replace("_000002", "_000001"),
        );
        let removals = [&stranger, &master, &maps[1]]
            .map(|id| json!({ "cgroup": format!("/hadoop-yarn/{id}"), "why": "it harms web" }));
        lender.report(
            json!({ "version": 1, "not_admitting_because": "harm", "removals": removals }),
        )?;
        wait_until("the middle map to go", || {
            // With only the master left, the reporter has no need to ask whether it has gone.
            Ok(lender.reporter.metrics()?.contains(r#"evictions_total{outcome="gone"} 2"#)
                || yarn.containers("web") == 1)
        })?;
        sleep(3.0);
        // YARN takes the newest first, by the millisecond. That is usually two, but the maps can tie.
        let preempted = 4 - yarn.containers("web");
        assert!((1..=3).contains(&preempted) && yarn.size("web") == Some(FLOOR), "{preempted}");
        let done = format!("evictions_total{{outcome=\"done\"}} {preempted}.0");
        assert_contains(&lender.reporter.metrics()?, &done);

        // Only memory counts here, so less CPU shows as less memory. That deadline of 0 must not linger.
        lender.lend(2048)?;
        yarn.until_holds("web", 4)?;
        let start = Instant::now();
        lender.report(lending(125, 2048))?;
        yarn.until_size("web", 256)?;
        println!("YARN's capacity fell {:.2} s after the report", start.elapsed().as_secs_f64());
        sleep(2.5);
        assert!(yarn.containers("web") == 4 || start.elapsed().as_secs() >= 6);
        yarn.until_holds("web", 1)?;
        sleep(3.0);
        assert_eq!(yarn.containers("web"), 1, "the master must stay, though it does not fit");

        yarn.write("end", "")?;
        lender.lend(2048)?;
        assert_eq!(yarn.until_succeeded(&job)?["numNonAMContainerPreempted"], preempted + 3);
        let statuses = sh(&exit_statuses(yarn))?;
        println!("The master saw the exit statuses {:?}", Vec::from_iter(statuses.lines()));
        assert_contains(&statuses, "-102");
        Ok(())
    })
}

#[test]
#[ignore = "in the long form only"]
fn a_master_is_spared_beside_an_older_one_that_has_finished_and_is_slow_to_exit() -> Result<()> {
    on_yarn(&hadoop("")?, |yarn| {
        let _cluster = yarn.start_busy()?;
        let lender = Lender::start(yarn, SITE, "")?;
        lender.lend(2048)?;
        let _web = yarn.start_node_manager("web", &[])?;
        let older = yarn.run_mapreduce(1, "true")?;
        wait_until("the job to end", || Ok(yarn.application(&older)?["state"] == "FINISHED"))?;
        // It exits five seconds later.
        let stop = "kill -STOP -- -$(find web.lab.test -name '*_000001.pid' -exec cat {} +)";
        output_of(std::process::Command::new("bash").args(["-c", stop]).current_dir(yarn.dir()))?;
        let newer = yarn.run_command(256, "sleep 1000")?;
        yarn.until_holds("web", 2)?;
        yarn.write("cluster.toml", "drain = true")?;
        yarn.until_size("web", FLOOR)?;
        sleep(6.0);
        assert_eq!(yarn.containers("web"), 2);
        assert_eq!(yarn.application(&newer)?["numAMContainerPreempted"], 0);
        Ok(())
    })
}

#[test]
fn vcores_count_if_yarn_counts_them_a_custom_resource_is_kept_and_rejections_are_foretold()
-> Result<()> {
    let settings = "capacity-scheduler yarn.scheduler.capacity.resource-calculator=org.apache.hadoop.yarn.util.resource.DominantResourceCalculator
        yarn-site yarn.resource-types=widgets";
    on_yarn(&hadoop(settings)?, |yarn| {
        let _manager = yarn.start_resource_manager("rm")?;
        let mut web = yarn
            .start_node_manager("web", &["resource-type.widgets=2", "address=web.lab.test:8041"])?;
        let lender = Lender::start(yarn, SITE, "")?;
        lender.report(lending(3500, 4096))?;
        lender.until_says("a resize would erase its widgets")?;
        sleep(2.0);
        assert_eq!(yarn.size("web"), Some(1024));

        web.process.stop()?;
        let _web = yarn.start_node_manager("web", &[])?;
        yarn.until_size("web", 3968)?;
        assert_eq!(yarn.node("web")["totalResource"]["vCores"], 3);
        wait_until("the problems to pass", || {
            Ok(lender.reporter.status()?["problems"] == json!([]))
        })?;

        lender.report(lending(900, 4096))?;
        yarn.until_size("web", FLOOR)?;
        assert_contains(
            &lender.reporter.daemon.log(),
            "YARN rejects jobs whose containers are over 128 MiB and 1 vcore",
        );
        wait_until("YARN to reject a job", || {
            Ok(yarn
                .run_command(512, "true")
                .is_err_and(|error| error.to_string().contains("maximum")))
        })
    })
}

#[test]
#[ignore = "in the long form only"]
fn before_hadoop_3_3_rmadmin_resizes() -> Result<()> {
    on_yarn(&Hadoop::new("3.2.4", "")?, |yarn| {
        let _cluster = [yarn.start_resource_manager("rm")?, yarn.start_node_manager("web", &[])?];
        let lender = Lender::start(yarn, &format!("{SITE} --yarn-command ./rmadmin"), "")?;
        lender.lend(2048)?;
        lender.until_says(r#"Hadoop before 3.3 needs "./rmadmin""#)?;
        std::fs::copy(yarn.dir().join("yarn"), yarn.dir().join("rmadmin"))?;
        yarn.until_size("web", 2048)?;
        let job = yarn.run_command(512, "sleep 1000")?;
        yarn.until_holds("web", 1)?;
        yarn.write("cluster.toml", "drain = true")?;
        yarn.until_size("web", FLOOR)?;
        lender.until_says("cannot preempt containers: that takes Hadoop 3.3")?;
        assert_eq!(yarn.application(&job)?["finalStatus"], "UNDEFINED");
        Ok(())
    })
}

/// Without giveway. These are why it keeps a floor, and why it never sends a timeout of -1.
#[test]
#[ignore = "in the long form only"]
fn the_traps_that_the_reporter_avoids_are_real() -> Result<()> {
    on_yarn(&hadoop("")?, |yarn| {
        let (mut manager, mut web) =
            (yarn.start_resource_manager("rm")?, yarn.start_node_manager("web", &[])?);
        yarn.until_size("web", 1024)?;
        let route = format!(
            "nodes/{}/resource?user.name=anyone",
            yarn.node("web")["id"].as_str().context("no id")?
        );
        // A ResourceManager that is still starting answers 200, and changes nothing.
        let resize = |mib: u64, timeout: i64| {
            wait_until("the new size", || {
                yarn.call(&route, Some(json!({ "resource": { "memory": mib, "vCores": 1 }, "overCommitTimeout": timeout })))?;
                Ok(yarn.size("web") == Some(mib))
            })
        };
        resize(2048, 0)?;
        yarn.run_command(512, "sleep 1000")?;
        yarn.until_holds("web", 1)?;
        resize(256, -1)?;
        yarn.until_holds("web", 0)?;

        resize(FLOOR - 1, -1)?;
        sleep(3.0);
        manager.kill()?;
        manager.start_again()?;
        web.process.wait()?;
        assert_contains(&web.log(), "doesn't satisfy minimum allocations");
        Ok(())
    })
}
