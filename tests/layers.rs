//! Imports go down each program's layers only, so there is no circle.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};

/// From the top down. The modules of one layer do not import each other.
const AGENT: &[&str] = &[
    "cli",
    "selftest trial",
    "ui",
    "agent",
    "config",
    "resources",
    "engine",
    "jobs sandbox",
    "workloads",
    "kernel",
    "model",
];
const CLUSTER: &[&str] = &[
    "cli sharing_tests",
    "link reporter kubernetes yarn plan",
    "plugin scheduler",
    "config client",
    "attributes auth http protocol",
];

type ModulePath = Vec<String>;

fn rust_files(dir: &Path) -> Vec<PathBuf> {
    let paths = fs::read_dir(dir).unwrap().map(|entry| entry.unwrap().path());
    let all = paths.flat_map(|path| if path.is_dir() { rust_files(&path) } else { vec![path] });
    all.filter(|path| path.extension().is_some_and(|end| end == "rs")).collect()
}

/// The first two names of each path that starts with `crate` or `super`, made absolute.
fn imports(source: &str, module: &[String]) -> BTreeSet<ModulePath> {
    let mut found = BTreeSet::new();
    // An inline module of tests is one level deeper than its file.
    for (depth, part) in source.splitn(2, "\nmod tests {").enumerate() {
        let code = String::from_iter(
            part.lines().map(|line| line.split("//").next().unwrap().to_owned() + " "),
        );
        let starts = code.match_indices("crate::").chain(code.match_indices("super::"));
        for (start, _) in starts.filter(|&(start, _)| !code[..start].ends_with("::")) {
            let mut base = [module, &vec!["tests".to_owned(); depth]].concat();
            let mut rest = &code[start..];
            while let Some(after) = rest.strip_prefix("super::") {
                (_, rest) = (base.pop(), after);
            }
            if let Some(after) = rest.strip_prefix("crate::") {
                (base, rest) = (Vec::new(), after);
            }
            expand(&mut rest, base, &mut found);
        }
    }
    found
}

/// Reads a path, which may end in a list of paths in braces.
fn expand(rest: &mut &str, mut path: ModulePath, found: &mut BTreeSet<ModulePath>) {
    *rest = rest.trim_start();
    if rest.starts_with('{') {
        while !rest.starts_with('}') {
            *rest = &rest[1..];
            expand(rest, path.clone(), found);
            *rest = rest.trim_start_matches(|c| c != ',' && c != '}');
        }
        *rest = &rest[1..];
        return;
    }
    let (name, after) =
        rest.split_at(rest.find(|c: char| !c.is_alphanumeric() && c != '_').unwrap());
    path.push(name.to_owned());
    *rest = after.strip_prefix("::").unwrap_or(after);
    if after.starts_with("::") {
        expand(rest, path, found);
    } else {
        found.insert(path.into_iter().take(2).collect());
    }
}

fn is_allowed(layers: &[&str], from: &[String], to: &[String]) -> bool {
    let layer = |path: &[String]| {
        layers.iter().position(|names| names.split(' ').any(|name| name == path[0]))
    };
    match (layer(from).unwrap_or_else(|| panic!("{} is in no layer", from[0])), layer(to)) {
        // An item of the crate's root.
        (_, None) => true,
        _ if from[0] == "resources" && to[0] == "resources" => {
            from.len() == 1 || from.get(1) == to.get(1)
        }
        (own, Some(other)) => own < other || from[0] == to[0],
    }
}

fn violations(root: &str, layers: &[&str]) -> Vec<String> {
    let (root, mut all) = (Path::new(env!("CARGO_MANIFEST_DIR")).join(root), Vec::new());
    for file in rust_files(&root) {
        let relative = file.strip_prefix(&root).unwrap().with_extension("");
        let names = relative.iter().map(|name| name.to_string_lossy().into_owned());
        let module =
            Vec::from_iter(names.filter(|name| !["mod", "main", "lib"].contains(&&**name)));
        let targets = imports(&fs::read_to_string(&file).unwrap(), &module);
        let bad =
            targets.iter().filter(|to| !module.is_empty() && !is_allowed(layers, &module, to));
        all.extend(bad.map(|to| format!("{} imports {}", module.join("::"), to.join("::"))));
    }
    all
}

#[test]
fn the_agent_imports_only_downwards_and_no_resource_imports_another() {
    assert_eq!(violations("src", AGENT), [""; 0]);
}

#[test]
fn the_cluster_imports_only_downwards() {
    assert_eq!(violations("cluster/src", CLUSTER), [""; 0]);
}

#[test]
fn each_way_of_importing_upwards_or_sideways_is_caught() {
    let module = ["resources", "llc", "policy"].map(String::from);
    let is_caught =
        |source| imports(source, &module).iter().any(|to| !is_allowed(AGENT, &module, to));
    assert!(!is_caught(
        "use super::config::A;\nuse crate::{kernel::{B, c::D}, wire}; // crate::agent"
    ));
    for source in [
        "use crate::config::Config;",
        "use crate::{\n    kernel::{A, B},\n    agent,\n};",
        "fn f() { crate::resources::numa::protections() }",
        "use super::super::numa;",
        "\nmod tests {\n    use crate::cli;\n}",
    ] {
        assert!(is_caught(source), "{source}");
    }
}
