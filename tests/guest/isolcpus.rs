//! A kernel booted with `isolcpus=3 psi=0`.

use crate::support::*;

#[test]
fn the_agent_falls_back_and_doctor_has_the_remedy() -> Result<()> {
    let scheduler = agent()?.status()?.scheduler;
    assert_eq!(scheduler.mode, Mode::Fallback);
    assert_contains(&scheduler.reason.unwrap_or_default(), "isolcpus= isolates CPUs 3");
    assert_contains(&run("giveway doctor")?, "Remedy: take isolcpus= off");
    Ok(())
}

#[test]
fn the_fallback_does_not_count_lazy_preemption_as_protection() -> Result<()> {
    no_agent();
    let (_file, arguments) = config("scheduler.kernel_preemption = false")?;
    let mut agent = Agent::start(&arguments)?;
    // Debian's kernels boot with `lazy`, and the lab's 6.12 is built with `voluntary` alone.
    let (is_active, why) = protection(&agent, "kernel_preemption")?;
    assert!(!is_active, "{why}");
    stop_cleanly(&mut agent)
}

#[test]
fn doctor_notices_that_pressure_is_built_in_but_off() -> Result<()> {
    assert_contains(&run("giveway doctor")?, "Remedy: boot with psi=1");
    Ok(())
}
