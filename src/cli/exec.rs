//! `giveway exec`: becomes the command, in a cgroup of its class. That is `/giveway-CLASS/COMMAND-PID`,
//! unless a systemd service has run it. The command must then end when that service is stopped.

use std::ffi::{OsStr, OsString};
use std::io::{self, ErrorKind};
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{self, Command, ExitCode};
use std::{fmt, fs};

use anyhow::{Context, Result};
use giveway_api::{Class, SIGNAL_ATTRIBUTE};

use crate::jobs::scope::{self, BATCH_SLICE};
use crate::kernel::privilege;
use crate::kernel::systemd::{self, Systemd};
use crate::kernel::{Dir, Mount};
use crate::text::printable;
use crate::workloads::label_store;

const NAME_CHARS_MAX: usize = 64;

/// The command could not be started.
#[derive(Debug)]
pub struct NotRun(String, io::Error);

impl NotRun {
    /// As a shell's.
    pub fn exit_code(&self) -> ExitCode {
        if self.1.kind() == ErrorKind::NotFound { 127 } else { 126 }.into()
    }
}

impl fmt::Display for NotRun {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "cannot run {}: {}", self.0, self.1)
    }
}

impl std::error::Error for NotRun {}

/// What the command's cgroup is to carry.
#[derive(Clone, Copy)]
pub struct Labels {
    pub class: Class,
    pub priority: Option<i32>,
    pub signal: Option<i32>,
}

pub fn run(labels: Labels, command: &[OsString]) -> Result<()> {
    let (program, arguments) = command.split_first().context("no command was given")?;
    privilege::require("making a cgroup for the command")?;
    let mount = Mount::find()?;
    let home = mount.own_cgroup();
    let exec = || NotRun(printable(program), Command::new(program).args(arguments).exec()).into();
    let path = home.as_ref().map(|home| mount.path_of(home)).unwrap_or_default();
    let service =
        systemd::unit_at(&path).filter(|unit| unit.ends_with(".service") && systemd::is_running());
    if let Some((service, home)) = service.zip(home.as_ref())
        && stay_with(service, home, labels, &mount)?
    {
        return Err(exec());
    }

    let parent = mount.root().child(format!("giveway-{}", labels.class));
    let own = parent.child(format!("{}-{}", name_for(program), process::id()));
    fs::create_dir_all(own.path()).with_context(|| format!("cannot create {own}"))?;
    remove_finished(&parent);
    let entered = label(labels, &parent, &own).and_then(|()| own.write("cgroup.procs", "0"));
    let error = entered.err().unwrap_or_else(exec);
    let _ = home.map(|home| home.write("cgroup.procs", "0"));
    let _ = fs::remove_dir(own.path());
    Err(error)
}

/// A command that is the whole service stays in its cgroup, under its limits. Any other gets a scope
/// that is stopped with the service, because the rest of the service must keep its own class.
/// Returns false if the service leaves its children running, as cron does.
fn stay_with(service: &str, home: &Dir, labels: Labels, mount: &Mount) -> Result<bool> {
    let systemd = Systemd::connect()?;
    let property = |name| systemd.property(service, name);
    let is_main = property("MainPID")?.downcast_ref::<u32>()? == process::id();
    if is_main && property("ExecStart")?.downcast_ref::<&zbus::Array>()?.len() == 1 {
        label_store::mark_as_temporary(home)?;
        return label(labels, home, home).map(|()| true);
    }
    if !is_main && matches!(property("KillMode")?.downcast_ref::<&str>()?, "process" | "none") {
        return Ok(false);
    }
    let is_batch = labels.class == Class::Batch;
    let mut properties = vec![
        ("Slice", if is_batch { BATCH_SLICE } else { "system.slice" }.into()),
        ("Description", format!("A {} command of {service}", labels.class).into()),
    ];
    for name in ["KillSignal", "TimeoutStopUSec"] {
        properties.push((name, property(name)?.into()));
    }
    let name = format!("giveway-exec-{}.scope", process::id());
    let own = scope::join(&systemd, &name, service, properties)?;
    scope::stop_on_restart(&systemd, &name, service)?;
    label(labels, &if is_batch { mount.root().child(BATCH_SLICE) } else { own.clone() }, &own)?;
    Ok(true)
}

fn label(labels: Labels, top: &Dir, own: &Dir) -> Result<()> {
    let is_batch = labels.class == Class::Batch;
    if is_batch {
        own.set_priority(labels.priority.or(Some(0)))?;
    }
    if let Some(signal) = labels.signal {
        own.set_attribute(SIGNAL_ATTRIBUTE, signal.to_string().as_bytes())?;
    }
    top.set_label(Some(labels.class))?;
    // An agent does this itself, and can undo it.
    if !super::label::await_agent() && is_batch {
        fs::write("/proc/self/oom_score_adj", "1000").context("cannot set oom_score_adj")?;
    }
    Ok(())
}

fn name_for(program: &OsStr) -> String {
    let name = Path::new(program).file_name().unwrap_or_default().to_string_lossy();
    let plain = |c: char| if c.is_ascii_alphanumeric() || c == '-' { c } else { '_' };
    name.chars().take(NAME_CHARS_MAX).map(plain).collect()
}

/// Nothing outlives a command to remove its cgroup, so the next command does. The kernel refuses
/// where processes remain.
fn remove_finished(parent: &Dir) {
    for name in parent.children().unwrap_or_default() {
        let pid = name.to_str().and_then(|name| name.rsplit_once('-')?.1.parse().ok());
        if pid.is_some_and(|pid| !crate::kernel::process::exists(pid)) {
            let _ = fs::remove_dir(parent.child(name).path());
        }
    }
}
