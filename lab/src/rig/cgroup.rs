//! Cgroups that remove themselves, and the CPU time that they use.

use std::ffi::OsStr;
use std::fs::{self, File};
use std::io::Write;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use giveway_api::{CLASS_ATTRIBUTE, Class};

use super::{Process, wait_until};
use crate::command::command;
use crate::load::READY;

const MOUNT: &str = "/sys/fs/cgroup";

/// When one that this process created is dropped, all in it is killed and it is removed.
pub struct Cgroup {
    dir: PathBuf,
    owned: bool,
}

impl Cgroup {
    /// The root of the hierarchy.
    pub fn root() -> Cgroup {
        Cgroup { dir: MOUNT.into(), owned: false }
    }

    /// Creates a child, with whatever controllers this cgroup passes down.
    pub fn bare_child(&self, name: impl AsRef<OsStr>) -> Result<Cgroup> {
        let dir = self.dir.join(name.as_ref());
        fs::create_dir(&dir).with_context(|| format!("cannot create {dir:?}"))?;
        Ok(Cgroup { dir, owned: true })
    }

    /// Creates a child that has the CPU controller.
    pub fn child(&self, name: impl AsRef<OsStr>) -> Result<Cgroup> {
        self.set("cgroup.subtree_control", "+cpu")?;
        self.bare_child(name)
    }

    /// Its directory.
    pub fn dir(&self) -> &Path {
        &self.dir
    }

    /// Its path, as in /proc/PID/cgroup.
    pub fn path(&self) -> String {
        Path::new("/").join(self.dir.strip_prefix(MOUNT).unwrap_or(&self.dir)).display().to_string()
    }

    /// One of its files, without the last newline.
    pub fn get(&self, file: &str) -> Result<String> {
        let text = fs::read_to_string(self.dir.join(file));
        Ok(text
            .with_context(|| format!("cannot read {file} of {:?}", self.dir))?
            .trim_end()
            .to_owned())
    }

    /// Writes one of its files.
    pub fn set(&self, file: &str, value: impl ToString) -> Result<()> {
        fs::write(self.dir.join(file), value.to_string())
            .with_context(|| format!("cannot write {file} of {:?}", self.dir))
    }

    /// Sets the attribute directly, as another program would.
    pub fn label(&self, class: Class) -> Result<()> {
        Ok(xattr::set(&self.dir, CLASS_ATTRIBUTE, class.name().as_bytes())?)
    }

    /// A command that will run in this cgroup.
    pub fn command(&self, line: &str) -> Result<Command> {
        let procs = File::options().write(true).open(self.dir.join("cgroup.procs"))?;
        let mut command = command(line);
        // SAFETY: a write is safe between fork and exec.
        unsafe { command.pre_exec(move || (&procs).write_all(b"0")) };
        Ok(command)
    }

    /// Starts a command here, with its output piped.
    pub fn start(&self, line: &str) -> Result<Process> {
        Process::start(self.command(line)?.stdout(Stdio::piped()))
    }

    /// Starts one of the lab's workloads here, and waits until it is under way.
    pub fn load(&self, arguments: &str) -> Result<Process> {
        self.load_under("", arguments)
    }

    /// As `load`, run by a command such as `nice` or `taskset`.
    pub fn load_under(&self, wrapper: &str, arguments: &str) -> Result<Process> {
        let mut process = self.start(&format!("{wrapper} giveway-lab load {arguments}"))?;
        ensure!(process.line()? == READY, "`{arguments}` did not start");
        Ok(process)
    }

    fn used_seconds(&self) -> Result<f64> {
        let stat = self.get("cpu.stat")?;
        let used = stat.lines().find_map(|line| line.strip_prefix("usage_usec "));
        Ok(used.context("cpu.stat has no usage_usec")?.parse::<f64>()? / 1e6)
    }
}

impl Drop for Cgroup {
    fn drop(&mut self) {
        if self.owned && self.set("cgroup.kill", 1).is_ok() {
            let _ = wait_until("a cgroup to empty", || Ok(remove_tree(&self.dir).is_ok()));
        }
    }
}

fn remove_tree(dir: &Path) -> std::io::Result<()> {
    for entry in fs::read_dir(dir)? {
        let entry = entry?;
        if entry.file_type()?.is_dir() {
            remove_tree(&entry.path())?;
        }
    }
    fs::remove_dir(dir)
}

/// Measures the CPU that some cgroups use.
pub struct Meter<'a, const N: usize> {
    cgroups: [&'a Cgroup; N],
    before: [f64; N],
    since: Instant,
}

impl<'a, const N: usize> Meter<'a, N> {
    /// Starts measuring.
    pub fn start(cgroups: [&'a Cgroup; N]) -> Result<Self> {
        Ok(Meter { cgroups, before: used_by(cgroups)?, since: Instant::now() })
    }

    /// For each cgroup, the CPUs that it has kept busy on average since the start.
    pub fn cpus(&self) -> Result<[f64; N]> {
        let (now, seconds) = (used_by(self.cgroups)?, self.since.elapsed().as_secs_f64());
        Ok(std::array::from_fn(|index| (now[index] - self.before[index]) / seconds))
    }
}

fn used_by<const N: usize>(cgroups: [&Cgroup; N]) -> Result<[f64; N]> {
    let mut used = [0.0; N];
    for (seconds, cgroup) in used.iter_mut().zip(cgroups) {
        *seconds = cgroup.used_seconds()?;
    }
    Ok(used)
}
