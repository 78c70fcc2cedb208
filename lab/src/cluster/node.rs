//! A guest with a kubelet, containerd and kube-proxy, and the images that the tests run.

use std::process::Command;

use anyhow::{Context, Result};

use super::{Daemon, Guest, NAMESPACE, NODE_NAME, Plane, run};
use crate::command::{find_program, output_of};

/// It has busybox alone.
pub const TEST_IMAGE: &str = "lab/busybox:1";

/// A guest in the cluster. `restart NAME` there kills and starts kubelet or containerd.
pub struct Node {
    guest: Guest,
    dns: Option<Daemon>,
}

impl std::ops::Deref for Node {
    type Target = Guest;

    fn deref(&self) -> &Guest {
        &self.guest
    }
}

impl Node {
    /// Returns once the node is Ready. `driver` is the cgroup driver.
    pub fn start(plane: &Plane, kernel: &str, driver: &str, memory_mib: u32) -> Result<Node> {
        let (dir, deploy) = (plane.dir(), crate::checkout()?.join("deploy"));
        let mut pack = Command::new(deploy.join("pack-image"));
        pack.arg(concat!("giveway:", env!("CARGO_PKG_VERSION"))).arg(dir.join("giveway.tar"));
        output_of(pack.args([find_program("giveway")?, find_program("giveway-cluster")?]))?;
        let mut pack = Command::new(deploy.join("pack-image"));
        pack.args(["--command", r#"["busybox","sleep","1000000"]"#, TEST_IMAGE])
            .arg(dir.join("busybox.tar"));
        output_of(pack.arg(find_program("busybox")?))?;
        // What deploy/batch-job.yaml names. This busybox's shell finds its other commands itself.
        std::os::unix::fs::symlink(find_program("busybox")?, dir.join("sh"))?;
        let mut pack = Command::new(deploy.join("pack-image"));
        output_of(pack.arg("busybox:1.37").args([dir.join("example.tar"), dir.join("sh")]))?;

        let mut node = Node { guest: Guest::start(kernel, driver, memory_mib)?, dns: None };
        node.connect(true)?;
        let script = crate::checkout()?.join("lab/src/cluster/node.sh");
        let (tools, release) = (super::tools()?, super::minor_release()?);
        node.sh(&format!("bash {script:?} {tools:?} {driver} {dir:?} {release}"))?;
        let wait = format!("wait --for condition=Ready --timeout 10s node/{NODE_NAME}");
        node.guest.until("the node to be Ready", || plane.kubectl(&wait).is_ok())?;
        Ok(node)
    }

    /// Serves the one name that the chart needs, in place of a cluster's DNS.
    pub fn serve_dns(&mut self, plane: &Plane) -> Result<()> {
        let service = plane.get(&format!("service -n {NAMESPACE} giveway-reporter"))?;
        let address =
            service["spec"]["clusterIP"].as_str().context("the Service has no address")?;
        let line = format!(
            "dnsmasq --no-daemon --conf-file=/dev/null --no-resolv --no-hosts --local=/#/ \
             --host-record=giveway-reporter.{NAMESPACE}.svc.cluster.local,{address}"
        );
        self.dns = Some(Daemon::start(plane.dir(), "dns", &line)?);
        Ok(())
    }

    /// Plugs in or pulls out the cable between the node and the control plane.
    pub fn connect(&self, is_connected: bool) -> Result<()> {
        run(&format!("ip link set cluster {}", if is_connected { "up" } else { "down" }))?;
        if is_connected {
            run("ip route replace 10.244.0.0/24 via 10.77.0.2 dev cluster onlink")?;
        }
        Ok(())
    }
}
