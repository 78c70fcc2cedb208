//! The commands in the manual, as they are written.

use super::*;

/// Those about one host, in the order of a first visit.
const PAGES: [&str; 12] = [
    "tutorial",
    "how-to/prove",
    "how-to/label-workloads",
    "how-to/submit-jobs",
    "how-to/configure",
    "how-to/diagnose",
    "how-to/recordings",
    "how-to/protect-network",
    "how-to/protect-disk-space",
    "how-to/monitor",
    "how-to/inspect",
    "how-to/install",
];

#[test]
#[ignore = "in the long form only"]
fn every_command_for_a_host_runs() -> Result<()> {
    boot()?;
    // The tutorial begins on a host that has never had giveway.
    sh("dpkg --purge giveway")?;
    // The manual has a data disk, and a cgroup for jobs.
    let jobs = Cgroup::root().child("jobs")?;
    let _report = jobs.bare_child("report")?;
    sh(
        "mkfs.ext4 -qF -O quota,project /dev/vda; mkdir /data; mount -o prjquota /dev/vda /data; mkdir /data/scratch",
    )?;
    let mut blocks = Vec::new();
    for page in PAGES {
        let text = std::fs::read_to_string(
            Path::new(env!("CARGO_MANIFEST_DIR")).join(format!("docs/{page}.md")),
        )?;
        blocks.extend(
            text.split("```sh\n")
                .skip(1)
                .filter_map(|rest| Some(rest.split_once("```")?.0.to_owned())),
        );
    }
    // tools/lib/make-installs has done the building.
    blocks.retain(|block| !block.contains("deploy/build-deb") && !block.contains("cargo install"));
    blocks.sort_by_key(|block| block.contains("dpkg --purge"));
    let with_a_terminal = r#"giveway() { if [ $1 = top ]; then (sleep 9; echo q) | script -qec "giveway $*" /dev/null >/dev/null; else command giveway "$@"; fi; }"#;
    for block in blocks {
        let output = sh(&format!("set -o pipefail; {with_a_terminal}\n{block}"))?;
        println!("{block}{}", Vec::from_iter(output.lines().take(25)).join("\n"));
    }
    assert!(!Path::new("/usr/bin/giveway").exists() && loaded_scheduler().is_none());
    sh("umount /data; rm -f /var/lib/giveway/*.jsonl").map(drop)
}
