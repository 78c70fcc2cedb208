//! The agent, the link and a NodeManager as systemd services in a guest, from deploy/yarn. The DataNode's
//! unit there only sleeps.

use crate::support::*;

pub const WEB: &str = "/sys/fs/cgroup/web";

pub struct Fixture {
    pub yarn: Hadoop,
    pub guest: Guest,
    reporter: Reporter,
}

impl Yarn for Fixture {
    fn hadoop(&self) -> &Hadoop {
        &self.yarn
    }
}

impl Fixture {
    /// The node lends nothing at first. The caller starts the ResourceManager.
    pub fn new(settings: &str) -> Result<Fixture> {
        let yarn = hadoop(settings)?;
        let guest =
            Guest::start(&std::env::var(giveway_lab::suite::KERNEL_VARIABLE)?, "systemd", 4096)?;
        let authority = Authority::new(yarn.dir(), "ca")?;
        authority.issue("node", &format!("DNS:{NODE_NAME}"))?;
        yarn.write("cluster.toml", PACE)?;
        let reporter =
            Reporter::start(&authority, 0, "--config cluster.toml --yarn-site yarn-site.xml")?;
        let fixture = Fixture { yarn, guest, reporter };
        fixture.set_watermark(0)?;
        let (dir, examples) =
            (fixture.yarn.dir().display(), giveway_lab::checkout()?.join("deploy/yarn"));
        // The job's files are root's, and a rule makes the NodeManager batch by mistake.
        fixture.guest.sh(&format!(
            r#"mkdir -p /etc/giveway /opt/hadoop/bin {WEB}
            cd {dir}; cp ca.crt node.crt node.key /etc/giveway; cp yarn /opt/hadoop/bin; ln -s "$(command -v giveway-cluster)" /usr/bin
            printf '[[rule]]\nunit = "nodemanager"\nclass = "batch"\n' > /etc/giveway/config.toml
            giveway label {WEB} latency
            taskset -c 0,1 giveway run > /node/agent.log 2>&1 &
            for unit in giveway-link nodemanager; do
                sed 's/^User=.*//; s|reporter.example:9724|{HOST_ADDRESS}:9800|; s/^.Unit./&\nDefaultDependencies=no/' {examples:?}/$unit.service |
                    sed "s|^.Service.|&\nCPUAffinity=0 1\nStandardOutput=append:/node/$unit.log|" > /run/systemd/system/$unit.service
            done
            sed -i 's|--yarn-cgroup|--hdfs-cgroup /system.slice/datanode.service &|' /run/systemd/system/giveway-link.service
            printf '[Unit]\nDefaultDependencies=no\n[Service]\nExecStart=sleep infinity\n' > /run/systemd/system/datanode.service
            systemctl daemon-reload; systemctl start datanode giveway-link nodemanager"#
        ))?;
        Ok(fixture)
    }

    /// A thousandth of a CPU brings a mebibyte.
    pub fn set_watermark(&self, percent: u64) -> Result<()> {
        let config =
            "yarn = { memory_per_vcore = '1000MiB', reclaim_after = '5s' }\n[[pool]]\nname = 'lab'";
        self.yarn.write("cluster.toml", &format!("{PACE}\n{config}\ncpu_watermark = '{percent}%'"))
    }

    pub fn describe(&self) {
        self.yarn.describe();
        let logs = format!(
            "giveway explain; systemctl status; tail -n 15 /node/*.log {}/guest/logs/*/*/stderr | cut -c1-300",
            self.yarn.dir().display()
        );
        println!(
            "{:?}\n{}",
            self.reporter.status(),
            self.guest.sh(&format!("{{ {logs}; }} 2>&1 || true")).unwrap_or_default()
        );
    }
}
