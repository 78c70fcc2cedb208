//! Builds the guest's initramfs: busybox, the boot modules and the job.

use std::fs::{self, File};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::Result;

use super::Kernel;
use crate::command::output_of;

pub fn build(scratch: &Path, kernel: &Kernel, busybox: &Path, job: &str) -> Result<PathBuf> {
    let tree = scratch.join("initramfs");
    for dir in ["bin", "lab", "modules"] {
        fs::create_dir_all(tree.join(dir))?;
    }
    fs::copy(busybox, tree.join("bin/busybox"))?;
    fs::write(tree.join("init"), include_str!("init.sh"))?;
    fs::set_permissions(tree.join("init"), fs::Permissions::from_mode(0o755))?;
    fs::write(tree.join("lab/job"), job)?;
    if let Some(config) = &kernel.config {
        fs::copy(config, tree.join("lab/config"))?;
    }
    for (position, module) in kernel.boot_modules()?.iter().enumerate() {
        let mut unpack = Command::new(match module.extension().and_then(|end| end.to_str()) {
            Some("xz") => "xzcat",
            Some("zst") => "zstdcat",
            Some("gz") => "zcat",
            _ => "cat",
        });
        let unpacked = File::create(tree.join(format!("modules/{position:02}.ko")))?;
        output_of(unpack.arg(module).stdout(unpacked))?;
    }

    let archive = scratch.join("initramfs.cpio");
    let mut pack = Command::new("sh");
    pack.args(["-c", "find . | busybox cpio -o -H newc -R 0:0"]).current_dir(&tree);
    output_of(pack.stdout(File::create(&archive)?))?;
    Ok(archive)
}
