//! cpu.weight, nice, cpu.idle and SCHED_IDLE.

use crate::support::*;

fn weighted(parent: &Cgroup, name: &str, weight: u32) -> Result<Cgroup> {
    let cgroup = parent.child(name)?;
    cgroup.set("cpu.weight", weight)?;
    Ok(cgroup)
}

/// With 40 threads against 2, a group can for once be 0.15 s of CPU off its share, which is a sixth of
/// what the lighter one gets in a second.
fn ratio(first: &Cgroup, second: &Cgroup) -> Result<f64> {
    let [first, second] = cpus_used([first, second], 2.5)?;
    assert_within("busy CPUs", first + second, 3.9..);
    Ok(first / second)
}

#[test]
fn weights_hold_whatever_the_thread_counts() -> Result<()> {
    let _agent = scheduler()?;
    let (heavy, light) =
        (weighted(&Cgroup::root(), "heavy", 300)?, weighted(&Cgroup::root(), "light", 100)?);
    for (many, few) in [(4, 4), (4, 40), (40, 2), (3, 1)] {
        let _spinners = (heavy.load(&format!("spin {many}"))?, light.load(&format!("spin {few}"))?);
        assert_near(&format!("{many} against {few} threads"), ratio(&heavy, &light)?, 3.0, 0.1);
    }
    Ok(())
}

#[test]
fn weights_hold_at_each_level_of_nesting_and_follow_changes() -> Result<()> {
    let _agent = scheduler()?;
    let (heavy, light) =
        (weighted(&Cgroup::root(), "heavy", 300)?, weighted(&Cgroup::root(), "light", 100)?);
    let (big, small) = (weighted(&heavy, "big", 30)?, weighted(&heavy, "small", 10)?);
    let (deep, inside_light) =
        (weighted(&small, "deep", 9000)?, weighted(&light, "inner", 10_000)?);
    let _spinners = (big.load("spin 4")?, deep.load("spin 12")?, inside_light.load("spin 6")?);
    let [big_cpus, small_cpus, light_cpus] = cpus_used([&big, &small, &light], 2.5)?;
    assert_near("at the top", (big_cpus + small_cpus) / light_cpus, 3.0, 0.1);
    assert_near("inside", big_cpus / small_cpus, 3.0, 0.1);
    light.set("cpu.weight", 900)?;
    assert_near("after a change", ratio(&light, &heavy)?, 3.0, 0.1);
    Ok(())
}

#[test]
fn batch_cgroups_keep_their_weights_though_cpu_idle_erases_them() -> Result<()> {
    let agent = scheduler()?;
    let (heavy, light) =
        (weighted(&Cgroup::root(), "heavy", 300)?, weighted(&Cgroup::root(), "light", 100)?);
    heavy.label(Class::Batch)?;
    light.label(Class::Batch)?;
    agent.sync()?;
    assert_eq!(heavy.get("cpu.idle")?, "1");
    let _spinners = (heavy.load("spin 4")?, light.load("spin 16")?);
    assert_near("among batch", ratio(&heavy, &light)?, 3.0, 0.1);
    Ok(())
}

#[test]
fn weights_hold_among_pinned_tasks_beside_free_ones() -> Result<()> {
    let _agent = scheduler()?;
    let (heavy, light) =
        (weighted(&Cgroup::root(), "heavy", 300)?, weighted(&Cgroup::root(), "light", 100)?);
    let free = Cgroup::root().child("free")?;
    let _free = free.load_under("taskset -c 2,3", "spin 2")?;
    for cpus in ["0", "0,1"] {
        let pin = format!("taskset -c {cpus}");
        let _spinners = (heavy.load_under(&pin, "spin 2")?, light.load_under(&pin, "spin 6")?);
        // Across CPUs, whose clocks may be far apart, a group can be 0.15 s off its share, as in `ratio`.
        let [heavy, light] = cpus_used([&heavy, &light], if cpus == "0" { 1.0 } else { 5.0 })?;
        assert_near(&format!("on CPUs {cpus}"), heavy / light, 3.0, 0.1);
    }
    Ok(())
}

