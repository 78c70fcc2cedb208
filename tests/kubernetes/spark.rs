//! `spark-submit`, with its driver on this machine and its executors on a real node.

use std::collections::BTreeSet;
use std::path::PathBuf;

use giveway_api::Class;
use giveway_lab::cluster::{Daemon, HOST_ADDRESS, Node, TEST_IMAGE, fetched};
use giveway_lab::suite::{DRIVER_VARIABLE, KERNEL_VARIABLE};

use crate::support::*;

const ANSWER: &str = "Sum 31996000";

struct Spark {
    plane: Plane,
    node: Node,
    home: PathBuf,
}

impl Spark {
    fn start() -> Result<Spark> {
        let plane = Plane::start_whole(true)?;
        let mut node = Node::start(
            &plane,
            &std::env::var(KERNEL_VARIABLE)?,
            &std::env::var(DRIVER_VARIABLE)?,
            8192,
        )?;
        plane.install_chart(&json!({ "config": { "fleet": { "growth_interval": "2s" } }, "reporter": { "replicas": 1 } }))?;
        node.serve_dns(&plane)?;
        plane.until_webhook_answers()?;
        wait_until("room for two executors", || Ok(plane.offer(NODE_NAME)?.0 >= 2500))?;
        Ok(Spark { plane, node, home: fetched("spark")? })
    }

    /// Adds what any site has in its spark-defaults.conf. The node's own Java stands in for an image.
    fn configure(&self, settings: &str) -> Result<()> {
        let (dir, bin) = (self.plane.dir(), self.home.join("bin"));
        let command = json!(["/usr/bin/taskset", "-c", "2,3", bin.join("executor")]);
        let mut template = json!({ "apiVersion": "v1", "kind": "Pod", "spec": { "containers": [{ "name": "executor", "command": command }] } });
        show_hosts_programs(&mut template["spec"], &[&self.home]);
        std::fs::create_dir_all(dir.join("spark"))?;
        std::fs::write(dir.join("executor.json"), template.to_string())?;
        let site = format!(
            "spark.master k8s://https://{HOST_ADDRESS}:6443
            spark.driver.host {HOST_ADDRESS}
            spark.ui.enabled false
            spark.executor.instances 2
            spark.executor.memory 512m
            spark.executor.memoryOverhead 200m
            spark.executor.extraJavaOptions -XX:TieredStopAtLevel=1 -XX:+UseSerialGC -XX:-UsePerfData -Xverify:none
            spark.scheduler.minRegisteredResourcesRatio 1
            spark.scheduler.maxRegisteredResourcesWaitingTime 500s
            # The lab's etcd is too old for the kind of watch that Spark asks for.
            spark.kubernetes.executor.enableApiWatcher false
            spark.kubernetes.executor.apiPollingInterval 2s
            spark.kubernetes.container.image {TEST_IMAGE}
            spark.kubernetes.executor.podTemplateFile executor.json
            spark.kubernetes.decommission.script {}",
            bin.join("decommission").display()
        );
        Ok(std::fs::write(dir.join("spark/spark-defaults.conf"), format!("{settings}\n{site}\n"))?)
    }

    /// One executor loses its room once both hold shuffle data. Returns the job's last line.
    fn run_and_evict(&self, namespace: &str, settings: &str) -> Result<String> {
        let plane = &self.plane;
        plane.kubectl(&format!("create namespace {namespace}"))?;
        plane.kubectl(&format!("label namespace {namespace} giveway/profile=batch"))?;
        plane.kubectl(&format!("create quota -n {namespace} own --hard requests.cpu=2"))?;
        self.configure(settings)?;
        let home = self.home.display();
        let submit = format!(
            "env KUBECONFIG=admin.conf SPARK_CONF_DIR=spark SPARK_HOME={home} SPARK_LOCAL_IP={HOST_ADDRESS} {home}/bin/spark-submit \
             --conf spark.kubernetes.namespace={namespace} {home}/shuffle-job.jar"
        );
        let driver = std::cell::RefCell::new(Daemon::start(plane.dir(), namespace, &submit)?);
        let log = plane.dir().join(format!("{namespace}.log"));
        let run = || {
            driver.borrow_mut().until(|| line_with(&log, "Finished ResultTask").is_some())?;
            let so_far = driver.borrow().log();
            let mappers = so_far.lines().filter(|line| line.starts_with("Finished ShuffleMapTask"));
            assert_eq!(BTreeSet::from_iter(mappers).len(), 2, "executors with shuffle data");
            let requests = plane.kubectl(&format!("get pods -n {namespace} -o jsonpath={{.items[0].spec.containers[0].resources.requests}}"))?;
            assert_eq!(
                serde_json::from_str::<Value>(&requests)?,
                json!({ "cpu": "0", "memory": "0", BATCH_CPU: "1k", BATCH_MEMORY: "712Mi" })
            );
            let is_executor = |it: &giveway_api::Cgroup| {
                it.name.as_ref().is_some_and(|name| name.starts_with(namespace))
            };
            let classes =
                self.node.agent()?.cgroups.into_iter().filter(is_executor).map(|it| it.class);
            assert_eq!(Vec::from_iter(classes), [Class::Batch; 2]);

            plane.kubectl(&format!(r#"patch quota -n {namespace} own -p '{{"spec":{{"hard":{{"requests.cpu":"1"}}}}}}'"#))?;
            driver.borrow_mut().until(|| line_with(&log, "maps run again").is_some())?;
            assert_contains(
                &plane.kubectl(&format!("get events -n {namespace}"))?,
                "GivewayEvicted",
            );
            Ok(())
        };
        explained(run, || {
            let logs =
                self.node.sh(&format!("tail -n 30 /node/log/{namespace}_*/*/*.log | cut -c1-300"));
            let reports = [Ok(driver.borrow().log()), plane.kubectl("get pods,events -A"), logs];
            reports.iter().flatten().for_each(|report| println!("{report}"));
        })?;
        plane.kubectl(&format!("delete pods -n {namespace} --all --grace-period 1"))?;
        line_with(&log, "maps run again").context("no result")
    }
}

#[test]
fn a_job_runs_on_lent_capacity_and_loses_no_work_with_an_executor() -> Result<()> {
    let spark = Spark::start()?;
    let shipped =
        std::fs::read_to_string(giveway_lab::checkout()?.join("deploy/spark/spark-defaults.conf"))?;
    let with = spark.run_and_evict("shipped", &shipped)?;
    println!("With the shipped settings: {with}");
    assert_eq!(with, format!("{ANSWER}, failed tasks 0, maps run again 0"));
    let without = spark.run_and_evict("stock", "")?;
    println!("Without decommissioning: {without}");
    assert!(without.starts_with(ANSWER) && !without.ends_with("again 0"));
    Ok(())
}
