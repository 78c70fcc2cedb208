//! Workloads. Each is a process of its own, `giveway-lab load NAME`, so that it can join a cgroup.
//!
//! Work is thread CPU time, never a loop count, so it is the same on any machine.

mod awkward;
mod batch;
mod client;
mod disk;
mod net;
mod requests;
mod switch;

use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::thread;
use std::time::Duration;

use anyhow::Result;
use clap::Subcommand;
use nix::time::ClockId;

pub use awkward::LockKind;
pub use client::{Protocol, VALUE};
pub use requests::{Latencies, READY, Requests};
pub use switch::Echo;

/// A workload. Those that print no result run until they are killed.
#[derive(Subcommand)]
#[allow(missing_docs)]
pub enum Load {
    /// Serve requests that arrive at random, and print how long each took from when it was due
    Service {
        #[command(flatten)]
        requests: Requests,
        /// CPU time for each request
        #[arg(long, default_value_t = 500)]
        work_us: u64,
    },
    /// Write a byte to a file at random times, and print how long each write took
    Touch {
        #[command(flatten)]
        requests: Requests,
        file: PathBuf,
    },
    /// Read random blocks from a disk at random times, and print how long each read took
    Read {
        #[command(flatten)]
        requests: Requests,
        file: PathBuf,
    },
    /// Append a line to a file and call fdatasync at random times, and print how long each took
    Append {
        #[command(flatten)]
        requests: Requests,
        file: PathBuf,
    },
    /// Ask a real server for one small value at random times, and print how long each answer took from
    /// when it was due
    Get {
        #[command(flatten)]
        requests: Requests,
        protocol: Protocol,
        address: SocketAddr,
    },
    /// Serve `ask` and `flood` on a TCP port
    Answer { port: u16 },
    /// Send small requests to `answer` at random times, and print how long each took from when it was due
    Ask {
        #[command(flatten)]
        requests: Requests,
        address: SocketAddr,
    },
    /// Send to `answer` as fast as TCP allows
    Flood {
        flows: usize,
        address: SocketAddr,
        /// Receive from it instead
        #[arg(long)]
        receive: bool,
    },
    /// Be the disk behind an NBD device: four channels, and a queue of its own
    Disk { device: PathBuf, mebibytes: usize },
    /// Fill memory as fast as possible, and hold it
    Hold { mebibytes: usize },
    /// Take more memory for ever
    Leak { mebibytes_a_second: u32 },
    /// Take a file's lock, print the seconds that took, compute for a while, and end
    Lock { kind: LockKind, file: PathBuf, work_ms: u64 },
    /// End the main thread, and leave another
    Headless,
    /// Write to a mapping of a file whose file system is frozen, so that this command line cannot be read
    Wedge { file: PathBuf },
    /// Put a process that wakes twice a second in each child of a cgroup
    Swarm { parent: PathBuf },
    /// Use all the CPU that there is
    Spin { threads: usize },
    /// Call sched_yield after each 100 microseconds of work
    Yield { threads: usize },
    /// Compute for about a millisecond, and sleep for about three
    Nap { threads: usize },
    /// Compute for this long, and end
    Compute { work_ms: u64 },
    /// Stay in the kernel: map and fill memory, fork, and unmap it
    MapAndFork { threads: usize, mebibytes: usize },
    /// Compute in bursts, sleep, and start short-lived processes
    Fitful { threads: usize },
    /// Hold a file's lock in the kernel for most of the time, by writing large blocks to it
    Scribble { threads: usize, file: PathBuf },
    /// Spin, and keep changing the CPUs that each thread may use
    SwitchAffinity { threads: usize },
    /// Spin, and keep changing each thread's scheduling policy
    SwitchPolicy { threads: usize },
    /// Start a thread that does nothing but start the next
    Relay,
    /// Fork and reap as fast as possible
    Fork { threads: usize },
    /// Pass a byte between two threads, and print the nanoseconds for each context switch
    PingPong { rounds: u32 },
}

