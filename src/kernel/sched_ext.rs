//! The state of sched_ext, as sysfs tells it.

use std::time::{Duration, Instant};
use std::{fs, thread};

use anyhow::{Result, bail};

use crate::text::printable;

/// The kernel takes time, in proportion to the number of tasks, to unload a scheduler.
const UNLOAD_TIME_MAX: Duration = Duration::from_secs(10);

fn read(path: &str) -> Option<String> {
    let text = fs::read_to_string(path).ok()?;
    Some(text.trim().to_owned()).filter(|text| !text.is_empty())
}

/// Who has sched_ext.
#[derive(Debug, PartialEq, Eq)]
pub enum SchedExtState {
    /// The kernel has no sched_ext.
    Unsupported,
    Nobody,
    /// A scheduler is being loaded or unloaded.
    Changing,
    /// Some copy of giveway.
    Giveway,
    Other(String),
}

pub fn state() -> SchedExtState {
    match read("/sys/kernel/sched_ext/state").as_deref() {
        None => SchedExtState::Unsupported,
        Some("disabled") => SchedExtState::Nobody,
        Some("enabled") => match read("/sys/kernel/sched_ext/root/ops") {
            Some(name) if name.starts_with("giveway") => SchedExtState::Giveway,
            Some(name) => SchedExtState::Other(name),
            None => SchedExtState::Changing,
        },
        Some(_) => SchedExtState::Changing,
    }
}

/// The CPUs that the kernel's command line takes out of load balancing.
pub fn isolated_cpus() -> Option<String> {
    read("/sys/devices/system/cpu/isolated")
}

/// The CPUs whose tick stops while they run one task.
pub fn tickless_cpus() -> Vec<usize> {
    super::host_stats::read_list("/sys/devices/system/cpu/nohz_full")
}

/// Fails if the way that the kernel was built or booted rules out the scheduler.
pub fn require_usable() -> Result<()> {
    if state() == SchedExtState::Unsupported {
        bail!("this kernel has no sched_ext");
    }
    if let Some(cpus) = isolated_cpus() {
        bail!("isolcpus= isolates CPUs {cpus}, and the kernel then loads no BPF scheduler");
    }
    if super::build_config::is_real_time() {
        bail!("this kernel is built with PREEMPT_RT, and the scheduler does not load there");
    }
    Ok(())
}

pub fn require_free() -> Result<()> {
    match state() {
        SchedExtState::Unsupported | SchedExtState::Nobody => Ok(()),
        SchedExtState::Changing | SchedExtState::Giveway => {
            bail!("another copy of giveway, perhaps in a container, has its scheduler loaded")
        }
        SchedExtState::Other(name) => {
            bail!("the scheduler {} is loaded, and giveway will not displace it", printable(name))
        }
    }
}

/// Waits for a scheduler that is on its way out, such as that of an agent that was killed.
pub fn wait_until_free() -> Result<()> {
    let deadline = Instant::now() + UNLOAD_TIME_MAX;
    while matches!(state(), SchedExtState::Changing | SchedExtState::Giveway)
        && Instant::now() < deadline
    {
        thread::sleep(Duration::from_millis(10));
    }
    require_free()
}
