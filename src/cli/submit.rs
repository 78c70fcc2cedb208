//! `giveway submit`: queues a job, and by default stays to lend it its streams and to return its status.

use std::ffi::OsString;
use std::io::{self, Write};
use std::os::fd::AsFd;
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Context, Result};
use clap::Args;
use giveway_api::{ClientError, Job, JobState, OsText, REQUEST_BYTES_MAX, Submission};
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::signal::{SigSet, Signal};
use nix::sys::signalfd::{SfdFlags, SignalFd};
use nix::sys::stat::{Mode, umask};
use nix::unistd::{AccessFlags, access};

use super::{note, print};
use crate::jobs::shepherd::streams;
use crate::jobs::signal;
use crate::text::{bytes, printable};
use crate::ui::jobs::ask;
use crate::wire;

const POLL_PERIOD: Duration = Duration::from_secs(2);
/// What the request has beside the submission.
const ENVELOPE_BYTES: u64 = 64;

#[derive(Args)]
pub struct Options {
    /// Jobs with a higher priority start first and are evicted last. Only root can go above 100
    #[arg(long, value_name = "N", default_value_t = 0, allow_negative_numbers = true)]
    priority: i32,
    /// Jobs of one name share what is learned of their needs [default: the command]
    #[arg(long)]
    name: Option<String>,
    /// Print the job's id and return at once. Its output goes to a file
    #[arg(long)]
    detach: bool,
    /// Add the job's output to this file [default with --detach or --checkpoint: giveway-ID.out]
    #[arg(long, value_name = "FILE")]
    output: Option<PathBuf>,
    /// The signal that asks the job to leave [default: TERM]
    #[arg(long, value_parser = signal::parse)]
    signal: Option<i32>,
    /// After an eviction, start the job again when there is room
    #[arg(long)]
    requeue: bool,
    /// At an eviction, dump the job with CRIU, and restore it when there is room
    #[arg(long)]
    checkpoint: bool,
    /// Take over the job that has this checkpoint, as `giveway jobs ID` names it on another host
    #[arg(long, value_name = "CHECKPOINT", conflicts_with_all = ["command", "name", "output", "signal"])]
    resume: Option<String>,
    /// The program and its arguments
    #[arg(required_unless_present = "resume", trailing_var_arg = true)]
    command: Vec<OsString>,
}

pub fn run(options: Options) -> Result<ExitCode> {
    let has_file = options.output.is_some() || options.checkpoint;
    if has_file || options.detach && options.resume.is_none() {
        check_writable(options.output.as_deref().unwrap_or("giveway.out".as_ref()))?;
    }
    let (listener, name) = (!options.detach).then(streams::listen).transpose()?.unzip();
    let submission = wire!(Submission {
        name: options.name,
        priority: options.priority,
        argv: options.command.into_iter().map(OsText).collect(),
        environment: std::env::vars_os()
            .map(|(name, value)| (OsText(name), OsText(value)))
            .collect(),
        directory: OsText(
            std::env::current_dir().context("cannot find the current directory")?.into()
        ),
        umask: umask(Mode::empty()).bits(),
        output: options.output.map(|path| OsText(path.into())),
        streams: name,
        signal: options.signal,
        requeue: options.requeue,
        checkpoint: options.checkpoint,
        resume: options.resume,
    });
    anyhow::ensure!(
        serde_json::to_vec(&submission)?.len() as u64 + ENVELOPE_BYTES <= REQUEST_BYTES_MAX,
        "a job's command and environment may have at most {}",
        bytes(REQUEST_BYTES_MAX)
    );
    // Under `nohup`, SIGHUP is ignored.
    let ignored = procfs::process::Process::myself()?.status()?.sigign;
    let stops = [Signal::SIGINT, Signal::SIGTERM, Signal::SIGHUP];
    let stops =
        SigSet::from_iter(stops.into_iter().filter(|&it| ignored >> (it as i32 - 1) & 1 == 0));
    stops.thread_block()?;
    let job = ask(|client| client.submit(submission.clone()))?;
    if has_file || options.detach || submission.resume.is_some() {
        note(&format!("job {} writes to {}", job.id, printable(&job.output)));
    }
    if (options.detach || options.requeue || options.checkpoint) && has_input() {
        note(&format!("job {} does not read this stdin, as it may start later or again", job.id));
    }
    match listener {
        Some(listener) => {
            follow(job, &listener, &SignalFd::with_flags(&stops, SfdFlags::SFD_NONBLOCK)?)
        }
        None => print(&job.id.to_string()).map(|()| ExitCode::SUCCESS),
    }
}

