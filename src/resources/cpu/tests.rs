//! The policy and its enforcement, on the fake kernel.

use std::sync::mpsc;
use std::time::Duration;

use giveway_api::{Action, Signal};

use super::policy::CpuPolicy;
use super::*;
use crate::engine::fixture::{Fixture, JOB, POOL, SERVICE};
use crate::jobs::Jobs;
use crate::kernel::fake::tree_of;
use crate::kernel::undo;
use crate::model::snapshot::RunqDelay;

fn fixture() -> Fixture {
    Fixture::new(CpuPolicy::default()).with_section::<SchedulerConfig>("")
}

fn cpu() -> Cpu {
    Cpu::new(false, true, Err(io::ErrorKind::Unsupported.into())).unwrap()
}

fn await_switch(cpu: &Cpu) {
    let (held, dropped) = mpsc::channel::<()>();
    cpu.hold_until_switched(held);
    dropped.recv().unwrap_err();
}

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
    let mut host = fixture();
    let plan = host.plan(3, waiting(90));
    let step = plan.reasons.decisions.iter().find(|step| step.action == Action::Throttle).unwrap();
    assert_eq!(step.evidence.as_ref().map(|evidence| evidence.signal), Some(Signal::RunqP99));
    assert_eq!(Jobs::default().reconcile(host.kernel.view(), &mut host.journal, &plan.jobs), []);
    assert_eq!(host.kernel.read(JOB, "cpu.max"), "100000 100000");
}

#[test]
fn waits_behind_other_work_cost_batch_nothing() {
    let plan = fixture().plan(30, waiting(10));
    assert_eq!(plan.jobs, Default::default());
}

#[test]
fn the_fallback_outlasts_a_crash_and_a_stop_gives_the_weight_back() -> Result<()> {
    let mut host = fixture();
    host.kernel.dir(POOL).write("cpu.weight", "300")?;
    cpu().resync(&mut host.host(), Change::Classes);
    let idle = |host: &Fixture| [POOL, JOB, SERVICE].map(|path| host.kernel.read(path, "cpu.idle"));
    assert_eq!(idle(&host), ["1", "0", "0"]);

    // A real kernel resets the weight.
    host.kernel.dir(POOL).write("cpu.weight", "100")?;
    host.crash();
    let mut next = cpu();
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
    let (mut host, mut cpu) = (fixture(), cpu());
    cpu.resync(&mut host.host(), Change::Classes);
    host.kernel.dir(POOL).write("cpu.idle", "0")?;
    let written = [host.kernel.id(POOL)].into_iter().collect();
    cpu.resync(&mut host.host(), Change::Writes(&written));
    assert_eq!(host.kernel.read(POOL, "cpu.idle"), "1");
    Ok(())
}

/// The mode file after an agent has found it so, and after the next agent's stop.
fn modes_from(listing: &str, meanwhile: Option<&str>) -> Result<[String; 2]> {
    let debugfs = tree_of([format!("sched/preempt={listing}")].into_iter());
    let (file, mut host) = (debugfs.path().join("sched/preempt"), fixture());
    let start = || Cpu::new(false, true, Debugfs::at(debugfs.path()));
    let mut first = start()?;
    assert_eq!(first.reconcile(&mut host.host(), &Plan::default()), []);
    await_switch(&first);
    let running = std::fs::read_to_string(&file)?;

    meanwhile.map(|listing| std::fs::write(&file, listing)).transpose()?;
    host.crash();
    let mut next = start()?;
    next.recover(&mut host.host());
    host.level = EnforcementLevel::Observe;
    assert_eq!(next.reconcile(&mut host.host(), &Plan::default()), []);
    assert_eq!(undo::names(&host.kernel.dir("/")), [""; 0]);
    Ok([running, std::fs::read_to_string(&file)?])
}

#[test]
fn the_kernel_is_made_preemptible_and_the_mode_goes_back_unless_another_has_set_it() -> Result<()> {
    assert_eq!(modes_from("none (voluntary) full lazy \n", None)?, ["full", "voluntary"]);
    assert_eq!(modes_from("full (lazy)", None)?, ["full", "lazy"]);
    assert_eq!(modes_from("(none) voluntary full \n", None)?, ["full", "none"]);
    assert_eq!(modes_from("none (full) lazy", None)?, ["none (full) lazy"; 2]);
    assert_eq!(modes_from("(none) full lazy", Some("(lazy)"))?, ["full", "(lazy)"]);
    Ok(())
}

#[test]
fn an_undo_record_that_has_outlived_its_switch_does_not_prevent_another() -> Result<()> {
    let debugfs = tree_of(["sched/preempt=(none) full".to_owned()].into_iter());
    let (file, mut host) = (debugfs.path().join("sched/preempt"), fixture());
    for _ in 0..2 {
        let mut cpu = Cpu::new(false, true, Debugfs::at(debugfs.path()))?;
        cpu.recover(&mut host.host());
        assert_eq!(cpu.reconcile(&mut host.host(), &Plan::default()), []);
        await_switch(&cpu);
        assert_eq!(std::fs::read_to_string(&file)?, "full");
        // The agent dies between restoring the mode and removing the record.
        std::fs::write(&file, "(none) full")?;
        host.crash();
    }
    Ok(())
}

#[test]
fn the_loop_waits_for_neither_a_switch_of_mode_nor_its_undoing() -> Result<()> {
    /// It holds up the worker that drops it.
    struct Slow(mpsc::Receiver<()>);
    impl Drop for Slow {
        fn drop(&mut self) {
            let _ = self.0.recv();
        }
    }
    let debugfs = tree_of(["sched/preempt=(none) full".to_owned()].into_iter());
    let mode = || std::fs::read_to_string(debugfs.path().join("sched/preempt"));
    let (mut cpu, mut host) = (Cpu::new(false, true, Debugfs::at(debugfs.path()))?, fixture());
    let levels = [(EnforcementLevel::Full, "full"), (EnforcementLevel::Observe, "none")];
    for (level, after) in levels {
        let (before, (release, slow)) = (mode()?, mpsc::channel());
        cpu.hold_until_switched(Slow(slow));
        let mut in_loop = Host { level, timeout: Duration::ZERO, ..host.host() };
        assert_eq!(cpu.reconcile(&mut in_loop, &Plan::default()), []);
        assert_eq!(mode()?, before);
        drop(release);
        await_switch(&cpu);
        assert_eq!(mode()?, after);
    }
    Ok(())
}

#[test]
fn the_mode_is_left_alone_from_inside_a_cgroup_namespace() -> Result<()> {
    let debugfs = tree_of(["sched/preempt=(none) full".to_owned()].into_iter());
    let mut cpu = Cpu::new(false, false, Debugfs::at(debugfs.path()))?;
    assert_eq!(cpu.reconcile(&mut fixture().host(), &Plan::default()), []);
    await_switch(&cpu);
    assert_eq!(std::fs::read_to_string(debugfs.path().join("sched/preempt"))?, "(none) full");
    Ok(())
}
