//! A kernel booted with `nohz_full=1-3`.

use crate::support::*;

#[test]
fn slices_end_on_a_cpu_whose_tick_has_stopped() -> Result<()> {
    let agent = scheduler()?;
    assert_eq!(std::fs::read_to_string("/sys/devices/system/cpu/nohz_full")?.trim(), "1-3");
    let job = labelled("job", Class::Normal)?;
    let _spinners = job.load_under("taskset -c 2,3", "spin 3")?;
    sleep(2.0);
    // With only the kernel's once-a-second tick for such CPUs, there would be a handful.
    assert_within("slices", status_of(&agent, &job)?.runq.after_preemption.count as f64, 100.0..);
    Ok(())
}
