//! One step of each workload that runs until it is killed.

use std::fs::File;
use std::num::NonZeroUsize;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::thread;
use std::time::Duration;

use anyhow::Result;
use fastrand::Rng;
use nix::errno::Errno;
use nix::sched::{CpuSet, sched_setaffinity};
use nix::sys::mman::{MapFlags, ProtFlags, mmap_anonymous, munmap};
use nix::sys::wait::waitpid;
use nix::unistd::{ForkResult, Pid, SysconfVar, sysconf};

use super::{compute, idle_loop};

const BLOCK_BYTES: usize = 256 << 10;

pub fn spin(_: &mut Rng) -> Result<()> {
    idle_loop(1 << 20);
    Ok(())
}

pub fn work_and_yield(_: &mut Rng) -> Result<()> {
    idle_loop(100_000);
    thread::yield_now();
    Ok(())
}

pub fn nap(random: &mut Rng) -> Result<()> {
    compute(Duration::from_micros(random.u64(500..1500)))?;
    thread::sleep(Duration::from_micros(random.u64(2000..4000)));
    Ok(())
}

/// With small pages, so that the fork and the unmapping have many to go through.
pub fn map_and_fork(mebibytes: usize) -> Result<()> {
    let bytes = NonZeroUsize::try_from(mebibytes << 20)?;
    let (access, flags) = (ProtFlags::PROT_WRITE, MapFlags::MAP_PRIVATE | MapFlags::MAP_POPULATE);
    nix::sys::prctl::set_thp_disable(true)?;
    // SAFETY: it is a new mapping.
    let memory = unsafe { mmap_anonymous(None, bytes, access, flags) }?;
    fork(Duration::ZERO)?;
    // SAFETY: nothing refers to it.
    Ok(unsafe { munmap(memory, bytes.get()) }?)
}

/// A burst of up to 4 ms, in a child process one time in eight, then a sleep of up to 1 ms.
pub fn fitful(random: &mut Rng) -> Result<()> {
    let burst = Duration::from_micros(random.u64(50..4000));
    if random.u8(..8) == 0 { fork(burst) } else { compute(burst) }?;
    thread::sleep(Duration::from_micros(random.u64(50..1000)));
    Ok(())
}

pub fn fork(work: Duration) -> Result<()> {
    // SAFETY: the child only reads the clock and exits.
    match unsafe { nix::unistd::fork() }? {
        ForkResult::Child => {
            let failed = compute(work).is_err();
            // SAFETY: _exit runs none of the parent's handlers.
            unsafe { libc::_exit(failed.into()) }
        }
        ForkResult::Parent { child } => Ok(waitpid(child, None).map(drop)?),
    }
}

pub fn scribble(path: &Path) -> Result<impl Fn(&mut Rng) -> Result<()>> {
    let (file, block) = (File::create(path)?, vec![1; BLOCK_BYTES]);
    Ok(move |_: &mut Rng| Ok(file.write_all_at(&block, 0)?))
}

pub fn hold(mebibytes: usize) -> impl Fn(&mut Rng) -> Result<()> {
    let mut memory = vec![0u8; mebibytes << 20];
    memory.iter_mut().step_by(4096).for_each(|byte| *byte = 1);
    move |_: &mut Rng| {
        std::hint::black_box(&memory);
        thread::park();
        Ok(())
    }
}

pub fn swarm(parent: &Path) -> Result<impl Fn(&mut Rng) -> Result<()>> {
    for entry in std::fs::read_dir(parent)? {
        let (procs, pause) = (entry?.path().join("cgroup.procs"), fastrand::u64(400..600));
        if !procs.exists() {
            continue;
        }
        // SAFETY: this process has one thread.
        match unsafe { nix::unistd::fork() }? {
            ForkResult::Parent { child } => std::fs::write(procs, child.to_string())?,
            ForkResult::Child => loop {
                thread::sleep(Duration::from_millis(pause));
                std::hint::black_box(vec![1u8; 4096]);
            },
        }
    }
    Ok(hold(0))
}

pub fn switch_policy(random: &mut Rng) -> Result<()> {
    let policy = if random.bool() { libc::SCHED_BATCH } else { libc::SCHED_OTHER };
    // SAFETY: the parameter outlives the call.
    Errno::result(unsafe {
        libc::sched_setscheduler(0, policy, &libc::sched_param { sched_priority: 0 })
    })?;
    compute(Duration::from_micros(50))
}

pub fn relay(_: &mut Rng) -> Result<()> {
    fn pass_on() {
        thread::spawn(pass_on);
    }
    pass_on();
    loop {
        thread::park();
    }
}

pub fn switch_affinity(random: &mut Rng) -> Result<()> {
    let cpus = sysconf(SysconfVar::_NPROCESSORS_CONF)?.unwrap_or(1) as usize;
    let mut allowed = CpuSet::new();
    for _ in 0..random.usize(1..=cpus) {
        allowed.set(random.usize(..cpus))?;
    }
    match sched_setaffinity(Pid::from_raw(0), &allowed) {
        // All of those CPUs are offline.
        Err(Errno::EINVAL) => Ok(()),
        other => other
            .map_err(Into::into)
            .and_then(|()| compute(Duration::from_micros(random.u64(..2000)))),
    }
}
