//! `giveway selftest`: what it leaves, and what it says of a broken host. Its timings are in `proofs`.

use std::path::Path;

use serde_json::Value;

use crate::support::*;

pub const SANDBOX: &str = "/sys/fs/cgroup/giveway-sandbox";

pub struct Selftest(pub Value);

impl Selftest {
    pub fn run(arguments: &str) -> Result<Selftest> {
        let result = json_of(&format!("giveway selftest --json {arguments}"))?;
        for line in result["checks"].as_array().into_iter().flatten() {
            println!("{} {}: {}", line["name"], line["result"], line["finding"]);
        }
        println!("it took {} ms", result["took_ms"]);
        assert!(!Path::new(SANDBOX).exists());
        Ok(Selftest(result))
    }

    pub fn names(&self, result: &str) -> Vec<&str> {
        let lines = self.0["checks"].as_array().into_iter().flatten();
        lines
            .filter(|line| line["result"] == result)
            .filter_map(|line| line["name"].as_str())
            .collect()
    }

    #[track_caller]
    fn assert_failed(&self, name: &str, because: &str) {
        let line =
            self.0["checks"].as_array().into_iter().flatten().find(|line| line["name"] == name);
        assert!(self.names("failed").contains(&name));
        assert_contains(&line.map(Value::to_string).unwrap_or_default(), because);
    }
}

/// Every cgroup with its controllers and attributes, and the files that an agent could write.
pub fn footprint() -> Result<String> {
    let script = "cd /sys/fs/cgroup; grep -r ^ --include cgroup.subtree_control .; getfattr -Rdm- .; find . -type d
        find /var/lib/giveway /run/giveway/sandbox -printf '%p %T@\\n'; pgrep -c -x giveway; pgrep -c -x exe; true";
    output_of(std::process::Command::new("sh").args(["-c", script]))
}

#[test]
fn beside_an_agent_it_checks_the_probes_and_names_no_host_or_user() -> Result<()> {
    let agent = scheduler()?;
    let _disk = Scratch::mount("mkfs.ext4 -qF", "defaults")?;
    run("hostname secret-host").and(run("mkdir /mnt/secret-user"))?;
    let selftest = Selftest::run("--scratch /mnt/secret-user")?;
    for name in ["agent", "weights", "limits", "cpu_probe", "scheduler"] {
        assert!(selftest.names("passed").contains(&name), "{name}");
    }
    let of_disks = if Path::new("/proc/self/io").exists() { "passed" } else { "not_available" };
    assert!(["disk_read", "disk_write"].iter().all(|name| selftest.names(of_disks).contains(name)));
    assert!(!selftest.0.to_string().contains("secret"));
    assert_eq!(
        (run("ls -A /mnt/secret-user")?, agent.status()?.scheduler.ejections),
        ("".into(), 0)
    );
    assert_contains(&refusal("giveway selftest --scratch /nowhere"), "cannot make a file");
    assert_contains(&refusal(&format!("{AS_NOBODY} giveway selftest")), "needs root");
    Ok(())
}

#[test]
#[ignore = "in the long form only"]
fn after_sigkill_its_processes_and_its_agent_end_and_the_next_start_removes_the_rest() -> Result<()>
{
    no_agent();
    let before = footprint()?;
    assert_contains(&run("giveway selftest --dry-run")?, "It writes to no disk");
    let mut selftest = Process::start(&mut command("giveway selftest"))?;
    let batch = format!("{SANDBOX}/batch/cgroup.procs");
    wait_until("its batch", || Ok(std::fs::read(&batch).is_ok_and(|ids| !ids.is_empty())))?;
    let second = command("giveway selftest").output()?;
    assert_contains(
        &String::from_utf8_lossy(&second.stderr),
        "another selftest or trial is running",
    );
    selftest.signal(Signal::SIGKILL).and(selftest.wait())?;
    wait_until("its processes to end", || Ok(run("pgrep -f ^giveway.(run|load|guard)").is_err()))?;
    assert_eq!(loaded_scheduler(), None);

    let mut next = Process::start(&mut command("giveway selftest"))?;
    wait_until("the next to sweep", || Ok(!Path::new(&batch).exists()))?;
    next.signal(Signal::SIGINT)?;
    assert!(!next.wait()?.success());
    assert_eq!(footprint()?, before);

    std::fs::create_dir_all(format!("{SANDBOX}/batch"))?;
    let _agent = Agent::start("--observe")?;
    assert!(!Path::new(SANDBOX).exists());
    Ok(())
}

#[test]
#[ignore = "in the long form only"]
fn it_fails_if_the_agent_is_stalled() -> Result<()> {
    let agent = scheduler()?;
    agent.process.signal(Signal::SIGSTOP)?;
    let selftest = Selftest::run("")?;
    selftest.assert_failed("agent", "did not answer");
    assert!(selftest.names("not_available").contains(&"protection"));
    Ok(())
}

#[test]
#[ignore = "in the long form only"]
fn it_fails_if_the_kernel_ejects_the_scheduler() -> Result<()> {
    no_agent();
    let _agent = Agent::start("")?;
    let ejector = std::thread::spawn(|| {
        wait_until("its batch", || Ok(Path::new(SANDBOX).join("batch").exists()))?;
        anyhow::Ok(std::fs::write("/proc/sysrq-trigger", "S")?)
    });
    Selftest::run("")?.assert_failed("scheduler", "sysrq-S");
    ejector.join().expect("it does not panic")
}

#[test]
#[ignore = "in the long form only"]
fn it_fails_if_the_cpu_controller_is_in_cgroup_v1() -> Result<()> {
    no_agent();
    Cgroup::root().set("cgroup.subtree_control", "-cpu")?;
    run("mkdir -p /run/v1")?;
    wait_until("the controller to be free", || {
        Ok(run("mount -t cgroup -o cpu none /run/v1").is_ok())
    })?;
    let selftest = Selftest::run("");
    run("umount /run/v1")?;
    wait_until("the controller to be back", || {
        Ok(Cgroup::root().set("cgroup.subtree_control", "+cpu").is_ok())
    })?;
    selftest?.assert_failed("weights", "cgroup v2 has no CPU controller");
    Ok(())
}

#[test]
#[ignore = "in the long form only"]
fn it_fails_if_real_time_tasks_keep_services_waiting() -> Result<()> {
    no_agent();
    let _hogs = Process::start(&mut command(
        "chrt -f 1 stress-ng -q --cpu 2 --cpu-load 60 --cpu-load-slice 150 -t 15",
    ))?;
    Selftest::run("")?.assert_failed("baseline", "real-time tasks");
    Ok(())
}
