//! The YARN node plugin, which makes YARN's containers batch.
//!
//! LinuxContainerExecutor with cgroups starts them in its hierarchy, which the plugin labels.
//! Otherwise they start in the NodeManager's cgroup, and the plugin moves them to that hierarchy.

mod confiner;
mod executors;
mod processes;

use std::path::{Component, Path, PathBuf};
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use clap::Args;
use giveway_common::fault::FaultLatch;
use tracing::warn;

use confiner::{Confiner, NodeManagerCgroup, cgroups_in_pod};
use executors::Executors;

use crate::config::Pattern;
use crate::plugin::{NodePlugin, PodLocator};
use crate::protocol::Confinement;
use crate::{attributes, lock};

/// How long a container that must be moved can run before it is batch.
const PERIOD: Duration = Duration::from_millis(100);
const PERIODS_PER_RESYNC: usize = 10;

const STUCK_AFTER: Duration = Duration::from_secs(30);

/// The result of one full resync.
#[derive(Clone)]
struct Resync {
    confinement: Confinement,
    finished_at: Instant,
}

struct YarnPlugin {
    /// This is `None` on a node that has no NodeManager.
    last_resync: Mutex<Option<Resync>>,
    /// The reporter's last list.
    leaving: Mutex<Vec<String>>,
    executor_fault: FaultLatch,
    data_node_fault: FaultLatch,
}

impl NodePlugin for YarnPlugin {
    fn confinement(&self) -> Option<Confinement> {
        let Resync { confinement, finished_at } = lock(&self.last_resync).clone()?;
        let stuck = (finished_at.elapsed() > STUCK_AFTER)
            .then(|| "is stuck reading YARN's processes".into());
        Some(Confinement { problem: stuck.or(confinement.problem), ..confinement })
    }

    fn set_leaving(&self, containers: &[String]) {
        *lock(&self.leaving) = containers.to_vec();
    }

    fn problems(&self) -> Vec<String> {
        [&self.executor_fault, &self.data_node_fault]
            .into_iter()
            .filter_map(FaultLatch::text)
            .collect()
    }
}

#[derive(Args)]
#[group(id = "yarn-host")]
#[command(next_help_heading = "YARN")]
pub struct PluginOptions {
    /// Lend to the NodeManager in this cgroup, such as /system.slice/nodemanager.service
    #[arg(long = "yarn-cgroup", value_name = "CGROUP", value_parser = cgroup_path)]
    cgroup: Option<PathBuf>,
    /// Lend to the NodeManager in this pod, if the node has it. A * in the NAME stands for anything
    #[arg(long = "yarn-pod", value_name = "NAMESPACE/NAME", value_parser = pod_pattern, requires = "kubernetes", conflicts_with = "cgroup")]
    pod: Option<Pattern>,
    /// The cgroup for containers, which is LinuxContainerExecutor's hierarchy if that has one
    #[arg(long = "yarn-hierarchy", value_name = "CGROUP", value_parser = cgroup_path, default_value = "/hadoop-yarn")]
    hierarchy: PathBuf,
    /// Restrain the IO of the DataNode in this cgroup as batch. Leave it out if a service reads from HDFS
    #[arg(long = "hdfs-cgroup", value_name = "CGROUP", value_parser = cgroup_path)]
    data_node: Option<PathBuf>,
}

/// Converts a directory, or a line of /proc/PID/cgroup, to a path relative to the cgroup root.
fn cgroup_path(text: &str) -> Result<PathBuf> {
    let path = Path::new(text.trim().trim_start_matches("0::"));
    let path =
        path.strip_prefix("/sys/fs/cgroup").or_else(|_| path.strip_prefix("/")).unwrap_or(path);
    let is_below = path.components().all(|part| matches!(part, Component::Normal(_)));
    ensure!(is_below && path.components().next().is_some(), "it must be a cgroup below the root");
    Ok(path.to_owned())
}

/// Whoever can make such a pod can take work out of its limits, so the namespace is exact.
fn pod_pattern(text: &str) -> Result<Pattern> {
    let is_plain = |name: &str| {
        !name.is_empty() && name.chars().all(|c| c.is_ascii_alphanumeric() || c == '-')
    };
    ensure!(
        text.trim().split_once('/').is_some_and(|(namespace, _)| is_plain(namespace)),
        "it must start with one namespace, as in hadoop/nodemanager-*"
    );
    Ok(text.to_owned().try_into()?)
}