#[test]
fn nice_counts_within_a_cgroup_and_not_beyond_it() -> Result<()> {
    let _agent = scheduler()?;
    let (shared, other) = (Cgroup::root().child("shared")?, Cgroup::root().child("other")?);
    let (usual, nice) = (shared.bare_child("usual")?, shared.bare_child("nice")?);
    let _spinners = (
        usual.load("spin 4")?,
        nice.load_under("nice -n 5", "spin 4")?,
        other.load_under("nice -n -20", "spin 4")?,
    );
    let [usual, nice, other] = cpus_used([&usual, &nice, &other], 2.5)?;
    assert_near("nice 0 against 5", usual / nice, 1024.0 / 335.0, 0.1);
    assert_near("one cgroup against the other", (usual + nice) / other, 1.0, 0.1);
    Ok(())
}

#[test]
fn idle_cgroups_and_tasks_get_only_what_is_left() -> Result<()> {
    let _agent = scheduler()?;
    let (busy, idle) = (Cgroup::root().child("busy")?, Cgroup::root().child("idle")?);
    idle.set("cpu.idle", 1)?;
    let (usual, sched_idle) = (busy.bare_child("usual")?, busy.bare_child("sched-idle")?);
    let _spinners = (idle.load("spin 2")?, sched_idle.load_under("chrt --idle 0", "spin 2")?);
    assert_within(
        "with nothing else to run",
        cpus_used([&idle, &sched_idle], 0.2)?.iter().sum(),
        3.9..,
    );
    let _spinners = usual.load("spin 4")?;
    for used in cpus_used([&idle, &sched_idle], 1.0)? {
        assert_within("beside other work", used, ..0.05);
    }
    Ok(())
}

#[test]
fn a_yield_serves_the_same_cgroup_and_gives_another_nothing() -> Result<()> {
    let _agent = scheduler()?;
    let (heavy, light) =
        (weighted(&Cgroup::root(), "heavy", 1000)?, weighted(&Cgroup::root(), "light", 10)?);
    let (polite, sibling, pin) =
        (heavy.bare_child("polite")?, heavy.bare_child("sibling")?, "taskset -c 1");
    let _work = (light.load_under(pin, "spin 1")?, polite.load_under(pin, "yield 1")?);
    // The hog runs for 4 to 6 ms and then waits a hundred times as long, so a second may hold one turn.
    assert_within("a hog of weight 10 against 1000", cpus_used([&light], 3.0)?[0], 0.005..0.02);

    light.set("cpu.weight", 1000)?;
    let _sibling = sibling.load_under(pin, "spin 1")?;
    // The hog first waits out the place in the queue that its old weight gave it.
    cpus_used([&light], 0.5)?;
    let [heavy, polite] = cpus_used([&heavy, &polite], 2.0)?;
    assert_near("the yielder's cgroup, against an equal", heavy, 0.5, 0.1);
    assert_within("the yielder, of its due quarter", polite, ..0.2);
    Ok(())
}

#[test]
fn a_share_that_a_member_cannot_use_stays_in_its_group() -> Result<()> {
    let _agent = scheduler()?;
    let (parent, other) =
        (weighted(&Cgroup::root(), "parent", 300)?, weighted(&Cgroup::root(), "other", 100)?);
    let (single, sibling) = (weighted(&parent, "single", 1000)?, weighted(&parent, "sibling", 50)?);
    let _spinners = (single.load("spin 1")?, sibling.load("spin 4")?, other.load("spin 4")?);
    cpus_used([&parent], 0.5)?;
    assert_near("beside one thread of a high weight", ratio(&parent, &other)?, 3.0, 0.1);
    // As a kernel worker does, this outweighs all the rest for an instant.
    let requests = "service --threads 1 --work-us 100 --rate 20 --seconds 10";
    let _worker = Cgroup::root().load_under("nice -n -20", requests)?;
    assert_near("beside brief runs at nice -20", ratio(&parent, &other)?, 3.0, 0.1);
    Ok(())
}

#[test]
fn a_share_that_a_member_has_no_quota_for_stays_in_its_group() -> Result<()> {
    let _agent = scheduler()?;
    let (parent, other) = (Cgroup::root().child("parent")?, Cgroup::root().child("other")?);
    let (limited, sibling) =
        (weighted(&parent, "limited", 1000)?, weighted(&parent, "sibling", 50)?);
    let spin = |cgroup: &Cgroup| cgroup.load_under("taskset -c 1", "spin 2");
    let _spinners = (spin(&limited)?, spin(&sibling)?, spin(&other)?);
    limited.set("cpu.max", 10_000)?;
    cpus_used([&parent], 0.5)?;
    let [parent, other] = cpus_used([&parent, &other], 2.5)?;
    assert_near("its part beside an equal weight", parent / (parent + other), 0.5, 0.1);
    Ok(())
}

