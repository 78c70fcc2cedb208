//! What the processes in the sandbox do. Each ends by itself when its time is up.

use std::fs::{self, File};
use std::hint::black_box;
use std::io::{self, Read, Write};
use std::os::fd::AsFd;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use giveway_common::terminal::print_json;
use nix::sched::{CpuSet, sched_setaffinity};
use nix::unistd::Pid;
use perf_event::Builder;
use perf_event::events::Hardware;
use procfs::process::Process;
use serde::{Deserialize, Serialize};

use crate::kernel::Dir;

pub const BLOCK_BYTES: usize = 4096;
const BLOCKS_MAX: u64 = 500;
/// Steps between two looks at the clock.
const STRIDE: u64 = 10_000;

#[derive(Serialize, Deserialize)]
pub struct Load {
    pub kind: Kind,
    /// With none, it runs anywhere.
    pub cpus: Vec<usize>,
    pub time: Duration,
}

#[derive(Clone, Serialize, Deserialize)]
pub enum Kind {
    /// Arithmetic, with a thread on each CPU.
    Compute,
    /// The same with so many threads, which the scheduler places.
    Threads(usize),
    /// The same with one thread, under hardware counters.
    Counted,
    /// A client on the first CPU wakes a server on the last, at random times that are this far apart on average.
    Requests { gap: Duration },
    /// Random reads of so much memory, in a resctrl group.
    Chase { bytes: usize, group: PathBuf },
    /// Direct reads from within the first so many bytes of stdin.
    Read { bytes: u64 },
    /// Direct writes to stdin.
    Write,
}

/// Each kind fills in what it measures.
#[derive(Default, Serialize, Deserialize)]
pub struct Outcome {
    /// Of arithmetic or of memory reads, in each second.
    pub steps: f64,
    /// Of requests or of IOs.
    pub p50_ns: u64,
    pub p99_ns: u64,
    /// What the kernel's own accounting says of this process's IO, and of its first thread's waits for a CPU.
    pub io_bytes: Option<u64>,
    pub waited_ns: Option<u64>,
    /// `None` if there are no hardware counters.
    pub counts: Option<Counts>,
}

#[derive(Serialize, Deserialize)]
pub struct Counts {
    pub cycles: u64,
    pub instructions: u64,
    /// The part of the time in which no other user had the counters.
    pub coverage: f64,
}

pub fn run(json: &str) -> Result<()> {
    let (cgroup, Load { kind, cpus, time }): (PathBuf, Load) = serde_json::from_str(json)?;
    let own = Process::myself()?;
    let waited_ns = || own.schedstat().ok().map(|it| it.run_delay);
    let io_bytes = || own.io().ok().map(|it| it.read_bytes + it.write_bytes);
    Dir::new(cgroup).write("cgroup.procs", "0")?;
    let before = (waited_ns(), io_bytes());
    pin(cpus.first())?;
    let end = Instant::now() + time;
    let file = || io::stdin().as_fd().try_clone_to_owned().map(File::from);
    let outcome = match kind {
        Kind::Compute => on_threads(cpus.iter().skip(1).map(Some), end),
        Kind::Threads(count) => on_threads((1..count).map(|_| None), end),
        Kind::Counted => counted(end)?,
        Kind::Requests { gap } => requests(cpus.last(), gap, end)?,
        Kind::Chase { bytes, group } => {
            fs::write(group.join("tasks"), std::process::id().to_string())?;
            chase(bytes, time)
        }
        Kind::Read { bytes } => {
            let (disk, blocks) = (file()?, bytes / BLOCK_BYTES as u64);
            ios(end, |block, _| {
                disk.read_exact_at(block, fastrand::u64(..blocks) * BLOCK_BYTES as u64)
            })?
        }
        Kind::Write => {
            let file = file()?;
            ios(end, |block, index| file.write_all_at(block, index * BLOCK_BYTES as u64))?
        }
    };
    let [waited_ns, io_bytes] =
        [(waited_ns(), before.0), (io_bytes(), before.1)].map(|(now, before)| Some(now? - before?));
    print_json(&Outcome { waited_ns, io_bytes, ..outcome })
}

fn pin(cpu: Option<&usize>) -> Result<()> {
    let (Some(&cpu), mut set) = (cpu, CpuSet::new()) else { return Ok(()) };
    let pinned = set.set(cpu).and_then(|()| sched_setaffinity(Pid::from_raw(0), &set));
    pinned.with_context(|| format!("cannot run on CPU {cpu}"))
}

