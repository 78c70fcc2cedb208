//! The .deb, and what `cargo install` makes.

use super::*;

/// Under a program, a batch job gives way to a service.
fn see_the_main_job(giveway: &str) -> Result<()> {
    let spin = |class| {
        let line = format!(
            "exec {giveway} exec --class {class} -- taskset -c 1 /run/lab/bin/giveway-lab load spin 1"
        );
        let mut process = Process::start(shell(&line)?.stdout(std::process::Stdio::piped()))?;
        process.line().map(|_| process)
    };
    let _processes = (spin("batch")?, spin("latency")?);
    let used = |path| {
        let status = status()?;
        let usage = status.cgroup(path).and_then(|cgroup| cgroup.usage.as_ref());
        anyhow::Ok(usage.map_or(0.0, |usage| usage.cpu_ns as f64))
    };
    sleep(1.5);
    let all = || anyhow::Ok([used("/giveway-batch")?, used("/giveway-latency")?, used("/")?]);
    let before = all()?;
    sleep(3.0);
    let after = all()?;
    let [batch, service, host] = [0, 1, 2].map(|index| after[index] - before[index]);
    assert_within("batch's CPU time against the service's", batch / service, ..0.25);
    assert_within("the host's against the service's", host / service, 0.4..5.0);
    Ok(())
}

#[test]
fn the_hardened_service_protects_and_a_units_label_outlasts_its_cgroup() -> Result<()> {
    installed()?;
    see_the_main_job("giveway")?;
    let now = status()?;
    let has_sched_ext = Path::new("/sys/kernel/sched_ext").exists();
    assert_eq!(now.scheduler.mode, if has_sched_ext { Mode::SchedExt } else { Mode::Fallback });
    assert_eq!(
        Vec::from_iter(now.controller.missing.keys())
            .into_iter()
            .find(|source| *source != "counters"),
        None
    );
    assert_eq!(now.controller.problems, [""; 0]);
    let log = sh(&format!("journalctl _PID={} _TRANSPORT=stdout", now.agent.pid))?;
    assert!(
        log.contains("giveway is running") && !log.contains("ERROR") && !log.contains(" cannot "),
        "{log}"
    );
    assert_ne!(sh("systemctl show -P WatchdogTimestampMonotonic giveway")?.trim(), "0");

    sh(
        "giveway label nginx.service batch --priority 3; systemctl restart nginx; systemctl daemon-reload",
    )?;
    assert_eq!(class_of(NGINX)?, Some(Class::Batch));
    assert_eq!(
        sh(&format!(
            "cd /sys/fs/cgroup{NGINX}; cat cpu.idle; getfattr --only-values -n trusted.giveway.priority ."
        ))?,
        "1\n3"
    );
    sh(&format!("setfattr -n trusted.giveway.class -v Latency /sys/fs/cgroup{NGINX}"))?;
    Client::default().sync()?;
    sh("systemctl restart nginx")?;
    assert_eq!(class_of(NGINX)?, Some(Class::Latency));
    assert_contains(&refusal("giveway unlabel /user.slice/nginx.service"), "that unit runs in");
    sh(&format!("systemctl stop nginx; giveway unlabel {NGINX}; systemctl start nginx"))?;
    assert_eq!(class_of(NGINX)?, Some(Class::Normal));

    sh("cp /etc/giveway/config.toml good; echo 'Migrat = false' >>/etc/giveway/config.toml")?;
    let refusals = ["giveway config check", "systemctl reload giveway"].map(sh);
    sh("cp good /etc/giveway/config.toml; systemctl reload giveway")?;
    let line = sh("wc -l <good")?.trim().parse::<u32>()? + 1;
    assert_contains(&format!("{:?}", refusals[0]), &format!("line {line}: unknown field `migrat`"));
    assert!(refusals[1].is_err() && status()?.agent.pid == now.agent.pid);
    assert_contains(&sh("zcat /usr/share/man/man1/giveway-trace.1.gz")?, "perfetto");
    let complete = "source /usr/share/bash-completion/completions/giveway; COMP_WORDS=(giveway tra) COMP_CWORD=1; _giveway giveway tra giveway; echo $COMPREPLY";
    assert_eq!(sh(complete)?, "trace\n");
    Ok(())
}

#[test]
#[ignore = "in the long form only"]
fn an_upgrade_keeps_labels_and_history_and_the_watchdog_replaces_a_stalled_agent() -> Result<()> {
    installed()?;
    sh(&format!("giveway label {NGINX} latency"))?;
    wait_until("some CPU to be lent", || Ok(status()?.reclaimable.cpu_millis >= 200))?;
    let (old, confidence) = (status()?.agent.pid, || {
        anyhow::Ok(Client::default().explain()?.cpu.map(|cpu| cpu.confidence))
    });
    wait_until("a minute's history", || Ok(confidence()? > Some(0.5)))?;
    upgrade()?;
    sh("systemctl restart nginx")?;
    let upgraded = status()?.agent.pid;
    assert_eq!((upgraded != old, class_of(NGINX)?), (true, Some(Class::Latency)));
    sleep(2.0);
    assert!(confidence()? > Some(0.5));

    sh(&format!("kill -STOP {upgraded}"))?;
    wait_until("another agent", || Ok(status().is_ok_and(|status| status.agent.pid != upgraded)))?;
    assert_contains(&sh("journalctl -u giveway")?, "Watchdog timeout");
    println!("{}", sh("systemd-analyze security giveway | tail -n 1")?);
    sh("dpkg -P giveway; test ! -e /var/lib/giveway/labels -a ! -e /etc/giveway")?;
    assert_eq!(loaded_scheduler(), None);
    Ok(())
}

#[test]
#[ignore = "in the long form only"]
fn what_cargo_installs_from_git_protects() -> Result<()> {
    boot()?;
    sh("systemctl stop giveway || true")?;
    let giveway = format!("{}/cargo/bin/giveway", std::env::var(INSTALLS_VARIABLE)?);
    let mut agent = Agent::start_with(shell(&format!("exec {giveway} run"))?)?;
    see_the_main_job(&giveway)?;
    stop_cleanly(&mut agent)
}
