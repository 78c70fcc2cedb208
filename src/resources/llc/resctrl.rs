//! The resctrl file system, as Intel's RDT and AMD's QoS present it.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};

use crate::text::printable;

pub const GROUP: &str = "giveway-batch";
/// What the default group has where bandwidth is in MiB a second, as with the mount option mba_MBps.
const UNLIMITED_MIB: u64 = u32::MAX as u64;
/// AMD counts eighths of a GB a second.
const AMD_UNIT_BYTES: u64 = 125_000_000;

pub struct Resctrl {
    root: PathBuf,
    /// The default group's: each resource that batch can be narrowed on, and its value in each domain.
    resources: Vec<(String, Vec<(String, u64)>)>,
}

impl Resctrl {
    pub fn read(root: &Path) -> Result<Resctrl> {
        let text = fs::read_to_string(root.join("schemata")).with_context(|| {
            format!(
                "{} has no schemata: the CPU lacks the feature, or resctrl is not mounted",
                printable(root)
            )
        })?;
        let mut resources = Vec::new();
        for (name, domains) in text.lines().filter_map(|line| line.trim().split_once(':')) {
            let Some(radix) = [("L3", 16), ("L3CODE", 16), ("L3DATA", 16), ("MB", 10)]
                .iter()
                .find(|known| known.0 == name)
            else {
                continue;
            };
            let domain = |entry: &str| {
                let (id, value) = entry.split_once('=')?;
                Some((id.trim().to_owned(), u64::from_str_radix(value.trim(), radix.1).ok()?))
            };
            let domains: Option<_> = domains.split(';').map(domain).collect();
            resources.push((
                name.to_owned(),
                domains.with_context(|| format!("resctrl's line for {name} cannot be read"))?,
            ));
        }
        ensure!(
            !resources.is_empty(),
            "this CPU can allocate neither its L3 cache nor memory bandwidth"
        );
        // A thread's own group overrides its CPU's, so giveway's would lift such a limit.
        let has_cpus = |group: &fs::DirEntry| {
            let cpus = fs::read_to_string(group.path().join("cpus_list")).unwrap_or_default();
            group.file_name() != GROUP && !cpus.trim().is_empty()
        };
        if let Some(group) = fs::read_dir(root)?.flatten().find(has_cpus) {
            bail!(
                "{} limits by CPU, which giveway's group would override",
                printable(group.path())
            );
        }
        Ok(Resctrl { root: root.to_owned(), resources })
    }

    pub fn names(&self) -> Vec<&str> {
        self.resources.iter().map(|(name, _)| name.as_str()).collect()
    }

    fn info(&self, resource: &str, file: &str) -> Option<u64> {
        fs::read_to_string(self.root.join("info").join(resource).join(file))
            .ok()?
            .trim()
            .parse()
            .ok()
    }

    /// So many percent of what the default group has, which leaves out others' exclusive ways. Where
    /// bandwidth is not a percentage it is that part of `bandwidth_bytes`, if that is known.
    pub fn schemata(&self, percent: u64, bandwidth_bytes: Option<u64>) -> String {
        let line = |(name, domains): &(String, Vec<(String, u64)>)| {
            let each_bytes = bandwidth_bytes
                .filter(|_| percent < 100)
                .map(|bytes| bytes / domains.len() as u64 / 100 * percent);
            let value = |whole: u64| match name.as_str() {
                "MB" => {
                    let wanted = match whole {
                        ..=100 => (whole * percent / 100).next_multiple_of(
                            self.info(name, "bandwidth_gran").unwrap_or(1).max(1),
                        ),
                        UNLIMITED_MIB => each_bytes.map_or(whole, |bytes| bytes >> 20),
                        _ => each_bytes.map_or(whole, |bytes| bytes / AMD_UNIT_BYTES),
                    };
                    wanted
                        .max(self.info(name, "min_bandwidth").unwrap_or(0).max(1))
                        .min(whole)
                        .to_string()
                }
                _ => format!(
                    "{:x}",
                    lowest_ways(whole, percent, self.info(name, "min_cbm_bits").unwrap_or(1))
                ),
            };
            let domains =
                Vec::from_iter(domains.iter().map(|(id, whole)| format!("{id}={}", value(*whole))));
            format!("{name}:{}\n", domains.join(";"))
        };
        self.resources.iter().map(line).collect()
    }
}

