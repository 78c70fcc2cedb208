//! A service beside saturating batch, while the agent is upgraded from release 0.1.0 and restarted.

use giveway_lab::suite::INSTALLS_VARIABLE;

use crate::operator::{boot, sh, shell, status};
use crate::support::*;

/// Prints the service's slowest requests in any second, while something is done.
fn worst_during(
    service: &Cgroup,
    what: &str,
    work: impl FnOnce() -> Result<()> + Send,
) -> Result<()> {
    let mut worst = [0.0f64; 2];
    std::thread::scope(|scope| {
        let start = |seed| {
            service.load(&format!("service --rate 400 --work-us 200 --seconds 1 --seed {seed}"))
        };
        let mut running = start(0)?;
        let work = scope.spawn(work);
        for seed in 1.. {
            // Runs overlap, so that no moment goes unmeasured.
            sleep(0.7);
            let next = (!work.is_finished()).then(|| start(seed)).transpose()?;
            let second: Latencies = running.result()?;
            worst = [worst[0].max(second.p99_us()), worst[1].max(second.max_us())];
            let Some(next) = next else { break };
            running = next;
        }
        work.join().expect("it does not panic")
    })?;
    println!(
        "{what}: in the worst second, the p99 was {} us and the slowest request {} us",
        worst[0], worst[1]
    );
    Ok(())
}

#[test]
fn cpu_idle_never_lapses_through_an_upgrade_and_ten_restarts() -> Result<()> {
    boot()?;
    // systemd turns the CPU controller off unless a unit of its own needs it.
    sh(
        "systemctl stop nginx; systemd-run -q -p DefaultDependencies=no -p CPUWeight=100 sleep inf",
    )?;
    let (service, batch) = (labelled("service", Class::Latency)?, labelled("batch", Class::Batch)?);
    let beside_batch = |what, script: &str| {
        let _hogs = batch.load("spin 8")?;
        worst_during(&service, what, || {
            let mut work = Process::start(&mut shell(script)?)?;
            while work.ended()?.is_none() {
                assert_eq!(batch.get("cpu.idle")?, "1", "during {what}");
                sleep(0.01);
            }
            assert!(work.wait()?.success());
            Ok(())
        })
    };
    let restarts = |count| format!("for i in $(seq {count}); do systemctl restart giveway; done");
    let released =
        format!("{}/released/giveway_0.1.0_amd64.deb", std::env::var(INSTALLS_VARIABLE)?);
    batch.set("cpu.idle", 1)?;
    beside_batch("cpu.idle alone", "sleep 1")?;
    // Any start of a program competes with the service, on so few CPUs.
    let other = "for i in 1 2 3; do systemctl restart nginx; systemctl daemon-reload; done; systemctl stop nginx";
    beside_batch("cpu.idle, and restarts of another unit", other)?;
    sh(&format!(
        "dpkg -i {released}; echo OPTIONS=--observe >/etc/default/giveway; systemctl start giveway"
    ))?;
    beside_batch("cpu.idle, and restarts of an agent that only observes", &restarts(3))?;
    batch.set("cpu.idle", 0)?;
    sh("echo >/etc/default/giveway; systemctl restart giveway")?;

    beside_batch("the upgrade", "dpkg -i --force-confold giveway_*.deb")?;
    beside_batch("ten restarts", &restarts(10))?;
    assert_eq!((status()?.scheduler.mode, &*batch.get("cgroup.freeze")?), (Mode::SchedExt, "0"));
    Ok(())
}
