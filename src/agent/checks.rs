//! What `giveway doctor` looks at. Nothing here changes the host.

use std::fs;
use std::path::Path;

use anyhow::Result;
use libbpf_rs::ProgramType;
use libbpf_rs::libbpf_sys::BPF_FUNC_probe_read_kernel;
use serde::Serialize;

use crate::config::Config;
use crate::kernel::build_config::{self, release};
use crate::kernel::sched_ext::{self, SchedExtState};
use crate::kernel::{Mount, privilege};
use crate::resources;

const OLDEST_KERNEL: (u32, u32) = (6, 12);

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Verdict {
    Ok,
    /// A protection that this host or its config does not allow.
    Off,
    /// giveway runs, with less.
    Warning,
    /// giveway cannot run.
    Failed,
}

#[derive(Debug, Serialize)]
pub struct Check {
    pub name: String,
    pub verdict: Verdict,
    pub finding: String,
    pub remedy: Option<String>,
}

impl Check {
    fn ok(name: &str, finding: impl Into<String>) -> Check {
        Check { name: name.to_owned(), verdict: Verdict::Ok, finding: finding.into(), remedy: None }
    }

    fn warning(name: &'static str, finding: impl Into<String>, remedy: impl Into<String>) -> Check {
        Check { verdict: Verdict::Warning, remedy: Some(remedy.into()), ..Check::ok(name, finding) }
    }

    fn failed(name: &'static str, finding: impl Into<String>, remedy: impl Into<String>) -> Check {
        Check { verdict: Verdict::Failed, ..Check::warning(name, finding, remedy) }
    }
}

pub fn all(config: Result<Config>) -> Vec<Check> {
    let mut checks = vec![kernel(&release())];
    checks.extend(options());
    checks.extend([btf(), scheduler(), isolation(), cgroups(), privileges()]);
    checks.extend([lockdown(), pressure()]);
    match config {
        Ok(config) => {
            checks.extend(resources::protections(&config.settings()).into_iter().map(|known| {
                let verdict = if known.active { Verdict::Ok } else { Verdict::Off };
                Check { verdict, ..Check::ok(&known.name, known.detail) }
            }))
        }
        Err(error) => checks.push(Check::failed("config", format!("{error:#}"), "mend the file")),
    }
    checks
}

/// The checks without which the probes cannot load, whose errors say more than libbpf's.
pub fn for_probes() -> [Check; 3] {
    [kernel(&release()), btf(), lockdown()]
}

fn kernel(release: &str) -> Check {
    let mut numbers = release.split(|c: char| !c.is_ascii_digit()).map(|n| n.parse().unwrap_or(0));
    let version = (numbers.next().unwrap_or(0), numbers.next().unwrap_or(0));
    if version >= OLDEST_KERNEL {
        return Check::ok("kernel", format!("Linux {release}"));
    }
    let (major, minor) = OLDEST_KERNEL;
    let remedy = format!("boot Linux {major}.{minor} or newer");
    Check::failed("kernel", format!("Linux {release} is too old"), remedy)
}

fn options() -> Vec<Check> {
    const NAME: &str = "kernel_config";
    let Some(actual) = build_config::of_running_kernel() else {
        return vec![Check::warning(
            NAME,
            "the kernel's build options are not to be found, and so were not checked",
            format!("provide /boot/config-{}, or try the host with `giveway selftest`", release()),
        )];
    };
    let mut checks = Vec::new();
    for (wanted, verdict) in
        [(build_config::REQUIRED, Verdict::Failed), (build_config::RECOMMENDED, Verdict::Warning)]
    {
        checks.extend(build_config::missing(wanted, &actual).into_iter().map(|(option, why)| {
            let remedy = format!("boot a kernel built with {option}");
            Check { verdict, ..Check::warning(NAME, format!("{option} is missing. {why}"), remedy) }
        }));
    }
    if checks.is_empty() {
        checks.push(Check::ok(NAME, "every required and recommended option is set"));
    }
    checks
}

fn btf() -> Check {
    if Path::new("/sys/kernel/btf/vmlinux").exists() {
        return Check::ok("btf", "the kernel describes its own types");
    }
    Check::failed(
        "btf",
        "/sys/kernel/btf/vmlinux is missing",
        "mount /sys, and boot a kernel built with CONFIG_DEBUG_INFO_BTF=y",
    )
}

