//! Real Kubernetes and YARN clusters: their servers on this machine, in a network of their own with
//! no way out, and a node in a guest.

mod daemon;
mod guest;
mod hadoop;
mod kdc;
pub mod kueue;
pub mod line;
mod links;
mod node;
mod pki;
mod plane;
mod prometheus;
mod reporter;
mod site;

use std::ffi::OsStr;
use std::path::PathBuf;
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};

pub use daemon::Daemon;
pub use guest::{Background, Guest, NODE_NAME};
pub use hadoop::Hadoop;
pub use kdc::Kdc;
pub use links::FakeLinks;
pub use node::{Node, TEST_IMAGE};
pub use pki::Authority;
pub use plane::{NAMESPACE, Plane, etcd_url};
pub use prometheus::{Past, Prometheus};
pub use reporter::Reporter;
pub use site::Site;

use crate::command::{command, output_of, run, tied_to_parent};

/// This machine, as the guest reaches it.
pub const HOST_ADDRESS: &str = "10.77.0.1";
/// Holds the folder of `tools/lib/fetch-kubernetes`, for a process that `isolated` has started.
const TOOLS_VARIABLE: &str = "GIVEWAY_ISOLATED_WITH";

/// The folder of `tools/lib/fetch-WHAT`. It downloads only the first time, which needs a way out.
pub fn fetched(what: &str) -> Result<PathBuf> {
    let mut fetch = Command::new(crate::checkout()?.join(format!("tools/lib/fetch-{what}")));
    Ok(output_of(fetch.stderr(Stdio::inherit()))?.trim().into())
}

/// A command with its own network and its own processes, all of which end when it does.
pub fn isolated(program: impl AsRef<OsStr>) -> Result<Command> {
    let tools = fetched("kubernetes")?;
    let mut unshare = command("unshare --net --pid --mount-proc --kill-child");
    unshare.args((!nix::unistd::geteuid().is_root()).then_some("--map-root-user")).arg(program);
    let path = format!("{}/bin:{}", tools.display(), std::env::var("PATH")?);
    unshare.env("PATH", path).env(TOOLS_VARIABLE, tools);
    for name in ["http_proxy", "https_proxy", "all_proxy"] {
        unshare.env_remove(name).env_remove(name.to_uppercase());
    }
    // It ignores gentler signals, so Ctrl-C would otherwise leave the cluster running.
    tied_to_parent(&mut unshare, nix::sys::signal::Signal::SIGKILL);
    Ok(unshare)
}

/// Runs this program again with the same arguments, in a network of its own.
pub fn rerun_isolated(variables: &[(&str, &str)]) -> Result<()> {
    let mut inside = isolated(std::env::current_exe()?)?;
    inside.args(std::env::args_os().skip(1)).envs(variables.iter().copied());
    ensure!(inside.status()?.success(), "the benchmark has failed");
    Ok(())
}

/// Whether `isolated` has started this process.
pub fn is_isolated() -> bool {
    std::env::var_os(TOOLS_VARIABLE).is_some()
}

fn tools() -> Result<PathBuf> {
    ensure!(is_isolated(), "a cluster needs a network of its own: use tools/test");
    Ok(std::env::var_os(TOOLS_VARIABLE).unwrap_or_default().into())
}

/// That of the Kubernetes under test, such as 34.
pub fn minor_release() -> Result<u32> {
    let version = run(&format!("{:?} --version", fetched("kubernetes")?.join("bin/kubelet")))?;
    Ok(version.split('.').nth(1).context("the kubelet printed no version")?.parse()?)
}

fn start_network() -> Result<()> {
    tools()?;
    run("ip link set lo up")?;
    run(&format!("ip address replace {HOST_ADDRESS}/32 dev lo")).map(drop)
}

/// The HTTP status, which is 0 if there was none, and the body of the answer.
pub fn curl(url: &str, arguments: &str, body: Option<&str>) -> Result<(u16, String)> {
    let file = tempfile::NamedTempFile::new()?;
    let mut curl = command(&format!("curl -s -m 10 -w '%{{http_code}}' {arguments}"));
    if let Some(body) = body {
        std::fs::write(&file, body)?;
        curl.args(["--data-binary", &format!("@{}", file.path().display())]);
    }
    let output = String::from_utf8(curl.arg(url).output()?.stdout)?;
    let (body, status) =
        output.split_at(output.len().checked_sub(3).context("curl printed no status")?);
    Ok((status.parse()?, body.to_owned()))
}
