//! The shepherd: the parent of one attempt of a submitted job. It is a systemd service of its own, so
//! the job outlives the agent. It starts or restores the job, gives it its signal and its grace period
//! or dumps it, and stores how it ended.

pub mod checkpoint;
mod children;
pub mod criu;
pub mod launch;
mod namespace;
mod scratch;
pub mod streams;

use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use giveway_api::JobUsage;
use nix::sys::resource::{UsageWho, getrusage};
use nix::sys::signal::Signal;
use nix::sys::time::TimeValLike;
use nix::unistd::Pid;

use super::spool::{Attempt, Ending, Outcome, Record, Spec, Spool, Stop};
use super::{kill, scope};
use crate::kernel::systemd::Systemd;
use crate::kernel::{Dir, Mount};
use crate::wire;
use checkpoint::Checkpoint;
use children::Children;
use criu::Restore;
use launch::{Launch, Step};
use scratch::Scratch;

/// The agent's request that the job leave. SIGTERM is systemd's.
pub const EVICT: Signal = Signal::SIGUSR1;
/// How long killed processes are waited for.
pub const DYING: Duration = Duration::from_secs(30);

struct Shepherd<'a> {
    spool: &'a Spool,
    record: &'a Record,
    spec: &'a Spec,
    attempt: &'a Attempt,
    scope: Dir,
    children: Children,
    stop: Option<Stop>,
    was_restored: bool,
    has_scratch: bool,
    notes: Vec<String>,
}

pub fn run(spool: &Spool, id: u64) -> Result<()> {
    let children = Children::adopt()?;
    let record = &spool.load(id)?;
    let (spec, attempt) =
        record.spec.as_ref().zip(record.attempt.as_ref()).context("the job is not due")?;
    if record.checkpoint_path.is_some() && std::process::id() != 1 {
        return namespace::run_again_inside(children);
    }
    let scope = scope::dir_of(&Mount::find()?, spec.identity.uid, id);
    let scratch = attempt.scratch.as_ref().map(|export| Scratch::attach(export, &spec.identity));
    let fault = scratch.iter().filter_map(|it| it.as_ref().err());
    let mut shepherd = Shepherd {
        spool,
        record,
        spec,
        attempt,
        scope,
        children,
        stop: None,
        was_restored: false,
        has_scratch: matches!(scratch, Some(Ok(_))),
        notes: fault.map(|error| format!("it had no scratch volume: {error:#}")).collect(),
    };
    // Its end tells `giveway submit` to look at the job again.
    let submitter = streams::connect(spec);
    let start = Instant::now();
    let ending = shepherd.run_job(submitter.as_ref());
    let ending =
        ending.unwrap_or_else(|error| Ending::NotStarted(launch::FAILED, format!("{error:#}")));
    shepherd.kill();
    let usage = getrusage(UsageWho::RUSAGE_CHILDREN)?;
    let used = wire!(JobUsage {
        cpu_ms: (usage.user_time() + usage.system_time()).num_milliseconds() as u64,
        run_ms: start.elapsed().as_millis() as u64,
        peak_memory_bytes: (usage.max_rss() as u64) << 10,
    });
    let Shepherd { stop, was_restored, notes, .. } = shepherd;
    spool.save_outcome(
        id,
        &Outcome { attempt: record.job.attempts, ending, stop, was_restored, used, notes },
    )
}

impl Shepherd<'_> {
    fn run_job(&mut self, submitter: Option<&UnixStream>) -> Result<Ending> {
        let oom_kills = self.oom_kills();
        let restore = match &self.record.checkpoint_path {
            Some(path) => {
                namespace::set_up().and_then(|()| self.restore(&Checkpoint(path.clone())))?
            }
            None => Restore::Afresh,
        };
        let (job, launch) = match restore {
            Restore::Over(ending) => return Ok(ending),
            Restore::Running(job) => (job, None),
            Restore::Afresh => {
                let stdin = submitter.map(UnixStream::try_clone).transpose()?.map(OwnedFd::from);
                self.launch(Step::Start { has_scratch: self.has_scratch }, stdin)
                    .map(|launch| (launch.pid, Some(launch)))?
            }
        };
        self.was_restored = launch.is_none();
        self.children.follow(job);
        let request = self.children.wait_or_request(None);
        let deadline = Instant::now() + self.grace();
        if let Some(request) = request {
            self.begin_to_stop(request);
            if self.dump(job) {
                return Ok(Ending::Checkpointed);
            }
            // It may have come to its own end during a dump that failed.
            self.stop.take_if(|_| self.children.ending().is_some());
        }
        self.ask_to_leave(job, deadline);
        self.kill();
        Ok(match (self.children.ending(), launch.and_then(|mut it| it.complaint())) {
            (Some(Ending::Exited(code)), Some(cause)) => Ending::NotStarted(code, cause),
            (Some(Ending::Signalled(libc::SIGKILL)), _) if self.oom_kills() > oom_kills => {
                Ending::OutOfMemory
            }
            (ending, _) => ending.unwrap_or(Ending::Signalled(libc::SIGKILL)),
        })
    }

    fn launch(&self, step: Step, stdin: Option<OwnedFd>) -> Result<Launch> {
        Launch::start(self.spool, self.record.job.id, step, stdin)
    }

    fn grace(&self) -> Duration {
        Duration::from_millis(self.attempt.grace_ms)
    }

    /// systemd is not told of an eviction. It would stop the job's scope, which is bound to this unit.
    fn begin_to_stop(&mut self, request: Signal) {
        let is_shutdown =
            || Systemd::connect().and_then(|it| it.is_shutting_down()).unwrap_or(false);
        self.stop = Some(match request {
            EVICT => Stop::Eviction,
            _ if is_shutdown() => Stop::Shutdown,
            _ => Stop::UnitStopped,
        });
    }

    /// Every process gets the grace period, since the first may be a shell that dies at once.
    fn ask_to_leave(&mut self, job: Pid, deadline: Instant) {
        if !self.children.wait_for_all(Instant::now()) {
            let signal = self.spec.submission.signal.unwrap_or(libc::SIGTERM);
            // The launcher has not got as far as the job.
            if !self.is_in_scope(job) {
                self.children.signal_followed(Signal::SIGKILL);
            }
            let outcome = kill::signal(std::slice::from_ref(&self.scope), signal);
            self.notes.extend(outcome.err().map(|error| format!("{error:#}")));
            if !self.children.wait_for_all(deadline) {
                self.notes.push("killed, at the end of its grace period".into());
            }
        }
    }

    fn is_in_scope(&self, pid: Pid) -> bool {
        self.scope.processes().contains(&pid.as_raw())
    }

    fn kill(&mut self) {
        let _ = self.scope.write("cgroup.kill", "1");
        self.children.signal_followed(Signal::SIGKILL);
        self.children.wait_for_all(Instant::now() + DYING);
    }

    /// Of all the user's jobs, because the job's own cgroup goes with its last process.
    fn oom_kills(&self) -> u64 {
        let slice = self.scope.path().parent().map(Dir::new);
        slice.map_or(0, |slice| slice.count("memory.events", "oom_kill"))
    }
}
