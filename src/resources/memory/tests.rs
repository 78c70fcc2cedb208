//! The policy and its enforcement, on the fake kernel.

use super::policy::MemoryPolicy;
use super::*;
use crate::engine::fixture::{Fixture, JOB, POOL, SERVICE};
use crate::model::snapshot::{self, MemoryUsage};

const GIB: u64 = 1 << 30;

/// Of 100 GiB, the service has 20 and the job 30. The reserve is 5.
fn half_full(host: &mut Snapshot) {
    let using = |gib| Some(MemoryUsage { current: gib * GIB, ..MemoryUsage::default() });
    host.memory = Some(snapshot::Memory { total: 100 * GIB, available: 50 * GIB });
    host.services[0].usage.memory = using(20);
    (host.pools[0].memory, host.jobs[0].usage.memory) = (using(30), using(30));
}

fn gib_in(host: &Fixture, path: &str, file: &str) -> Option<u64> {
    host.kernel.read(path, file).parse::<u64>().ok().map(|bytes| bytes / GIB)
}

#[test]
fn batch_is_capped_short_of_the_reserve_and_the_guard_lifts_only_the_caps() -> Result<()> {
    let mut host = Fixture::new(MemoryPolicy::default());
    let plan = host.plan(1, half_full);
    assert_eq!(Memory::new()?.reconcile(&mut host.host(), &plan), []);
    assert_eq!(
        [JOB, POOL, SERVICE].map(|path| gib_in(&host, path, "memory.max")),
        [Some(75), Some(77), None]
    );
    assert_eq!(host.kernel.read(JOB, "memory.oom.group"), "1");

    host.crash();
    Memory::free_jobs(host.kernel.view(), &mut host.journal)?;
    assert_eq!([JOB, POOL].map(|path| host.kernel.read(path, "memory.max")), ["max"; 2]);
    assert_eq!(host.kernel.read(JOB, "memory.oom.group"), "0");
    assert_eq!(gib_in(&host, SERVICE, "memory.low"), Some(22));
    Ok(())
}

#[test]
fn an_operators_lower_cap_stays_and_kills_as_the_operator_chose() -> Result<()> {
    let mut host = Fixture::new(MemoryPolicy::default());
    host.kernel.dir(JOB).write("memory.max", &(40 * GIB).to_string())?;
    let plan = host.plan(1, half_full);
    assert_eq!(Memory::new()?.reconcile(&mut host.host(), &plan), []);
    assert_eq!(gib_in(&host, JOB, "memory.max"), Some(40));
    assert_eq!(host.kernel.read(JOB, "memory.oom.group"), "0");
    Ok(())
}

#[test]
fn a_cap_is_never_set_below_what_the_job_has_taken_since_the_snapshot() -> Result<()> {
    let mut host = Fixture::new(MemoryPolicy::default());
    let plan = host.plan(1, half_full);
    host.kernel.dir(JOB).write("memory.current", &(90 * GIB).to_string())?;
    Memory::new()?.reconcile(&mut host.host(), &plan);
    assert_eq!(gib_in(&host, JOB, "memory.max"), Some(90));
    Ok(())
}
