//! The policy and its enforcement, on the fake kernel.

use giveway_api::{Action, Signal};

use super::policy::CpuPolicy;
use super::*;
use crate::engine::fixture::{Fixture, JOB, POOL, SERVICE};
use crate::jobs::Jobs;
use crate::model::snapshot::RunqDelay;

/// The job spins, and the service waits 5 ms for a CPU: so many percent of that behind batch.
fn waiting(percent: u64) -> impl Fn(&mut Snapshot) {
    move |host| {
        host.jobs[0].usage.cpu_millis = Some(2000);
        let (total_ns, p99_ns) = (100_000_000, 5_000_000);
        let behind_batch_ns = total_ns / 100 * percent;
        host.services[0].runq = Some(RunqDelay { count: 100, total_ns, behind_batch_ns, p99_ns });
    }
}

#[test]
fn waits_behind_batch_get_the_job_throttled() {
    let mut host = Fixture::new(CpuPolicy::default());
    let plan = host.plan(3, waiting(90));
    let step = plan.reasons.decisions.iter().find(|step| step.action == Action::Throttle).unwrap();
    assert_eq!(step.evidence.as_ref().map(|evidence| evidence.signal), Some(Signal::RunqP99));
    assert_eq!(Jobs::default().reconcile(host.kernel.view(), &mut host.journal, &plan.jobs), []);
    assert_eq!(host.kernel.read(JOB, "cpu.max"), "100000 100000");
}

#[test]
fn waits_behind_other_work_cost_batch_nothing() {
    let plan = Fixture::new(CpuPolicy::default()).plan(30, waiting(10));
    assert_eq!(plan.jobs, Default::default());
}

#[test]
fn the_fallback_outlasts_a_crash_and_a_stop_gives_the_weight_back() -> Result<()> {
    let mut host = Fixture::new(CpuPolicy::default());
    host.kernel.dir(POOL).write("cpu.weight", "300")?;
    Cpu::new(false).resync(&mut host.host(), Change::Classes);
    let idle = |host: &Fixture| [POOL, JOB, SERVICE].map(|path| host.kernel.read(path, "cpu.idle"));
    assert_eq!(idle(&host), ["1", "0", "0"]);

    // A real kernel resets the weight.
    host.kernel.dir(POOL).write("cpu.weight", "100")?;
    host.crash();
    let mut next = Cpu::new(false);
    next.recover(&mut host.host());
    assert_eq!(next.fallback.erased_weight(host.kernel.id(POOL)), Some(300));
    host.level = EnforcementLevel::Observe;
    next.resync(&mut host.host(), Change::Classes);
    assert_eq!(next.reconcile(&mut host.host(), &Plan::default()), []);
    assert_eq!(
        (idle(&host), host.kernel.read(POOL, "cpu.weight")),
        (["0"; 3].map(String::from), "300".into())
    );
    Ok(())
}

#[test]
fn a_cpu_idle_that_another_manager_clears_is_set_again() -> Result<()> {
    let (mut host, mut cpu) = (Fixture::new(CpuPolicy::default()), Cpu::new(false));
    cpu.resync(&mut host.host(), Change::Classes);
    host.kernel.dir(POOL).write("cpu.idle", "0")?;
    let written = [host.kernel.id(POOL)].into_iter().collect();
    cpu.resync(&mut host.host(), Change::Writes(&written));
    assert_eq!(host.kernel.read(POOL, "cpu.idle"), "1");
    Ok(())
}
