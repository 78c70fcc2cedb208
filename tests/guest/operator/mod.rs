//! What an operator installs and looks at, outside the checkout, in a guest that runs systemd.

pub mod checkpoints;
mod handover;
mod jobs;
mod manual;
mod names;
mod package;
mod prometheus;
pub mod queue;
mod scratch;
mod units;
mod views;

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::process::Command;

use giveway_api::{Client, Status};
use giveway_lab::suite::INSTALLS_VARIABLE;

use crate::support::*;

const NGINX: &str = "/system.slice/nginx.service";
const HOSTILE: &[u8] = b"a\"'<b>\x1b[2J\xff\\";

/// A shell that has the package's giveway, and not the checkout's.
pub fn shell(script: &str) -> Result<Command> {
    let installs = std::env::var(INSTALLS_VARIABLE)?;
    let mut shell = Command::new("bash");
    shell
        .args(["-ec", script])
        .current_dir("/run/operator")
        .env("LANG", "C.UTF-8")
        .env("TERM", "xterm");
    shell.env("PATH", format!("/run/operator/bin:{installs}/observers:/usr/bin:/usr/sbin"));
    Ok(shell)
}

pub fn sh(script: &str) -> Result<String> {
    output_of(&mut shell(script)?)
}

pub fn boot() -> Result<()> {
    no_agent();
    if !Path::new("/run/operator").exists() {
        output_of(Command::new("sh").args(["-c", include_str!("boot.sh")]))?;
    }
    Ok(())
}

/// With the package installed and its service running.
fn installed() -> Result<()> {
    boot()?;
    sh("[ -e /usr/bin/giveway ] || dpkg -i giveway_*.deb; systemctl start giveway || { journalctl -u giveway >&2; exit 1; }").map(drop)
}

/// Installs the same package again, as a later version.
fn upgrade() -> Result<()> {
    sh("rm -rf next; dpkg-deb -R giveway_*.deb next
        sed -i \"s/^Version: .*/&+$(date +%s)/\" next/DEBIAN/control
        dpkg-deb -Znone -b next; dpkg -i next.deb")
    .map(drop)
}

/// Kills all of a unit's processes at once. `systemctl kill` can report a failure for one that is exiting.
fn crash(unit: &str) -> Result<()> {
    sh(&format!("echo 1 >/sys/fs/cgroup$(systemctl show -P ControlGroup {unit})/cgroup.kill"))
        .map(drop)
}

pub fn status() -> Result<Status> {
    Ok(Client::default().with_timeout(std::time::Duration::from_secs(120)).status()?)
}

fn class_of(path: &str) -> Result<Option<Class>> {
    Client::default().sync()?;
    Ok(status()?.cgroup(path).map(|cgroup| cgroup.class))
}

/// A service with a hostile name. Its process has one too.
fn hostile_service() -> Result<(Cgroup, Process)> {
    let cgroup = Cgroup::root().child(OsStr::from_bytes(HOSTILE))?;
    cgroup.label(Class::Latency)?;
    let script =
        r#"bash -c 'printf "x\033[2J\377\"" >/proc/self/comm; while :; do sleep 0.2; done'"#;
    let process = cgroup.start(script)?;
    Client::default().sync().map(|()| (cgroup, process)).map_err(Into::into)
}
