//! Two NUMA nodes, with CPUs 0 and 1 on the first.

use giveway_api::NodeUse;

use crate::support::*;

#[test]
fn a_node_that_batch_fills_is_seen_to_be_short_and_is_relieved() -> Result<()> {
    no_agent();
    let (service, batch) = (labelled("service", Class::Latency)?, labelled("batch", Class::Batch)?);
    let (_file, arguments) = config("lending.memory_reserve = '200MiB'")?;
    let mut agent = Agent::start(&arguments)?;
    let nodes = || anyhow::Ok(agent.status()?.resources.nodes);
    let mebibytes =
        |node: &NodeUse| [node.available_bytes, node.batch_bytes].map(|bytes| bytes >> 20);
    let mut job = batch.load_under("taskset -c 0", "hold 150")?;
    wait_until("batch's memory", || {
        Ok(nodes()?.first().is_some_and(|node| mebibytes(node)[1] >= 145))
    })?;
    let rest = mebibytes(&nodes()?[0])[0] - 70;
    let mut server = service.load_under("taskset -c 1", &format!("hold {rest}"))?;

    let step = decision(&agent, Action::Migrate)?;
    let evidence = step.evidence.unwrap_or_default();
    assert_eq!(
        (step.cgroup.as_deref(), evidence.device.as_deref()),
        (Some("/batch"), Some("node 0"))
    );
    wait_until("the move", || Ok(mebibytes(&nodes()?[1])[1] >= 140 && !nodes()?[0].is_short))?;
    let (before, after) = (evidence.measured as u64 >> 20, mebibytes(&nodes()?[0])[0]);
    println!("Node 0 had {before} MiB available, and has {after}");
    // The agent may look while the service is still growing, so `before` can be just short.
    let reserve = evidence.threshold.unwrap_or(0.0) as u64 >> 20;
    assert!((90..=110).contains(&reserve), "its half of the reserve is {reserve} MiB");
    assert!(before <= reserve && reserve < after);
    assert_eq!((job.ended()?, server.ended()?), (None, None));
    stop_cleanly(&mut agent)
}

#[test]
#[ignore = "in the long form only"]
fn batch_is_kept_off_a_services_node_unless_another_manager_has_placed_it() -> Result<()> {
    no_agent();
    Cgroup::root().set("cgroup.subtree_control", "+cpuset")?;
    let service = labelled("service", Class::Latency)?;
    let (free, placed) = (labelled("free", Class::Batch)?, labelled("placed", Class::Batch)?);
    service.set("cpuset.cpus", "1")?;
    placed.set("cpuset.cpus", "0,3")?;
    let _job = free.start("sleep 1000")?;
    let (_file, arguments) = config("numa.avoid = 'nodes'")?;
    let mut agent = Agent::start(&arguments)?;
    await_file(&free, "cpuset.cpus", |cpus| cpus == "2-3")?;
    assert_eq!(placed.get("cpuset.cpus")?, "0,3");
    kill(&mut agent)?;
    let mut agent = Agent::start("")?;
    assert_eq!([free.get("cpuset.cpus.effective")?, placed.get("cpuset.cpus")?], ["0-3", "0,3"]);
    stop_cleanly(&mut agent)
}

#[test]
#[ignore = "in the long form only"]
fn a_partition_beside_a_pool_outlasts_the_agent() -> Result<()> {
    no_agent();
    Cgroup::root().set("cgroup.subtree_control", "+cpuset")?;
    let (service, other) = (labelled("service", Class::Latency)?, Cgroup::root().child("other")?);
    for (cgroup, cpu) in [(&service, 1), (&other, 3)] {
        cgroup.set("cpuset.cpus", cpu)?;
        cgroup.set("cpuset.cpus.partition", "root")?;
    }
    let pool = labelled("pool", Class::Batch)?;
    let _job = pool.start("sleep 1000")?;
    let (_file, arguments) = config("numa.avoid = 'nodes'")?;
    for _start in 0..2 {
        let mut agent = Agent::start(&arguments)?;
        await_file(&pool, "cpuset.cpus", |cpus| cpus == "2")?;
        stop_cleanly(&mut agent)?;
        assert_eq!(pool.get("cpuset.cpus.effective")?, "0,2");
        for cgroup in [&service, &other] {
            assert_eq!(cgroup.get("cpuset.cpus.partition")?, "root");
        }
    }
    [service, other].iter().try_for_each(|cgroup| cgroup.set("cpuset.cpus.partition", "member"))
}
