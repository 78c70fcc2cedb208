//! A running task changes class within 100 ms, which is how long `cpus_used` lets things settle.

use crate::support::*;

fn runs_as(job: &Cgroup) -> Result<Class> {
    let [used] = cpus_used([job], 0.15)?;
    println!("{} uses {used:.3} CPUs", job.path());
    Ok(match used {
        ..0.15 => Class::Batch,
        1.5.. => Class::Normal,
        _ => anyhow::bail!("that is neither a floor nor a fair share"),
    })
}

#[test]
fn a_label_that_another_program_writes_takes_effect() -> Result<()> {
    let _agent = scheduler()?;
    let (rival, job) = (Cgroup::root().child("rival")?, Cgroup::root().child("job")?);
    let _spinners = (rival.load("spin 4")?, job.load("spin 4")?);
    assert_eq!(runs_as(&job)?, Class::Normal);
    job.label(Class::Batch)?;
    assert_eq!(runs_as(&job)?, Class::Batch);
    xattr::remove(job.dir(), giveway_api::CLASS_ATTRIBUTE)?;
    assert_eq!(runs_as(&job)?, Class::Normal);
    Ok(())
}

#[test]
fn a_move_takes_effect_even_where_the_cpu_controller_does_not_see_it() -> Result<()> {
    let agent = scheduler()?;
    let (rival, top) = (Cgroup::root().child("rival")?, labelled("top", Class::Batch)?);
    let (inherits, exempt) = (top.bare_child("inherits")?, top.bare_child("exempt")?);
    exempt.label(Class::Normal)?;
    agent.sync()?;
    let (inherits, exempt) = (inherits.bare_child("leaf")?, exempt.bare_child("leaf")?);
    let (spinners, _rivals) = (inherits.load("spin 4")?, rival.load("spin 4")?);
    assert_eq!(runs_as(&top)?, Class::Batch);
    exempt.set("cgroup.procs", spinners.pid())?;
    assert_eq!(runs_as(&top)?, Class::Normal);

    let unseen = exempt.bare_child("batch")?;
    unseen.label(Class::Batch)?;
    agent.sync()?;
    assert!(unseen.get("cpu.weight").is_err(), "a cgroup with processes passes no controller down");
    unseen.set("cgroup.procs", spinners.pid())?;
    assert_eq!(runs_as(&top)?, Class::Batch);
    exempt.set("cgroup.procs", spinners.pid())?;
    assert_eq!(runs_as(&top)?, Class::Normal);
    Ok(())
}
