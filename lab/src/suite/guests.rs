//! Which tests of tests/guest run in which guest.

use std::process::{Command, Stdio};

use anyhow::{Result, bail, ensure};

use super::{CpuNeed, Form, Job, LONG_VARIABLE, Suite, test_program};
use crate::command::output_of;
use crate::vm::{ARM64_KERNEL, FALLBACK_KERNEL, Kernel, Machine, SCHED_EXT_KERNELS};

/// What the short form runs on every kernel, since each has its own verifier. It loads all BPF
/// but the shaper and `trace`.
const ON_EVERY_KERNEL: &str = "giving_way";

/// Its tests run in two guests in turn, which have the same disk.
const IN_TWO_GUESTS: &str = "migration";

/// The folder that tools/lib/make-installs has filled.
pub const INSTALLS_VARIABLE: &str = "GIVEWAY_INSTALLS";
/// Where tools/lib/build-arm64 puts the test program, in the guest.
const ARM64_TESTS: &str = "/usr/local/bin/guest-tests";

/// A kind of guest, and the modules of tests/guest that it runs.
struct Stage {
    name: &'static str,
    modules: &'static [&'static str],
    equip: fn(&mut Machine),
    kernels: Kernels,
    /// The suite that has its long form.
    form: Form,
    cpu_need: CpuNeed,
}

