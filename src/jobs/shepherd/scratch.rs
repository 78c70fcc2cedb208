//! A job's scratch volume on an NBD server.
//!
//! Nothing here needs an undo. The device is connected for as long as a thread of the shepherd waits
//! in the kernel, and it is mounted only in the shepherd's own namespace. Both therefore end with the
//! shepherd, however that ends, and the server then discards the volume.

use std::fs::{self, File, Permissions};
use std::net::{TcpStream, ToSocketAddrs};
use std::os::fd::AsRawFd;
use std::os::unix::fs::{FileExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use giveway_api::BATCH_IO_ATTRIBUTE;
use nix::errno::Errno;
use nix::mount::{MntFlags, MsFlags, mount, umount2};

use super::namespace;
use crate::jobs::nbd_export::NbdExport;
use crate::kernel::Mount;
use crate::kernel::identity::Identity;

/// Each job sees its own volume here.
pub const MOUNT_POINT: &str = "/run/giveway-scratch";
const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
/// A server that is silent for this long is given up, so that the job can still be killed.
const IO_TIMEOUT_SECONDS: u64 = 60;
const BLOCK_BYTES: u64 = 4096;
/// Every usual file system and partition table has a signature within this much of its start.
const SIGNATURE_BYTES: usize = 1 << 20;

// From linux/nbd.h.
const SET_SOCK: libc::Ioctl = 0xab00;
const SET_BLKSIZE: libc::Ioctl = 0xab01;
const DO_IT: libc::Ioctl = 0xab03;
const SET_SIZE_BLOCKS: libc::Ioctl = 0xab07;
const DISCONNECT: libc::Ioctl = 0xab08;
const SET_TIMEOUT: libc::Ioctl = 0xab09;

pub struct Scratch {
    path: PathBuf,
    device: Arc<File>,
    is_mounted: bool,
}

impl Scratch {
    /// Call it on the thread that starts the job.
    pub fn attach(export: &NbdExport, owner: &Identity) -> Result<Scratch> {
        namespace::unshare_mounts()?;
        // The connection belongs to this cgroup, and carries the job's traffic.
        let own = Mount::find()?.own_cgroup().context("cannot find the shepherd's cgroup")?;
        own.set_attribute(BATCH_IO_ATTRIBUTE, b"1")?;
        let (stream, bytes) = connect(export).with_context(|| format!("cannot reach {export}"))?;
        let mut scratch = Scratch::claim_device(&stream)?;
        scratch.start(bytes)?;
        scratch.format(owner).with_context(|| format!("cannot use {export}"))?;
        fs::create_dir_all(MOUNT_POINT)?;
        let flags = MsFlags::MS_NOSUID | MsFlags::MS_NODEV | MsFlags::MS_NOATIME;
        // The superblock could otherwise ask for a panic.
        let options = "noinit_itable,errors=remount-ro";
        mount(Some(&scratch.path), MOUNT_POINT, Some("ext4"), flags, Some(options))
            .context("cannot mount it")?;
        scratch.is_mounted = true;
        fs::set_permissions(MOUNT_POINT, Permissions::from_mode(0o700))?;
        Ok(scratch)
    }

    /// The kernel gives a device to the first process that hands it a socket.
    fn claim_device(stream: &TcpStream) -> Result<Scratch> {
        if !Path::new("/sys/block/nbd0").exists() {
            run(Command::new("modprobe").arg("nbd"))?;
        }
        let exists = |name: &String| Path::new("/sys/block").join(name).exists();
        let names = Vec::from_iter((0..).map(|number| format!("nbd{number}")).take_while(exists));
        // A try stalls a device that is in use. Scripts take the low numbers without asking.
        for name in names.iter().rev().filter(|name| !exists(&format!("{name}/pid"))) {
            let path = Path::new("/dev").join(name);
            // Some kernels mount no device that is open for writing.
            let Ok(device) = File::open(&path) else { continue };
            if ioctl(&device, SET_SOCK, stream.as_raw_fd() as u64).is_ok() {
                return Ok(Scratch { path, device: Arc::new(device), is_mounted: false });
            }
        }
        bail!("every NBD device is in use: raise the nbd module's nbds_max")
    }

    fn start(&self, bytes: u64) -> Result<()> {
        ioctl(&self.device, SET_BLKSIZE, BLOCK_BYTES)?;
        ioctl(&self.device, SET_SIZE_BLOCKS, bytes / BLOCK_BYTES)?;
        ioctl(&self.device, SET_TIMEOUT, IO_TIMEOUT_SECONDS)?;
        let (device, deadline) = (Arc::clone(&self.device), Instant::now() + CONNECT_TIMEOUT);
        std::thread::Builder::new().spawn(move || ioctl(&device, DO_IT, 0))?;
        // The device has no size until that thread has started it.
        while self.device.read_at(&mut [0], 0)? == 0 {
            ensure!(Instant::now() < deadline, "{} did not start", self.path.display());
            std::thread::sleep(Duration::from_millis(10));
        }
        Ok(())
    }

    fn format(&self, owner: &Identity) -> Result<()> {
        let mut start = vec![0; SIGNATURE_BYTES];
        self.device.read_exact_at(&mut start, 0)?;
        ensure!(
            start.iter().all(|&byte| byte == 0),
            "it holds data, but the server must give each connection a blank volume"
        );
        let options = format!("nodiscard,lazy_itable_init,root_owner={}:{}", owner.uid, owner.gid);
        run(Command::new("mkfs.ext4")
            .args(["-qm0", "-O", "^has_journal", "-E", &options])
            .arg(&self.path))
    }
}

/// Without an unmount, the kernel would log the last writes as IO errors. The files are deleted first,
/// so that their dirty pages are dropped and not sent.
impl Drop for Scratch {
    fn drop(&mut self) {
        if self.is_mounted {
            for entry in fs::read_dir(MOUNT_POINT).into_iter().flatten().flatten() {
                let _ = fs::remove_file(entry.path()).or_else(|_| fs::remove_dir_all(entry.path()));
            }
            let _ = umount2(MOUNT_POINT, MntFlags::MNT_DETACH);
        }
        let _ = ioctl(&self.device, DISCONNECT, 0);
    }
}

/// Returns the connection, ready for the kernel, and the size of the volume.
fn connect(export: &NbdExport) -> Result<(TcpStream, u64)> {
    let attempt = |address| TcpStream::connect_timeout(&address, CONNECT_TIMEOUT);
    let mut attempts = export.address.to_socket_addrs()?.map(attempt);
    let first = attempts.next().context("its name has no address")?;
    let stream = first.or_else(|error| attempts.find_map(Result::ok).ok_or(error))?;
    stream.set_nodelay(true)?;
    stream.set_read_timeout(Some(CONNECT_TIMEOUT))?;
    let volume = nbd::client::handshake(&stream, export.name.as_bytes())?;
    ensure!(!volume.readonly, "it is read-only");
    stream.set_read_timeout(None)?;
    Ok((stream, volume.size))
}

fn ioctl(device: &File, request: libc::Ioctl, number: u64) -> nix::Result<()> {
    // SAFETY: each of these requests takes a number.
    Errno::result(unsafe { libc::ioctl(device.as_raw_fd(), request, number) }).map(drop)
}

fn run(command: &mut Command) -> Result<()> {
    let program = command.get_program().display().to_string();
    let output = command.output().with_context(|| format!("cannot run {program}"))?;
    ensure!(output.status.success(), "{program}: {}", crate::text::decode(&output.stderr).trim());
    Ok(())
}
