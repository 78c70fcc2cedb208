//! Links, the cache and NUMA nodes.

use super::*;
use crate::model::snapshot::{Cache, Counters, Link, LinkTraffic, NumaNode};

#[test]
fn batch_is_said_to_yield_a_link_only_while_it_wants_more() {
    let mut trial = Trial::new("");
    for (seconds, batch_bytes) in [(5, 1), (5, 80), (20, 0)] {
        let lane = LinkTraffic { online_bytes: 5, batch_bytes, allowance_bytes: Some(80) };
        let link = Link {
            name: "eth0".into(),
            rate_bytes: 100,
            is_paced: false,
            lanes: [lane, LinkTraffic::default()].into(),
        };
        trial.run(seconds, |host, _| host.links = vec![link.clone()]);
    }
    assert_eq!(trial.story(), ["6 yield_link", "20 release_link"]);
    let limit = trial.plan.limits.network.as_ref().map(|shaping| shaping.links["eth0"]);
    assert_eq!(
        limit.map(|limit| (limit.ceiling, limit.floor, limit.quiet)),
        Some((90, 5, Some(98)))
    );
}

#[test]
fn the_cache_is_narrowed_only_as_far_as_helps_and_before_any_throttle() {
    let mut trial = Trial::new("cache.enabled = true");
    let mut run = |seconds, is_hurt_above: u64| {
        let change = |host: &mut Snapshot, plan: &Plan| {
            let percent = plan.limits.cache.as_ref().map_or(100, |limit| limit.percent);
            let cycles = if percent > is_hurt_above { 3 * GIB } else { GIB };
            let counters = |cycles, cache_misses| {
                Some(Counters { cycles, instructions: GIB, cache_misses, stand_ins: false })
            };
            host.cache = Some(Cache::default());
            host.services[0].usage.counters = counters(cycles, 1000);
            host.jobs[0].usage.counters = counters(4 * GIB, 50_000_000);
        };
        trial.run(seconds, change).limits.cache.as_ref().map(|limit| limit.percent)
    };
    assert_eq!([run(300, 100), run(20, 25), run(100, 100)], [Some(100), Some(25), Some(100)]);
    assert!(
        trial.took(Action::NarrowCache) && !trial.took(Action::Throttle),
        "{:?}",
        trial.story()
    );
}

#[test]
fn with_cache_control_off_a_recording_that_has_a_cache_goes_straight_to_a_throttle() {
    let mut trial = Trial::new("");
    for cycles in [GIB, 3 * GIB] {
        trial.run(60, |host, _| {
            host.cache = Some(Cache::default());
            host.services[0].usage.counters =
                Some(Counters { cycles, instructions: GIB, ..Counters::default() });
        });
    }
    assert!(trial.took(Action::Throttle) && !trial.took(Action::NarrowCache));
}

#[test]
fn the_smallest_job_that_relieves_a_node_is_moved_if_another_has_room() {
    let moves = |elsewhere_gib: u64| {
        let mut trial = Trial::new("");
        trial.run(3, |host, _| {
            let node = |id, gib| NumaNode {
                id,
                total: 50 * GIB,
                available: gib * GIB,
                ..NumaNode::default()
            };
            host.nodes = vec![node(0, 1), node(1, elsewhere_gib)];
            host.jobs[0].movable_bytes = [(0, 30 * GIB)].into();
            host.jobs[1].movable_bytes = [(0, 5 * GIB)].into();
        });
        trial.story()
    };
    assert_eq!([moves(47), moves(6)], [vec!["1 migrate /small"], vec![]]);
}
