//! Scratch volumes, from a real NBD server.

use super::queue::*;
use super::*;

const SETTING: &str = "jobs.scratch = 'nbd://127.0.0.1'";
/// As docs/how-to/submit-jobs.md has it.
const BLANK_VOLUMES: &str = r#"tmpdisk size=64M 'command=truncate -s "$size" "$disk"'"#;

struct Server(Process);

impl Server {
    fn start(plugin: &str) -> Result<Server> {
        let line =
            format!("ip link set lo up; TMPDIR=/dev/shm exec nbdkit -f -i 127.0.0.1 {plugin}");
        let server = Server(Process::start(&mut shell(&line)?)?);
        wait_until("the server", || Ok(sh("ss -Htln sport = 10809")?.contains("10809")))?;
        Ok(server)
    }

    /// Waits until no device is connected, and the server keeps no volume.
    fn await_release(&self) -> Result<()> {
        let left = format!(
            "ls /sys/block/nbd*/pid; ls -l /proc/{}/fd | grep /dev/shm; grep nbd /proc/*/mounts",
            self.0.pid()
        );
        wait_until("the volume to be released", || {
            Ok(sh(&format!("{{ {left}; }} 2>/dev/null || true"))?.is_empty())
        })
    }
}

#[test]
fn each_job_has_its_own_volume_which_outlasts_the_agent_and_never_its_shepherd() -> Result<()> {
    let (_queue, server) = (Queue::with(SETTING)?, Server::start(BLANK_VOLUMES)?);
    let script = r#"-- sh -c 'id -un >"$TMPDIR/$(id -un)"; echo on $(findmnt -no SOURCE "$TMPDIR")
        until [ -e /run/end ]; do sleep 0.2; done; sync -f "$TMPDIR"; echo has $(ls "$TMPDIR")'"#;
    let (hers, his) = (submit("alice", script)?, submit("bob", script)?);
    assert_ne!(await_output(hers, "on /dev/nbd")?, await_output(his, "on /dev/nbd")?);
    crash("giveway")?;
    crash(&format!("giveway-job-{his}"))?;
    sh("systemctl stop giveway")?;
    wait_until("his job to go", || {
        Ok(sh(&format!("systemctl is-active giveway-job-{his}.scope")).is_err())
    })?;
    sh("touch /run/end")?;
    server.await_release()?;
    sh("rm /run/end; systemctl start giveway")?;
    await_state(hers, JobState::Completed)?;
    assert_contains(&await_output(hers, "has")?, "has alice lost+found\n");
    Ok(())
}

#[test]
#[ignore = "in the long form only"]
fn a_job_runs_without_a_volume_if_the_server_is_down_or_offers_one_with_data() -> Result<()> {
    let _queue = Queue::with(SETTING)?;
    let run_once = || {
        let id = submit("alice", "-- sh -c 'test -z \"$TMPDIR\"'")?;
        anyhow::Ok(story(&await_state(id, JobState::Completed)?))
    };
    assert_contains(&run_once()?, "no scratch volume: cannot reach nbd://127.0.0.1:10809/");
    let before = sh("mkfs.ext4 -q /run/data.img 16M >/dev/null; sha256sum /run/data.img")?;
    let server = Server::start("file /run/data.img")?;
    assert_contains(&run_once()?, "it holds data");
    assert_eq!(sh("sha256sum /run/data.img")?, before);
    server.await_release()
}

#[test]
#[ignore = "in the long form only"]
fn spark_shuffles_on_a_volume() -> Result<()> {
    let (_queue, server) = (Queue::with(SETTING)?, Server::start(BLANK_VOLUMES)?);
    let home = format!("{}/spark", std::env::var(INSTALLS_VARIABLE)?);
    let id = submit(
        "root",
        &format!(
            "-- env SPARK_HOME={home} SPARK_LOCAL_IP=127.0.0.1 SPARK_LOCAL_HOSTNAME=localhost {home}/bin/spark-submit \
         --master local[2] --conf spark.ui.enabled=false --driver-memory 512m \
         --driver-java-options '-XX:TieredStopAtLevel=1 -XX:+UseSerialGC -Xverify:none' {home}/shuffle-job.jar"
        ),
    )?;
    await_output(id, "Finished ResultTask")?;
    let shepherd = format!("/proc/$(systemctl show -P MainPID giveway-job-{id}.service)");
    assert_contains(
        &sh(&format!("find {shepherd}/root/run/giveway-scratch -name '*.data'"))?,
        "shuffle_0_",
    );
    crash("giveway")?;
    sh("systemctl stop giveway")?;
    server.await_release()?;
    sh("systemctl start giveway")?;
    assert_contains(&await_output(id, "Sum ")?, "Sum 31996000, failed tasks 0");
    Ok(())
}
