//! A reporter on this machine.

use std::net::TcpStream;

use anyhow::Result;
use serde_json::Value;

use super::{Authority, Daemon, HOST_ADDRESS, Plane, run};

/// A running `giveway-cluster reporter`.
pub struct Reporter {
    /// Its process.
    pub daemon: Daemon,
    /// Where it listens with TLS.
    pub url: String,
    local_url: String,
}

impl Reporter {
    /// With the RBAC and the config of the chart, which must be installed. Replicas that run together
    /// need different numbers.
    pub fn of_chart(plane: &Plane, replica: u16, flags: &str) -> Result<Reporter> {
        plane.kubeconfig_of("giveway-reporter")?;
        Reporter::start(
            &plane.authority,
            replica,
            &format!("--kubernetes --config-map giveway-cluster {flags}"),
        )
    }

    /// In the folder of an authority named `ca`, whose client certificates it takes.
    pub fn start(authority: &Authority, replica: u16, flags: &str) -> Result<Reporter> {
        let (name, port, local_port) =
            (format!("reporter-{replica}"), 9800 + replica, 9900 + replica);
        authority.issue(&name, &format!("IP:127.0.0.1,IP:{HOST_ADDRESS},DNS:localhost"))?;
        let line = format!(
            "env KUBECONFIG=giveway-reporter.conf KRB5_CONFIG=krb5.conf giveway-cluster reporter {flags} \
             --cert {name}.crt --key {name}.key --client-ca ca.crt \
             --listen 0.0.0.0:{port} --local-listen 127.0.0.1:{local_port}"
        );
        let mut daemon = Daemon::start(authority.dir(), &name, &line)?;
        daemon.until(|| TcpStream::connect(("127.0.0.1", local_port)).is_ok())?;
        let (url, local_url) =
            (format!("https://127.0.0.1:{port}"), format!("http://127.0.0.1:{local_port}"));
        Ok(Reporter { daemon, url, local_url })
    }

    /// What `giveway-cluster status ARGUMENTS` prints. It fails unless this replica leads.
    pub fn status_page(&self, arguments: &str) -> Result<String> {
        run(&format!("giveway-cluster status --reporter {} {arguments}", self.local_url))
    }

    /// The same, as JSON.
    pub fn status(&self) -> Result<Value> {
        Ok(serde_json::from_str(&self.status_page("--json")?)?)
    }

    /// Its page of metrics.
    pub fn metrics(&self) -> Result<String> {
        run(&format!("curl -sSf {}/metrics", self.local_url))
    }
}
