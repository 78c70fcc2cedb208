//! Runs a command as root in a QEMU guest that sees the host's files and cannot change them.

mod initramfs;
mod kernel;
mod platform;

use std::io::{BufRead, BufReader, IsTerminal, Read, Write};
use std::os::unix::process::ExitStatusExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::{fs, thread};

use anyhow::{Context, Result, bail, ensure};
use clap::Args;
use nix::sys::signal::Signal;

pub use kernel::{ARM64_KERNEL, DEFAULT_KERNEL, FALLBACK_KERNEL, Kernel, SCHED_EXT_KERNELS};

use crate::command::{find_program, output_of, tied_to_parent};
use platform::Platform;

const GUEST_VARIABLE: &str = "GIVEWAY_GUEST";
const MEMORY_MIB: u32 = 3072;
const DISK_BYTES: u64 = 1 << 30;
/// What the kernel prints when it finds a fault in itself.
const KERNEL_FAULTS: [&str; 5] = ["BUG:", "WARNING: ", "Oops:", "Kernel panic", "detected stall"];

/// Whether this process is in one of the lab's guests, whose kernel it may change.
pub fn in_guest() -> bool {
    std::env::var_os(GUEST_VARIABLE).is_some() && Path::new("/run/lab/job").exists()
}

/// The virtual machine.
#[derive(Args, Clone, Debug)]
pub struct Machine {
    /// 6.12, 6.18, 7.3, 6.12-debian, 6.18-arm64, or the path of a kernel image
    #[arg(long, default_value = DEFAULT_KERNEL)]
    pub kernel: String,
    /// The CPUs, as for QEMU's -smp: 4, or 8,sockets=2,threads=2
    #[arg(long, default_value = "4")]
    pub cpus: String,
    /// The memory, in MiB
    #[arg(long, default_value_t = MEMORY_MIB, value_name = "MIB")]
    pub memory: u32,
    /// Give each of two sockets its own NUMA node
    #[arg(long)]
    pub numa: bool,
    /// Run the CPUs in lockstep on the even emulator, each at one instruction a nanosecond
    #[arg(long)]
    pub lockstep: bool,
    /// In lockstep, use the installed QEMU, so that the even emulator need not be built. Its CPUs share
    /// one clock, so each busy CPU slows the others.
    #[arg(skip)]
    pub shares_clock: bool,
    /// Add an empty 1 GiB disk, /dev/vda. It holds files, and is no model of a disk's speed
    #[arg(long)]
    pub disk: bool,
    /// The file behind that disk, if it is to outlast the guest.
    #[arg(skip)]
    pub disk_image: Option<PathBuf>,
    /// More words for the kernel's command line
    #[arg(long, default_value = "")]
    pub append: String,
    /// A directory that the guest can write to, as /run/shared
    #[arg(long, value_name = "DIR")]
    pub share: Option<PathBuf>,
    /// Switch the guest off after this many minutes of the machine's own time
    #[arg(long, value_name = "MINUTES")]
    pub time_limit: Option<u64>,
    /// The tap devices that become its eth0, eth1 and so on.
    #[arg(skip)]
    pub taps: Vec<String>,
}

/// How a guest ended.
#[derive(Debug)]
pub struct Ending {
    /// The command's exit status.
    pub status: u8,
    /// The kernel's log from its first complaint about itself, if it made one.
    pub kernel_fault: Option<String>,
}

#[derive(Debug)]
struct EmulatorFault(&'static str);

impl std::fmt::Display for EmulatorFault {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(self.0)
    }
}

impl Machine {
    /// A machine whose timings do not depend on the host's load.
    pub fn in_lockstep(kernel: &str, cpus: &str) -> Machine {
        Machine {
            kernel: kernel.to_owned(),
            cpus: cpus.to_owned(),
            memory: MEMORY_MIB,
            numa: false,
            lockstep: true,
            shares_clock: false,
            disk: false,
            disk_image: None,
            append: String::new(),
            share: None,
            time_limit: None,
            taps: Vec::new(),
        }
    }

    /// Runs a command on this process's terminal, or on its stdout and stderr.
    pub fn run(&self, command: &[String]) -> Result<Ending> {
        self.boot_twice(command, None)
    }

    /// Runs a command, and hands over each line that it prints to stdout or stderr.
    pub fn run_with(&self, command: &[String], mut on_line: impl FnMut(&str)) -> Result<Ending> {
        self.boot_twice(command, Some(&mut on_line))
    }

    /// With CPUs that run freely, QEMU now and then aborts while the kernel maps its devices. It can
    /// also go on running a breakpoint that another CPU has just patched out of the kernel.
    fn boot_twice(
        &self,
        command: &[String],
        mut on_line: Option<&mut dyn FnMut(&str)>,
    ) -> Result<Ending> {
        match self.boot(command, &mut on_line) {
            Err(error) if error.is::<EmulatorFault>() => {
                eprintln!("{error}, so the guest starts again");
                self.boot(command, &mut on_line)
            }
            other => other,
        }
    }