fn scheduler() -> Check {
    const NAME: &str = "sched_ext";
    match sched_ext::state() {
        SchedExtState::Unsupported => Check::warning(
            NAME,
            "this kernel has no sched_ext, so giveway runs in fallback mode",
            "boot a kernel built with CONFIG_SCHED_CLASS_EXT=y, such as Debian's from backports",
        ),
        SchedExtState::Other(name) => Check::failed(
            NAME,
            format!("the scheduler {name} is loaded"),
            "stop it, or only measure, with `giveway run --observe`",
        ),
        _ if build_config::is_real_time() => Check::warning(
            NAME,
            "the scheduler cannot run on a PREEMPT_RT kernel, so giveway runs in fallback mode",
            "boot a kernel built without CONFIG_PREEMPT_RT",
        ),
        _ => Check::ok(NAME, "available, and no other scheduler is loaded"),
    }
}

fn isolation() -> Check {
    match sched_ext::isolated_cpus() {
        None => Check::ok("isolcpus", "no CPU is isolated at boot"),
        Some(cpus) => Check::warning(
            "isolcpus",
            format!("isolcpus= isolates CPUs {cpus}, so giveway runs in fallback mode"),
            "take isolcpus= off the kernel's command line, and reserve CPUs with cpusets",
        ),
    }
}

/// This asks the verifier, because a container has no /sys/kernel/security.
fn lockdown() -> Check {
    if privilege::require("giveway").is_err() {
        return Check::ok("lockdown", "unknown, as only root can try");
    }
    if ProgramType::RawTracepoint.is_helper_supported(BPF_FUNC_probe_read_kernel).unwrap_or(true) {
        return Check::ok("lockdown", "BPF may read the kernel's memory");
    }
    Check::failed(
        "lockdown",
        "lockdown=confidentiality keeps BPF from reading the kernel's memory",
        "boot with lockdown=integrity",
    )
}

/// A kernel can be built with PSI and still leave it off, as RHEL's does.
fn pressure() -> Check {
    if fs::read("/proc/pressure/memory").is_ok() {
        return Check::ok("psi", "the kernel measures pressure");
    }
    Check::warning(
        "psi",
        "the kernel measures no pressure, so giveway cannot see stalls for memory",
        "boot with psi=1, on a kernel built with CONFIG_PSI=y",
    )
}

fn cgroups() -> Check {
    const NAME: &str = "cgroup_v2";
    const UNIFIED: &str = "boot with systemd.unified_cgroup_hierarchy=1 cgroup_no_v1=all";
    let Ok(mount) = Mount::find() else {
        let remedy = format!("run `mount -t cgroup2 none /sys/fs/cgroup`, or {UNIFIED}");
        return Check::failed(NAME, "cgroup v2 is not mounted", remedy);
    };
    let root = mount.root();
    if !mount.is_whole() {
        Check::warning(
            NAME,
            format!("{root} is only part of the hierarchy, so the rest counts as normal"),
            "run in the host's cgroup namespace, or mount the host's /sys/fs/cgroup",
        )
    } else if !root.lists("cgroup.controllers", "cpu").unwrap_or(false) {
        Check::warning(NAME, format!("{root} has no CPU controller, and so no cpu.idle"), UNIFIED)
    } else {
        Check::ok(NAME, format!("mounted at {root}, with the CPU controller"))
    }
}

fn privileges() -> Check {
    match privilege::require("giveway") {
        Ok(()) => Check::ok("privileges", "root, with CAP_SYS_ADMIN"),
        Err(_) => Check::failed(
            "privileges",
            "this process lacks CAP_SYS_ADMIN on the host",
            "use sudo, or a privileged container with no user namespace",
        ),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn kernel_releases_compare_as_numbers() {
        let releases = ["6.9.12", "6.12.0-rc1", "6.12+deb13-amd64", "7.0", "5.15.0-100", ""];
        let accepted = releases.map(|release| kernel(release).verdict == Verdict::Ok);
        assert_eq!(accepted, [false, true, true, true, false, false]);
    }
}
