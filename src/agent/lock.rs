//! Keeps a second agent from starting.

use std::fs::{self, DirBuilder, File, TryLockError};
use std::io::Write;
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use giveway_api::SOCKET_PATH;
use nix::unistd::Pid;

/// Whoever has just taken the lock gets this long to erase the name of the last holder.
const NAME_TIMEOUT: Duration = Duration::from_secs(1);
const CLEANUP_TIMEOUT: Duration = Duration::from_secs(60);

/// The kernel releases it when the process ends, however that happens.
pub struct InstanceLock {
    file: File,
}

impl InstanceLock {
    /// The process of the running agent.
    pub fn holder() -> Result<Pid> {
        let is_held = File::open(path()).is_ok_and(|file| file.try_lock_shared().is_err());
        let pid = fs::read_to_string(path()).ok().and_then(|text| text.trim().parse().ok());
        pid.filter(|&pid| is_held && pid > 0).map(Pid::from_raw).context("the agent is not running")
    }

    pub fn take() -> Result<InstanceLock> {
        let mut lock = InstanceLock::take_for_cleanup(None)?;
        writeln!(lock.file, "{}", std::process::id())?;
        Ok(lock)
    }

    /// An agent that starts meanwhile waits for its turn, because the file names no process. An agent
    /// that is `dying` holds the lock until the kernel has unloaded its programs, which can take seconds.
    pub fn take_for_cleanup(dying: Option<u32>) -> Result<InstanceLock> {
        let path = path();
        let file = open(&path).with_context(|| format!("cannot create {}", path.display()))?;
        let start = Instant::now();
        while let Err(error) = file.try_lock() {
            let TryLockError::WouldBlock = error else {
                return Err(error).with_context(|| format!("cannot lock {}", path.display()));
            };
            let pid = fs::read_to_string(&path).unwrap_or_default();
            let is_leaving = pid.is_empty() || pid.trim().parse().ok() == dying;
            ensure!(
                is_leaving || start.elapsed() < NAME_TIMEOUT,
                "giveway is already running, as process {}",
                pid.trim()
            );
            ensure!(start.elapsed() < CLEANUP_TIMEOUT, "giveway is still stopping");
            std::thread::sleep(Duration::from_millis(10));
        }
        file.set_len(0)?;
        Ok(InstanceLock { file })
    }
}

fn path() -> PathBuf {
    Path::new(SOCKET_PATH).with_file_name("giveway.lock")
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
