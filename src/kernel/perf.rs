//! Opens each CPU's perf counters, for bpf/perf.bpf.h to share out.

use std::os::fd::AsRawFd;

use anyhow::{Context, Result, bail};
use giveway_common::amount::choose;
use libbpf_rs::libbpf_sys::BPF_F_TEST_RUN_ON_CPU;
use libbpf_rs::{Link, MapCore, MapFlags, MapHandle, ProgramInput};
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use perf_event::events::{Event, Hardware, Software};
use perf_event::{Builder, Counter};
use procfs::{CpuInfo, Current};
use serde::Deserialize;

use super::bpf::cgroup_stats::CgroupStatsSkel;
use super::sched_ext;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(try_from = "String")]
pub enum CounterKind {
    /// The hardware's, unless this may be a virtual machine. There each read traps to the hypervisor.
    Auto,
    Hardware,
    /// Stand-ins, for trying the path where there is no PMU. Nothing is decided from them.
    Software,
    Off,
}

impl TryFrom<String> for CounterKind {
    type Error = String;

    fn try_from(text: String) -> Result<CounterKind, String> {
        use CounterKind::{Auto, Hardware, Off, Software};
        choose(
            &text,
            &[("hardware", Hardware), ("software", Software), ("off", Off), ("auto", Auto)],
        )
    }
}

/// Only x86 says whether it is one.
fn may_be_virtual_machine() -> bool {
    let has_flag = |cpus: CpuInfo| cpus.flags(0).unwrap_or_default().contains(&"hypervisor");
    !cfg!(target_arch = "x86_64") || CpuInfo::current().is_ok_and(has_flag)
}

pub struct PerfCounters {
    cpus: Vec<usize>,
    /// An interrupt each second is what those CPUs' owners asked to be spared.
    tickless: Vec<usize>,
    /// Each with its key in the map.
    counters: Vec<(u32, Counter)>,
    map: MapHandle,
    link: Option<Link>,
}

impl PerfCounters {
    pub fn open(kind: CounterKind, cpus: &[usize], skel: &CgroupStatsSkel) -> Result<PerfCounters> {
        let events: [Event; 3] = match kind {
            CounterKind::Off => bail!("the config turns them off"),
            CounterKind::Auto if may_be_virtual_machine() => bail!(
                "this may be a virtual machine, where reading them would slow each context switch"
            ),
            CounterKind::Auto | CounterKind::Hardware => {
                [Hardware::CPU_CYCLES, Hardware::INSTRUCTIONS, Hardware::CACHE_MISSES]
                    .map(Event::from)
            }
            CounterKind::Software => {
                [Software::CPU_CLOCK, Software::CONTEXT_SWITCHES, Software::PAGE_FAULTS]
                    .map(Event::from)
            }
        };
        let (_, most_files) = getrlimit(Resource::RLIMIT_NOFILE)?;
        setrlimit(Resource::RLIMIT_NOFILE, most_files, most_files)?;
        let mut open = PerfCounters {
            cpus: cpus.to_vec(),
            tickless: sched_ext::tickless_cpus(),
            counters: Vec::new(),
            map: MapHandle::try_from(&skel.maps.counter_events)?,
            link: None,
        };
        for &cpu in cpus {
            for (index, event) in events.iter().enumerate() {
                let mut builder = Builder::new().any_pid().one_cpu(cpu).kind(event.clone());
                builder.enabled(true).include_kernel().include_hv();
                let counter = match builder.build() {
                    Err(error) if error.raw_os_error() == Some(libc::ENOENT) => {
                        bail!("this machine has no hardware counters, as is usual in a guest")
                    }
                    other => {
                        other.with_context(|| format!("cannot open {event:?} on CPU {cpu}"))?
                    }
                };
                let key = u32::try_from(cpu * events.len() + index)?;
                open.map.update(
                    &key.to_ne_bytes(),
                    &counter.as_raw_fd().to_ne_bytes(),
                    MapFlags::ANY,
                )?;
                open.counters.push((key, counter));
            }
        }
        open.link = Some(skel.progs.counter_switch.attach()?);
        Ok(open)
    }

    pub fn are_on(&self, cpus: &[usize]) -> bool {
        self.cpus == cpus
    }

    /// Credits each CPU's counts so far to the task that runs there.
    pub fn flush(&self, skel: &CgroupStatsSkel) {
        for &cpu in self.cpus.iter().filter(|cpu| !self.tickless.contains(cpu)) {
            let input = ProgramInput {
                context_in: Some(&mut [0; 3 * size_of::<u64>()]),
                cpu: cpu as u32,
                flags: BPF_F_TEST_RUN_ON_CPU,
                ..ProgramInput::default()
            };
            // The CPU may have just gone offline.
            let _ = skel.progs.counter_switch.test_run(input);
        }
    }
}

/// The map would keep the counters running.
impl Drop for PerfCounters {
    fn drop(&mut self) {
        for (key, _) in &self.counters {
            let _ = self.map.delete(&key.to_ne_bytes());
        }
    }
}
