//! Jobs that are awkward to restrain, and the services that wait for them.

use std::fs::File;
use std::io::{self, Write};
use std::num::NonZeroUsize;
use std::path::Path;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::Result;
use clap::ValueEnum;
use nix::errno::Errno;
use nix::fcntl::{FcntlArg, fcntl};
use nix::sys::mman::{MapFlags, ProtFlags, mmap, mprotect};

use super::{READY, compute};

/// A way to take a file's lock.
#[derive(Clone, Copy, ValueEnum)]
pub enum LockKind {
    /// flock, which blocks
    Flock,
    /// A POSIX lock, which blocks
    Posix,
    /// An open file description's lock, tried again and again as SQLite does
    Polled,
}

/// Prints how many seconds the lock took to get.
pub fn lock(path: &Path, kind: LockKind, work: Duration) -> Result<()> {
    let (file, start) = (File::options().create(true).append(true).open(path)?, Instant::now());
    let whole =
        libc::flock { l_type: libc::F_WRLCK as _, l_whence: 0, l_start: 0, l_len: 0, l_pid: 0 };
    match kind {
        LockKind::Flock => file.lock()?,
        LockKind::Posix => _ = fcntl(&file, FcntlArg::F_SETLKW(&whole))?,
        LockKind::Polled => {
            while fcntl(&file, FcntlArg::F_OFD_SETLK(&whole)) == Err(Errno::EAGAIN) {
                thread::sleep(Duration::from_millis(100));
            }
        }
    }
    println!("{}", start.elapsed().as_secs_f64());
    compute(work)
}

pub fn leak(mebibytes_a_second: u32) -> Result<()> {
    println!("{READY}");
    loop {
        let mut block = vec![0u8; 1 << 20];
        block.iter_mut().step_by(4096).for_each(|byte| *byte = 1);
        std::hint::black_box(block.leak());
        thread::sleep(Duration::from_secs(1) / mebibytes_a_second);
    }
}

pub fn outlive_main_thread() -> Result<()> {
    thread::spawn(|| {
        loop {
            thread::park();
        }
    });
    println!("{READY}");
    io::stdout().flush()?;
    // SAFETY: it ends this thread alone, which holds no lock.
    unsafe { libc::syscall(libc::SYS_exit, 0) };
    Ok(())
}

/// One thread faults on the file. The other then takes the lock of the whole address space, and
/// waits for the first.
pub fn wedge(path: &Path) -> Result<()> {
    const PAGE: NonZeroUsize = NonZeroUsize::new(4096).unwrap();
    let (file, writable) =
        (File::options().read(true).write(true).open(path)?, ProtFlags::PROT_WRITE);
    // SAFETY: it is a new mapping.
    let page = unsafe { mmap(None, PAGE, writable, MapFlags::MAP_SHARED, &file, 0) }?;
    let address = page.as_ptr() as usize;
    // SAFETY: the mapping stays, and nothing else in this process reads it.
    thread::spawn(move || unsafe { (address as *mut u8).write_volatile(1) });
    thread::sleep(Duration::from_secs(1));
    println!("{READY}");
    // SAFETY: it stays writable.
    Ok(unsafe { mprotect(page, PAGE.get(), writable | ProtFlags::PROT_READ) }?)
}
