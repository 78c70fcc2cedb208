//! The state of sched_ext, as sysfs tells it.

use std::time::{Duration, Instant};
use std::{fs, thread};

use anyhow::{Result, bail, ensure};

use crate::text::printable;

/// The kernel takes time, in proportion to the number of tasks, to unload a scheduler.
const UNLOAD_TIME_MAX: Duration = Duration::from_secs(10);

fn read(path: &str) -> Option<String> {
    let text = fs::read_to_string(path).ok()?;
    Some(text.trim().to_owned()).filter(|text| !text.is_empty())
}

fn state() -> Option<String> {
    read("/sys/kernel/sched_ext/state")
}

pub fn is_supported() -> bool {
    state().is_some()
}

/// The name of the scheduler that is loaded, unless it is giveway's.
pub fn other_scheduler() -> Option<String> {
    state().filter(|state| state == "enabled")?;
    read("/sys/kernel/sched_ext/root/ops").filter(|name| !name.starts_with("giveway"))
}

/// The CPUs that the kernel's command line takes out of load balancing.
pub fn isolated_cpus() -> Option<String> {
    read("/sys/devices/system/cpu/isolated")
}

/// The CPUs whose tick stops while they run one task.
pub fn tickless_cpus() -> Vec<usize> {
    let list = read("/sys/devices/system/cpu/nohz_full").unwrap_or_default();
    scx_utils::read_cpulist(&list).unwrap_or_default()
}

/// Whether some copy of giveway has its scheduler loaded.
pub fn is_giveways() -> bool {
    state().is_some_and(|state| state == "enabled") && other_scheduler().is_none()
}

pub fn require_vacancy() -> Result<()> {
    refuse_other_scheduler()?;
    ensure!(
        state().is_none_or(|state| state == "disabled"),
        "another copy of giveway, perhaps in a container, has its scheduler loaded"
    );
    Ok(())
}

fn refuse_other_scheduler() -> Result<()> {
    match other_scheduler() {
        Some(name) => {
            bail!("the scheduler {} is loaded, and giveway will not displace it", printable(name))
        }
        None => Ok(()),
    }
}

/// Waits for a scheduler that is on its way out, such as that of an agent that was killed.
pub fn await_vacancy() -> Result<()> {
    let deadline = Instant::now() + UNLOAD_TIME_MAX;
    while require_vacancy().is_err() && other_scheduler().is_none() && Instant::now() < deadline {
        thread::sleep(Duration::from_millis(10));
    }
    require_vacancy()
}
