//! Dumps and restores a job with CRIU.
//!
//! CRIU runs as the job's own user. It reopens the job's files by their paths, and as root it could be
//! led to open any file for the job.

use std::fs::{self, File};
use std::os::unix::fs::chown;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, bail, ensure};
use nix::sys::signal::{SigHandler, Signal, kill, signal};
use nix::unistd::Pid;
use rustix::process::{Resource, Rlimit, prlimit};
use rustix::thread::CapabilitySet;

use super::checkpoint::{Checkpoint, Manifest};
use super::launch::{FAILED, Launch, Step};
use super::{Shepherd, namespace};
use crate::jobs::spool::{Ending, Stop, create_private_dir};
use crate::kernel::identity::Identity;
use crate::kernel::process;
use crate::text::{bytes, printable};

/// Each user has a folder here for what CRIU has learned of the kernel.
const WORK_DIR: &str = "/run/giveway/criu";
const PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";
const PTRACE_SCOPE: &str = "/proc/sys/kernel/yama/ptrace_scope";
const PACING_PERIOD: Duration = Duration::from_millis(50);
/// After this long, a CRIU whose writes fail is killed. That can leave the job broken.
const ABORT_TIMEOUT: Duration = Duration::from_secs(5);
/// A restore that takes more CPU time than these two allow is in a loop.
const RESTORE_CPU: Duration = Duration::from_secs(60);
const RESTORE_CPU_PER_GIB: Duration = Duration::from_secs(10);
const RESTORE_CHECK_PERIOD: Duration = Duration::from_secs(1);
/// A dump leaves one part in this of its file system free, or `FREE_BYTES_MAX` if that is less.
const FREE_PARTS: u64 = 10;
const FREE_BYTES_MAX: u64 = 40 << 30;
/// One user's checkpoints take at most one part in this of their file system.
const USER_PARTS: u64 = 4;

pub fn program() -> Result<PathBuf> {
    let mut places = std::env::split_paths(PATH).map(|dir| dir.join("criu"));
    places
        .find(|path| path.is_file())
        .context("checkpoints need CRIU 4.2 or newer, which is not installed")
}

/// The words of a line that reports an error.
pub fn error_in(line: &str) -> Option<&str> {
    Some(line.split_once("Error (")?.1.split_once("): ")?.1)
}

/// Makes this process fit to become CRIU, to dump that process or else to restore. Its stdin is the
/// folder of images.
pub fn command(identity: &Identity, dumped: Option<i32>) -> Result<Command> {
    let work = Path::new(WORK_DIR).join(identity.uid.to_string());
    create_private_dir(WORK_DIR.as_ref()).and_then(|()| create_private_dir(&work))?;
    chown(&work, Some(identity.uid), None)?;
    std::env::set_current_dir(work)?;
    let mut command = Command::new(program()?);
    command.env_clear().env("PATH", PATH).env("XDG_RUNTIME_DIR", "/proc/self/cwd");
    match dumped {
        Some(pid) => command.args(["dump", "--tree", &pid.to_string()]),
        None => command.args(["restore", "--restore-detached"]),
    };
    command.args(["--images-dir", "/proc/self/fd/0", "--work-dir", ".", "--no-default-config"]);
    command.args(["--leave-stopped", "--file-locks", "--manage-cgroups=ignore"]);
    command.args((identity.uid != 0).then_some("--unprivileged"));
    // SAFETY: no handler runs. A write past the limit on a file's size then only fails.
    unsafe { signal(Signal::SIGXFSZ, SigHandler::SigIgn) }?;
    let limits = identity.limits.iter().map(|&(_, hard)| (hard, hard)).collect();
    let mut capabilities = CapabilitySet::CHECKPOINT_RESTORE;
    // Yama's scope 1 lets a process trace its descendants, which a restored job is.
    let scope = fs::read_to_string(PTRACE_SCOPE).ok().and_then(|it| it.trim().parse().ok());
    capabilities.set(CapabilitySet::SYS_PTRACE, scope.unwrap_or(0) > u8::from(dumped.is_none()));
    if dumped.is_none() {
        namespace::hide_own_memory()?;
    }
    Identity { limits, ..identity.clone() }.assume(capabilities)?;
    Ok(command)
}

/// What became of the job's checkpoint.
pub enum Restore {
    /// The job goes on, with this as its first process.
    Running(Pid),
    /// It is to start from its beginning.
    Afresh,
    /// This attempt is over.
    Over(Ending),
}

