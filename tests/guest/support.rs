//! What the tests share. They run one at a time.

use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;
use std::ops::Deref;
use std::process::Output;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use anyhow::Context;
pub use anyhow::Result;
pub use giveway_api::{Action, Class, Decision, Mode};
pub use giveway_lab::command::{command, output_of, run};
pub use giveway_lab::load::Latencies;
pub use giveway_lab::rig::{Agent, Cgroup, Meter, Process, loaded_scheduler, wait_for, wait_until};
pub use giveway_lab::suite::is_long;
use nix::sched::{CpuSet, sched_setaffinity};
pub use nix::sys::signal::Signal;
use nix::unistd::Pid;
use tempfile::NamedTempFile;

/// Starting an agent is slow under emulation, so tests share one where they can.
static SHARED: Mutex<Option<Agent>> = Mutex::new(None);

/// The shared agent. The test fails if the kernel ejects its scheduler.
pub struct Shared(MutexGuard<'static, Option<Agent>>);

impl Deref for Shared {
    type Target = Agent;

    fn deref(&self) -> &Agent {
        self.0.as_ref().expect("the shared agent is running")
    }
}

impl Drop for Shared {
    fn drop(&mut self) {
        let _ = self.process.signal(Signal::SIGCONT);
        let ejection = self.status().map(|status| status.scheduler.last_ejection);
        if !matches!(ejection, Ok(None)) {
            let complaint = format!("the agent reports {ejection:?}, and logged:\n{}", self.log());
            *self.0 = None;
            if std::thread::panicking() { eprintln!("{complaint}") } else { panic!("{complaint}") }
        }
    }
}

fn lock_shared() -> MutexGuard<'static, Option<Agent>> {
    assert!(giveway_lab::vm::in_guest(), "this test changes the kernel's state: use tools/test");
    SHARED.lock().unwrap_or_else(PoisonError::into_inner)
}

/// An agent with no config, in whichever mode the kernel allows.
pub fn agent() -> Result<Shared> {
    let mut shared = lock_shared();
    if shared.is_none() {
        *shared = Some(Agent::start("")?);
    }
    Ok(Shared(shared))
}

/// An agent with the scheduler loaded.
pub fn scheduler() -> Result<Shared> {
    let agent = agent()?;
    assert_eq!(agent.status()?.scheduler.mode, Mode::SchedExt, "{}", agent.log());
    Ok(agent)
}

/// Leaves the host to the test.
pub fn no_agent() {
    *lock_shared() = None;
}

/// A top-level cgroup with the CPU controller and a label.
pub fn labelled(name: &str, class: Class) -> Result<Cgroup> {
    let cgroup = Cgroup::root().child(name)?;
    cgroup.label(class)?;
    let _ = giveway_api::Client::default().sync();
    Ok(cgroup)
}

pub fn confine_this_thread(cpus: std::ops::Range<usize>) -> Result<()> {
    let mut set = CpuSet::new();
    cpus.into_iter().try_for_each(|cpu| set.set(cpu))?;
    Ok(sched_setaffinity(Pid::from_raw(0), &set)?)
}

pub fn status_of(agent: &Agent, cgroup: &Cgroup) -> Result<giveway_api::Cgroup> {
    agent.status()?.cgroup(&cgroup.path()).cloned().context("the status lacks the cgroup")
}

pub fn decisions(agent: &Agent, name: &str) -> Result<u64> {
    Ok(agent.status()?.scheduler.decisions[name])
}

pub fn sleep(seconds: f64) {
    std::thread::sleep(Duration::from_secs_f64(seconds));
}

/// The CPUs that each cgroup keeps busy over this long, once things have had 100 ms to settle.
pub fn cpus_used<const N: usize>(cgroups: [&Cgroup; N], seconds: f64) -> Result<[f64; N]> {
    sleep(0.1);
    let meter = Meter::start(cgroups)?;
    sleep(seconds);
    meter.cpus()
}

