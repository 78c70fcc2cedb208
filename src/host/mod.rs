//! What this host and this process offer, and what they lack.

pub mod links;
pub mod protections;
pub mod quota;
pub mod resctrl;

/// Files for a test, each given as `PATH=TEXT`.
#[cfg(test)]
pub fn tree_of(files: impl Iterator<Item = String>) -> tempfile::TempDir {
    let tree = tempfile::tempdir().unwrap();
    for file in files {
        let (path, text) = file.split_once('=').unwrap();
        std::fs::create_dir_all(tree.path().join(path).parent().unwrap()).unwrap();
        std::fs::write(tree.path().join(path), text).unwrap();
    }
    tree
}