#[derive(Clone, Copy, PartialEq)]
enum Kernels {
    /// Each in the long form, and this one in the short form.
    EachIfLong(&'static str),
    /// Each, in the long form alone.
    EachOnlyIfLong,
    /// The first, in the long form alone.
    OneIfLong,
    /// Those that are built as a distribution builds them, and the first in the short form.
    Debians,
    /// Those, in the long form alone.
    DebiansOnlyIfLong,
    /// Those and the one without sched_ext in the long form, and this one in the short form.
    DebiansIfLong(&'static str),
    /// Those before 7.0, which still have `preempt=voluntary`, and 6.18 in the short form.
    WithVoluntary,
    Fallback,
    Arm64,
}

fn add_disk(machine: &mut Machine) {
    machine.disk = true;
}

/// CPUs that run freely race for real. Those in lockstep give timings that can be asserted on.
fn run_freely(machine: &mut Machine) {
    machine.lockstep = false;
    add_disk(machine);
}

fn add_systemd(machine: &mut Machine) {
    run_freely(machine);
    (machine.cpus, machine.append) = ("2".into(), "lab_init=/lib/systemd/systemd".into());
}

/// They start in this order, so the brief ones come last.
const STAGES: [Stage; 24] = [
    Stage {
        name: "lockstep",
        form: Form::Guest,
        cpu_need: CpuNeed::Busy,
        modules: &[
            "giving_way",
            "affine",
            "handoff",
            "relabelling",
            "weights",
            "limits",
            "locks",
            "disk_latency",
            "rustland",
            "differential",
        ],
        equip: add_disk,
        kernels: Kernels::EachIfLong("6.18"),
    },
    Stage {
        name: "free-running",
        form: Form::Guest,
        cpu_need: CpuNeed::Busy,
        modules: &[
            "cgroup_stats",
            "labels",
            "runq_delay",
            "interface",
            "errors",
            "lifecycle",
            "recovery",
        ],
        equip: run_freely,
        kernels: Kernels::EachIfLong("6.12"),
    },
    Stage {
        name: "controller",
        form: Form::Guest,
        cpu_need: CpuNeed::Waiting,
        modules: &["escalation", "sensing", "matching", "windows", "history"],
        equip: run_freely,
        kernels: Kernels::EachIfLong("6.12"),
    },
    Stage {
        name: "restraints",
        form: Form::Guest,
        cpu_need: CpuNeed::Waiting,
        modules: &["freezing", "stalls"],
        equip: run_freely,
        kernels: Kernels::EachIfLong("6.18"),
    },
    Stage {
        name: "disk",
        form: Form::Guest,
        cpu_need: CpuNeed::Busy,
        modules: &["disk_control", "disk_sharing", "space"],
        equip: |machine| (machine.cpus, machine.disk) = ("2".into(), true),
        kernels: Kernels::EachIfLong("6.12"),
    },
    Stage {
        name: "memory",
        form: Form::Guest,
        cpu_need: CpuNeed::Busy,
        modules: &["memory"],
        equip: |machine| (machine.lockstep, machine.memory, machine.disk) = (false, 768, true),
        kernels: Kernels::EachIfLong("6.12"),
    },
    Stage {
        name: "storms",
        form: Form::Soak,
        cpu_need: CpuNeed::Busy,
        modules: &["storms"],
        equip: run_freely,
        kernels: Kernels::EachIfLong("7.3"),
    },
    Stage {
        name: "oversize",
        form: Form::Guest,
        cpu_need: CpuNeed::Busy,
        modules: &["oversize"],
        equip: run_freely,
        kernels: Kernels::OneIfLong,
    },
    Stage {
        name: "two sockets",
        form: Form::Guest,
        cpu_need: CpuNeed::Busy,
        modules: &["topology"],
        equip: |machine| (machine.cpus, machine.numa) = ("8,sockets=2,threads=2".into(), true),
        kernels: Kernels::EachOnlyIfLong,
    },
    Stage {
        name: "link",
        form: Form::Isolation,
        cpu_need: CpuNeed::Busy,
        modules: &["network"],
        equip: |machine| machine.cpus = "3".into(),
        kernels: Kernels::DebiansIfLong("6.18"),
    },
    Stage {
        name: "two nodes",
        form: Form::Isolation,
        cpu_need: CpuNeed::Busy,
        modules: &["quotas", "numa", "cache", "released"],
        equip: |machine| {
            (machine.lockstep, machine.disk, machine.memory) = (false, true, 1536);
            (machine.cpus, machine.numa) = ("4,sockets=2".into(), true);
        },
        kernels: Kernels::DebiansIfLong("7.3"),
    },
    Stage {
        name: "systemd",
        form: Form::Operator,
        cpu_need: CpuNeed::Busy,
        modules: &["operator"],
        equip: add_systemd,
        kernels: Kernels::DebiansIfLong("6.18"),
    },
    Stage {
        name: "sandbox",
        form: Form::Operator,
        cpu_need: CpuNeed::Busy,
        modules: &["selftest", "trial"],
        equip: |machine| (machine.lockstep, machine.cpus, machine.disk) = (false, "2".into(), true),
        kernels: Kernels::EachIfLong("7.3"),
    },
    Stage {
        name: "proofs",
        form: Form::Operator,
        cpu_need: CpuNeed::Busy,
        modules: &["proofs"],
        equip: |machine| (machine.cpus, machine.disk) = ("2".into(), true),
        kernels: Kernels::EachOnlyIfLong,
    },
    Stage {
        name: "restarts",
        form: Form::Operator,
        cpu_need: CpuNeed::Busy,
        modules: &["restarts"],
        equip: |machine| {
            add_systemd(machine);
            machine.lockstep = true;
        },
        kernels: Kernels::DebiansOnlyIfLong,
    },
    Stage {
        name: "two hosts",
        form: Form::Operator,
        cpu_need: CpuNeed::Busy,
        modules: &[IN_TWO_GUESTS],
        equip: add_systemd,
        kernels: Kernels::DebiansOnlyIfLong,
    },
    Stage {
        name: "no sched_ext",
        form: Form::Guest,
        cpu_need: CpuNeed::Busy,
        modules: &["fallback", "cgroup_stats", "labels", "runq_delay", "disk_latency", "errors"],
        equip: add_disk,
        kernels: Kernels::Fallback,
    },
    Stage {
        name: "preempt=voluntary",
        form: Form::Guest,
        cpu_need: CpuNeed::Busy,
        modules: &["preemption"],
        equip: |machine| (machine.cpus, machine.append) = ("2".into(), "preempt=voluntary".into()),
        kernels: Kernels::WithVoluntary,
    },
    Stage {
        name: "lockstep",
        form: Form::Arm64,
        cpu_need: CpuNeed::Busy,
        modules: &["giving_way", "affine", "handoff", "relabelling", "weights", "limits", "locks"],
        equip: |_| {},
        kernels: Kernels::Arm64,
    },
    Stage {
        name: "packages",
        form: Form::Arm64,
        cpu_need: CpuNeed::Busy,
        modules: &["arm64"],
        equip: |machine| (machine.lockstep, machine.cpus) = (false, "2".into()),
        kernels: Kernels::Arm64,
    },
    Stage {
        name: "nohz_full",
        form: Form::Guest,
        cpu_need: CpuNeed::Busy,
        modules: &["tickless"],
        equip: |machine| (machine.lockstep, machine.append) = (false, "nohz_full=1-3".into()),
        kernels: Kernels::Debians,
    },
    Stage {
        name: "isolcpus",
        form: Form::Guest,
        cpu_need: CpuNeed::Busy,
        modules: &["isolcpus"],
        equip: |machine| (machine.lockstep, machine.append) = (false, "isolcpus=3 psi=0".into()),
        kernels: Kernels::EachIfLong("6.12"),
    },
    Stage {
        name: "two caches",
        form: Form::Guest,
        cpu_need: CpuNeed::Busy,
        modules: &["two_caches", "locks"],
        equip: |machine| machine.cpus = "6,sockets=2".into(),
        kernels: Kernels::EachOnlyIfLong,
    },
    Stage {
        name: "lockdown",
        form: Form::Guest,
        cpu_need: CpuNeed::Busy,
        modules: &["lockdown"],
        equip: |machine| {
            (machine.lockstep, machine.append) = (false, "lockdown=confidentiality".into());
        },
        kernels: Kernels::DebiansOnlyIfLong,
    },
];

impl Stage {
    fn has(&self, test: &str) -> bool {
        self.modules.contains(&module_of(test))
    }

    fn kernels<'a>(&self, suite: &'a Suite) -> Vec<&'a str> {
        match (suite.kernel.as_deref(), self.kernels) {
            (_, Kernels::Arm64) if suite.form == Form::Arm64 => vec![ARM64_KERNEL],
            (_, Kernels::Arm64) => vec![],
            (_, Kernels::OneIfLong | Kernels::EachOnlyIfLong | Kernels::DebiansOnlyIfLong)
                if !suite.is_long() =>
            {
                vec![]
            }
            (
                Some("6.12"),
                Kernels::Debians | Kernels::DebiansIfLong(_) | Kernels::DebiansOnlyIfLong,
            ) => vec![],
            (Some("7.3"), Kernels::WithVoluntary) => vec![],
            (None, Kernels::Debians | Kernels::WithVoluntary) if !suite.is_long() => {
                vec![SCHED_EXT_KERNELS[1]]
            }
            (None, Kernels::WithVoluntary) => SCHED_EXT_KERNELS[..2].into(),
            (None, Kernels::Debians | Kernels::DebiansOnlyIfLong) => SCHED_EXT_KERNELS[1..].into(),
            (None, Kernels::DebiansIfLong(_)) => {
                [&SCHED_EXT_KERNELS[1..], &[FALLBACK_KERNEL]].concat()
            }
            (Some(only), Kernels::DebiansIfLong(_)) => vec![only],
            (Some(only), kind) if (only == FALLBACK_KERNEL) == (kind == Kernels::Fallback) => {
                vec![only]
            }
            (Some(_), _) => vec![],
            (None, Kernels::Fallback) => vec![FALLBACK_KERNEL],
            (None, Kernels::OneIfLong) => vec![SCHED_EXT_KERNELS[0]],
            (None, Kernels::EachIfLong(_) | Kernels::EachOnlyIfLong) => SCHED_EXT_KERNELS.into(),
        }
    }

