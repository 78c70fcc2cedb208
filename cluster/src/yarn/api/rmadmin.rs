//! `yarn rmadmin`, the only way to resize a node before Hadoop 3.3.

use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use tokio::process::Command;
use tokio::sync::Semaphore;

use crate::yarn::YarnAmount;

/// Without a timeout, the command would retry a dead ResourceManager for 15 minutes.
const TIMEOUT: Duration = Duration::from_secs(30);
/// Each command starts a JVM.
const CONCURRENCY: usize = 2;

pub struct Rmadmin {
    program: PathBuf,
    config_dir: Option<PathBuf>,
    user: String,
    /// Java cannot read the reporter's own tickets.
    hides_tickets: bool,
    permits: Semaphore,
}

impl Rmadmin {
    pub fn new(program: PathBuf, site: Option<&Path>, user: &str, hides_tickets: bool) -> Rmadmin {
        let config_dir =
            site.and_then(|site| Some(std::path::absolute(site).ok()?.parent()?.to_owned()));
        Rmadmin {
            program,
            config_dir,
            user: user.to_owned(),
            hides_tickets,
            permits: Semaphore::new(CONCURRENCY),
        }
    }

    /// The overcommit timeout of -1 preempts nothing.
    pub async fn resize(&self, node: &str, size: YarnAmount) -> Result<()> {
        let mut command = Command::new(&self.program);
        command.args(["rmadmin", "-updateNodeResource", node]);
        command.args([size.mib.to_string(), size.vcores.to_string(), "-1".into()]);
        command.envs(self.config_dir.iter().map(|dir| ("HADOOP_CONF_DIR", dir)));
        command.env("HADOOP_USER_NAME", &self.user).stdin(Stdio::null()).kill_on_drop(true);
        if self.hides_tickets {
            command.env_remove("KRB5CCNAME");
        }
        let _guard = self.permits.acquire().await?;
        let output = tokio::time::timeout(TIMEOUT, command.output())
            .await
            .context("`yarn rmadmin` did not end in time")?;
        let output = output.with_context(|| {
            format!("Hadoop before 3.3 needs {:?} (--yarn-command)", self.program)
        })?;
        let message = String::from_utf8_lossy(&output.stderr);
        let cause = message.lines().find(|line| line.starts_with("updateNodeResource:"));
        let cause = cause.or(message.lines().last()).unwrap_or_default();
        ensure!(output.status.success(), "`yarn rmadmin` failed ({}): {cause:.300}", output.status);
        Ok(())
    }
}
