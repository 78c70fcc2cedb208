//! `spark-submit` on YARN and HDFS. The driver and the master are on this machine, and one executor is on
//! the guest's lent capacity.

use std::path::PathBuf;

use giveway_api::Class;
use giveway_lab::cluster::fetched;

use crate::host::Fixture;
use crate::support::*;

const ANSWER: &str = "Sum 31996000, failed tasks 0, maps run again";
const HDFS: &str = "core-site fs.defaultFS=hdfs://10.77.0.1:8020";
/// The master takes 384 MiB of the 1,024 on `own`, and an executor takes the rest.
const SITE: &str = "spark.master yarn
    spark.driver.host 10.77.0.1
    spark.ui.enabled false
    spark.yarn.am.memory 256m
    spark.yarn.am.memoryOverhead 128m
    spark.executor.memory 512m
    spark.executor.memoryOverhead 128m
    spark.scheduler.minRegisteredResourcesRatio 1
    spark.scheduler.maxRegisteredResourcesWaitingTime 500s
    spark.locality.wait 0
    spark.yarn.populateHadoopClasspath false
    spark.yarn.am.extraJavaOptions -Djdk.net.hosts.file=DIR/hosts -Djava.net.preferIPv4Stack=true
    spark.driver.extraJavaOptions -Djdk.net.hosts.file=DIR/hosts -Djava.net.preferIPv4Stack=true
    spark.executor.extraJavaOptions -Djdk.net.hosts.file=DIR/hosts -Djava.net.preferIPv4Stack=true \
        -XX:TieredStopAtLevel=1 -XX:+UseSerialGC -XX:-UsePerfData -Xverify:none";
const FALLBACK: &str = "spark.storage.decommission.fallbackStorage.path hdfs:///fallback/";

struct Spark {
    host: Fixture,
    home: PathBuf,
    manager: Daemon,
    _others: (Daemon, [Daemon; 2]),
}

impl Spark {
    fn start() -> Result<Spark> {
        let host = Fixture::new(HDFS)?;
        let yarn = &host.yarn;
        let manager = yarn.start_resource_manager("rm")?;
        let own = yarn.start_node_manager("own", &["resource.cpu-vcores=4"])?;
        let hdfs = yarn.start_hdfs()?;
        yarn.write("numbers", &String::from_iter((0..8000).map(|number| format!("{number}\n"))))?;
        yarn.fs("-put numbers /numbers")?;
        Ok(Spark { home: fetched("spark")?, host, manager, _others: (own, hdfs) })
    }

    /// The NodeManagers find the new ResourceManager by themselves.
    fn use_the_fair_scheduler(&mut self) -> Result<()> {
        self.manager.kill()?;
        let settings = FAIR_SCHEDULER.replace("yarn-site ", "-D").replace('\n', "");
        let line = format!("sh yarn resourcemanager {settings}");
        self.manager = Daemon::start(self.host.yarn.dir(), "fair", &line)?;
        let scheduler = || self.host.yarn.call("scheduler", None).unwrap_or_default().to_string();
        self.manager.until(|| scheduler().contains("fairScheduler"))
    }

    /// The guest stops lending once its executor holds shuffle data. If that executor has no peer,
    /// `own` has no room for another until it has gone. Returns the job's last line.
    fn run_and_withdraw(&self, name: &str, has_peer: bool, settings: &str) -> Result<String> {
        let (host, yarn, home) = (&self.host, &self.host.yarn, self.home.display());
        host.until_size(NODE_NAME, FLOOR)?;
        wait_until("own to be empty", || Ok(yarn.node("own")["availMemoryMB"] == 1024))?;
        let filler = (!has_peer).then(|| yarn.run_command(512, "sleep 100000")).transpose()?;
        let instances = format!("spark.executor.instances {}", 1 + u8::from(has_peer));
        yarn.write(
            name,
            &format!("{settings}\n{SITE}\n{instances}\nspark.yarn.jars local:{home}/jars/*\n"),
        )?;
        let submit = format!(
            "env HADOOP_CONF_DIR={} SPARK_HOME={home} SPARK_LOCAL_IP={HOST_ADDRESS} {home}/bin/spark-submit \
             --properties-file {name} {home}/shuffle-job.jar /numbers",
            yarn.dir().display()
        );
        let mut driver = Daemon::start(yarn.dir(), name, &submit)?;
        let log = yarn.dir().join(format!("{name}.log"));
        driver.until(|| yarn.containers("own") == 2)?;
        host.set_watermark(100)?;
        driver.until(|| line_with(&log, "Finished ResultTask").is_some())?;
        let lent =
            Vec::from_iter(host.guest.agent()?.cgroups.into_iter().filter(|it| it.name.is_some()));
        assert_eq!(Vec::from_iter(lent.iter().map(|it| it.class)), [Class::Batch]);
        let shuffle_files =
            format!("find {}/guest/local -name 'shuffle_*.data'", yarn.dir().display());
        assert_contains(&host.guest.sh(&shuffle_files)?, "shuffle_0_");

        host.set_watermark(0)?;
        host.until_holds(NODE_NAME, 0)?;
        assert_eq!(line_with(&log, "Sum "), None, "the executor must leave in mid-job");
        filler.iter().try_for_each(|filler| yarn.kill(filler))?;
        assert!(driver.process.wait()?.success());
        line_with(&log, "Sum ").context("no result")
    }
}

#[test]
fn a_job_loses_no_work_with_an_executor_under_either_scheduler() -> Result<()> {
    let spark = std::cell::RefCell::new(Spark::start()?);
    let shipped =
        std::fs::read_to_string(giveway_lab::checkout()?.join("deploy/spark/spark-defaults.conf"))?;
    let run = |name: &str, has_peer, settings: &str| {
        let result = spark.borrow().run_and_withdraw(name, has_peer, settings);
        result.inspect(|line| println!("{name}: {line}"))
    };
    let test = || {
        // The peer is not emulated, and would otherwise finish the job before the other has left.
        let slower = format!("{shipped}\nspark.shuffleJob.reduceMs 5000");
        assert_eq!(run("to-a-peer", true, &slower)?, format!("{ANSWER} 0"));
        let stock = run("without-decommissioning", false, "")?;
        assert!(stock.starts_with(ANSWER) && !stock.ends_with(" 0"));
        spark.borrow_mut().use_the_fair_scheduler()?;
        assert_eq!(
            run("to-hdfs", false, &format!("{shipped}\n{FALLBACK}"))?,
            format!("{ANSWER} 0")
        );
        assert_contains(&spark.borrow().host.yarn.fs("-ls -R /fallback")?, ".data");
        Ok(())
    };
    explained(test, || spark.borrow().host.describe())
}
