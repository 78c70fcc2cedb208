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
