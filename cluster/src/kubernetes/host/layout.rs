//! Where kubelets and runtimes put their cgroups. The tree is searched, so that neither the cgroup
//! driver nor the kubelet's root need be known.

use std::collections::HashMap;
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

/// Deep enough for a kind node, seen from its host.
const DEPTH_MAX: usize = 6;
const SEARCH_PERIOD: Duration = Duration::from_secs(10);

pub struct Layout {
    root: PathBuf,
    /// The `kubepods` cgroups that the last search found.
    kubepods_dirs: Vec<PathBuf>,
    searched_at: Option<Instant>,
}

fn is_kubepods(name: &str) -> bool {
    matches!(name, "kubepods" | "kubepods.slice") || name.ends_with("-kubepods.slice")
}

/// Parses the UID from `pod<uid>`, or from `…-pod<u_id>.slice`.
fn uid_of(name: &str) -> Option<String> {
    let uid = match name.strip_suffix(".slice") {
        Some(slice) => slice.rsplit_once('-')?.1.strip_prefix("pod")?.replace('_', "-"),
        None => name.strip_prefix("pod")?.to_owned(),
    };
    (!uid.is_empty()).then_some(uid)
}

/// Returns the UID of the pod that contains a cgroup. Cgroups that a pod created itself are
/// ignored.
pub fn pod_uid_in(path: &str) -> Option<String> {
    path.split('/').skip_while(|name| !is_kubepods(name)).skip(1).take(2).find_map(uid_of)
}

/// Lists the child cgroups that have the same owner. In a delegated subtree, anyone could name a
/// cgroup after a pod.
fn children(dir: &Path) -> Vec<(String, PathBuf)> {
    let owner_of = |dir: &Path| fs::metadata(dir).map(|meta| meta.uid()).ok();
    let owner = owner_of(dir);
    let owned = giveway_common::files::child_cgroups(dir).filter(|it| owner_of(it) == owner);
    owned.filter_map(|child| Some((child.file_name()?.to_str()?.to_owned(), child))).collect()
}

fn search(dir: &Path, depth: usize, kubepods_dirs: &mut Vec<PathBuf>) {
    for (name, child) in children(dir) {
        if is_kubepods(&name) {
            kubepods_dirs.push(child);
        } else if depth < DEPTH_MAX {
            search(&child, depth + 1, kubepods_dirs);
        }
    }
}

impl Layout {
    pub fn under(root: PathBuf) -> Layout {
        Layout { root, kubepods_dirs: Vec::new(), searched_at: None }
    }

    /// Each pod's cgroup, by its UID.
    pub fn pods(&mut self) -> HashMap<String, PathBuf> {
        let mut pods = HashMap::new();
        // The deepest come first, so that the host's cgroup replaces one inside a container.
        for (name, dir) in self.kubepods_dirs.iter().flat_map(|kubepods| children(kubepods)) {
            let members = if uid_of(&name).is_some() { vec![(name, dir)] } else { children(&dir) };
            pods.extend(members.into_iter().filter_map(|(name, dir)| Some((uid_of(&name)?, dir))));
        }
        pods
    }

    /// Like `pods`, but searches the whole tree again if a wanted pod is missing. That search is
    /// costly.
    pub fn pods_with<'a>(
        &mut self,
        mut wanted: impl Iterator<Item = &'a str>,
    ) -> HashMap<String, PathBuf> {
        let pods = self.pods();
        let is_too_soon = self.searched_at.is_some_and(|time| time.elapsed() < SEARCH_PERIOD);
        if is_too_soon || self.searched_at.is_some() && wanted.all(|uid| pods.contains_key(uid)) {
            return pods;
        }
        self.kubepods_dirs.clear();
        search(&self.root, 1, &mut self.kubepods_dirs);
        self.kubepods_dirs.sort_by_key(|kubepods| std::cmp::Reverse(kubepods.components().count()));
        self.searched_at = Some(Instant::now());
        self.pods()
    }
}

/// A container's cgroup under containerd, CRI-O or Docker, and never that of CRI-O's monitor.
pub fn container(pod: &Path, id: &str) -> Option<PathBuf> {
    let is_match = |name: &str| {
        let prefix = name.strip_suffix(".scope").unwrap_or(name).strip_suffix(id);
        matches!(prefix, Some("" | "cri-containerd-" | "crio-" | "docker-"))
    };
    let found = children(pod).into_iter().filter(|(name, _)| !id.is_empty() && is_match(name));
    // Under systemd, CRI-O may leave an empty twin without the suffix.
    found.max_by_key(|(name, _)| name.len()).map(|(_, dir)| dir)
}

#[cfg(test)]
mod tests {
    use super::*;

    const UID: &str = "0a1b2c3d-1111-2222-3333-444455556666";
    const STATIC: &str = "9f86d081884c7d659a2feaa0c55ad015";

    fn tree(paths: &[String]) -> tempfile::TempDir {
        let root = tempfile::tempdir().unwrap();
        paths.iter().for_each(|path| fs::create_dir_all(root.path().join(path)).unwrap());
        root
    }

    #[test]
    fn a_pod_is_found_under_each_driver_and_root() {
        let u_id = UID.replace('-', "_");
        let kind = format!(
            "kubelet.slice/kubelet-kubepods.slice/kubelet-kubepods-burstable.slice/kubelet-kubepods-burstable-pod{u_id}.slice"
        );
        for (path, uid) in [
            (format!("kubepods/besteffort/pod{UID}"), UID),
            (format!("kubepods/pod{UID}"), UID),
            (format!("custom/kubepods/burstable/pod{STATIC}"), STATIC),
            (
                format!(
                    "kubepods.slice/kubepods-besteffort.slice/kubepods-besteffort-pod{u_id}.slice"
                ),
                UID,
            ),
            (format!("kubepods.slice/kubepods-pod{STATIC}.slice"), STATIC),
            (format!("system.slice/docker-abc.scope/{kind}"), UID),
            (kind, UID),
        ] {
            let root = tree(std::slice::from_ref(&path));
            let pods = Layout::under(root.path().into()).pods_with([uid].into_iter());
            assert_eq!(pods, [(uid.to_owned(), root.path().join(&path))].into());
            assert_eq!(pod_uid_in(&format!("/{path}/abc")).as_deref(), Some(uid));
        }
    }

    #[test]
    fn a_cgroup_cannot_pose_as_a_pod() {
        let inner = format!("kubepods/besteffort/pod{STATIC}/abc/kubepods/pod{UID}");
        let root = tree(&[inner.clone(), format!("system.slice/pod{UID}")]);
        let pods = Layout::under(root.path().into()).pods_with([UID].into_iter());
        assert_eq!(Vec::from_iter(pods.keys()), [STATIC]);
        assert_eq!(
            [pod_uid_in(&inner), pod_uid_in("/system.slice/podman")],
            [Some(STATIC.into()), None]
        );
    }

    #[test]
    fn a_container_is_found_under_each_runtime() {
        for name in ["c1", "cri-containerd-c1.scope", "crio-c1", "crio-c1.scope", "docker-c1.scope"]
        {
            let pod =
                tree(&[name, "crio-conmon-c1.scope", "crio-conmon-c1", "abc1"].map(String::from));
            assert_eq!(container(pod.path(), "c1"), Some(pod.path().join(name)));
        }
    }
}
