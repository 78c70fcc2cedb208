//! The cgroups and the processes of `giveway selftest` and `giveway trial`.
//!
//! Nothing here outlives its owner for long. The kernel kills the processes with it, and whoever comes
//! next removes the cgroups that no owner has locked.

pub mod load;

use std::fs::{self, File};
use std::io::{ErrorKind, Read};
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use giveway_api::Class;
use nix::sys::signal::{Signal, kill};
use nix::unistd::{Pid, getppid};

use crate::kernel::{Dir, Mount};
use crate::text::{decode, printable};
use load::{Load, Outcome};

/// One for both commands, as each would spoil the other's figures.
pub const NAME: &str = "giveway-sandbox";
/// Of the agent that a selftest starts.
pub const STATE_DIR: &str = "/run/giveway/sandbox";
/// It names the resctrl group that a selftest has made.
const RESCTRL_ATTRIBUTE: &str = "trusted.giveway.resctrl";
const POLL_PERIOD: Duration = Duration::from_millis(20);
/// For a load to end after its time, and for killed processes to go.
const PATIENCE: Duration = Duration::from_secs(20);

pub struct Sandbox {
    pub top: Dir,
    _lock: File,
}

/// Removes what a selftest or a trial has left when it was killed.
pub fn sweep(mount: &Mount) {
    let top = mount.root().child(NAME);
    if let Some(_lock) = File::open(top.path()).ok().filter(|it| it.try_lock().is_ok()) {
        clear(&top);
    }
}

fn clear(top: &Dir) {
    let _ = top.write("cgroup.kill", "1");
    let start = Instant::now();
    while top.count("cgroup.events", "populated") > 0 && start.elapsed() < PATIENCE {
        sleep(POLL_PERIOD);
    }
    if let Ok(Some(group)) = top.attribute(RESCTRL_ATTRIBUTE) {
        let _ = fs::remove_dir(&*decode(&group));
    }
    let _ = fs::remove_dir_all(STATE_DIR);
    for name in top.children().unwrap_or_default() {
        let _ = fs::remove_dir(top.child(name).path());
    }
    let _ = fs::remove_dir(top.path());
}

impl Sandbox {
    pub fn create(mount: &Mount) -> Result<Sandbox> {
        sweep(mount);
        let top = mount.root().child(NAME);
        match fs::create_dir(top.path()) {
            Err(error) if error.kind() == ErrorKind::AlreadyExists => {
                bail!("another selftest or trial is running")
            }
            other => other.with_context(|| format!("cannot create {top}"))?,
        }
        let lock = File::open(top.path())?;
        lock.try_lock().context("another selftest or trial is starting")?;
        // No rule in the config is to give it another class.
        top.set_label(Some(Class::Normal))?;
        Ok(Sandbox { top, _lock: lock })
    }

    pub fn cgroup(&self, name: &str, class: Class) -> Result<Dir> {
        let dir = self.top.child(name);
        fs::create_dir_all(dir.path()).with_context(|| format!("cannot create {dir}"))?;
        dir.set_label(Some(class)).map(|()| dir)
    }

    /// It goes with the sandbox.
    pub fn resctrl_group(&self, root: &Path) -> Result<Dir> {
        let group = Dir::new(root.join(NAME));
        self.top.set_attribute(RESCTRL_ATTRIBUTE, group.path().as_os_str().as_encoded_bytes())?;
        fs::create_dir(group.path()).with_context(|| format!("cannot create {group}"))?;
        Ok(group)
    }
}

impl Drop for Sandbox {
    fn drop(&mut self) {
        clear(&self.top);
    }
}

/// Another copy of this program, which gets a signal when this one drops it or dies.
pub struct Process {
    child: Child,
    farewell: Signal,
    due_at: Instant,
}

impl Process {
    /// Only the main thread may call this, as the kernel ties the child to the thread.
    pub fn start(arguments: &[&str], farewell: Signal, stdin: Stdio) -> Result<Process> {
        let (mut command, parent) = (Command::new("/proc/self/exe"), Pid::this());
        command.arg0("giveway").args(arguments).env("RUST_LOG", "off");
        command.stdin(stdin).stdout(Stdio::piped()).stderr(Stdio::piped());
        if farewell != Signal::SIGKILL {
            // It has to undo its changes, so what a terminal sends to the group must not reach it.
            command.process_group(0);
        }
        let tie = move || {
            nix::sys::prctl::set_pdeathsig(farewell)?;
            if getppid() == parent { Ok(()) } else { Err(ErrorKind::Interrupted.into()) }
        };
        // SAFETY: it makes two system calls, and allocates nothing.
        let child = unsafe { command.pre_exec(tie) }.spawn().context("cannot start a process")?;
        Ok(Process { child, farewell, due_at: Instant::now() })
    }

    /// A load that reads or writes is given its file as stdin.
    pub fn load(cgroup: &Dir, load: &Load, file: Option<File>) -> Result<Process> {
        let json = serde_json::to_string(&(cgroup.path(), load))?;
        let stdin = file.map_or(Stdio::null(), Stdio::from);
        let mut process = Process::start(&["load", &json], Signal::SIGKILL, stdin)?;
        process.due_at += load.time + PATIENCE;
        Ok(process)
    }

    /// Whether it has ended. It is an error if it has failed.
    pub fn has_ended(&mut self) -> Result<bool> {
        let Some(status) = self.child.try_wait()? else { return Ok(false) };
        let mut said = Vec::new();
        self.child.stderr.take().map_or(Ok(0), |mut pipe| pipe.read_to_end(&mut said))?;
        let said = decode(&said);
        let cause = said.lines().find_map(|line| line.strip_prefix("error: "));
        ensure!(
            status.success(),
            "{}",
            cause.map_or(format!("a process ended with {status}"), printable)
        );
        Ok(true)
    }

    /// Waits for a load's end.
    pub fn outcome(mut self) -> Result<Outcome> {
        while !self.has_ended()? {
            ensure!(
                Instant::now() < self.due_at,
                "a test process was still not done {} s after its time, so something keeps it from running",
                PATIENCE.as_secs()
            );
            sleep(POLL_PERIOD);
        }
        Ok(serde_json::from_reader(self.child.stdout.take().context("it has no output")?)?)
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let start = Instant::now();
        if matches!(self.child.try_wait(), Ok(None)) {
            let _ = kill(Pid::from_raw(self.child.id() as i32), self.farewell);
        }
        while matches!(self.child.try_wait(), Ok(None)) && start.elapsed() < PATIENCE {
            sleep(POLL_PERIOD);
        }
    }
}