#[test]
fn a_share_that_a_member_sleeps_through_stays_in_its_group() -> Result<()> {
    let _agent = scheduler()?;
    let (heavy, light, limited) = (
        weighted(&Cgroup::root(), "heavy", 100)?,
        weighted(&Cgroup::root(), "light", 10)?,
        weighted(&Cgroup::root(), "limited", 100)?,
    );
    let _work = (
        limited.load_under("taskset -c 0", "spin 6")?,
        light.load("fitful 8")?,
        heavy.load("fitful 5")?,
        heavy.load_under("nice -n 19", "spin 5")?,
    );
    limited.set("cpu.max", 10_000)?;
    sleep(1.0);
    assert_near("the heavy cgroup's CPUs", cpus_used([&heavy], 1.5)?[0], 3.9 / 1.1, 0.1);
    Ok(())
}

#[test]
fn weights_hold_under_a_shared_limit() -> Result<()> {
    let _agent = scheduler()?;
    let (limited, other) = (Cgroup::root().child("limited")?, Cgroup::root().child("other")?);
    let (heavy, light) = (weighted(&limited, "heavy", 300)?, weighted(&limited, "light", 100)?);
    let pin = "taskset -c 1";
    let spin = |cgroup: &Cgroup| cgroup.load_under(pin, "spin 2");
    let _spinners = (spin(&heavy)?, spin(&light)?, spin(&other)?);
    limited.set("cpu.max", 25_000)?;
    let [heavy, light] = cpus_used([&heavy, &light], 4.0)?;
    assert_near("together", heavy + light, 0.25, 0.1);
    assert_near("the heavier one's part", heavy / (heavy + light), 0.75, 0.1);
    Ok(())
}

#[test]
fn weights_hold_among_batch_tasks_that_are_preempted_all_the_time() -> Result<()> {
    let _agent = scheduler()?;
    let (batch, service) = (labelled("batch", Class::Batch)?, labelled("service", Class::Latency)?);
    let (heavy, light) = (weighted(&batch, "heavy", 1000)?, weighted(&batch, "light", 50)?);
    let pin = "taskset -c 1,2";
    let _spinners = (heavy.load_under(pin, "spin 3")?, light.load_under(pin, "spin 2")?);
    let requests = "service --threads 2 --work-us 50 --rate 2000 --seconds 10";
    let _requests = service.load_under(pin, requests)?;
    let [heavy, light] = cpus_used([&heavy, &light], 2.0)?;
    assert_near("the lighter one's part", light / (heavy + light), 50.0 / 1050.0, 0.25);
    Ok(())
}

#[test]
fn weights_hold_among_batch_cgroups_of_unequal_depth_on_the_cpus_that_a_service_leaves()
-> Result<()> {
    let _agent = scheduler()?;
    let (batch, service) = (labelled("batch", Class::Batch)?, labelled("service", Class::Latency)?);
    let (heavy, light) = (weighted(&batch, "heavy", 300)?, weighted(&batch, "light", 100)?);
    let deep = heavy.child("deep")?;
    let _spinners = (service.load("spin 2")?, deep.load("spin 4")?, light.load("spin 4")?);
    sleep(0.5);
    let [heavy, light] = cpus_used([&heavy, &light], 2.0)?;
    assert_near("the heavier one's part", heavy / (heavy + light), 0.75, 0.05);
    Ok(())
}

#[test]
fn cpus_outside_a_crowded_cpuset_serve_the_tasks_that_they_may_run() -> Result<()> {
    let _agent = scheduler()?;
    let (crowd, free) = (Cgroup::root().child("crowd")?, Cgroup::root().child("free")?);
    let _crowd = crowd.load_under("taskset -c 0,1", "spin 40")?;
    let requests = "service --threads 4 --work-us 300 --rate 500 --seconds 0.5";
    let latencies: Latencies = free.load_under("taskset -c 2,3", requests)?.result()?;
    // A task that both CPUs skipped would wait for up to 25 ms.
    assert_within("p99, us", latencies.p99_us(), ..3000.0);
    Ok(())
}