    fn runs(&self, test: &str, kernel: &str, suite: &Suite) -> bool {
        let is_in_form = match (suite.form, self.kernels) {
            (Form::Short, Kernels::EachIfLong(chosen) | Kernels::DebiansIfLong(chosen))
                if suite.kernel.is_none() =>
            {
                kernel == chosen || module_of(test) == ON_EVERY_KERNEL
            }
            (Form::Short, Kernels::Fallback) => module_of(test) == "fallback",
            (Form::Short, _) => true,
            (form, _) => form == self.form,
        };
        is_in_form && self.has(test) && suite.selects(test)
    }
}

fn module_of(test: &str) -> &str {
    test.split("::").next().unwrap_or_default()
}

/// Returns the setting that tells the tests where they are.
fn make_installs(suite: &Suite) -> Result<String> {
    let mut script = Command::new(crate::checkout()?.join("tools/lib/make-installs"));
    script.envs(suite.is_long().then_some((LONG_VARIABLE, "1"))).stderr(Stdio::inherit());
    Ok(format!("{INSTALLS_VARIABLE}={}", output_of(&mut script)?.trim()))
}

pub(super) fn jobs(suite: &Suite) -> Result<Vec<Job>> {
    let (binary, tests) = test_program("guest")?;
    let orphans: Vec<_> =
        tests.iter().filter(|test| !STAGES.iter().any(|stage| stage.has(test))).collect();
    ensure!(orphans.is_empty(), "no stage in lab/src/suite/guests.rs runs {orphans:?}");

    let mut start = Vec::from_iter(suite.is_long().then(|| format!("{LONG_VARIABLE}=1")));
    // From memory, because a guest's clock runs on while it waits for a page from the host.
    let from_memory = r#"cp "$0" /run/lab/tests && exec /run/lab/tests "$@""#;
    let binary = if suite.form == Form::Arm64 { ARM64_TESTS.to_owned() } else { binary };
    start.extend(["sh", "-c", from_memory, &binary].map(String::from));
    let (mut jobs, mut installs) = (Vec::new(), None);
    for (stage, kernel) in
        STAGES.iter().flat_map(|s| s.kernels(suite).into_iter().map(move |k| (s, k)))
    {
        let tests: Vec<_> =
            tests.iter().filter(|test| stage.runs(test, kernel, suite)).cloned().collect();
        if tests.is_empty() {
            continue;
        }
        Kernel::find(kernel)?;
        let (mut machine, mut start) = (Machine::in_lockstep(kernel, "4"), start.clone());
        if stage.form == Form::Operator {
            if installs.is_none() {
                installs = Some(make_installs(suite)?);
            }
            start.splice(..0, installs.clone());
        }
        machine.time_limit = Some(if suite.is_long() { 90 } else { 20 });
        (stage.equip)(&mut machine);
        machine.emulator()?;
        let guests = if stage.modules == [IN_TWO_GUESTS] { 2 } else { 1 };
        jobs.push(Job {
            title: format!("{kernel}, {}", stage.name),
            tests,
            cpu_need: stage.cpu_need,
            run: Box::new(move |arguments, on_line| {
                let disk = tempfile::NamedTempFile::new()?;
                let disk_image = (guests > 1).then(|| disk.path().into());
                let machine = Machine { disk_image, ..machine.clone() };
                (0..guests).try_for_each(|_| {
                    let ending = machine.run_with(&[&start, arguments].concat(), &mut *on_line)?;
                    ensure!(ending.status == 0, "tests failed");
                    ending
                        .kernel_fault
                        .map_or(Ok(()), |fault| bail!("the kernel complained:\n{fault}"))
                })
            }),
        });
    }
    Ok(jobs)
}
