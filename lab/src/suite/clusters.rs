//! Which tests of tests/kubernetes and tests/yarn run on which cluster.

use std::io::{BufRead, BufReader};
use std::process::Stdio;

use anyhow::{Context, Result, ensure};

use super::{CpuNeed, Job, LONG_VARIABLE, Suite, test_program};
use crate::cluster::{fetched, isolated, minor_release};
use crate::vm::{DEFAULT_KERNEL, Kernel};

/// The kernel of the cluster's node.
pub const KERNEL_VARIABLE: &str = "GIVEWAY_NODE_KERNEL";
/// Its cgroup driver.
pub const DRIVER_VARIABLE: &str = "GIVEWAY_NODE_DRIVER";

/// The release of Hadoop.
pub const RELEASE_VARIABLE: &str = "GIVEWAY_HADOOP_RELEASE";

/// The tests whose names start with `module`, in a network of their own.
struct Group<'a> {
    module: &'a str,
    title: String,
    cpu_need: CpuNeed,
    variable: (&'static str, &'static str),
}

fn node_kernel(suite: &Suite) -> Result<&str> {
    // The 6.12 test kernel has no network drivers.
    let kernel =
        suite.kernel.as_deref().filter(|kernel| suite.is_long() || !kernel.starts_with("6.12"));
    let kernel = kernel.unwrap_or(DEFAULT_KERNEL);
    ensure!(
        !kernel.starts_with("6.12"),
        "a cluster's node needs 6.18, 7.3 or the path of an image"
    );
    Kernel::find(kernel).map(|_| kernel)
}

pub(super) fn of_kubernetes(suite: &Suite) -> Result<Vec<Job>> {
    fetched("observers")?;
    let kernel = node_kernel(suite)?;
    let is_chosen = |driver: &&str| {
        suite.driver.as_ref().map_or(suite.is_long() || *driver != "systemd", |only| only == driver)
    };
    let nodes = ["cgroupfs", "systemd"].into_iter().filter(is_chosen).map(|driver| Group {
        module: "node::",
        title: format!("{kernel}, kubelet with {driver}"),
        cpu_need: CpuNeed::Alone,
        variable: (DRIVER_VARIABLE, driver),
    });
    let plane = Group {
        module: "fleet::",
        title: "control plane".into(),
        cpu_need: CpuNeed::Waiting,
        variable: (DRIVER_VARIABLE, ""),
    };
    let plan = Group { module: "plan::", title: "Prometheus".into(), ..plane };
    let mut groups = Vec::from_iter([plane, plan].into_iter().chain(nodes));
    if suite.is_long() {
        fetched("spark").and(fetched("nri-plugin")).and(fetched("kueue"))?;
        let (title, variable) = ("Kueue".into(), (DRIVER_VARIABLE, ""));
        groups.push(Group { module: "kueue::", title, cpu_need: CpuNeed::Alone, variable });
        let (title, variable) = (format!("{kernel}, Spark"), (DRIVER_VARIABLE, "cgroupfs"));
        groups.push(Group { module: "spark::", title, cpu_need: CpuNeed::Alone, variable });
    }
    let mut jobs = jobs(suite, "kubernetes", groups.into_iter())?;
    if minor_release()? < 33 {
        let tests = jobs
            .iter_mut()
            .flat_map(|job| job.tests.extract_if(.., |it| it.contains("resized_in_place")));
        tests.for_each(|test| println!("test {test} ... ignored, as it needs Kubernetes 1.33"));
        jobs.retain(|job| !job.tests.is_empty());
    }
    Ok(jobs)
}

pub(super) fn of_yarn(suite: &Suite) -> Result<Vec<Job>> {
    fetched("hadoop")?;
    let kernel = node_kernel(suite)?;
    let group = |module, title: &str, cpu_need, release| Group {
        module,
        title: format!("Hadoop {release}{title}"),
        cpu_need,
        variable: (RELEASE_VARIABLE, release),
    };
    let mut groups = vec![group("cluster::", "", CpuNeed::Waiting, "3.5.0")];
    if suite.is_long() {
        let as_service = format!(", {kernel}, as a service");
        groups.push(group("service::", &as_service, CpuNeed::Alone, "3.5.0"));
        fetched("spark")?;
        groups.push(group("spark::", &format!(", {kernel}, Spark"), CpuNeed::Alone, "3.5.0"));
        groups.push(group("cluster::", "", CpuNeed::Waiting, "3.4.3"));
        groups.push(group("pod::", &format!(", {kernel}, in a pod"), CpuNeed::Alone, "3.4.3"));
    }
    jobs(suite, "yarn", groups.into_iter())
}

fn jobs<'a>(
    suite: &Suite,
    program: &str,
    groups: impl Iterator<Item = Group<'a>>,
) -> Result<Vec<Job>> {
    let ((binary, tests), kernel) = (test_program(program)?, node_kernel(suite)?);
    let job = |Group { module, title, cpu_need, variable }| {
        let is_wanted = |test: &&String| test.starts_with(module) && suite.selects(test);
        let (binary, is_long, kernel) = (binary.clone(), suite.is_long(), kernel.to_owned());
        Job {
            title,
            tests: tests.iter().filter(is_wanted).cloned().collect(),
            cpu_need,
            run: Box::new(move |arguments, on_line| {
                // What the tests share is never dropped, so their files are removed from here.
                let scratch = tempfile::Builder::new().prefix("giveway-test").tempdir()?;
                let mut command = isolated(&binary)?;
                command.args(arguments).env("TMPDIR", scratch.path()).env(KERNEL_VARIABLE, &kernel);
                command.envs([variable]).envs(is_long.then_some((LONG_VARIABLE, "1")));
                let mut child = command.stdout(Stdio::piped()).spawn()?;
                for line in BufReader::new(child.stdout.take().context("no output")?).split(b'\n') {
                    on_line(&String::from_utf8_lossy(&line?));
                }
                ensure!(child.wait()?.success(), "tests failed");
                Ok(())
            }),
        }
    };
    Ok(groups.map(job).filter(|job| !job.tests.is_empty()).collect())
}