impl PluginOptions {
    pub fn is_given(&self) -> bool {
        self.cgroup.is_some() || self.pod.is_some() || self.data_node.is_some()
    }
}

pub fn start(
    options: PluginOptions,
    root: &Path,
    pods: Option<Arc<dyn PodLocator>>,
) -> Result<Arc<dyn NodePlugin>> {
    let (service, hierarchy) =
        (options.cgroup.map(|path| root.join(path)), root.join(options.hierarchy));
    ensure!(
        service
            .iter()
            .all(|cgroup| !cgroup.starts_with(&hierarchy) && !hierarchy.starts_with(cgroup)),
        "--yarn-cgroup and --yarn-hierarchy must not be inside each other"
    );
    if let Some(dir) = service.as_ref().filter(|dir| !dir.exists()) {
        warn!("nothing is lent to YARN until {dir:?} exists");
    }
    let cgroups = move || match (&service, options.pod.as_ref().zip(pods.as_ref())) {
        (Some(dir), _) => vec![NodeManagerCgroup { dir: dir.clone(), is_in_pod: false }],
        (_, pods) => pods
            .iter()
            .flat_map(|(name, pods)| pods.pods_named(name))
            .flat_map(|pod| cgroups_in_pod(&pod))
            .collect(),
    };
    let (mut confiner, fault) =
        (Confiner::new(hierarchy), FaultLatch::new("make YARN's containers batch"));
    let plugin = Arc::new(YarnPlugin {
        last_resync: Mutex::default(),
        leaving: Mutex::default(),
        executor_fault: FaultLatch::new("decommission Spark's executors"),
        data_node_fault: FaultLatch::new("restrain the DataNode's IO"),
    });
    let (status, mut executors) = (Arc::clone(&plugin), Executors::default());
    let data_node = options.data_node.map(|path| root.join(path));
    let mut resync = move |moved: Result<()>, confiner: &mut Confiner| {
        if let Some(dir) = &data_node {
            let exists =
                dir.exists().then_some(()).with_context(|| format!("{dir:?} does not exist"));
            status.data_node_fault.check(exists.and(attributes::set_batch_io(dir)));
        }
        let cgroups = cgroups();
        // A systemd service's cgroup is removed each time that the service stops.
        let is_here =
            cgroups.iter().any(|cgroup| cgroup.dir.exists() || status.confinement().is_some());
        if is_here {
            fault.check(confiner.resync(&cgroups).and(moved));
        }
        let mut confinement = Confinement { problem: fault.text(), ..Confinement::default() };
        let leaving = lock(&status.leaving).clone();
        let outcome = executors.reconcile(confiner.tasks(), &leaving, &mut confinement);
        status.executor_fault.check(outcome);
        *lock(&status.last_resync) =
            is_here.then(|| Resync { confinement, finished_at: Instant::now() });
    };
    // Resync before the first report, which would otherwise say that there is no NodeManager.
    resync(Ok(()), &mut confiner);
    thread::Builder::new().name("yarn".into()).spawn(move || {
        loop {
            let rounds = (0..PERIODS_PER_RESYNC).map(|_| {
                thread::sleep(PERIOD);
                confiner.move_containers().map(drop)
            });
            let moved = Vec::from_iter(rounds).into_iter().collect();
            resync(moved, &mut confiner);
        }
    })?;
    Ok(plugin)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_cgroup_is_named_in_any_usual_way_and_is_never_the_root() {
        for text in ["/a/b", " a/b/ ", "0::/a/b", "/sys/fs/cgroup/a/b"] {
            assert_eq!(cgroup_path(text).unwrap(), Path::new("a/b"), "{text}");
        }
        assert!(
            ["/", "", "/sys/fs/cgroup/", "/a/../.."].iter().all(|text| cgroup_path(text).is_err())
        );
    }

    #[test]
    fn a_pod_is_in_one_namespace() {
        assert!(pod_pattern(" hadoop/nm-* ").unwrap().matches("hadoop/nm-x"));
        assert!(["nm-*", "*/nm", "h?doop/nm"].iter().all(|text| pod_pattern(text).is_err()));
    }
}
