//! A real YARN cluster. It uses the local file system, unless a test starts HDFS.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};
use tempfile::TempDir;

use super::{Daemon, HOST_ADDRESS, NODE_NAME, curl, fetched, start_network};
use crate::command::{command, output_of, run};
use crate::rig::wait_for;

/// Its NodeManagers may be on `web.lab.test` and `own.lab.test`, which are this machine, and on the guest.
pub struct Hadoop {
    /// The host of the ResourceManager that the tests ask.
    active: RefCell<String>,
    home: PathBuf,
    dir: TempDir,
}

/// The guest can reach `own.lab.test` here.
const OWN_ADDRESS: &str = "10.77.0.3";

/// It starts fast, which counts for most under emulation.
const JAVA_OPTIONS: &str = "-Xmx400m -XX:TieredStopAtLevel=1 -XX:+UseSerialGC -XX:-UsePerfData \
    -XX:+UnlockDiagnosticVMOptions -XX:-BytecodeVerificationRemote --add-opens=java.base/java.lang=ALL-UNNAMED \
    -Djava.net.preferIPv4Stack=true -Djdk.net.hosts.file=DIR/hosts -Djava.security.krb5.conf=DIR/krb5.conf";

const LOGGING: &str = "log4j.rootLogger=INFO,out
log4j.appender.out=org.apache.log4j.ConsoleAppender
log4j.appender.out.target=System.err
log4j.appender.out.layout=org.apache.log4j.TTCCLayout
";
/// The calls that an application master makes hold containers' exit statuses.
const CALL_LOGGING: &str = "log4j.logger.org.apache.hadoop.ipc.ProtobufRpcEngine2=TRACE\n";

impl Hadoop {
    /// Writes the config, and starts nothing. Each line of `settings` is `FILE NAME=VALUE`, and
    /// overrides hadoop.conf. `DIR` stands for the cluster's folder, and `HOME` for the release's.
    pub fn new(release: &str, settings: &str) -> Result<Hadoop> {
        start_network()?;
        run(&format!("ip address replace {OWN_ADDRESS}/32 dev lo"))?;
        let dir = tempfile::Builder::new().prefix("giveway-hadoop").tempdir()?;

        let hadoop = Hadoop {
            active: HOST_ADDRESS.to_owned().into(),
            home: fetched("hadoop")?.join(release),
            dir,
        };
        let mut files: BTreeMap<&str, String> = BTreeMap::new();
        let lines = include_str!("hadoop.conf").lines().chain(settings.lines()).map(str::trim);
        for line in lines.filter(|line| !line.is_empty() && !line.starts_with('#')) {
            let (file, setting) = line.split_once(' ').context("a setting has no file")?;
            let (name, value) = setting.split_once('=').context("a setting has no value")?;
            *files.entry(file).or_default() +=
                &format!("<property><name>{name}</name><value>{value}</value></property>\n");
        }
        for (file, properties) in files {
            hadoop.write(
                &format!("{file}.xml"),
                &format!("<configuration>\n{properties}</configuration>\n"),
            )?;
        }
        let own_name = fs::read_to_string("/proc/sys/kernel/hostname")?;
        let hosts = format!(
            "127.0.0.1 localhost {own_name}127.0.0.2 web.lab.test\n{OWN_ADDRESS} own.lab.test\n10.77.0.2 {NODE_NAME}\n"
        );
        hadoop.write("hosts", &hosts)?;
        hadoop.write("java-options", JAVA_OPTIONS)?;
        hadoop.write("log4j.properties", LOGGING)?;
        hadoop.write("container-log4j.properties", &format!("{LOGGING}{CALL_LOGGING}"))?;
        hadoop.write("yarn", "#!/bin/sh\nHADOOP_CONF_DIR=DIR exec HOME/bin/yarn \"$@\"\n")?;
        output_of(Command::new("chmod").arg("+x").arg(hadoop.dir().join("yarn")))?;
        Ok(hadoop)
    }

    /// It holds the config, the logs, and a `yarn` command for this cluster.
    pub fn dir(&self) -> &Path {
        self.dir.path()
    }

    /// Writes a file there, in which `DIR` and `HOME` are filled in as words of their own.
    pub fn write(&self, name: &str, text: &str) -> Result<()> {
        let fill = |word: &str| match word.trim_end_matches(|c: char| !c.is_ascii_uppercase()) {
            "DIR" => word.replacen("DIR", &self.dir().to_string_lossy(), 1),
            "HOME" => word.replacen("HOME", &self.home.to_string_lossy(), 1),
            _ => word.to_owned(),
        };
        let words = text.split_inclusive(|c: char| !c.is_ascii_alphanumeric() && c != '_');
        Ok(fs::write(self.dir().join(name), String::from_iter(words.map(fill)))?)
    }

