//! The checks of the disk probe.

use std::fs::{self, File};
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result};
use giveway_api::{Class, Direction};
use nix::sys::statfs::{EXT4_SUPER_MAGIC, XFS_SUPER_MAGIC, fstatfs};

use super::cpu::agreement;
use super::line::Line;
use super::rig::Rig;
use crate::sandbox::Process;
use crate::sandbox::load::{BLOCK_BYTES, Kind, Load};
use crate::text::{duration, printable, unicode};

const TIME_MAX: Duration = Duration::from_secs(3);
const SECTOR_BYTES: u64 = 512;

/// It has no name, so it goes however the selftest ends.
pub fn scratch_file(dir: &Path) -> Result<File> {
    let flags = libc::O_TMPFILE | libc::O_DIRECT;
    let file = File::options().write(true).custom_flags(flags).mode(0o600).open(dir);
    file.with_context(|| format!("cannot make a file for direct IO in {}", printable(dir)))
}

/// Its name and size. A disk that is not in use may be asleep, or broken.
fn most_used_disk() -> Option<(String, u64)> {
    let describe = |disk: fs::DirEntry| {
        let first = |file| {
            fs::read_to_string(disk.path().join(file))
                .ok()?
                .split_whitespace()
                .next()?
                .parse::<u64>()
                .ok()
        };
        let (name, size) = (unicode(disk.file_name()), first("size")? * SECTOR_BYTES);
        let is_disk = disk.path().join("device").exists() && Path::new("/dev").join(&name).exists();
        let is_disk = is_disk && size >= BLOCK_BYTES as u64 && first("removable")? == 0;
        is_disk.then_some((first("stat")?, name, size))
    };
    fs::read_dir("/sys/block")
        .ok()?
        .flatten()
        .filter_map(describe)
        .max()
        .map(|(_, name, size)| (name, size))
}

pub fn read(rig: &mut Rig) -> Result<Line> {
    let Some((name, bytes)) = most_used_disk() else {
        return Ok(Line::not_available("this host has no local disk", "nothing"));
    };
    let disk =
        File::options().read(true).custom_flags(libc::O_DIRECT).open(Path::new("/dev").join(&name));
    let disk = disk.with_context(|| format!("cannot read {name}"))?;
    compare(rig, Kind::Read { bytes }, disk, Direction::Read, &format!("read from {name}"))
}

pub fn write(rig: &mut Rig) -> Result<Line> {
    let remedy = "name a folder on ext4 or XFS with --scratch";
    match rig.scratch.take() {
        None => Ok(Line::not_available("no folder was given to write in", remedy)),
        Some(file)
            if ![EXT4_SUPER_MAGIC, XFS_SUPER_MAGIC]
                .contains(&fstatfs(&file)?.filesystem_type()) =>
        {
            Ok(Line::not_available("only ext4 and XFS write just what they are given", remedy))
        }
        Some(file) => compare(rig, Kind::Write, file, Direction::Write, "written"),
    }
}

fn compare(rig: &Rig, kind: Kind, file: File, direction: Direction, what: &str) -> Result<Line> {
    if let Some(line) = rig.without_agent() {
        return Ok(line);
    }
    let dir = rig.cgroup(direction.name(), Class::Normal)?;
    let outcome =
        Process::load(&dir, &Load { kind, cpus: Vec::new(), time: TIME_MAX }, Some(file))?
            .outcome()?;
    let Some(counted) = outcome.io_bytes else {
        let remedy = "boot a kernel built with CONFIG_TASK_IO_ACCOUNTING=y";
        return Ok(Line::not_available("the kernel does not count a process's IO", remedy));
    };
    let devices = rig.probed(&dir)?.io.devices.into_iter().filter(|it| it.direction == direction);
    let each = Vec::from_iter(devices.map(|it| it.bytes));
    if direction == Direction::Write && each.len() != 1 {
        let finding = "the writes did not go straight to one disk, as under RAID";
        return Ok(Line::not_available(finding, "name a folder on a single disk, if there is one"));
    }
    let probed = each.into_iter().sum();
    let line = agreement(what, probed, counted, |bytes| format!("{} KiB", bytes >> 10));
    let finding = format!("{}; the p99 was {}", line.finding, duration(outcome.p99_ns));
    Ok(Line { finding, ..line }.with("p99_ns", outcome.p99_ns as f64))
}
