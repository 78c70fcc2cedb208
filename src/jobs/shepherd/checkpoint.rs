//! A checkpoint on disk: a folder that only root can enter, with a manifest and CRIU's images.
//!
//! It gets its name only once it is whole and its job is dead, and whoever is to run it first renames
//! it. So on any number of hosts, at most one job goes on from it.

use std::collections::BTreeMap;
use std::fs::{self, File, Permissions};
use std::io::{self, BufReader, ErrorKind};
use std::os::unix::fs::{MetadataExt, PermissionsExt, chown};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};

use crate::jobs::spool::{Record, create_private_dir};
use crate::kernel::files;
use crate::text::printable;

const FORMAT_VERSION: u32 = 1;
const MANIFEST: &str = "manifest.json";

#[derive(Serialize, Deserialize)]
pub struct Manifest {
    /// As it was when the attempt began.
    pub record: Record,
    pub root_pid: i32,
    pub last_pid: i32,
    /// The CRC-32 of each image. CRIU would restore damaged memory, and loops on an image that is cut short.
    pub checksums: BTreeMap<String, u32>,
}

pub struct Checkpoint(pub PathBuf);

/// Whoever can change a checkpoint could run anything as anyone.
pub fn prepare_dir(dir: &Path) -> Result<()> {
    create_private_dir(dir)?;
    for above in fs::canonicalize(dir)?.ancestors() {
        let meta = fs::metadata(above)?;
        let is_sticky = meta.mode() & libc::S_ISVTX != 0 && above != dir;
        let is_safe = meta.uid() == 0 && (meta.mode() & 0o022 == 0 || is_sticky);
        ensure!(
            is_safe,
            "checkpoints cannot go in {}, which others than root can change",
            printable(above)
        );
    }
    Ok(())
}

fn checksum(path: &Path) -> io::Result<u32> {
    let mut sum = flate2::CrcWriter::new(io::sink());
    io::copy(&mut BufReader::with_capacity(1 << 20, File::open(path)?), &mut sum)?;
    Ok(sum.crc().sum())
}

impl Checkpoint {
    /// The place for one that is being written or restored, which no other host looks at.
    pub fn in_use(&self) -> Checkpoint {
        Checkpoint(self.0.with_added_extension("in-use"))
    }

    pub fn images(&self) -> PathBuf {
        self.0.join("images")
    }

    pub fn create(&self) -> Result<()> {
        self.remove();
        self.0.parent().map_or(Ok(()), prepare_dir)?;
        create_private_dir(&self.0).and_then(|()| create_private_dir(&self.images()))
    }

    pub fn manifest(&self) -> Result<Option<Manifest>> {
        files::load(&self.0.join(MANIFEST), FORMAT_VERSION)
    }

    /// The size of a user's other checkpoints in the same folder.
    pub fn bytes_beside(&self, user: u32) -> Result<u64> {
        let all = fs::read_dir(self.0.parent().unwrap_or(&self.0))?.flatten();
        let is_own = |it: &Checkpoint| {
            it.manifest().ok().flatten().is_some_and(|it| it.record.job.user == user)
        };
        let own = all.map(|entry| Checkpoint(entry.path())).filter(is_own);
        Ok(own.filter_map(|it| it.flush().ok()).sum())
    }

    /// The size of the images so far. It waits until that much is on the disk.
    pub fn flush(&self) -> Result<u64> {
        let flush = |entry: io::Result<fs::DirEntry>| {
            let file = File::open(entry?.path())?;
            file.sync_data().and(file.metadata()).map(|meta| meta.len())
        };
        Ok(fs::read_dir(self.images())?.map(flush).sum::<io::Result<u64>>()?)
    }

    /// CRIU runs as the job's user, and is given the images as an open folder. No path leads that user there.
    pub fn give_images_to(&self, uid: u32) -> Result<File> {
        for entry in fs::read_dir(self.images())? {
            let path = entry?.path();
            chown(&path, Some(uid), Some(0))?;
            fs::set_permissions(path, Permissions::from_mode(0o600))?;
        }
        chown(self.images(), Some(uid), Some(0))?;
        Ok(File::open(self.images())?)
    }

    pub fn checksums(&self) -> Result<BTreeMap<String, u32>> {
        let one = |entry: io::Result<fs::DirEntry>| {
            let entry = entry?;
            Ok((printable(entry.file_name()), checksum(&entry.path())?))
        };
        fs::read_dir(self.images())?.map(one).collect()
    }

    pub fn verify(&self) -> Result<()> {
        let found = self.checksums()?;
        for (name, sum) in self.manifest()?.context("its manifest has gone")?.checksums {
            ensure!(found.get(&name) == Some(&sum), "its image {name} is damaged");
        }
        Ok(())
    }

    pub fn seal(&self, manifest: &Manifest) -> Result<()> {
        let images = self.give_images_to(0)?;
        self.flush()?;
        images.sync_all()?;
        files::store(&self.0.join(MANIFEST), FORMAT_VERSION, manifest)?;
        Ok(fs::set_permissions(self.0.join(MANIFEST), Permissions::from_mode(0o600))?)
    }

    /// Returns false if it is not there, as when another has been quicker.
    pub fn rename(&self, to: &Checkpoint) -> Result<bool> {
        match fs::rename(&self.0, &to.0) {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(false),
            other => other.with_context(|| format!("cannot rename {}", printable(&self.0)))?,
        }
        let _ = to.0.parent().map(|dir| File::open(dir)?.sync_all());
        Ok(true)
    }

    pub fn remove(&self) {
        let _ = fs::remove_dir_all(&self.0);
    }
}
