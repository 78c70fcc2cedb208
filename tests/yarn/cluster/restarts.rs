//! Whatever restarts, the sizes come right again, and no NodeManager is lost.

use super::*;

/// rm1 is listed first, and starts as the standby.
fn pair() -> String {
    let mut lines = vec![
        "ha.enabled=true".to_owned(),
        "ha.automatic-failover.enabled=false".into(),
        "ha.rm-ids=rm1,rm2".into(),
        "cluster-id=lab".into(),
    ];
    lines.extend([1, 2].map(|n| format!("hostname.rm{n}=127.0.1.{n}")));
    String::from_iter(lines.iter().map(|line| format!("yarn-site yarn.resourcemanager.{line}\n")))
}

#[test]
#[ignore = "in the long form only"]
fn capacity_converges_after_each_restart_and_a_failover() -> Result<()> {
    on_yarn(&hadoop(&pair())?, |yarn| {
        let mut managers =
            [yarn.start_resource_manager("rm1")?, yarn.start_resource_manager("rm2")?];
        let mut web = yarn.start_node_manager("web", &[])?;
        let lender = Lender::start(yarn, SITE, "")?;
        lender.lend(2048)?;
        lender.until_says("127.0.1.1:8088/ is standby; http://127.0.1.2:8088/ is standby")?;
        let activate = |n: u8| {
            yarn.ask_at(format!("127.0.1.{n}"));
            wait_until("a ResourceManager to take over", || {
                Ok(yarn.yarn(&format!("rmadmin -transitionToActive rm{n}")).is_ok())
            })
        };
        activate(2)?;
        yarn.until_size("web", 2048)?;

        // It comes back on another port with its static size, and its old entry stays.
        let old = yarn.node("web")["id"].as_str().context("no id")?.to_owned();
        web.kill()?;
        web.start_again()?;
        wait_until("a new entry", || Ok(yarn.node("web")["id"] != old))?;
        yarn.until_size("web", 2048)?;
        yarn.until_size(&old, FLOOR)?;

        // A heartbeat must first carry the floor to the NodeManager, which then registers with it.
        lender.lend(0)?;
        yarn.until_size("web", FLOOR)?;
        sleep(2.5);
        managers[1].kill()?;
        lender.until_says("cannot list YARN's nodes")?;
        managers[1].start_again()?;
        activate(2)?;
        yarn.until_size("web", FLOOR)?;
        assert_contains(&managers[1].log(), "registered with capability: <memory:128, vCores:1>");

        yarn.yarn("rmadmin -transitionToStandby rm2")?;
        lender.lend(1536)?;
        activate(1)?;
        yarn.until_size("web", 1536)?;
        wait_until("the problems to pass", || {
            Ok(lender.reporter.status()?["problems"] == json!([]))
        })?;
        assert_eq!(web.process.ended()?, None);

        // A node that falls silent lends nothing.
        lender.links.silence("web");
        yarn.until_size("web", FLOOR)
    })
}
