//! A cluster in which giveway sizes every NodeManager.

use super::*;

#[test]
#[ignore = "in the long form only"]
fn a_running_jobs_next_request_stays_valid_when_nothing_is_lent() -> Result<()> {
    for scheduler in ["", FAIR_SCHEDULER] {
        let settings = format!("yarn-site yarn.scheduler.maximum-allocation-vcores=2\n{scheduler}");
        on_yarn(&hadoop(&settings)?, |yarn| {
            let _cluster =
                [yarn.start_resource_manager("rm")?, yarn.start_node_manager("web", &[])?];
            let lender = Lender::start(yarn, SITE, "yarn.reclaim_after = '1s'")?;
            lender.lend(2048)?;
            yarn.until_size("web", 2048)?;
            let first = yarn.run_command(256, "sleep 1000")?;
            yarn.until_holds("web", 1)?;
            // For its first 10 s, a ResourceManager takes any request up to its configured maximum.
            sleep(10.0);
            lender.report(lending(0, 0))?;
            yarn.until_size("web", 1024)?;
            yarn.kill(&yarn.run_command(1024, "true")?)?;
            let job = yarn.run_mapreduce(2, "sleep 3")?;
            yarn.kill(&first)?;
            assert_eq!(yarn.until_succeeded(&job)?["numNonAMContainerPreempted"], 0);
            yarn.until_size("web", FLOOR)
        })?;
    }
    Ok(())
}