#[track_caller]
pub fn assert_near(what: &str, actual: f64, expected: f64, tolerance: f64) {
    println!("{what}: {actual:.4}, expected {expected:.4}");
    assert!((actual / expected - 1.0).abs() <= tolerance, "{what} is off by more than {tolerance}");
}

#[track_caller]
pub fn assert_within(
    what: &str,
    actual: f64,
    range: impl std::ops::RangeBounds<f64> + std::fmt::Debug,
) {
    println!("{what}: {actual:.4}, expected {range:?}");
    assert!(range.contains(&actual), "{what} is out of range");
}

/// Runs a command that must fail with one message, and returns the message.
#[track_caller]
pub fn refusal(line: &str) -> String {
    let Output { status, stdout, stderr } = command(line).output().expect("the command exists");
    let message = String::from_utf8_lossy(&stderr).into_owned();
    assert!(status.code().is_some_and(|code| code != 0), "`{line}` gave {status}: {message}");
    assert!(stdout.is_empty() && message.starts_with("error: "), "`{line}` said: {message}");
    assert_eq!(message.matches("error: ").count(), 1, "`{line}` said: {message}");
    message
}

#[track_caller]
pub fn assert_contains(text: &str, part: &str) {
    assert!(text.contains(part), "{part:?} is not in:\n{text}");
}

/// A config file, and the arguments that name it.
pub fn config(text: &str) -> Result<(NamedTempFile, String)> {
    let file = NamedTempFile::new()?;
    std::fs::write(&file, text)?;
    let arguments = format!("--config {}", file.path().display());
    Ok((file, arguments))
}

/// What runs a command as a user with no privileges.
pub const AS_NOBODY: &str = "setpriv --reuid 65534 --regid 65534 --clear-groups";

/// What runs a command that does not leave when it is asked to.
pub const IGNORING_SIGTERM: &str = "env --ignore-signal=TERM";

/// Waits until the controller has taken a step, and returns the first of that kind.
pub fn decision(agent: &Agent, action: Action) -> Result<Decision> {
    let find = || Ok(agent.explain()?.decisions.into_iter().find(|step| step.action == action));
    wait_for(&format!("the step {}", action.name()), find).with_context(|| agent.log())
}

pub fn await_file(cgroup: &Cgroup, file: &str, is_so: impl Fn(&str) -> bool) -> Result<()> {
    let what = format!("{file} of {}", cgroup.path());
    wait_until(&what, || Ok(cgroup.get(file).is_ok_and(|text| is_so(&text))))
}

pub fn kill(agent: &mut Agent) -> Result<()> {
    agent.process.signal(Signal::SIGKILL)?;
    agent.process.wait().map(drop)
}

/// Stops the agent, which must leave no undo record in any cgroup.
pub fn stop_cleanly(agent: &mut Agent) -> Result<()> {
    assert!(agent.process.stop()?.success(), "{}", agent.log());
    for dir in run("find /sys/fs/cgroup -type d")?.lines() {
        let left: Vec<_> =
            xattr::list(dir)?.filter(|name| name.to_string_lossy().contains(".undo.")).collect();
        assert!(left.is_empty(), "{dir} still has {left:?}");
    }
    Ok(())
}

pub fn oom_score_adj(process: &Process) -> Result<i32> {
    Ok(std::fs::read_to_string(format!("/proc/{}/oom_score_adj", process.pid()))?.trim().parse()?)
}

/// Whether the status has a protection as active, and what it says of it.
pub fn protection(agent: &Agent, name: &str) -> Result<(bool, String)> {
    let known = agent.status()?.protections.into_iter().find(|known| known.name == name);
    known.map(|known| (known.active, known.detail)).context("the status lacks the protection")
}