    /// Runs `yarn ARGUMENTS` to its end.
    pub fn yarn(&self, arguments: &str) -> Result<String> {
        output_of(command(&format!("sh yarn {arguments}")).current_dir(self.dir()))
    }

    /// Without HA, its `id` is only the name of its log.
    pub fn start_resource_manager(&self, id: &str) -> Result<Daemon> {
        Daemon::start(
            self.dir(),
            id,
            &format!("sh yarn resourcemanager -Dyarn.resourcemanager.ha.id={id}"),
        )
    }

    /// On NAME.lab.test. Each of `settings` is the rest of a name after `yarn.nodemanager.`, and a value.
    pub fn start_node_manager(&self, name: &str, settings: &[&str]) -> Result<Daemon> {
        let mut line = format!("sh yarn nodemanager -Dyarn.nodemanager.hostname={name}.lab.test");
        settings.iter().for_each(|setting| line += &format!(" -Dyarn.nodemanager.{setting}"));
        Daemon::start(self.dir(), name, &line)
    }

    /// A NameNode and a DataNode. The settings must name it in `fs.defaultFS`.
    pub fn start_hdfs(&self) -> Result<[Daemon; 2]> {
        const SERVER: &str = "org.apache.hadoop.hdfs.server";
        self.yarn(&format!("{SERVER}.namenode.NameNode -format"))?;
        let start = |name, class| {
            Daemon::start(self.dir(), name, &format!("sh yarn {SERVER}.{name}.{class}"))
        };
        let (mut name_node, data_node) =
            (start("namenode", "NameNode")?, start("datanode", "DataNode")?);
        let log = self.dir().join("namenode.log");
        name_node.until(|| {
            fs::read_to_string(&log).is_ok_and(|log| log.contains("Adding new storage ID"))
        })?;
        Ok([name_node, data_node])
    }

    /// Runs `hadoop fs ARGUMENTS`.
    pub fn fs(&self, arguments: &str) -> Result<String> {
        self.yarn(&format!("org.apache.hadoop.fs.FsShell {arguments}"))
    }

    /// From now on, asks the ResourceManager on this host.
    pub fn ask_at(&self, host: String) {
        self.active.replace(host);
    }

    /// Calls a route below /ws/v1/cluster. With a body, it is a POST.
    pub fn call(&self, route: &str, body: Option<Value>) -> Result<Value> {
        self.request(if body.is_some() { "POST" } else { "GET" }, route, body)
    }

    fn request(&self, method: &str, route: &str, body: Option<Value>) -> Result<Value> {
        let url = format!("http://{}:8088/ws/v1/cluster/{route}", self.active.borrow());
        let arguments =
            format!("-X {method} -H Accept:application/json -H Content-Type:application/json");
        let (status, answer) =
            curl(&url, &arguments, body.map(|body| body.to_string()).as_deref())?;
        ensure!((200..300).contains(&status), "{url} gave {status}: {answer}");
        Ok(serde_json::from_str(&answer).unwrap_or_default())
    }

    /// The running NodeManager that last started on a host whose name starts so. Null if there is none.
    pub fn node(&self, host: &str) -> Value {
        let list = self.call("nodes?states=RUNNING", None).unwrap_or_default();
        let nodes = list["nodes"]["node"].as_array().into_iter().flatten();
        let on_host =
            nodes.filter(|node| node["id"].as_str().is_some_and(|id| id.starts_with(host)));
        on_host.max_by_key(|node| node["lastHealthUpdate"].as_i64()).cloned().unwrap_or_default()
    }

    /// Submits an application whose master is a shell command, and returns its id.
    pub fn run_command(&self, mib: u64, line: &str) -> Result<String> {
        let ask = || Ok(self.call("apps/new-application?user.name=lab", Some(Value::Null)).ok());
        let id = wait_for("an application's id", ask)?["application-id"]
            .as_str()
            .context("no id")?
            .to_owned();
        let application = json!({
            "application-id": id,
            "application-name": "command",
            "am-container-spec": { "commands": { "command": line } },
            "resource": { "memory": mib, "vCores": 1 },
        });
        self.call("apps?user.name=lab", Some(application)).map(|_| id)
    }

    /// Submits a MapReduce job whose maps each run a script, and returns its id. Its master takes
    /// 512 MiB and each map 256, and it fails if any one of them does.
    pub fn run_mapreduce(&self, maps: u32, script: &str) -> Result<String> {
        Ok(self.yarn(&format!("ShellJob {maps} '{script}'"))?.trim().to_owned())
    }

    /// What YARN says of an application.
    pub fn application(&self, id: &str) -> Result<Value> {
        Ok(self.call(&format!("apps/{id}"), None)?["app"].take())
    }

    /// Ends an application.
    pub fn kill(&self, id: &str) -> Result<()> {
        let route = format!("apps/{id}/state?user.name=lab");
        self.request("PUT", &route, Some(json!({ "state": "KILLED" }))).map(drop)
    }
}
