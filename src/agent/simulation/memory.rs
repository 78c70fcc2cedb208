use super::*;

fn with_available(gib: u64) -> impl FnMut(&mut Snapshot, &Plan) {
    move |host, _| host.memory = Some(Memory { total: 100 * GIB, available: gib * GIB })
}

#[test]
fn caps_leave_the_reserve_free_and_services_are_protected() {
    let mut trial = Trial::new("");
    let limits = &trial.run(1, |_, _| ()).limits;
    assert_eq!(limits.memory_high.values().sum::<u64>().div_ceil(GIB), 100 - 20 - 5);
    assert!((20 * GIB..23 * GIB).contains(&limits.memory_low[&SERVICE]));
}

#[test]
fn cache_beyond_a_cap_is_reclaimed_and_no_job_is_asked_to_leave_for_it() {
    let mut trial = Trial::new("");
    let plan = trial.run(10, |host, _| {
        host.pools[0].memory =
            Some(Footprint { current: 76 * GIB, cache: 46 * GIB, active_cache: 0 });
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
        host.pools.iter_mut().for_each(|pool| pool.memory = footprint(GIB / 10));
        host.jobs.iter_mut().for_each(|job| job.usage.memory = footprint(GIB / 10));
    });
    assert_eq!(trial.killed, [0; 0]);
}

#[test]
fn stalls_in_reclaim_are_laid_to_the_job_that_grows() {
    let (mut trial, mut size) = (Trial::new(""), 2 * GIB);
    trial.run(60, |_, _| ());
    trial.run(6, |host, _| {
        size += GIB / 10;
        (host.services[0].usage.reclaim_stall_ns, host.jobs[1].usage.memory) =
            (Some(50_000_000), footprint(size));
    });
    assert_eq!(trial.story(), ["62 stop_admitting", "65 throttle /small"]);
}

#[test]
fn stalls_of_a_service_that_itself_grows_faster_are_not() {
    let (mut trial, mut size) = (Trial::new(""), 20 * GIB);
    trial.run(60, |_, _| ());
    trial.run(20, |host, _| {
        size += GIB / 10;
        (host.services[0].usage.reclaim_stall_ns, host.services[0].usage.memory) =
            (Some(50_000_000), footprint(size));
        host.jobs[1].usage.memory = footprint(size / 10);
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
