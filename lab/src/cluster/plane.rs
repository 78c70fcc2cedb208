//! etcd, the API server, the scheduler and the controller manager, with RBAC on.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::Result;
use serde_json::{Value, json};
use tempfile::{NamedTempFile, TempDir};

use super::{Authority, Daemon, HOST_ADDRESS, NODE_NAME, start_network};
use crate::command::{command, output_of, run};

/// Where the chart goes, as the release `giveway`.
pub const NAMESPACE: &str = "giveway";

const API_PORT: u16 = 6443;
const ETCD_PORT: u16 = 2379;
const SERVICES: &str = "10.96.0.0/24";

/// The control plane. Its folder holds `ca.crt`, `signing.key`, each user's NAME.conf and the logs.
pub struct Plane {
    /// The API server.
    pub apiserver: Daemon,
    /// It signed the API server's certificate.
    pub authority: Authority,
    /// Planes that run together have different numbers, and so different ports.
    pub number: u16,
    others: Vec<Daemon>,
    dir: TempDir,
}

impl Plane {
    /// Starts etcd and the API server. If it `has_node`, it calls a webhook at the address of a pod, and
    /// otherwise at that of the Service, which a test can give to this machine.
    pub fn start(has_node: bool) -> Result<Plane> {
        Plane::start_numbered(0, has_node)
    }

    /// The same, beside other planes.
    pub fn start_numbered(number: u16, has_node: bool) -> Result<Plane> {
        start_network()?;
        let dir = tempfile::Builder::new().prefix("giveway-cluster").tempdir()?;
        let authority = Authority::new(dir.path(), "ca")?;
        authority.issue("apiserver", &format!("IP:{HOST_ADDRESS},IP:10.96.0.1"))?;
        output_of(command("openssl genrsa -traditional -out signing.key 2048").current_dir(&dir))?;
        let users = [
            ("admin", "admin,admin,system:masters".to_owned()),
            ("kubelet", format!("system:node:{NODE_NAME},kubelet,system:nodes")),
            ("proxy", "system:kube-proxy,proxy".to_owned()),
        ];
        let mut tokens = String::new();
        for (name, user) in users {
            let token = format!("{:032x}", fastrand::u128(..));
            tokens += &format!("{token},{user}\n");
            write_kubeconfig(dir.path(), number, name, &token, "default")?;
        }
        fs::write(dir.path().join("tokens.csv"), tokens)?;

        let (url, peer_port, port) =
            (etcd_url(number), ETCD_PORT + 2 * number + 1, API_PORT + number);
        let etcd = format!(
            "etcd --data-dir etcd --unsafe-no-fsync --listen-client-urls {url} --advertise-client-urls {url} \
             --listen-peer-urls http://127.0.0.1:{peer_port} --quota-backend-bytes 8000000000"
        );
        let etcd = Daemon::start(dir.path(), "etcd", &etcd)?;
        let apiserver = format!(
            "kube-apiserver --etcd-servers {url} --secure-port {port} --advertise-address {HOST_ADDRESS} \
             --tls-cert-file apiserver.crt --tls-private-key-file apiserver.key --token-auth-file tokens.csv \
             --authorization-mode Node,RBAC --enable-admission-plugins NodeRestriction --allow-privileged \
             --service-account-key-file signing.key --service-account-signing-key-file signing.key \
             --service-account-issuer https://kubernetes.default.svc --service-cluster-ip-range {SERVICES} \
             --feature-gates ServiceAccountTokenNodeBinding=true \
             --kubelet-preferred-address-types InternalIP --enable-aggregator-routing={has_node}"
        );
        let apiserver = Daemon::start(dir.path(), "apiserver", &apiserver)?;
        let mut plane = Plane { apiserver, authority, number, others: vec![etcd], dir };
        plane.await_apiserver()?;
        Ok(plane)
    }

    /// Starts the scheduler and the controller manager too.
    pub fn start_whole(has_node: bool) -> Result<Plane> {
        Plane::start(has_node)?.with_controllers()
    }

    /// Adds those two. They may call the API server far more often than by default.
    pub fn with_controllers(self) -> Result<Plane> {
        let mut plane = self;
        let common = "--kubeconfig admin.conf --leader-elect=false --secure-port 0 --kube-api-qps 500 --kube-api-burst 1000";
        let manager = format!(
            "kube-controller-manager {common} --root-ca-file ca.crt --service-account-private-key-file signing.key \
             --flex-volume-plugin-dir volume-plugins"
        );
        plane.others.push(Daemon::start(
            plane.dir(),
            "scheduler",
            &format!("kube-scheduler {common}"),
        )?);
        let mut manager = Daemon::start(plane.dir(), "controller-manager", &manager)?;
        manager.until(|| plane.kubectl("get serviceaccount default").is_ok())?;
        plane.others.push(manager);
        Ok(plane)
    }

    /// Its folder.
    pub fn dir(&self) -> &Path {
        self.dir.path()
    }

