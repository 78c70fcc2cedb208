//! A kernel booted with `lockdown=confidentiality`. As in a container, securityfs is not mounted.

use crate::support::*;

#[test]
fn the_agent_refuses_to_start_and_doctor_has_the_remedy() -> Result<()> {
    assert_contains(&refusal("giveway run"), "boot with lockdown=integrity");
    let doctor = command("giveway doctor").output()?;
    assert!(!doctor.status.success());
    assert_contains(&String::from_utf8(doctor.stdout)?, "Remedy: boot with lockdown=integrity");
    Ok(())
}
