//! The Fair Scheduler, whose ResourceManager can die of a preemption notice.

use super::*;

const NOTICE: &str = "MARK_CONTAINER_FOR_PREEMPTION";

#[test]
#[ignore = "in the long form only"]
fn capacity_is_taken_back_with_no_notice_and_the_job_succeeds() -> Result<()> {
    on_yarn(&hadoop(FAIR_SCHEDULER)?, |yarn| {
        let [manager, _own] = yarn.start_busy()?;
        let lender = Lender::start(yarn, SITE, "yarn.reclaim_after = '6s'")?;
        lender.lend(2048)?;
        let _web = yarn.start_node_manager("web", &[])?;
        let dir = yarn.dir().display();
        let job = yarn.run_mapreduce(3, &format!("until [ -e {dir}/end ]; do sleep 0.3; done"))?;
        yarn.until_holds("web", 4)?;

        // The master has 512 MiB, and each map 256.
        lender.lend(1024)?;
        yarn.until_size("web", 1280)?;
        assert_eq!(yarn.node("web")["totalResource"]["vCores"], 1);
        yarn.until_holds("web", 3)?;
        wait_until("the node to reopen", || Ok(yarn.node("web")["totalResource"]["vCores"] != 1))?;
        lender.report(lending(0, 0))?;
        yarn.until_holds("web", 1)?;
        yarn.until_size("web", 512)?;
        sleep(3.0);
        assert_eq!(yarn.containers("web"), 1, "the master must stay");

        yarn.write("end", "")?;
        lender.lend(2048)?;
        assert_eq!(yarn.until_succeeded(&job)?["numNonAMContainerPreempted"], 3);
        assert!(!manager.log().contains(NOTICE));

        // Without giveway, a smaller size does bring one.
        yarn.run_command(512, "sleep 1000")?;
        wait_until("a master", || Ok(yarn.node("web")["usedMemoryMB"] == 512))?;
        let route = format!(
            "nodes/{}/resource?user.name=lab",
            yarn.node("web")["id"].as_str().context("no id")?
        );
        yarn.call(
            &route,
            Some(json!({ "resource": { "memory": FLOOR, "vCores": 1 }, "overCommitTimeout": -1 })),
        )?;
        wait_until("a notice", || Ok(manager.log().contains(NOTICE)))
    })
}