#[test]
fn a_heavy_task_with_long_bursts_does_not_wait_for_light_hogs() -> Result<()> {
    let _agent = scheduler()?;
    let (heavy, light) =
        (weighted(&Cgroup::root(), "heavy", 1000)?, weighted(&Cgroup::root(), "light", 10)?);
    let _hogs = light.load("spin 8")?;
    let requests = "service --threads 1 --work-us 4000 --rate 20 --seconds 1.5";
    let latencies: Latencies = heavy.load(requests)?.result()?;
    assert_within("median, us", latencies.p50_us(), ..4300.0);
    Ok(())
}

/// Under EEVDF the sleepers get about 1.4 CPUs.
#[test]
fn heavy_sleepers_lose_little_to_the_light_hogs_that_fill_their_pauses() -> Result<()> {
    let _agent = scheduler()?;
    let (heavy, light) =
        (weighted(&Cgroup::root(), "heavy", 300)?, weighted(&Cgroup::root(), "light", 10)?);
    let _hogs = (
        light.load_under("taskset -c 0,1 nice -n -5", "spin 1")?,
        light.load_under("taskset -c 0,1 nice -n 19", "spin 4")?,
    );
    let _sleepers = heavy.load_under("taskset -c 0,1", "fitful 2")?;
    sleep(0.4);
    assert_within("the sleepers' CPUs", cpus_used([&heavy], 1.5)?[0], 1.3..);
    Ok(())
}

#[test]
fn a_light_cgroup_earns_nothing_on_contended_cpus_by_running_on_a_spare_one() -> Result<()> {
    let _agent = scheduler()?;
    let (heavy, light, other) = (
        weighted(&Cgroup::root(), "heavy", 1000)?,
        weighted(&Cgroup::root(), "light", 300)?,
        weighted(&Cgroup::root(), "other", 100)?,
    );
    let _work = (
        other.load("fitful 1")?,
        light.load_under("nice -n 19", "yield 1")?,
        light.load_under("taskset -c 0-1", "spin 2")?,
        heavy.load_under("taskset -c 0-2", "spin 6")?,
    );
    sleep(0.4);
    // EEVDF gives it 2.2 to 2.35 of its three CPUs.
    assert_within("the heavy cgroup's CPUs", cpus_used([&heavy], 1.0)?[0], 2.0..);
    Ok(())
}

#[test]
fn a_cgroup_earns_nothing_by_sleeping() -> Result<()> {
    let _agent = scheduler()?;
    let (bursty, steady) = (Cgroup::root().child("bursty")?, Cgroup::root().child("steady")?);
    let _spinners = (bursty.load("spin 4")?, steady.load("spin 4")?);
    let mut parts = 0.0;
    for _ in 0..8 {
        bursty.set("cgroup.freeze", 1)?;
        sleep(0.1);
        bursty.set("cgroup.freeze", 0)?;
        let meter = Meter::start([&bursty, &steady])?;
        sleep(0.15);
        let [bursty, steady] = meter.cpus()?;
        parts += bursty / (bursty + steady);
    }
    assert_near("its part of a burst, beside an equal weight", parts / 8.0, 0.5, 0.15);
    Ok(())
}

#[test]
fn a_free_thread_does_not_win_its_pinned_siblings_the_cpu_of_an_equal() -> Result<()> {
    let _agent = scheduler()?;
    let (mixed, pinned, free) = (
        Cgroup::root().child("mixed")?,
        Cgroup::root().child("pinned")?,
        Cgroup::root().child("free")?,
    );
    let _spinners = (
        mixed.load_under("taskset -c 0", "spin 4")?,
        mixed.load("spin 1")?,
        pinned.load_under("taskset -c 0", "spin 1")?,
        free.load("spin 6")?,
    );
    sleep(0.5);
    assert_within(
        "the CPUs of an equal that is pinned there",
        cpus_used([&pinned], 1.5)?[0],
        0.4..,
    );
    Ok(())
}

#[test]
fn a_heavy_cgroup_that_crowds_one_cpu_still_gets_its_share_of_the_others() -> Result<()> {
    let _agent = scheduler()?;
    let (heavy, light) =
        (weighted(&Cgroup::root(), "heavy", 1000)?, weighted(&Cgroup::root(), "light", 400)?);
    let (pinned, free) = (weighted(&heavy, "pinned", 1000)?, weighted(&heavy, "free", 100)?);
    let _spinners =
        (pinned.load_under("taskset -c 3", "spin 5")?, free.load("spin 5")?, light.load("spin 6")?);
    sleep(0.6);
    assert_near("the heavy cgroup's CPUs", cpus_used([&heavy], 1.0)?[0], 4.0 / 1.4, 0.15);
    Ok(())
}