impl Shepherd<'_> {
    /// Returns whether the job is now a checkpoint. If not, it is still there to be signalled.
    pub(super) fn dump(&mut self, job: Pid) -> bool {
        let path = self.record.checkpoint_path.clone();
        let Some(checkpoint) =
            path.filter(|_| self.stop != Some(Stop::UnitStopped)).map(Checkpoint)
        else {
            return false;
        };
        let draft = checkpoint.in_use();
        // The other half is for the signal.
        let outcome =
            self.write_images(job, &draft, Instant::now() + self.grace() / 2).and_then(|size| {
                self.kill();
                ensure!(draft.rename(&checkpoint)?, "it has been removed");
                Ok(size)
            });
        self.notes.push(match &outcome {
            Ok(size) => format!("checkpointed, in {}", bytes(*size)),
            Err(error) => format!("not checkpointed: {error:#}"),
        });
        outcome.inspect_err(|_| draft.remove()).is_ok()
    }

    /// Leaves the job stopped, and returns the size of the images.
    fn write_images(&mut self, job: Pid, draft: &Checkpoint, deadline: Instant) -> Result<u64> {
        let processes = self.scope.processes();
        let is_orphan = |&pid: &i32| pid != job.as_raw() && process::parent(pid) == Some(1);
        ensure!(!processes.iter().any(is_orphan), "one of its processes has outlived its parent");
        let size: u64 = processes.into_iter().filter_map(process::private_bytes).sum();
        let rate = self.attempt.checkpoint_rate;
        let time_for = |size: u64| Duration::from_secs_f64(size as f64 / rate.max(1) as f64);
        let _turn = self.await_turn(
            deadline.checked_sub(time_for(size)).filter(|&at| at > Instant::now()).with_context(
                || {
                    format!(
                        "{} cannot be written in half of its grace period, at {} a second",
                        bytes(size),
                        bytes(rate)
                    )
                },
            )?,
        )?;
        draft.create()?;
        ensure!(
            room_in(&draft.0)? >= size,
            "{} has no room for {}",
            printable(&draft.0),
            bytes(size)
        );

        let figures = rustix::fs::statvfs(&draft.0)?;
        let allowed = figures.f_blocks * figures.f_frsize / USER_PARTS;
        ensure!(
            draft.bytes_beside(self.spec.identity.uid)? + size <= allowed,
            "one user's checkpoints may take {} together",
            bytes(allowed)
        );

        let images = draft.give_images_to(self.spec.identity.uid)?;
        let mut criu = self.launch(Step::Dump { pid: job.as_raw() }, Some(images.into()))?;
        self.children.follow_helper(criu.pid);
        let start = Instant::now();
        let mut pace = || loop {
            if let Some(ending) = self.children.wait_for_helper(Instant::now() + PACING_PERIOD) {
                return Ok(ending);
            }
            // An `io.max` would not hold on a network file system, and would stall a local one's journal.
            kill(criu.pid, Signal::SIGSTOP)?;
            let due_at = start + time_for(draft.flush()?);
            ensure!(
                due_at.max(Instant::now()) < deadline,
                "the dump took over half of its grace period"
            );
            ensure!(room_in(&draft.0)? > 0, "{} has run out of room", printable(&draft.0));
            if let Some(ending) = self.children.wait_for_helper(due_at) {
                return Ok(ending);
            }
            kill(criu.pid, Signal::SIGCONT)?;
        };
        let ending = pace().inspect_err(|_| self.abort(criu.pid))?;
        check(&ending, &mut criu)?;
        // A process that ended as the dump began would leave a child that is not in the images.
        let processes = self.scope.processes();
        ensure!(!processes.iter().any(is_orphan), "one of its processes has outlived its parent");
        let last_pid = self.scope.threads().into_iter().max().context("it has been killed")?;
        let (record, checksums) = (self.record.clone(), draft.checksums()?);
        draft.seal(&Manifest { record, root_pid: job.as_raw(), last_pid, checksums })?;
        draft.flush()
    }

    /// One dump runs at a time, so that the rate holds for the host.
    fn await_turn(&mut self, latest: Instant) -> Result<File> {
        create_private_dir(WORK_DIR.as_ref())?;
        let turn = File::open(WORK_DIR)?;
        while turn.try_lock().is_err() {
            ensure!(Instant::now() < latest, "other jobs' dumps have taken up its time");
            std::thread::sleep(PACING_PERIOD);
        }
        Ok(turn)
    }

    /// A kill could leave CRIU's own code running in the job. When its writes fail, it cleans up.
    fn abort(&mut self, criu: Pid) {
        let nothing = Rlimit { current: Some(0), maximum: Some(0) };
        if self.children.wait_for_helper(Instant::now()).is_none() {
            let _ =
                prlimit(rustix::process::Pid::from_raw(criu.as_raw()), Resource::Fsize, nothing);
            let _ = kill(criu, Signal::SIGCONT);
        }
        if self.children.wait_for_helper(Instant::now() + ABORT_TIMEOUT).is_none() {
            let _ = kill(criu, Signal::SIGKILL);
        }
    }

    pub(super) fn restore(&mut self, checkpoint: &Checkpoint) -> Result<Restore> {
        let taken = checkpoint.in_use();
        // An attempt that was cut short has left this. Its job may have run since.
        let was_cut_short = fs::exists(&taken.0)?;
        taken.remove();
        if !checkpoint.rename(&taken)? {
            let is_gone = self.record.job.checkpoint.is_some() && !was_cut_short;
            return Ok(if is_gone {
                Restore::Over(Ending::CheckpointGone)
            } else {
                Restore::Afresh
            });
        }
        let restored = self.read_images(&taken);
        if !matches!(restored, Ok(Some(_))) {
            self.kill();
        }
        Ok(match restored {
            Ok(Some(job)) => {
                taken.remove();
                self.notes.push("restored from its checkpoint".into());
                crate::jobs::kill::signal(std::slice::from_ref(&self.scope), libc::SIGCONT)?;
                Restore::Running(job)
            }
            Ok(None) => {
                taken.give_images_to(0)?;
                taken.rename(checkpoint)?;
                Restore::Over(Ending::Checkpointed)
            }
            Err(error) => {
                taken.remove();
                self.notes.push(format!("not restored, so it starts afresh: {error:#}"));
                Restore::Afresh
            }
        })
    }

    /// Leaves the job stopped, and returns its first process. `None` if it was asked to leave first.
    fn read_images(&mut self, taken: &Checkpoint) -> Result<Option<Pid>> {
        let manifest = taken.manifest()?.context("its manifest has gone")?;
        namespace::skip_pids(manifest.last_pid)?;
        let images = taken.give_images_to(self.spec.identity.uid)?;
        let mut criu = self.launch(Step::Restore, Some(images.into()))?;
        self.children.follow(criu.pid);
        // CPU time, because a batch job may be frozen or starved for any time.
        let allowed = RESTORE_CPU + RESTORE_CPU_PER_GIB * (taken.flush()? >> 30) as u32;
        while self.children.ending().is_none() {
            if let Some(request) =
                self.children.wait_or_request(Some(Instant::now() + RESTORE_CHECK_PERIOD))
            {
                self.begin_to_stop(request);
                return Ok(None);
            }
            let used = Duration::from_micros(self.scope.count("cpu.stat", "usage_usec"));
            ensure!(used < allowed, "CRIU has not finished in {} s of CPU time", allowed.as_secs());
        }
        match self.children.ending() {
            // The agent or the kernel has killed it for memory, which is no fault of the images.
            Some(Ending::Signalled(libc::SIGKILL)) | None => return Ok(None),
            Some(ending) => check(&ending, &mut criu)?,
        }
        let job = Pid::from_raw(manifest.root_pid);
        if !self.is_in_scope(job) {
            bail!("it was killed as it was restored");
        }
        Ok(Some(job))
    }
}

fn check(ending: &Ending, criu: &mut Launch) -> Result<()> {
    let mut complaint = || criu.complaint().unwrap_or("it gave no reason".into());
    match ending {
        Ending::Exited(0) => Ok(()),
        Ending::Exited(FAILED) => Err(anyhow!(complaint())),
        _ => Err(anyhow!("CRIU failed: {}", complaint())),
    }
}

/// What a dump may still write there.
fn room_in(dir: &Path) -> Result<u64> {
    let figures = rustix::fs::statvfs(dir)?;
    let kept_free = (figures.f_blocks * figures.f_frsize / FREE_PARTS).min(FREE_BYTES_MAX);
    Ok((figures.f_bavail * figures.f_frsize).saturating_sub(kept_free))
}
