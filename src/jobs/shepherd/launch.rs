//! The shepherd's child. It joins the job's scope, gives up root, and becomes the job or CRIU. It touches
//! no path and no stream of the user's while it is root.

use std::fs::{self, File};
use std::io::{self, ErrorKind, Read, Seek, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};
use std::time::Duration;

use anyhow::{Context, Result};
use clap::Subcommand;
use giveway_api::{Class, Client};
use nix::sys::signal::SigSet;
use nix::sys::stat::{Mode, umask};
use nix::unistd::Pid;
use rustix::fs::{MemfdFlags, memfd_create};
use rustix::thread::CapabilitySet;

use super::checkpoint::Checkpoint;
use super::{criu, scratch, streams};
use crate::jobs::scope::{self, BATCH_SLICE};
use crate::jobs::spool::{Record, Spec, Spool};
use crate::kernel::Mount;
use crate::kernel::systemd::{Property, Systemd};
use crate::text::{decode, printable};

/// The exit status for a fault that comes before the command, as `env` has it.
pub const FAILED: i32 = 125;
const COMPLAINT_BYTES_MAX: u64 = 64 << 10;
const SYNC_TIMEOUT: Duration = Duration::from_secs(2);
/// The job's own values win. Java ignores TMPDIR.
const SCRATCH_VARIABLES: [&str; 2] = ["TMPDIR", "SPARK_LOCAL_DIRS"];
/// What `user-UID.slice` allows holds for all of the user's jobs together.
const SHARED_LIMITS: [&str; 7] = [
    "MemoryMax",
    "MemoryHigh",
    "MemorySwapMax",
    "TasksMax",
    "CPUQuotaPerSecUSec",
    "AllowedCPUs",
    "AllowedMemoryNodes",
];
/// These are lists that a change can only add to, so each new scope gets them.
const ACCESS_RULES: [&str; 4] = ["IPAddressAllow", "IPAddressDeny", "DevicePolicy", "DeviceAllow"];

#[derive(Clone, Copy, Subcommand)]
pub enum Step {
    Start {
        #[arg(long)]
        has_scratch: bool,
    },
    Restore,
    Dump {
        pid: i32,
    },
}

/// The shepherd's handle on it.
pub struct Launch {
    pub pid: Pid,
    stderr: File,
}

impl Launch {
    pub fn start(spool: &Spool, id: u64, step: Step, stdin: Option<OwnedFd>) -> Result<Launch> {
        let stderr = File::from(memfd_create("stderr", MemfdFlags::CLOEXEC)?);
        let mut command = Command::new("/proc/self/exe");
        command.arg0("giveway").arg("launch").arg(&spool.0).arg(id.to_string());
        match step {
            Step::Start { has_scratch } => {
                command.arg("start").args(has_scratch.then_some("--has-scratch"))
            }
            Step::Restore => command.arg("restore"),
            Step::Dump { pid } => command.args(["dump", &pid.to_string()]),
        };
        command
            .stdin(stdin.map_or(Stdio::null(), Stdio::from))
            .stdout(Stdio::null())
            .stderr(stderr.try_clone()?);
        Ok(Launch { pid: Pid::from_raw(command.spawn()?.id() as i32), stderr })
    }

    /// The first error that it or CRIU has printed.
    pub fn complaint(&mut self) -> Option<String> {
        let mut bytes = Vec::new();
        self.stderr
            .rewind()
            .and((&self.stderr).take(COMPLAINT_BYTES_MAX).read_to_end(&mut bytes))
            .ok()?;
        let text = decode(&bytes);
        let mut lines = text.lines();
        let first =
            lines.find_map(|line| line.strip_prefix("error: ").or_else(|| criu::error_in(line)))?;
        Some(printable(first))
    }
}

/// Returns only if that has failed, with an exit status.
pub fn run(spool: &Spool, id: u64, step: Step) -> i32 {
    // The job's own stderr will have taken the place of this one.
    let complaints = io::stderr().as_fd().try_clone_to_owned().map(File::from);
    let (status, error) = match spool.load(id).and_then(|record| prepare(&record, step)) {
        Ok(mut command) => {
            let error = command.exec();
            let status = if error.kind() == ErrorKind::NotFound { 127 } else { 126 };
            (status, format!("cannot run {}: {error}", printable(command.get_program())))
        }
        Err(error) => (FAILED, format!("{error:#}")),
    };
    let _ = complaints.and_then(|mut file| writeln!(file, "error: {error}"));
    status
}