fn has_input() -> bool {
    rustix::io::ioctl_fionread(io::stdin()).is_ok_and(|bytes| bytes > 0)
}

/// So that the job does not wait its turn only to fail.
fn check_writable(file: &Path) -> Result<()> {
    let file = std::path::absolute(file)?;
    let place = if file.exists() { &file } else { file.parent().unwrap_or(&file) };
    access(place, AccessFlags::W_OK)
        .map_err(io::Error::from)
        .with_context(|| format!("cannot write the job's output to {}", printable(place)))
}

/// The first Ctrl-C cancels the job, and the second leaves it to stop by itself.
fn follow(mut job: Job, listener: &UnixListener, stops: &SignalFd) -> Result<ExitCode> {
    let (mut shepherd, mut said): (Option<UnixStream>, _) = (None, None);
    let (mut interruptions, mut is_cancelled) = (0, false);
    while !job.state.is_final() {
        let sources = [stops.as_fd(), shepherd.as_ref().map_or(listener.as_fd(), AsFd::as_fd)];
        let mut sources = sources.map(|fd| PollFd::new(fd, PollFlags::POLLIN));
        let _ = poll(&mut sources, PollTimeout::try_from(POLL_PERIOD)?);
        if sources[1].any() == Some(true) && shepherd.take().is_none() {
            shepherd = streams::offer(listener);
            continue;
        }
        interruptions += u32::from(stops.read_signal()?.is_some());
        if interruptions > 1 {
            note(&format!("job {} may still be running", job.id));
            return Ok(ExitCode::FAILURE);
        }
        if interruptions == 1 && !is_cancelled {
            is_cancelled = ask(|client| client.cancel(job.id)).is_ok();
        }
        let news = match ask(|client| client.job(job.id)) {
            Ok(latest) => news_of(&std::mem::replace(&mut job, latest), &job),
            Err(error @ ClientError::Refused(_)) if error.to_string().contains(" no job ") => {
                return Err(error.into());
            }
            // The agent may be restarting, and the job goes on meanwhile.
            Err(error) => Some(format!("waiting for news of job {}: {error}", job.id)),
        };
        if news != said {
            news.iter().for_each(|news| note(news));
            said = news;
        }
    }
    Ok(conclude(&job))
}

fn news_of(before: &Job, job: &Job) -> Option<String> {
    let is_routine =
        job.state.is_final() || job.state == JobState::Running && before.state == JobState::Running;
    let reason = job.reason.as_ref().filter(|_| !is_routine)?;
    Some(printable(format!("job {} is {}: {reason}", job.id, job.state.name())))
}

/// As a shell would. A job that did not complete never gives 0.
fn conclude(job: &Job) -> ExitCode {
    let status = job.exit_code.or(job.exit_signal.map(|signal| 128 + signal)).unwrap_or(0);
    let reason = job.reason.as_deref().unwrap_or_default();
    if job.state == JobState::Completed {
        return ExitCode::SUCCESS;
    } else if job.state != JobState::Failed || !reason.starts_with("it exited") {
        let _ = writeln!(
            io::stderr(),
            "error: job {} {}: {}",
            job.id,
            job.state.name(),
            printable(reason)
        );
    }
    ExitCode::from(status.max(1) as u8)
}
