//! The reporter against YARN on this machine. YARN has the node `web` as `web.lab.test`.

mod access;
mod capacity;
mod fair;
mod largest;
mod restarts;
mod sharing;

use giveway_lab::cluster::FakeLinks;

use crate::support::*;

const SITE: &str = "--yarn-site yarn-site.xml";

/// A reporter, and the link of `web`.
struct Lender {
    reporter: Reporter,
    links: FakeLinks,
}

fn lending(cpu_millis: u64, mib: u64) -> Value {
    json!({ "version": 1, "reclaimable": { "cpu_millis": cpu_millis, "memory_bytes": mib << 20 } })
}

impl Lender {
    fn start(hadoop: &Hadoop, flags: &str, config: &str) -> Result<Lender> {
        hadoop.write("cluster.toml", &format!("{PACE}\n{config}"))?;
        let authority = Authority::new(hadoop.dir(), "ca")?;
        let reporter = Reporter::start(&authority, 0, &format!("--config cluster.toml {flags}"))?;
        Lender::of(reporter, &authority)
    }

    fn of(reporter: Reporter, authority: &Authority) -> Result<Lender> {
        authority.issue("link", "DNS:web")?;
        let dir = authority.dir().display();
        let links = FakeLinks::start(format!("{dir}/ca.crt"));
        links.add_replica(&reporter.url);
        links.add_node("web", format!("--cert {dir}/link.crt --key {dir}/link.key"));
        Ok(Lender { reporter, links })
    }

    fn report(&self, report: Value) -> Result<()> {
        self.links.send("web", json!({ "report": report, "yarn": {} })).map(drop)
    }

    /// With ample CPU.
    fn lend(&self, mib: u64) -> Result<()> {
        self.report(lending(64_000, mib))
    }

    /// Waits for the status to say something, and returns the line.
    fn until_says(&self, words: &str) -> Result<String> {
        let find = || {
            Ok(self
                .reporter
                .status_page("")?
                .lines()
                .find(|line| line.contains(words))
                .map(str::to_owned))
        };
        wait_for(words, find).inspect(|line| println!("{line}"))
    }
}

fn on_yarn(hadoop: &Hadoop, test: impl FnOnce(&Hadoop) -> Result<()>) -> Result<()> {
    explained(|| test(hadoop), || hadoop.describe())
}
