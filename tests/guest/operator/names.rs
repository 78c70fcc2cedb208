//! Timers, scopes and containers, by the names that people know them by.

use super::*;

/// `None` until the agent has seen it.
fn class_by_name(name: &str) -> Result<Option<Class>> {
    let json = sh(&format!("giveway status --json {name}"))?;
    Ok(serde_json::from_str::<Status>(&json)?.cgroups.first().map(|cgroup| cgroup.class))
}

fn await_class(name: &str, class: Class) -> Result<()> {
    wait_until(&format!("{name} to be {class}"), || Ok(class_by_name(name)? == Some(class)))
}

#[test]
fn a_timers_service_is_labelled_before_it_runs_and_each_command_takes_a_units_name() -> Result<()> {
    installed()?;
    sh("cd /run/systemd/system
        printf '[Unit]\\nDefaultDependencies=no\\n[Service]\\nExecStart=sleep 999' >backup.service
        printf '[Timer]\\nOnCalendar=yearly\\nUnit=backup.service' >nightly.timer
        ln -s backup.service copy.service; systemctl daemon-reload")?;
    assert_contains(&sh("giveway label nightly.timer batch 2>&1")?, "from its next start");
    sh("systemctl start backup")?;
    await_class("backup", Class::Batch).and(await_class("copy", Class::Batch))?;
    sh("systemctl stop backup; giveway unlabel backup.service; systemctl start backup")?;
    await_class("backup.service", Class::Normal)?;
    assert_contains(
        &refusal("giveway label bakcup.service batch"),
        "there is no cgroup, unit or container",
    );

    let _scope = Process::start(&mut shell("exec systemd-run -q --scope -u chore sleep 999")?)?;
    wait_until("the scope", || Ok(sh("giveway label chore.scope batch").is_ok()))?;
    await_class("chore.scope", Class::Batch)?;
    // Not every second has a wait.
    let trace = "giveway trace --cgroup nginx.service --only cpu --over 1us --duration 1s";
    let waits = wait_for("a wait", || Ok(Some(sh(trace)?).filter(|waits| !waits.is_empty())))?;
    assert_contains(&waits, "nginx.service");
    assert_contains(&sh("giveway trial nginx --dry-run")?, NGINX);
    sh("systemctl stop backup").map(drop)
}

fn containers_keep_their_classes(engine: &str) -> Result<()> {
    let run = format!(
        "{engine} run -d --network none --stop-timeout 0 --security-opt apparmor=unconfined"
    );
    sh(&format!(
        "mkdir -p image; cp /run/lab/busybox image/sleep; tar -C image -c sleep | {engine} import -c 'LABEL giveway.class=latency' - localhost/sleep
        {run} --name web localhost/sleep /sleep 999
        {run} --name chore --label giveway.class=Batch localhost/sleep /sleep 999"
    ))?;
    await_class("chore", Class::Batch)?;
    wait_until("its name", || Ok(sh("giveway status --json web")?.contains("\"name\": \"web\"")))?;
    assert_eq!(class_by_name("web")?, Some(Class::Normal), "an image cannot choose its class");
    sh("giveway label web latency")?;
    await_class("web", Class::Latency)?;
    assert_contains(&sh("giveway status")?, "chore");
    sh(&format!("{engine} restart web chore"))?;
    await_class("web", Class::Latency).and(await_class("chore", Class::Batch))?;

    // Made anew, it has another id.
    sh(&format!("{engine} rm -f web; {run} --name web localhost/sleep /sleep 999"))?;
    await_class("web", Class::Latency)?;
    let scope = sh(
        "basename /sys/fs/cgroup/*.slice/$(giveway status --json web | grep -om1 '[a-z]*-[0-9a-f]*.scope')",
    )?;
    sh(&format!(
        "giveway label {} batch; giveway trace --cgroup web --duration 100ms",
        scope.trim()
    ))?;
    sh(&format!("{engine} restart web"))?;
    await_class("web", Class::Batch)?;
    sh(&format!("{engine} rm -f web chore; giveway unlabel web; test -z \"$(ls /var/lib/giveway/labels | grep web)\"")).map(drop)
}

/// The engines' files stay on the host, and the guest gets links to them.
fn with_engines() -> Result<()> {
    installed()?;
    sh(r#"[ ! -e /run/operator/engines ] || exit 0
        cd "$GIVEWAY_INSTALLS/engines"; for top in *; do cp -rsf "$PWD/$top/." "/$top/"; done
        mkdir -p /var/lib/containers /var/lib/docker /etc/docker; touch /run/operator/engines
        mount -t tmpfs none /var/lib/containers; mount -t tmpfs none /var/lib/docker
        printf '[storage]\ndriver="vfs"\nrunroot="/run/containers"\ngraphroot="/var/lib/containers"' >/etc/containers/storage.conf
        ldconfig; systemctl daemon-reload"#)
    .map(drop)
}

#[test]
#[ignore = "in the long form only"]
fn podmans_containers_keep_their_classes() -> Result<()> {
    with_engines()?;
    sh("systemctl restart giveway")?;
    containers_keep_their_classes("podman")
}

#[test]
#[ignore = "in the long form only"]
fn dockers_containers_keep_their_classes() -> Result<()> {
    with_engines()?;
    sh("systemd-run -q -u dockerd -p Type=notify -p Delegate=yes -p TimeoutStartSec=300 \
        dockerd --bridge none --iptables=false --storage-driver vfs")?;
    containers_keep_their_classes("docker")?;
    sh("systemctl stop dockerd").map(drop)
}
