//! A cgroup hierarchy made of plain files, for tests. It keeps what is written, and enforces nothing.

use std::fs;
use std::path::Path;

use tempfile::TempDir;

use super::{Dir, Mount, View};
use crate::model::{Classes, Id, Tree};

/// As a new cgroup has them, with every controller on.
const FILES: &[(&str, &str)] = &[
    ("cgroup.controllers", "cpuset cpu io memory"),
    ("cgroup.subtree_control", "cpuset cpu io memory"),
    ("cgroup.freeze", "0"),
    ("cgroup.kill", ""),
    ("cgroup.threads", ""),
    ("cpu.idle", "0"),
    ("cpu.weight", "100"),
    ("cpuset.cpus", ""),
    ("cpu.max", "max 100000"),
    ("io.max", ""),
    ("io.weight", "default 100"),
    ("memory.current", "0"),
    ("memory.high", "max"),
    ("memory.low", "0"),
    ("memory.max", "max"),
    ("memory.oom.group", "0"),
    ("memory.reclaim", ""),
];

pub struct FakeKernel {
    _root: TempDir,
    mount: Mount,
    pub tree: Tree,
    pub classes: Classes,
}

impl FakeKernel {
    /// Takes lines as `Tree::of` does. Nothing has a class until `classes` is set.
    pub fn with(lines: &[&str]) -> FakeKernel {
        let (root, shape) = (TempDir::new().unwrap(), Tree::of(lines));
        let mount = Mount::at(root.path());
        let id_of = |path: &Path| mount.dir(path).id().unwrap();
        let mut tree = Tree::new(id_of("/".as_ref()));
        for node in shape.iter() {
            let dir = mount.dir(&node.path);
            fs::create_dir_all(dir.path()).unwrap();
            FILES.iter().for_each(|(file, text)| fs::write(dir.path().join(file), text).unwrap());
            if let Some((parent, name)) = node.path.parent().zip(node.path.file_name()) {
                tree.add(id_of(parent), name, id_of(&node.path));
                tree.set_label(id_of(&node.path), node.label);
            }
        }
        FakeKernel { _root: root, mount, tree, classes: Classes::default() }
    }

    pub fn view(&self) -> View<'_> {
        View { mount: &self.mount, tree: &self.tree, classes: &self.classes }
    }

    pub fn id(&self, path: &str) -> Id {
        self.tree.id_of(path)
    }

    pub fn dir(&self, path: &str) -> Dir {
        self.mount.dir(path.as_ref())
    }

    pub fn read(&self, path: &str, file: &str) -> String {
        self.dir(path).read(file).unwrap().unwrap()
    }

    /// Makes each later use of a file fail.
    pub fn break_file(&self, path: &str, file: &str) {
        let file = self.dir(path).path().join(file);
        fs::remove_file(&file).and_then(|()| fs::create_dir(&file)).unwrap();
    }
}

/// Files for a test, each given as `PATH=TEXT`.
pub fn tree_of(files: impl Iterator<Item = String>) -> TempDir {
    let tree = tempfile::tempdir().unwrap();
    for file in files {
        let (path, text) = file.split_once('=').unwrap();
        fs::create_dir_all(tree.path().join(path).parent().unwrap()).unwrap();
        fs::write(tree.path().join(path), text).unwrap();
    }
    tree
}
