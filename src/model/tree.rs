//! The shape of the hierarchy and its labels, as plain data.

use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::path::{Path, PathBuf};

use giveway_api::Class;

use super::{Id, IdMap};

#[derive(Clone, Debug, Default)]
pub struct Node {
    pub id: Id,
    /// As in /proc/PID/cgroup, but for a very long one: see `id_in_path`.
    pub path: PathBuf,
    pub parent: Option<Id>,
    pub children: BTreeMap<OsString, Id>,
    /// The class in its own attribute.
    pub label: Option<Class>,
    /// The priority in its own attribute.
    pub priority: Option<i32>,
    /// What its orchestrator calls it.
    pub name: Option<String>,
    pub marks: Marks,
    /// The name of podman's or Docker's container that it is.
    pub container: Option<String>,
}

/// What an orchestrator says of a cgroup.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Marks {
    /// It wants to remove the job itself.
    pub is_spared: bool,
    pub is_stopping: bool,
    /// It is changing the job's `cpu.weight`.
    pub is_resizing: bool,
    pub does_batch_io: bool,
}

impl Node {
    /// What people call it, if not by its path.
    pub fn title(&self) -> Option<&String> {
        self.name.as_ref().or(self.container.as_ref())
    }
}

/// What the name starts with of a cgroup that holds the processes which a `command` rule has matched.
pub const MATCH_CGROUP_PREFIX: &str = "giveway-matched-";

pub fn is_match_cgroup(name: &OsStr) -> bool {
    name.as_encoded_bytes().starts_with(MATCH_CGROUP_PREFIX.as_bytes())
}

/// It leaves room, within PATH_MAX, for the mount point, a child's name and a file's.
const PATH_BYTES_MAX: usize = 3072;
/// No cgroup's own name can have a newline.
const ID_PREFIX: &str = "...\nid-";

/// The kernel lets cgroups nest deeper than a path can name. The path of such a cgroup ends in its
/// id, which stands for all the names from there down.
pub fn id_in_path(path: &Path) -> Option<Id> {
    path.file_name()?.to_str()?.strip_prefix(ID_PREFIX)?.parse().ok()
}

#[derive(Clone, Debug)]
pub struct Tree {
    root: Id,
    nodes: IdMap<Node>,
}

impl Tree {
    pub fn new(root: Id) -> Tree {
        let node = Node { id: root, path: "/".into(), ..Node::default() };
        Tree { root, nodes: IdMap::from_iter([(root, node)]) }
    }

    pub fn root(&self) -> Id {
        self.root
    }

    pub fn len(&self) -> usize {
        self.nodes.len()
    }

    pub fn get(&self, id: Id) -> Option<&Node> {
        self.nodes.get(&id)
    }

    pub fn contains(&self, id: Id) -> bool {
        self.nodes.contains_key(&id)
    }

    /// A cgroup, then its parent, and so on up to the root.
    pub fn ancestry(&self, id: Id) -> impl Iterator<Item = &Node> {
        std::iter::successors(self.get(id), |node| self.get(node.parent?))
    }

    /// A cgroup and its descendants: each before its children, and siblings by name.
    pub fn subtree(&self, id: Id) -> impl Iterator<Item = &Node> {
        let mut stack = vec![id];
        std::iter::from_fn(move || {
            let node = self.get(stack.pop()?)?;
            stack.extend(node.children.values().rev());
            Some(node)
        })
    }

    pub fn iter(&self) -> impl Iterator<Item = &Node> {
        self.subtree(self.root)
    }

    /// This costs far less than `iter`.
    pub fn unordered(&self) -> impl Iterator<Item = &Node> {
        self.nodes.values()
    }

    pub fn add(&mut self, parent: Id, name: &OsStr, id: Id) {
        let Some(above) = self.nodes.get_mut(&parent) else { return };
        above.children.insert(name.to_owned(), id);
        let by_id = format!("{ID_PREFIX}{id}");
        let path = match above.path.join(name) {
            _ if id_in_path(&above.path).is_some() => above.path.with_file_name(by_id),
            path if path.as_os_str().len() > PATH_BYTES_MAX => above.path.join(by_id),
            path => path,
        };
        let node = Node { id, path, parent: Some(parent), ..Node::default() };
        self.nodes.insert(id, node);
    }

    /// Removes a child and its descendants, and returns their ids.
    pub fn remove(&mut self, parent: Id, name: &OsStr) -> Vec<Id> {
        let child = self.nodes.get_mut(&parent).and_then(|node| node.children.remove(name));
        let gone: Vec<Id> =
            child.into_iter().flat_map(|id| self.subtree(id)).map(|node| node.id).collect();
        for id in &gone {
            self.nodes.remove(id);
        }
        gone
    }

    /// Returns whether that was a change.
    pub fn set_label(&mut self, id: Id, label: Option<Class>) -> bool {
        let node = self.nodes.get_mut(&id);
        node.is_some_and(|node| std::mem::replace(&mut node.label, label) != label)
    }

    pub fn set_name(&mut self, id: Id, name: Option<String>) {
        self.nodes.entry(id).and_modify(|node| node.name = name);
    }

    /// Returns whether that was a change.
    pub fn set_marks(&mut self, id: Id, marks: Marks) -> bool {
        let node = self.nodes.get_mut(&id);
        node.is_some_and(|node| std::mem::replace(&mut node.marks, marks) != marks)
    }

    /// Returns whether that was a change.
    pub fn set_container(&mut self, id: Id, name: Option<String>) -> bool {
        let node = self.nodes.get_mut(&id);
        node.is_some_and(|node| std::mem::replace(&mut node.container, name.clone()) != name)
    }

    /// Returns whether that was a change.
    pub fn set_priority(&mut self, id: Id, priority: Option<i32>) -> bool {
        let node = self.nodes.get_mut(&id);
        node.is_some_and(|node| std::mem::replace(&mut node.priority, priority) != priority)
    }
}

#[cfg(test)]
impl Tree {
    /// Builds a tree from lines such as `/a/b batch`. Ids count from 1, the root's.
    pub fn of(lines: &[&str]) -> Tree {
        let mut tree = Tree::new(1);
        for line in lines {
            let (path, label) = line.split_once(' ').unwrap_or((line, ""));
            let mut at = tree.root;
            for name in path.split('/').filter(|name| !name.is_empty()).map(OsStr::new) {
                if !tree.nodes[&at].children.contains_key(name) {
                    tree.add(at, name, tree.len() as Id + 1);
                }
                at = tree.nodes[&at].children[name];
            }
            tree.set_label(at, label.parse().ok());
        }
        tree
    }

    pub fn id_of(&self, path: &str) -> Id {
        self.iter().find(|node| node.path.as_os_str() == path).expect("no such cgroup").id
    }
}
