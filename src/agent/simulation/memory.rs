//! Caps, reclaim and evictions.

use super::*;

fn with_available(gib: u64) -> impl FnMut(&mut Snapshot, &Plan) {
    move |host, _| host.memory = Some(Memory { total: 100 * GIB, available: gib * GIB })
}

#[test]
fn caps_leave_the_reserve_free_and_services_are_protected() {
    let mut trial = Trial::new("");
    let limits = &trial.run(1, |_, _| ()).limits;
    // Each has what it holds and the 43 GiB of room, less a sixteenth of what the other holds.
    assert_eq!(
        [BIG, SMALL].map(|job| limits.memory_max[&job] >> 20),
        [(73 << 10) - 128, (45 << 10) - 1920]
    );
    assert!((20 * GIB..23 * GIB).contains(&limits.memory_low[&SERVICE]));
}

#[test]
fn cache_beyond_a_cap_is_reclaimed_and_no_job_is_asked_to_leave_for_it() {
    let mut trial = Trial::new("");
    let plan = trial.run(10, |host, _| {
        host.pools[0].memory =
            Some(MemoryUsage { current: 76 * GIB, cache: 46 * GIB, ..MemoryUsage::default() });
    });
    assert!(plan.reclaim[&BIG] >= 3 * GIB && plan.evictions.is_empty());
}

#[test]
fn a_shortage_asks_for_the_least_that_will_do_and_takes_that_back_when_it_ends() {
    let mut trial = Trial::new("[lending]\nmemory_reserve = '4GiB'");
    trial.run(10, with_available(3));
    trial.run(10, with_available(48));
    let story: Vec<_> =
        trial.story().into_iter().filter(|step| !step.contains("cap_memory")).collect();
    assert_eq!(
        story,
        [
            "1 stop_admitting",
            "4 request_eviction /small",
            "11 withdraw_eviction /small",
            "20 admit"
        ]
    );
}

#[test]
fn an_emergency_kills_at_once_and_waits_for_the_memory_before_it_kills_again() {
    let mut trial = Trial::new("");
    assert_eq!(trial.run(1, with_available(1)).jobs.kill, [BIG].into());
    trial.killed.clear();
    trial.run(3, with_available(1));
    assert_eq!(trial.killed, [0; 0]);
}

#[test]
fn batch_that_holds_next_to_nothing_is_not_killed_for_a_shortage() {
    let mut trial = Trial::new("");
    trial.run(60, |host, plan| {
        with_available(1)(host, plan);
        host.pools.iter_mut().for_each(|pool| pool.memory = memory_usage(GIB / 10));
        host.jobs.iter_mut().for_each(|job| job.usage.memory = memory_usage(GIB / 10));
    });
    assert_eq!(trial.killed, [0; 0]);
}

#[test]
fn stalls_in_reclaim_cost_the_job_that_grows_its_cache_and_no_cpu() {
    let (mut trial, mut size) = (Trial::new(""), 2 * GIB);
    trial.run(60, |_, _| ());
    trial.run(6, |host, _| {
        size += GIB / 10;
        (host.services[0].usage.reclaim_stall_ns, host.jobs[1].usage.memory) =
            (Some(50_000_000), memory_usage(size));
        host.pools[1].memory =
            Some(MemoryUsage { current: size, cache: GIB, ..MemoryUsage::default() });
    });
    assert_eq!(
        (trial.story(), trial.plan.reclaim.get(&SMALL)),
        (vec!["62 stop_admitting".into()], Some(&(GIB / 2)))
    );
}

#[test]
fn stalls_of_a_service_that_itself_grows_faster_are_not() {
    let (mut trial, mut size) = (Trial::new(""), 20 * GIB);
    trial.run(60, |_, _| ());
    trial.run(20, |host, _| {
        size += GIB / 10;
        (host.services[0].usage.reclaim_stall_ns, host.services[0].usage.memory) =
            (Some(50_000_000), memory_usage(size));
        host.jobs[1].usage.memory = memory_usage(size / 10);
    });
    assert_eq!(trial.story(), [""; 0]);
}

