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
fn doctor_notices_that_pressure_is_built_in_but_off() -> Result<()> {
    assert_contains(&run("giveway doctor")?, "Remedy: boot with psi=1");
    Ok(())
}
