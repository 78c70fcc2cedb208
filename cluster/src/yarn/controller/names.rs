//! Which NodeManagers are on which node. One side may have a short name where the other has a full one.

use std::collections::HashMap;
use std::net::IpAddr;

/// The names on each side that have the same short name.
#[derive(Default)]
struct Group<'a> {
    nodes: Vec<&'a str>,
    hosts: Vec<&'a str>,
}

pub fn normalize(name: &str) -> String {
    name.trim_end_matches('.').to_lowercase()
}

pub fn short(name: &str) -> &str {
    if name.parse::<IpAddr>().is_ok() { name } else { name.split('.').next().unwrap_or(name) }
}

/// Maps each node to its host name in YARN. All names must be normalized. A short name matches a
/// full one only if the match is unambiguous on both sides.
pub fn pair<'a>(
    nodes: impl Iterator<Item = &'a str>,
    hosts: impl Iterator<Item = &'a str>,
) -> HashMap<&'a str, &'a str> {
    let mut groups: HashMap<&str, Group> = HashMap::new();
    nodes.for_each(|node| groups.entry(short(node)).or_default().nodes.push(node));
    hosts.for_each(|host| groups.entry(short(host)).or_default().hosts.push(host));
    let mut pairs = HashMap::new();
    for (stem, Group { nodes, hosts }) in groups {
        match (nodes.as_slice(), hosts.as_slice()) {
            (&[node], &[host]) if node == stem || host == stem => drop(pairs.insert(node, host)),
            _ => pairs
                .extend(nodes.iter().filter(|node| hosts.contains(node)).map(|&node| (node, node))),
        }
    }
    pairs
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_short_name_matches_only_where_there_is_no_doubt() {
        let nodes = ["a", "b.x", "c.x", "d", "e.x", "e.y", "f", "f.x", "10.0.0.1", "10"];
        let hosts = ["a.x", "b", "c.y", "d.x", "d.y", "e", "f.x", "10.0.0.2"];
        let mut pairs = Vec::from_iter(pair(nodes.into_iter(), hosts.into_iter()));
        pairs.sort_unstable();
        assert_eq!(pairs, [("a", "a.x"), ("b.x", "b"), ("f.x", "f.x")]);
        assert_eq!(normalize("Web-1.Example.ORG."), "web-1.example.org");
    }
}
