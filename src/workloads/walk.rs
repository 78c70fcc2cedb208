//! Lists the cgroups once. It needs no inotify instance, of which a host can run out.

use anyhow::{Context, Result};

use crate::kernel::Mount;
use crate::model::Tree;

/// The tree has no labels.
pub fn walk(mount: &Mount) -> Result<Tree> {
    let root = mount.root().id().with_context(|| format!("cannot read {}", mount.root()))?;
    let (mut tree, mut stack) = (Tree::new(root), vec![root]);
    while let Some(parent) = stack.pop() {
        let Some(dir) = tree.get(parent).map(|node| mount.dir(&node.path)) else { continue };
        for name in dir.children().unwrap_or_default() {
            if let Some(id) = dir.child(&name).id().ok().filter(|&id| !tree.contains(id)) {
                tree.add(parent, &name, id);
                stack.push(id);
            }
        }
    }
    Ok(tree)
}
