//! What differs between a guest of the host's own architecture and an arm64 guest.

use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::Mutex;

use anyhow::Result;

use super::ARM64_KERNEL;
use crate::command::{find_program, output_of};

pub enum Platform {
    X86,
    /// With the folder that is its root.
    Arm64(PathBuf),
}

impl Platform {
    /// For arm64, this builds the programs first. It does so once, as guests share their root.
    pub fn of(kernel: &str) -> Result<Platform> {
        if kernel != ARM64_KERNEL {
            return Ok(Platform::X86);
        }
        static ROOT: Mutex<Option<PathBuf>> = Mutex::new(None);
        let mut built = giveway_common::lock(&ROOT);
        if let Some(root) = &*built {
            return Ok(Platform::Arm64(root.clone()));
        }
        let mut build = Command::new(crate::checkout()?.join("tools/lib/build-arm64"));
        let root = output_of(build.stderr(Stdio::inherit()))?.trim().into();
        Ok(Platform::Arm64(built.insert(root).clone()))
    }

    pub fn root(&self) -> &Path {
        match self {
            Platform::X86 => Path::new("/"),
            Platform::Arm64(root) => root,
        }
    }

    /// The host's path of a busybox that the guest can run.
    pub fn busybox(&self) -> Result<PathBuf> {
        match self {
            Platform::X86 => find_program("busybox"),
            Platform::Arm64(root) => Ok(root.join("bin/busybox")),
        }
    }

    /// The guest's paths of the lab's program, and of the folder that its command starts in.
    pub fn lab_and_start(&self) -> Result<(PathBuf, PathBuf)> {
        Ok(match self {
            Platform::X86 => (find_program("giveway-lab")?, std::env::current_dir()?),
            Platform::Arm64(_) => ("/usr/local/bin/giveway-lab".into(), "/usr/src/giveway".into()),
        })
    }

    /// QEMU's arguments for the board and its emulated CPU.
    pub fn board(&self) -> &'static [&'static str] {
        match self {
            Platform::X86 => &["-cpu", "Nehalem"],
            Platform::Arm64(_) => &["-machine", "virt,gic-version=3", "-cpu", "neoverse-n1"],
        }
    }

    /// QEMU's arguments that make a character device the guest's next ttyS.
    pub fn serial_port(&self, chardev: &str) -> [String; 2] {
        match self {
            Platform::X86 => ["-serial".into(), format!("chardev:{chardev}")],
            Platform::Arm64(_) => ["-device".into(), format!("pci-serial,chardev={chardev}")],
        }
    }
}