/// Waits until the kernel has freed every program of giveway's.
pub fn await_no_programs() -> Result<()> {
    let ours = [
        " gw_",
        " runq_",
        " disk_",
        " cgstat_",
        " counter_",
        " reclaim_",
        " traffic_",
        " shape_",
        " space_",
        " lock_",
        " trace_",
    ];
    wait_until("the programs to go", || {
        let loaded = run("bpftool prog")?;
        Ok(!ours.iter().any(|prefix| loaded.contains(prefix)))
    })
}

/// A config under which no time window is open.
pub fn closed_window() -> Result<String> {
    let hour =
        |hours| anyhow::Ok(run(&format!("date -u -d '{hours} hours' +%H:%M"))?.trim().to_owned());
    Ok(format!("[windows]\ntime_zone = 'UTC'\nopen = ['{}-{}']\n", hour(3)?, hour(4)?))
}

/// A frozen job is thawed for a moment twice a second, so one look can mislead.
pub fn is_frozen(cgroup: &Cgroup) -> Result<bool> {
    let mut frozen = 0;
    for _ in 0..7 {
        frozen += u32::from(cgroup.get("cgroup.freeze")? == "1");
        sleep(0.05);
    }
    Ok(frozen > 3)
}

/// As `ionice` prints it.
pub fn io_priority(pid: u32) -> Result<String> {
    Ok(run(&format!("ionice -p {pid}"))?.trim().to_owned())
}

/// A file system on /dev/vda at /mnt, until it is dropped.
pub struct Scratch;

impl Scratch {
    pub fn mount(mkfs: &str, options: &str) -> Result<Scratch> {
        run(&format!("{mkfs} /dev/vda"))?;
        run(&format!("mount -o {options} /dev/vda /mnt")).map(|_| Scratch)
    }
}

impl Drop for Scratch {
    fn drop(&mut self) {
        let _ = run("fsfreeze -u /mnt");
        let _ = wait_until("/mnt to be free", || Ok(run("umount /mnt").is_ok()));
    }
}

/// The size of a file system, and what is available.
pub fn bytes_at(path: &str) -> Result<[u64; 2]> {
    let figures = nix::sys::statvfs::statvfs(path)?;
    Ok([figures.blocks(), figures.blocks_available()]
        .map(|blocks| blocks * figures.fragment_size()))
}

/// Returns the address of a service's metrics. Its one series, `lag`, depends on whether a job runs.
pub fn serve_lag(job: &Cgroup, lag: impl Fn(bool) -> u8 + Send + 'static) -> Result<String> {
    let (listener, dir) = (TcpListener::bind("127.0.0.1:0")?, job.dir().to_owned());
    let says = move |file, start| {
        std::fs::read_to_string(dir.join(file)).is_ok_and(|text| text.starts_with(start))
    };
    let url = format!("http://{}/", listener.local_addr()?);
    std::thread::spawn(move || {
        for mut stream in listener.incoming().flatten() {
            BufReader::new(&stream).lines().map_while(Result::ok).find(String::is_empty);
            // One look could fall in a paused job's short thaw.
            let runs = (0..2).all(|_| {
                sleep(0.04);
                // A throttled job is not reported as frozen until it has quota to enter the freezer.
                says("cgroup.events", "populated 1") && says("cgroup.freeze", "0")
            });
            let _ =
                write!(stream, "HTTP/1.1 200 OK\r\nConnection: close\r\n\r\nlag {}\n", lag(runs));
        }
    });
    Ok(url)
}

/// What a command prints as JSON, whatever its exit status.
pub fn json_of(line: &str) -> Result<serde_json::Value> {
    let Output { stdout, stderr, .. } = command(line).output()?;
    serde_json::from_slice(&stdout).with_context(|| String::from_utf8_lossy(&stderr).into_owned())
}

/// A `normal` cgroup whose disk and network traffic is batch's.
pub fn doing_batch_io(name: &str) -> Result<Cgroup> {
    let cgroup = Cgroup::root().child(name)?;
    run(&format!("setfattr -n {} -v 1 /sys/fs/cgroup/{name}", giveway_api::BATCH_IO_ATTRIBUTE))?;
    Ok(cgroup)
}