    fn boot(
        &self,
        command: &[String],
        on_line: &mut Option<&mut dyn FnMut(&str)>,
    ) -> Result<Ending> {
        let (kernel, platform) = (Kernel::find(&self.kernel)?, Platform::of(&self.kernel)?);
        let scratch = tempfile::Builder::new().prefix("giveway-vm").tempdir()?;
        let shared = self.share.as_deref().unwrap_or(scratch.path());
        let (status_file, log_file) =
            (shared.join("exit-status"), scratch.path().join("kernel.log"));
        let wiring = match &on_line {
            Some(_) => Wiring::Merged,
            None if std::io::stdin().is_terminal() && std::io::stdout().is_terminal() => {
                Wiring::Terminal
            }
            None => Wiring::Streams,
        };
        let job = job(&kernel, &platform, command, wiring)?;
        let initramfs = initramfs::build(scratch.path(), &kernel, &platform.busybox()?, &job)?;

        let mut qemu = Command::new("timeout");
        qemu.args(["--foreground", "--verbose", &format!("{}m", self.time_limit.unwrap_or(0))]);
        qemu.arg(self.emulator()?);
        qemu.arg("-kernel").arg(&kernel.image).arg("-initrd").arg(initramfs);
        self.add_hardware(&mut qemu, &platform, scratch.path(), shared)?;
        let log = format!("file,path={}", option_value(&log_file));
        let ports = [
            ("out", "stdio,signal=off"),
            ("err", "file,path=/dev/stderr,append=on"),
            ("log", &log),
        ];
        for (id, backend) in ports {
            qemu.args(["-chardev", &format!("{backend},id={id}")]).args(platform.serial_port(id));
        }
        if wiring != Wiring::Terminal {
            qemu.stdin(Stdio::null());
        }
        if on_line.is_some() {
            qemu.stdout(Stdio::piped());
        }
        // QEMU opens /dev/stderr anew, which would overwrite a file and fails on a socket.
        qemu.stderr(Stdio::piped());
        let mut child =
            tied_to_parent(&mut qemu, Signal::SIGTERM).spawn().context("cannot start QEMU")?;
        let stderr = child.stderr.take().map(|from| thread::spawn(move || pass_on(from)));
        if let Some((on_line, stdout)) = on_line.as_mut().zip(child.stdout.take()) {
            for line in BufReader::new(stdout).split(b'\n') {
                on_line(&String::from_utf8_lossy(&line?));
            }
        }
        let exit = child.wait()?;
        stderr.map(thread::JoinHandle::join);

        let log = String::from_utf8_lossy(&fs::read(log_file).unwrap_or_default()).into_owned();
        // The guest creates the file before its command starts.
        let status = fs::read_to_string(&status_file);
        let _ = fs::remove_file(status_file);
        ensure!(
            status.is_ok() || exit.signal() != Some(libc::SIGABRT),
            EmulatorFault("QEMU aborted while the guest booted")
        );
        // A cluster's node cannot start again unnoticed.
        let may_repeat = !self.lockstep && !has_kvm() && self.taps.is_empty();
        ensure!(
            !(may_repeat && log.contains("Oops: int3")),
            EmulatorFault("QEMU ran a stale breakpoint")
        );
        let Ok(status) = status.unwrap_or_default().trim().parse() else {
            bail!(
                "the guest stopped before its command did (QEMU: {exit}). Its kernel's log:\n{log}"
            );
        };
        Ok(Ending { status, kernel_fault: first_fault(&log) })
    }

    /// The QEMU that runs it. The even one is built the first time.
    pub fn emulator(&self) -> Result<PathBuf> {
        let is_arm64 = self.kernel == ARM64_KERNEL;
        if !is_arm64 && (!self.lockstep || self.shares_clock) {
            return find_program("qemu-system-x86_64");
        }
        let mut fetch = Command::new(crate::checkout()?.join("tools/lib/fetch-emulator"));
        fetch.arg(if is_arm64 { "aarch64" } else { "x86_64" });
        Ok(output_of(fetch.stderr(Stdio::inherit()))?.trim().into())
    }

