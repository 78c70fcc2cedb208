//! Works out each cgroup's class from the labels and the rules.

use std::collections::{HashMap, HashSet};

use giveway_api::{Class, Origin};

use super::Rule;
use crate::model::{Assignment, Classes, Id, IdMap, Node, Tree};

/// A label beats a rule, and the first rule that matches wins. A rule does not match again below
/// a cgroup that it has matched, so `/jobs/**` does not undo a label further down.
pub fn classify(tree: &Tree, rules: &[Rule]) -> Classes {
    let mut classes = Classes::default();
    let mut matched: HashMap<Id, usize> = HashMap::new();
    let mut holds_other_work = HashSet::from([tree.root()]);

    for node in tree.iter() {
        let rule = rules.iter().position(|rule| rule.matches(&node.path));
        let fresh =
            rule.filter(|rule| !tree.ancestry(node.id).any(|n| matched.get(&n.id) == Some(rule)));
        matched.extend(fresh.map(|rule| (node.id, rule)));

        let above = node.parent.map(|parent| classes.of(parent)).unwrap_or_default();
        let (class, origin) = match (node.label, fresh) {
            (Some(class), _) => (class, Origin::Label),
            (None, Some(rule)) => (rules[rule].class, Origin::Rule),
            (None, None) if above.origin == Origin::Default => (Class::Normal, Origin::Default),
            (None, None) => (above.class, Origin::Inherited),
        };
        classes.assigned.insert(node.id, Assignment { class, origin });
        let priority = node.priority.or_else(|| rules[fresh?].priority);
        classes.priorities.extend(priority.map(|priority| (node.id, priority)));
        if class == Class::Latency && above.class != class {
            let ancestry: Vec<Id> = tree.ancestry(node.id).map(|n| n.id).collect();
            match &mut classes.above_all_services {
                none if none.is_empty() => *none = ancestry,
                common => common.retain(|id| ancestry.contains(id)),
            }
        }
        if class != Class::Batch {
            tree.ancestry(node.id).all(|n| holds_other_work.insert(n.id));
        }
    }

    let mixed = |id| holds_other_work.contains(&id);
    let tops = tree.iter().filter(|node| !mixed(node.id) && node.parent.is_some_and(mixed));
    classes.all_batch_roots = tops.map(|node| node.id).collect();
    classes.all_batch = tree.unordered().map(|node| node.id).filter(|&id| !mixed(id)).collect();
    for &top in &classes.all_batch_roots {
        tree.ancestry(top).skip(1).all(|node| classes.above_batch.insert(node.id));
    }
    classes.batch_io = batch_io(tree, &classes);
    classes
}

/// The mark holds for all `normal` cgroups below it. It is ignored above a service, whose IO would
/// otherwise get the marked cgroup's low weight.
fn batch_io(tree: &Tree, classes: &Classes) -> IdMap<Id> {
    let (mut roots, class) = (IdMap::default(), |node: &Node| classes.of(node.id).class);
    for top in tree.iter().filter(|node| node.marks.does_batch_io && node.parent.is_some()) {
        if class(top) == Class::Normal && tree.subtree(top.id).all(|it| class(it) != Class::Latency)
        {
            for node in tree.subtree(top.id).filter(|node| class(node) == Class::Normal) {
                roots.entry(node.id).or_insert(top.id);
            }
        }
    }
    roots
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::model::Marks;
    use crate::workloads::rule::rules_of;

    fn assignments(tree: &Tree, rules: &str) -> Vec<String> {
        let classes = classify(tree, &rules_of(rules));
        let describe = |node: &Node| {
            let Assignment { class, origin } = classes.of(node.id);
            let net = if classes.all_batch_roots.contains(&node.id) { " net" } else { "" };
            format!("{} {class} {}{net}", node.path.display(), origin.name())
        };
        tree.iter().skip(1).map(describe).collect()
    }

    #[test]
    fn the_fallback_goes_around_a_service_inside_batch() {
        let tree = Tree::of(&["/jobs batch", "/jobs/a/x", "/jobs/b latency", "/other"]);
        assert_eq!(
            assignments(&tree, ""),
            [
                "/jobs batch label",
                "/jobs/a batch inherited net",
                "/jobs/a/x batch inherited",
                "/jobs/b latency label",
                "/other normal default"
            ]
        );
    }

    #[test]
    fn a_label_beats_a_rule_for_its_descendants_too() {
        let tree = Tree::of(&["/jobs/a/x", "/jobs/b latency", "/jobs/b/x"]);
        assert_eq!(
            assignments(&tree, "[[rule]]\npath = '/jobs/**'\nclass = 'batch'"),
            [
                "/jobs normal default",
                "/jobs/a batch rule net",
                "/jobs/a/x batch inherited",
                "/jobs/b latency label",
                "/jobs/b/x latency inherited"
            ]
        );
    }

    #[test]
    fn the_fallback_falls_short_where_a_service_is_outside_its_parent() {
        let tree = Tree::of(&[
            "/pods/web latency",
            "/pods/etl batch",
            "/system/backup batch",
            "/top batch",
        ]);
        let classes = classify(&tree, &[]);
        let short: Vec<_> = tree
            .iter()
            .filter(|node| classes.fallback_falls_short(node))
            .map(|node| node.id)
            .collect();
        assert_eq!(short, [tree.id_of("/system/backup")]);
    }

    #[test]
    fn batch_io_is_inherited_and_never_reaches_a_service_or_the_whole_host() {
        let mut tree = Tree::of(&["/shuffle/inner", "/mixed/web latency", "/db latency", "/other"]);
        for path in ["/", "/shuffle", "/mixed", "/db"] {
            tree.set_marks(tree.id_of(path), Marks { does_batch_io: true, ..Marks::default() });
        }
        let classes = classify(&tree, &[]);
        let found = tree.iter().filter(|node| classes.has_batch_io(node.id));
        assert_eq!(Vec::from_iter(found.map(|node| &node.path)), ["/shuffle", "/shuffle/inner"]);
        assert_eq!(Vec::from_iter(classes.batch_io_roots()), [tree.id_of("/shuffle")]);
    }

    #[test]
    fn the_first_matching_rule_wins() {
        let rules = "rule = [{path = '/db', class = 'latency'}, {path = '/*', class = 'batch'}]";
        assert_eq!(
            assignments(&Tree::of(&["/db", "/etl"]), rules),
            ["/db latency rule", "/etl batch rule net"]
        );
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: prop::test_runner::RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn the_fallback_covers_batch_leaves_and_nothing_that_is_not_batch(
            lines in prop::collection::vec("(/[a-c]){1,4} (batch|batch|latency|normal|)", 0..20)
        ) {
            let tree = Tree::of(&lines.iter().map(String::as_str).collect::<Vec<_>>());
            let classes = classify(&tree, &[]);
            for node in tree.iter() {
                let nets = tree.ancestry(node.id).filter(|n| classes.all_batch_roots.contains(&n.id)).count();
                let all_batch = tree.subtree(node.id).all(|n| classes.of(n.id).class == Class::Batch);
                prop_assert_eq!(nets, usize::from(all_batch));
            }
        }
    }
}
