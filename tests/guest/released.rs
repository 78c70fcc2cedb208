//! What release 0.1.0 left on a host, and what it printed there. See tests/released/README.md.

use std::fs;

use giveway_lab::released::lost_fields;

use crate::support::*;

#[test]
fn all_that_it_left_in_force_is_undone() -> Result<()> {
    no_agent();
    run("mkfs.ext4 -qF -E nodiscard,lazy_journal_init=1 -O quota,project /dev/vda 400M")?;
    run("mount -o prjquota /dev/vda /mnt")?;
    let root = Cgroup::root();
    let [db, _web, jobs] = ["db.service", "web", "jobs"].map(|name| root.bare_child(name));
    let (db, jobs) = (db?, jobs?);
    let [spin, _scan, fill] = ["spin", "scan", "fill"].map(|name| jobs.bare_child(name));
    let (spin, fill) = (spin?, fill?);
    let job = spin.load_under("choom -n 1000 --", "hold 1")?;
    let numbers = fs::read_to_string("/sys/block/vda/dev")?;
    let here = |sample: &str| sample.replace("254:0", numbers.trim());
    for line in here(include_str!("../released/cgroup-files.txt")).lines() {
        let (file, value) = line.split_once(':').expect("grep wrote it");
        let signed = format!("+{}", value.replace(' ', " +"));
        root.set(file, if file.ends_with("subtree_control") { &signed } else { value })?;
    }
    fs::write("/run/attributes", here(include_str!("../released/attributes.txt")))?;
    run("setfattr --restore /run/attributes")?;

    let mut agent = Agent::start("--observe")?;
    let classes = [status_of(&agent, &db)?.class, status_of(&agent, &fill)?.class];
    assert_eq!(classes, [Class::Latency, Class::Batch]);
    stop_cleanly(&mut agent)?;
    // A file goes with its controller.
    for (cgroup, file, original) in [
        (&fill, "cgroup.freeze", "0"),
        (&spin, "cpu.max", "max 100000"),
        (&jobs, "io.max", ""),
        (&jobs, "memory.high", "max"),
        (&db, "memory.low", "0"),
        (&jobs, "cpu.idle", "0"),
    ] {
        assert_eq!(cgroup.get(file).unwrap_or(original.into()), original, "{file}");
    }
    assert_eq!((&*jobs.get("cpu.weight")?, oom_score_adj(&job)?), ("300", 7));
    assert_ne!(jobs.get("cpuset.cpus")?, "1-3");
    assert_eq!(xattr::list("/mnt")?.count(), 0);
    wait_until("/mnt to be free", || Ok(run("umount /mnt").is_ok()))
}

#[test]
fn doctor_has_every_field_and_check_that_it_had() -> Result<()> {
    no_agent();
    let sample: serde_json::Value = serde_json::from_str(include_str!("../released/doctor.json"))?;
    let now = run("giveway doctor --json")?;
    assert_eq!(lost_fields(&sample, &serde_json::from_str(&now)?), [""; 0]);
    for check in sample["checks"].as_array().expect("it is a list") {
        assert_contains(&now, &format!("\"name\": {}", check["name"]));
    }
    Ok(())
}
