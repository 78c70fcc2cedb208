//! `selftest` and `trial` where timings can be trusted.

use giveway_lab::rig::postgres::Postgres;

use crate::selftest::{Selftest, footprint};
use crate::support::*;

#[test]
fn the_selftest_passes_and_names_what_a_guest_lacks() -> Result<()> {
    no_agent();
    let (before, selftest) = (footprint()?, Selftest::run("")?);
    assert_eq!(selftest.names("failed"), [""; 0]);
    // The lab's own 6.12 has no accounting of a process's IO.
    let disk_read = (!std::fs::exists("/proc/self/io")?).then_some("disk_read");
    let lacking = ["disk_write", "counters", "resctrl", "smt", "idle_states", "clock_scaling"];
    assert_eq!(
        selftest.names("not_available"),
        Vec::from_iter(disk_read.into_iter().chain(lacking))
    );
    assert_eq!(footprint()?, before);
    Ok(())
}

#[test]
fn a_trial_on_postgres_finds_harm_only_where_protection_is_off() -> Result<()> {
    no_agent();
    let service = labelled("postgres", Class::Latency)?;
    let server = Postgres::start(&service, "/run/postgres".as_ref(), 1)?;
    let _clients = server.pgbench("--select-only --rate 100 --time 9999", 1)?;
    let verdict = |mode| {
        let _agent = Agent::start(mode)?;
        let result = json_of(
            "giveway trial /postgres --duration 1m --period 5s --out /run/trial.html --json",
        )?;
        println!("{result}");
        anyhow::Ok(result["verdict"].clone())
    };
    assert_eq!([verdict("--observe")?, verdict("")?], ["harm", "no_harm"]);
    Ok(())
}