/// The lowest, as devices write to the highest.
fn lowest_ways(mask: u64, percent: u64, least: u64) -> u64 {
    let count = (u64::from(mask.count_ones()) * percent).div_ceil(100).max(least).max(1);
    (0..64).map(|way| mask & 1 << way).filter(|&bit| bit != 0).take(count as usize).sum()
}

/// A figure of giveway's group, summed over the domains. `None` if any is "Unavailable" or absent.
pub fn monitored(root: &Path, event: &str) -> Option<u64> {
    let domains = fs::read_dir(root.join(GROUP).join("mon_data")).ok()?.flatten();
    let caches =
        domains.filter(|entry| entry.file_name().as_encoded_bytes().starts_with(b"mon_L3_"));
    let values = caches
        .map(|entry| fs::read_to_string(entry.path().join(event)).ok()?.trim().parse::<u64>().ok());
    values.reduce(|sum, value| Some(sum?.wrapping_add(value?)))?
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::kernel::fake::tree_of;

    fn narrowed(files: &[&str], percent: u64) -> String {
        let tree = tree_of(files.iter().map(|file| file.to_string()));
        Resctrl::read(tree.path()).unwrap().schemata(percent, Some(40_000_000_000))
    }

    #[test]
    fn intel_has_a_run_of_ways_and_a_percentage() {
        let files = [
            "schemata=    L3:0=7ff;1=7fc\n    L2:0=ff\n    MB:0=100;1= 80\n",
            "info/L3/min_cbm_bits=2",
            "info/MB/min_bandwidth=10",
            "info/MB/bandwidth_gran=10",
        ];
        assert_eq!(narrowed(&files, 100), "L3:0=7ff;1=7fc\nMB:0=100;1=80\n");
        assert_eq!(narrowed(&files, 25), "L3:0=7;1=1c\nMB:0=30;1=20\n");
        assert_eq!(narrowed(&files, 1), "L3:0=3;1=c\nMB:0=10;1=10\n");
    }

    #[test]
    fn with_code_and_data_apart_both_narrow_and_mibibytes_follow_what_was_measured() {
        let files = ["schemata=L3DATA:0=fffff\nL3CODE:0=fffff\nMB:0=4294967295\n"];
        assert_eq!(narrowed(&files, 50), "L3DATA:0=3ff\nL3CODE:0=3ff\nMB:0=19073\n");
    }

    #[test]
    fn amd_has_eighths_of_a_gigabyte_and_never_gets_none() {
        let files = [
            "schemata=  L3:0=ffff;8=f0f0\n  MB:0=2048;8=2048\nSMBA:0=2048;8=2048\n",
            "info/L3/min_cbm_bits=0",
            "info/MB/min_bandwidth=0",
        ];
        assert_eq!(narrowed(&files, 100), "L3:0=ffff;8=f0f0\nMB:0=2048;8=2048\n");
        assert_eq!(narrowed(&files, 50), "L3:0=ff;8=f0\nMB:0=80;8=80\n");
        assert_eq!(narrowed(&files, 0), "L3:0=1;8=10\nMB:0=1;8=1\n");
    }

    #[test]
    fn a_domain_that_is_unavailable_spoils_the_sum() {
        let files = [
            "00/llc_occupancy=5",
            "01/llc_occupancy=7",
            "00/mbm_total_bytes=9",
            "01/mbm_total_bytes=Unavailable",
        ];
        let tree = tree_of(files.iter().map(|file| format!("{GROUP}/mon_data/mon_L3_{file}")));
        assert_eq!(
            ["llc_occupancy", "mbm_total_bytes"].map(|event| monitored(tree.path(), event)),
            [Some(12), None]
        );
    }
}
