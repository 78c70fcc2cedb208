//! Links, file systems, the cache and NUMA nodes.

use super::*;
use crate::model::snapshot::{Cache, Counters, FileSystem, Holding, Lane, Link, NumaNode};

/// Of 1,000 GiB, so its reserve is 20.
fn file_system(available_gib: u64, [big, small]: [u64; 2]) -> Vec<FileSystem> {
    let holding = |job, gib| Holding { job, added: [gib * GIB, 1] };
    vec![FileSystem {
        path: "/data".into(),
        total: [1000 * GIB, 1 << 20],
        available: [available_gib * GIB, 1 << 19],
        jobs: vec![holding(BIG, big), holding(SMALL, small)],
        scratch: Vec::new(),
    }]
}

#[test]
fn a_filling_job_stops_admission_and_is_frozen_and_evicted_short_of_the_reserve() {
    let (mut trial, mut written) = (Trial::new(""), 0);
    trial.run(100, |host, plan| {
        written += u64::from(!plan.jobs.freeze.contains(&SMALL) && host.jobs.len() == 2);
        host.file_systems = file_system(50 - written, [1, written]);
    });
    assert_eq!(
        trial.story()[..4],
        ["11 stop_admitting", "28 freeze /small", "28 request_eviction /small", "58 kill /small"]
    );
    assert_eq!((written, trial.killed), (28, vec![SMALL]));
}

#[test]
fn a_file_system_that_others_have_filled_costs_no_job() {
    let mut trial = Trial::new("");
    trial.run(60, |host, _| host.file_systems = file_system(5, [1, 0]));
    assert_eq!(trial.story(), ["1 stop_admitting"]);
    let mut trial = Trial::new("storage.ignore = ['/data/']");
    trial.run(60, |host, _| host.file_systems = file_system(5, [900, 0]));
    assert_eq!(trial.story(), [""; 0]);
}

#[test]
fn one_allocation_that_fits_and_a_sparse_file_cost_nothing() {
    let mut trial = Trial::new("");
    for (available, added) in [(60, [0, 0]), (45, [0, 15]), (45, [900, 15])] {
        trial.run(3, |host, _| host.file_systems = file_system(available, added));
    }
    assert_eq!(trial.story(), [""; 0]);
}

#[test]
fn a_shortage_ends_with_the_job_that_caused_it() {
    let (mut trial, mut written) = (Trial::new(""), 0);
    let plan = trial.run(100, |host, plan| {
        written += 5 * u64::from(!plan.jobs.freeze.contains(&SMALL));
        let held = if host.jobs.len() == 2 { written } else { 0 };
        host.file_systems = file_system(50 - held, [1, held]);
    });
    assert_eq!((plan.not_admitting_because.clone(), trial.killed), (None, vec![SMALL]));
}

#[test]
fn batch_is_said_to_yield_a_link_only_while_it_wants_more() {
    let mut trial = Trial::new("");
    for (seconds, batch_bytes) in [(5, 1), (5, 80), (20, 0)] {
        let lane = Lane { online_bytes: 5, batch_bytes, allowance_bytes: Some(80) };
        let link = Link { name: "eth0".into(), rate_bytes: 100, lanes: [lane, Lane::default()] };
        trial.run(seconds, |host, _| host.links = vec![link.clone()]);
    }
    assert_eq!(trial.story(), ["6 yield_link", "20 release_link"]);
    let limit = trial.plan.limits.network.as_ref().map(|shaping| shaping.links["eth0"]);
    assert_eq!(limit.map(|limit| [limit.ceiling, limit.floor]), Some([90, 5]));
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