fn prepare(record: &Record, step: Step) -> Result<Command> {
    let spec = record.spec.as_ref().context("the job has ended")?;
    if !matches!(step, Step::Dump { .. }) {
        join_scope(record)?;
    }
    SigSet::empty().thread_set_mask()?;
    nix::unistd::setsid()?;
    match step {
        Step::Start { has_scratch } => job_command(record, spec, has_scratch),
        Step::Restore => {
            // In the job's scope, this reading is batch work.
            let path = record.checkpoint_path.clone().context("it has no checkpoint")?;
            Checkpoint(path).in_use().verify()?;
            criu::command(&spec.identity, None)
        }
        Step::Dump { pid } => criu::command(&spec.identity, Some(pid)),
    }
}

fn join_scope(record: &Record) -> Result<()> {
    let (job, systemd) = (&record.job, Systemd::connect()?);
    let (slice, service) = (scope::slice_of(job.user), scope::service_of(job.id));
    let of_user = |name| -> Result<Property> {
        Ok((name, systemd.property(&format!("user-{}.slice", job.user), name)?.into()))
    };
    systemd.set_properties(
        &slice,
        &SHARED_LIMITS.into_iter().map(of_user).collect::<Result<Vec<_>>>()?,
    )?;
    let mut properties = ACCESS_RULES.into_iter().map(of_user).collect::<Result<Vec<_>>>()?;
    properties.extend([
        ("Description", format!("Batch job {} of user {}", job.id, job.user).into()),
        ("Slice", slice.into()),
        // At a shutdown the shepherd is then stopped first, and can dump the job.
        ("Before", vec![service.clone()].into()),
        ("TasksMax", u64::MAX.into()),
    ]);
    let own = scope::join(&systemd, &scope::scope_of(job.id), &service, properties)?;
    Mount::find()?.root().child(BATCH_SLICE).set_label(Some(Class::Batch))?;
    own.set_priority(Some(job.priority))?;
    // Once root has written it, the job cannot lower it.
    fs::write("/proc/self/oom_score_adj", "1000").context("cannot set oom_score_adj")?;
    let _ = Client::default().with_timeout(SYNC_TIMEOUT).sync();
    Ok(())
}

fn job_command(
    record: &Record,
    Spec { submission, identity, output, has_file }: &Spec,
    has_scratch: bool,
) -> Result<Command> {
    let (program, arguments) = submission.argv.split_first().context("no command was given")?;
    identity.assume(CapabilitySet::empty())?;
    umask(Mode::from_bits_truncate(submission.umask));
    let directory = &submission.directory;
    std::env::set_current_dir(&directory.0)
        .with_context(|| format!("cannot enter {}", printable(directory)))?;
    let mut command = Command::new(program);
    command.args(arguments).env_clear();
    if has_scratch {
        command.envs(SCRATCH_VARIABLES.map(|name| (name, scratch::MOUNT_POINT)));
    }
    command.envs(submission.environment.iter().cloned());
    command.env("GIVEWAY_JOB_ID", record.job.id.to_string());
    command.env("GIVEWAY_JOB_ATTEMPT", record.job.attempts.to_string());
    let [stdin, stdout, stderr] =
        streams::receive(io::stdin()).map_or([None, None, None], |it| it.map(Some));
    // A second attempt would get only what the first has left of its input.
    command.stdin(stdin.filter(|_| !submission.requeue).map_or(Stdio::null(), Stdio::from));
    match stdout.zip(stderr).filter(|_| !has_file) {
        Some((stdout, stderr)) => command.stdout(stdout).stderr(stderr),
        None => {
            let file = File::options().append(true).create(true).open(&output.0);
            let file = file.with_context(|| format!("cannot write {}", printable(output)))?;
            command.stdout(file.try_clone()?).stderr(file)
        }
    };
    Ok(command)
}