fn repeat(end: Instant, mut step: impl FnMut()) -> Outcome {
    let (start, mut steps) = (Instant::now(), 0);
    while Instant::now() < end {
        (0..STRIDE).for_each(|_| step());
        steps += STRIDE;
    }
    Outcome { steps: steps as f64 / start.elapsed().as_secs_f64(), ..Outcome::default() }
}

/// Four chains that do not depend on each other keep a core's units busy, as real work does.
fn compute(end: Instant) -> Outcome {
    let mut chains = [1u64, 2, 3, 4];
    repeat(end, || chains = black_box(chains.map(|x| (x ^ x >> 7).wrapping_mul(0x9e37_79b9))))
}

/// The figure is this thread's.
fn on_threads<'a>(others: impl Iterator<Item = Option<&'a usize>>, end: Instant) -> Outcome {
    thread::scope(|scope| {
        others.for_each(|cpu| _ = scope.spawn(move || pin(cpu).map(|()| compute(end))));
        compute(end)
    })
}

fn counted(end: Instant) -> Result<Outcome> {
    let open = |event: Hardware| {
        let mut builder = Builder::new().kind(event);
        builder.enabled(true);
        builder.build()
    };
    let (mut cycles, mut instructions) = match open(Hardware::CPU_CYCLES) {
        Err(error) if matches!(error.raw_os_error(), Some(libc::ENOENT | libc::EOPNOTSUPP)) => {
            return Ok(Outcome::default());
        }
        cycles => cycles
            .and_then(|cycles| Ok((cycles, open(Hardware::INSTRUCTIONS)?)))
            .context("cannot open the hardware counters")?,
    };
    let outcome = compute(end);
    let cycles = cycles.read_count_and_time()?;
    let coverage = cycles.time_running as f64 / cycles.time_enabled.max(1) as f64;
    let counts = Counts { cycles: cycles.count, instructions: instructions.read()?, coverage };
    Ok(Outcome { counts: Some(counts), ..outcome })
}

fn percentiles(mut samples: Vec<Duration>) -> Outcome {
    samples.sort_unstable();
    let at = |percent: usize| {
        samples.get(samples.len() * percent / 100).map_or(0, |it| it.as_nanos() as u64)
    };
    Outcome { p50_ns: at(50), p99_ns: at(99), ..Outcome::default() }
}

/// A request's time runs from when it was due, so a stall counts for every request that it holds up.
fn requests(server_cpu: Option<&usize>, gap: Duration, end: Instant) -> Result<Outcome> {
    nix::sys::prctl::set_timerslack(1)?;
    let ((mut asked, mut ask), (mut answered, mut answer)) = (io::pipe()?, io::pipe()?);
    thread::scope(|scope| {
        scope.spawn(move || {
            pin(server_cpu).and_then(|()| {
                while asked.read(&mut [0])? > 0 {
                    answer.write_all(&[0])?;
                }
                Ok(())
            })
        });
        let (mut due, mut samples) = (Instant::now() + gap, Vec::new());
        while due < end {
            thread::sleep(due.saturating_duration_since(Instant::now()));
            // A backlog is not worked off past the end. Its requests count with what they have waited so far.
            if Instant::now() < end {
                ask.write_all(&[0]).and_then(|()| answered.read_exact(&mut [0]))?;
            }
            samples.push(due.elapsed());
            due += gap.mul_f64(0.5 + fastrand::f64());
        }
        drop(ask);
        Ok(percentiles(samples))
    })
}

/// Each cache line names the next, in one random cycle, so that nothing can be fetched ahead.
fn chase(bytes: usize, time: Duration) -> Outcome {
    let mut lines = Vec::from_iter((0..bytes / size_of::<[usize; 8]>()).map(|index| [index; 8]));
    for index in (1..lines.len()).rev() {
        lines.swap(index, fastrand::usize(..index));
    }
    let mut at = 0;
    repeat(Instant::now() + time, || at = black_box(lines[at][0]))
}

fn ios(end: Instant, one: impl Fn(&mut [u8], u64) -> io::Result<()>) -> Result<Outcome> {
    #[repr(align(4096))]
    struct Block([u8; BLOCK_BYTES]);
    let (mut block, mut samples) = (Block([0; BLOCK_BYTES]), Vec::new());
    fastrand::fill(&mut block.0);
    for index in (0..BLOCKS_MAX).take_while(|&index| index == 0 || Instant::now() < end) {
        let start = Instant::now();
        one(&mut block.0, index).context("an IO has failed")?;
        samples.push(start.elapsed());
    }
    Ok(percentiles(samples))
}