#[test]
fn jobs_with_no_memory_controller_are_weighed_by_their_processes() {
    let mut trial = Trial::new("");
    trial.run(1, |host, plan| {
        with_available(1)(host, plan);
        for (job, gib) in host.jobs.iter_mut().zip([0, 30]) {
            (job.usage.memory, job.resident_bytes) = (None, Some(gib * GIB + 4096));
        }
    });
    assert_eq!(trial.killed, [SMALL]);
}

#[test]
fn a_leak_meets_a_cap_that_does_not_creep_and_leaves_its_sibling_room() {
    let (mut trial, mut size) = (Trial::new(""), 2 * GIB);
    let plan = trial.run(5000, |host, plan| {
        size = (size + (10 << 20)).min(*plan.limits.memory_max.get(&SMALL).unwrap_or(&u64::MAX));
        (host.jobs[1].usage.memory, host.pools[1].memory) =
            (memory_usage(size), memory_usage(size));
        host.memory.iter_mut().for_each(|memory| memory.available = 50 * GIB - size);
    });
    assert!(
        50 * GIB - size > 6 * GIB && plan.limits.memory_max[&BIG] > 31 * GIB,
        "{size} {plan:?}"
    );
    assert_eq!(trial.story(), [""; 0]);
}

#[test]
fn a_job_that_crawls_at_its_cap_is_evicted() {
    let mut trial = Trial::new("");
    trial.run(1, |_, _| ());
    let cap = trial.plan.limits.memory_max[&SMALL];
    trial.run(45, |host, _| {
        host.memory.iter_mut().for_each(|memory| memory.available = 50 * GIB - cap);
        for job in host.jobs.iter_mut().filter(|job| job.id == SMALL) {
            (job.usage.memory, job.usage.pressure.get_or_insert_default().memory) =
                (memory_usage(cap), 0.9);
        }
    });
    assert_eq!(trial.story(), ["12 request_eviction /small", "42 kill /small"]);
}

#[test]
fn a_spared_job_that_was_held_for_crawling_gets_another_chance() {
    let mut trial = Trial::new("");
    let cap = trial.run(1, |_, _| ()).limits.memory_max[&SMALL];
    let plan = trial.run(45, |host, _| {
        host.memory.iter_mut().for_each(|memory| memory.available = 50 * GIB - cap);
        let job = &mut host.jobs[1];
        (job.is_spared, job.usage.memory) = (true, memory_usage(cap));
        job.usage.pressure.get_or_insert_default().memory = 0.9;
    });
    assert!(plan.jobs.freeze.contains_key(&SMALL));
    assert!(trial.run(300, |host, _| host.jobs[1].is_spared = true).jobs.freeze.is_empty());
}

#[test]
fn an_emergency_spares_a_job_that_is_tiny_or_whose_memory_would_outlast_it() {
    for (current, tmpfs) in [(GIB / 100, 0), (30 * GIB, 30 * GIB)] {
        let mut trial = Trial::new("");
        trial.run(60, |host, plan| {
            with_available(1)(host, plan);
            host.jobs[0].usage.memory =
                Some(MemoryUsage { current, tmpfs, ..MemoryUsage::default() });
        });
        assert_eq!(trial.killed, [SMALL]);
    }
}

#[test]
fn a_new_job_gets_half_of_the_room_whatever_the_others_claim() {
    let mut trial = Trial::new("");
    let plan = trial.run(1, |host, plan| {
        with_available(7)(host, plan);
        host.jobs[0].usage.memory = Some(MemoryUsage {
            current: 36 * GIB,
            cache: 6 * GIB,
            active_cache: 6 * GIB,
            tmpfs: 0,
        });
        host.jobs[1].usage.memory = memory_usage(0);
    });
    assert_eq!(plan.limits.memory_max[&SMALL], GIB);
}
