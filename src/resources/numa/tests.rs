//! The policy and its enforcement, on the fake kernel.

use super::policy::NumaPolicy;
use super::*;
use crate::engine::fixture::{Fixture, POOL};

const GIB: u64 = 1 << 30;

fn fixture() -> Fixture {
    Fixture::new(NumaPolicy::default()).with_section::<NumaConfig>("")
}

#[test]
fn a_pool_is_kept_off_services_cpus_until_the_guard_frees_it() -> Result<()> {
    let mut host = fixture();
    let plan = host.plan(1, |snapshot| snapshot.cpus_for_batch = Some(vec![0, 2, 3]));
    assert_eq!(Numa::new()?.reconcile(&mut host.host(), &plan), []);
    assert_eq!(host.kernel.read(POOL, "cpuset.cpus"), "0,2-3");
    host.crash();
    Numa::free_jobs(host.kernel.view(), &mut host.journal)?;
    assert_eq!(host.kernel.read(POOL, "cpuset.cpus"), "");
    Ok(())
}

#[test]
fn a_recovered_cpuset_stays_until_the_next_agent_has_a_plan() -> Result<()> {
    let (mut host, mut next) = (fixture(), Numa::new()?);
    let plan = host.plan(1, |snapshot| snapshot.cpus_for_batch = Some(vec![0]));
    Numa::new()?.reconcile(&mut host.host(), &plan);
    host.crash();
    next.recover(&mut host.host());
    let cpus = [false, true].map(|is_new_plan| {
        next.reconcile(&mut Host { is_new_plan, ..host.host() }, &Plan::default());
        host.kernel.read(POOL, "cpuset.cpus")
    });
    assert_eq!(cpus, ["0", ""]);
    Ok(())
}

#[test]
fn a_cpuset_that_someone_else_has_set_is_left_alone() -> Result<()> {
    let mut host = fixture();
    host.kernel.dir(POOL).write("cpuset.cpus", "1,900")?;
    let plan = host.plan(1, |snapshot| snapshot.cpus_for_batch = Some(vec![0]));
    assert_eq!(Numa::new()?.reconcile(&mut host.host(), &plan), []);
    assert_eq!(host.kernel.read(POOL, "cpuset.cpus"), "1,900");
    Ok(())
}

#[test]
fn a_job_is_moved_off_a_short_node_only_once_in_a_while() {
    let mut host = fixture();
    let short = |snapshot: &mut Snapshot| {
        let node =
            |id, gib| NumaNode { id, total: 50 * GIB, available: gib * GIB, ..NumaNode::default() };
        snapshot.nodes = vec![node(0, 1), node(1, 40)];
        snapshot.jobs[0].movable_bytes = [(0, 10 * GIB)].into();
    };
    let moves =
        [1, 30].map(|seconds| host.plan(seconds, short).migration.map(|it| (it.from, it.to)));
    assert_eq!(moves, [Some((0, 1)), None]);
}
