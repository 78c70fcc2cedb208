//! Keeps a second agent from starting.

use std::fs::{self, DirBuilder, File, TryLockError};
use std::io::Write;
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt, PermissionsExt};
use std::path::Path;

use anyhow::{Context, Result, bail};
use giveway_api::SOCKET_PATH;

/// The kernel releases it when the process ends, however that happens.
pub struct InstanceLock {
    _file: File,
}

impl InstanceLock {
    pub fn take() -> Result<InstanceLock> {
        let path = Path::new(SOCKET_PATH).with_file_name("giveway.lock");
        let mut file = open(&path).with_context(|| format!("cannot create {}", path.display()))?;
        match file.try_lock() {
            Err(TryLockError::WouldBlock) => {
                let pid = fs::read_to_string(&path).unwrap_or_default();
                bail!("giveway is already running, as process {}", pid.trim());
            }
            other => other.with_context(|| format!("cannot lock {}", path.display()))?,
        }
        file.set_len(0)?;
        writeln!(file, "{}", std::process::id())?;
        Ok(InstanceLock { _file: file })
    }
}

fn open(path: &Path) -> std::io::Result<File> {
    if let Some(dir) = path.parent().filter(|dir| !dir.exists()) {
        DirBuilder::new().recursive(true).mode(0o755).create(dir)?;
        // Anyone may ask for the status, whatever the umask.
        fs::set_permissions(dir, fs::Permissions::from_mode(0o755))?;
    }
    // Whoever can open the file can hold the lock, so only root may.
    File::options().create(true).write(true).truncate(false).mode(0o600).open(path)
}
