//! `giveway exec`: becomes the command, in `/giveway-CLASS/COMMAND-PID`.

use std::ffi::{OsStr, OsString};
use std::io::{self, ErrorKind};
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{self, Command, ExitCode};
use std::{fmt, fs};

use anyhow::{Context, Result};
use giveway_api::Class;

use crate::kernel::privilege;
use crate::kernel::{Dir, Mount};
use crate::text::printable;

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

pub fn run(class: Class, priority: Option<i32>, command: &[OsString]) -> Result<()> {
    let (program, arguments) = command.split_first().context("no command was given")?;
    privilege::require("making a cgroup for the command")?;
    let mount = Mount::find()?;
    let home = mount.own_cgroup();
    let parent = mount.root().child(format!("giveway-{class}"));
    let own = parent.child(format!("{}-{}", name_for(program), process::id()));
    fs::create_dir_all(own.path()).with_context(|| format!("cannot create {own}"))?;
    remove_finished(&parent);

    let error = match enter(class, priority, &parent, &own) {
        Ok(()) => NotRun(printable(program), Command::new(program).args(arguments).exec()).into(),
        Err(error) => error,
    };
    let _ = home.map(|home| home.write("cgroup.procs", "0"));
    let _ = fs::remove_dir(own.path());
    Err(error)
}

fn enter(class: Class, priority: Option<i32>, parent: &Dir, own: &Dir) -> Result<()> {
    parent.set_label(Some(class))?;
    if class == Class::Batch {
        own.set_priority(priority.or(Some(0)))?;
    }
    // An agent does this itself, and can undo it.
    if !super::label::await_agent() && class == Class::Batch {
        fs::write("/proc/self/oom_score_adj", "1000").context("cannot set oom_score_adj")?;
    }
    own.write("cgroup.procs", "0")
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