impl Load {
    /// Runs it in this process.
    pub fn run(self) -> Result<()> {
        match self {
            Load::Service { requests, work_us } => requests.serve(Duration::from_micros(work_us)),
            Load::Touch { requests, file } => requests.touch(&file),
            Load::Read { requests, file } => requests.read(&file),
            Load::Get { requests, protocol, address } => client::get(&requests, protocol, address),
            Load::Answer { port } => net::answer(port),
            Load::Ask { requests, address } => net::ask(&requests, address),
            Load::Flood { flows, address, receive } => net::flood(flows, address, receive),
            Load::Disk { device, mebibytes } => disk::serve(&device, mebibytes),
            Load::Hold { mebibytes } => forever(1, batch::hold(mebibytes)),
            Load::Append { requests, file } => requests.append(&file),
            Load::Leak { mebibytes_a_second } => awkward::leak(mebibytes_a_second),
            Load::Lock { kind, file, work_ms } => {
                awkward::lock(&file, kind, Duration::from_millis(work_ms))
            }
            Load::Headless => awkward::outlive_main_thread(),
            Load::Wedge { file } => awkward::wedge(&file),
            Load::Swarm { parent } => forever(1, batch::swarm(&parent)?),
            Load::Spin { threads } => forever(threads, batch::spin),
            Load::Yield { threads } => forever(threads, batch::work_and_yield),
            Load::Nap { threads } => forever(threads, batch::nap),
            Load::Compute { work_ms } => {
                println!("{READY}");
                compute(Duration::from_millis(work_ms))
            }
            Load::MapAndFork { threads, mebibytes } => {
                forever(threads, |_| batch::map_and_fork(mebibytes))
            }
            Load::Fitful { threads } => forever(threads, batch::fitful),
            Load::Scribble { threads, file } => forever(threads, batch::scribble(&file)?),
            Load::SwitchAffinity { threads } => forever(threads, batch::switch_affinity),
            Load::SwitchPolicy { threads } => forever(threads, batch::switch_policy),
            Load::Relay => forever(1, batch::relay),
            Load::Fork { threads } => forever(threads, |_| batch::fork(Duration::ZERO)),
            Load::PingPong { rounds } => switch::ping_pong(rounds),
        }
    }
}

/// Repeats a step on each thread. All exist before any starts, or the first would starve the rest.
fn forever(threads: usize, step: impl Fn(&mut fastrand::Rng) -> Result<()> + Sync) -> Result<()> {
    let (arrived, start) = (AtomicUsize::new(1), OnceLock::new());
    let repeat = |seed: usize| {
        let mut random = fastrand::Rng::with_seed(seed as u64);
        arrived.fetch_add(1, Ordering::Relaxed);
        start.wait();
        loop {
            if let Err(error) = step(&mut random) {
                eprintln!("error: {error:#}");
                std::process::exit(1);
            }
        }
    };
    thread::scope(|scope| {
        for seed in 1..threads {
            thread::Builder::new()
                .stack_size(64 << 10)
                .spawn_scoped(scope, move || repeat(seed))?;
        }
        while arrived.load(Ordering::Relaxed) < threads {
            thread::sleep(Duration::from_millis(1));
        }
        start.get_or_init(|| ());
        println!("{READY}");
        repeat(0);
        Ok(())
    })
}

/// Runs about this many instructions. They are no-ops, which an emulator counts at almost no cost.
fn idle_loop(instructions: u64) {
    for _ in 0..=instructions / 256 {
        // SAFETY: no-ops touch nothing.
        unsafe { std::arch::asm!(".rept 254", "nop", ".endr", options(nomem, nostack)) };
    }
}

/// Uses this much CPU time, however long that takes.
fn compute(work: Duration) -> Result<()> {
    /// More than an instruction takes, even with all CPUs sharing one clock.
    const INSTRUCTION_NS_MAX: u64 = 16;
    let used = || ClockId::CLOCK_THREAD_CPUTIME_ID.now().map(Duration::from);
    let until = used()? + work;
    while let Some(left) = until.checked_sub(used()?) {
        idle_loop(left.as_nanos() as u64 / INSTRUCTION_NS_MAX);
    }
    Ok(())
}