    fn add_hardware(
        &self,
        qemu: &mut Command,
        platform: &Platform,
        scratch: &Path,
        shared: &Path,
    ) -> Result<()> {
        qemu.args([
            "-nodefaults",
            "-display",
            "none",
            "-no-reboot",
            "-m",
            &self.memory.to_string(),
            "-smp",
            &self.cpus,
        ]);
        let quiet = "console=ttyS2 loglevel=5 panic=-1 printk.devkmsg=on";
        qemu.arg("-append")
            .arg(format!("{quiet} mitigations=off tsc=reliable psi=1 {}", self.append));
        match self.lockstep {
            true => qemu
                .args(["-accel", "tcg,thread=single", "-icount", "shift=0,sleep=off"])
                .args(platform.board()),
            false if has_kvm() && matches!(platform, Platform::X86) => {
                qemu.args(["-accel", "kvm", "-cpu", "host"])
            }
            false => qemu.args(["-accel", "tcg,thread=multi"]).args(platform.board()),
        };
        if self.shares_clock {
            // QEMU moves on to the next CPU only when a timer fires, and this filter has one.
            qemu.args(["-netdev", "hubport,id=hub,hubid=0"]);
            qemu.args(["-object", "filter-buffer,id=step,netdev=hub,interval=20"]);
        }
        for node in (0..2).filter(|_| self.numa) {
            qemu.arg("-object")
                .arg(format!("memory-backend-ram,id=ram{node},size={}M", self.memory / 2));
            qemu.arg("-numa").arg(format!("node,nodeid={node},memdev=ram{node}"));
            qemu.arg("-numa").arg(format!("cpu,node-id={node},socket-id={node}"));
        }
        let export = "local,security_model=none,multidevs=remap";
        let root = option_value(platform.root());
        qemu.arg("-virtfs").arg(format!("{export},mount_tag=host,readonly=on,path={root}"));
        qemu.arg("-virtfs").arg(format!("{export},mount_tag=shared,path={}", option_value(shared)));
        for tap in &self.taps {
            qemu.args(["-netdev", &format!("tap,id={tap},ifname={tap},script=no,downscript=no")]);
            qemu.args(["-device", &format!("virtio-net-pci,netdev={tap},romfile=")]);
        }
        if self.disk {
            let disk = self.disk_image.clone().unwrap_or(scratch.join("disk"));
            fs::File::options().append(true).create(true).open(&disk)?.set_len(DISK_BYTES)?;
            let drive = "if=virtio,format=raw,cache=unsafe";
            qemu.arg("-drive").arg(format!("{drive},file={}", option_value(&disk)));
        }
        Ok(())
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Wiring {
    Terminal,
    Streams,
    Merged,
}

/// The script that the guest runs. It copies the binaries in, so that no run waits on the host.
fn job(kernel: &Kernel, platform: &Platform, command: &[String], wiring: Wiring) -> Result<String> {
    let quote = |path: &Path| anyhow::Ok(shlex::try_quote(&path.to_string_lossy())?.into_owned());
    let mut lines =
        vec!["set -e; exec 2>/dev/ttyS1".to_owned(), "busybox=/run/lab/busybox".to_owned()];
    if let Some(modules) =
        kernel.module_dir().filter(|dir| !dir.starts_with("/lib") && !dir.starts_with("/usr/lib"))
    {
        lines.push(format!("$busybox ln -sf {} /lib/modules/", quote(&modules)?));
    }
    lines.push("$busybox mkdir /run/lab/bin".to_owned());
    let (lab, start) = platform.lab_and_start()?;
    lines.push(format!(
        "$busybox cp {} {} /run/lab/bin",
        quote(&lab)?,
        quote(&lab.with_file_name("giveway"))?
    ));
    let path = std::env::var("PATH").unwrap_or_default();
    lines.push(format!(
        "export PATH=/run/lab/bin:{} HOME=/root {GUEST_VARIABLE}=1",
        shlex::try_quote(&path)?
    ));
    lines.push(format!("cd {}", quote(&start)?));
    let command = shlex::try_join(command.iter().map(String::as_str))?;
    let raw = "$busybox stty -F /dev/ttyS0 raw; $busybox stty -F /dev/ttyS1 raw";
    lines.push(match wiring {
        Wiring::Terminal => {
            format!("TERM=xterm $busybox setsid -c env {command} <>/dev/ttyS0 >&0 2>&0")
        }
        Wiring::Streams => format!("{raw}; /usr/bin/env {command} >/dev/ttyS0 2>/dev/ttyS1"),
        Wiring::Merged => format!("{raw}; /usr/bin/env {command} >/dev/ttyS0 2>&1"),
    });
    lines.push("exit".to_owned());
    Ok(lines.join("\n"))
}

/// Copies QEMU's stderr, less its warnings that the network of `shares_clock` leads nowhere.
fn pass_on(stderr: impl Read) {
    for line in BufReader::new(stderr).split(b'\n').map_while(Result::ok) {
        if !(line.starts_with(b"qemu-system") && line.ends_with(b"hub has no peer")) {
            let _ = std::io::stderr().write_all(&[&line[..], b"\n"].concat());
        }
    }
}

fn first_fault(log: &str) -> Option<String> {
    let is_calm = |line: &&str| !KERNEL_FAULTS.iter().any(|fault| line.contains(fault));
    let lines: Vec<_> = log.lines().skip_while(is_calm).take(60).collect();
    (!lines.is_empty()).then(|| lines.join("\n"))
}

fn option_value(path: &Path) -> String {
    path.to_string_lossy().replace(',', ",,")
}

/// /dev/kvm can open on a machine that cannot run a guest, so the CPU's flags count too.
fn has_kvm() -> bool {
    let cpu = fs::read_to_string("/proc/cpuinfo").unwrap_or_default();
    cpu.split_whitespace().any(|flag| flag == "vmx" || flag == "svm")
        && fs::File::options().read(true).write(true).open("/dev/kvm").is_ok()
}