    /// Returns once the API server serves.
    pub fn await_apiserver(&mut self) -> Result<()> {
        let mut ask = self.admin("kubectl get --raw /readyz");
        self.apiserver.until(|| output_of(&mut ask).is_ok())
    }

    /// A command line that runs as the administrator.
    pub fn admin(&self, line: &str) -> Command {
        let mut command = command(line);
        command
            .current_dir(self.dir())
            .env("HOME", self.dir())
            // For kubectl 1.30. Only the tests' stand-ins for links have such tokens.
            .env("KUBECTL_NODE_BOUND_TOKENS", "true")
            .env("KUBECONFIG", self.dir().join("admin.conf"));
        command
    }

    /// What `kubectl ARGUMENTS` prints.
    pub fn kubectl(&self, arguments: &str) -> Result<String> {
        output_of(&mut self.admin(&format!("kubectl {arguments}")))
    }

    /// What `kubectl get ARGUMENTS` finds.
    pub fn get(&self, arguments: &str) -> Result<Value> {
        Ok(serde_json::from_str(&self.kubectl(&format!("get -o json {arguments}"))?)?)
    }

    /// Creates objects.
    pub fn create(&self, objects: &[Value]) -> Result<()> {
        let file = self.save(&json!({ "apiVersion": "v1", "kind": "List", "items": objects }))?;
        output_of(self.admin("kubectl create --validate=false -f").arg(file.path())).map(drop)
    }

    /// What admission would make of an object. Nothing is created.
    pub fn try_out(&self, object: &Value) -> Result<Value> {
        let (file, mut create) = (
            self.save(object)?,
            self.admin("kubectl create --validate=false --dry-run=server -o json -f"),
        );
        Ok(serde_json::from_str(&output_of(create.arg(file.path()))?)?)
    }

    /// Installs the chart, or upgrades it to just these values.
    pub fn install_chart(&self, values: &Value) -> Result<()> {
        let (chart, file) = (crate::checkout()?.join("deploy/chart"), self.save(values)?);
        let mut helm = self
            .admin(&format!("helm upgrade --install --create-namespace -n {NAMESPACE} giveway"));
        output_of(helm.arg(chart).arg("--values").arg(file.path())).map(drop)
    }

    /// Writes NAME.conf for one of the chart's service accounts.
    pub fn kubeconfig_of(&self, account: &str) -> Result<PathBuf> {
        let token =
            self.kubectl(&format!("create token -n {NAMESPACE} {account} --duration 3h"))?;
        write_kubeconfig(self.dir(), self.number, account, token.trim(), NAMESPACE)
    }

    /// The credentials of a node's link, as arguments to curl.
    pub fn link_token(&self, node: &str) -> Result<String> {
        self.token(&format!(
            "giveway-link --audience giveway --bound-object-kind Node --bound-object-name {node}"
        ))
    }

    /// A new token for one of the chart's service accounts, as arguments to curl.
    pub fn token(&self, arguments: &str) -> Result<String> {
        let token = self.kubectl(&format!("create token -n {NAMESPACE} {arguments}"))?;
        Ok(format!("-H 'Authorization: Bearer {}'", token.trim()))
    }

    /// Gives this machine the address of the webhook's Service. Returns a reporter's flags to serve there.
    pub fn take_webhook_address(&self) -> Result<String> {
        let address = self.kubectl(&format!(
            "get service -n {NAMESPACE} giveway-webhook -o jsonpath={{.spec.clusterIP}}"
        ))?;
        run(&format!("ip address replace {address}/32 dev lo"))?;
        Ok(format!("--webhook giveway-webhook --webhook-listen {address}:443"))
    }

    /// Applies a file of the checkout.
    pub fn apply(&self, file: &str) -> Result<()> {
        output_of(self.admin("kubectl apply -f").arg(crate::checkout()?.join(file))).map(drop)
    }

    fn save(&self, value: &Value) -> Result<NamedTempFile> {
        let file = NamedTempFile::new_in(self.dir())?;
        serde_json::to_writer(&file, value)?;
        Ok(file)
    }
}

/// That of the plane with this number.
pub fn etcd_url(number: u16) -> String {
    format!("http://127.0.0.1:{}", ETCD_PORT + 2 * number)
}

fn write_kubeconfig(
    dir: &Path,
    number: u16,
    name: &str,
    token: &str,
    namespace: &str,
) -> Result<PathBuf> {
    let cluster = json!({ "server": format!("https://{HOST_ADDRESS}:{}", API_PORT + number), "certificate-authority": "ca.crt" });
    let config = json!({
        "apiVersion": "v1",
        "kind": "Config",
        "clusters": [{ "name": "lab", "cluster": cluster }],
        "users": [{ "name": name, "user": { "token": token } }],
        "contexts": [{ "name": "lab", "context": { "cluster": "lab", "user": name, "namespace": namespace } }],
        "current-context": "lab",
    });
    let file = dir.join(format!("{name}.conf"));
    fs::write(&file, config.to_string())?;
    Ok(file)
}
