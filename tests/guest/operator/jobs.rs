//! `giveway submit`, `jobs` and `cancel`, as ordinary users run them.

use super::queue::*;
use super::*;

#[track_caller]
fn refused(user: &str, script: &str) -> String {
    let error = sh_as(user, script).expect_err(script).to_string();
    error.rsplit_once("): ").map_or(error.clone(), |(_, said)| said.to_owned())
}

fn ids_of(user: &str) -> Result<Vec<u64>> {
    let list: Jobs = serde_json::from_str(&sh_as(user, "giveway jobs --json")?)?;
    Ok(list.jobs.iter().map(|job| job.id).collect())
}

#[test]
fn a_job_has_its_users_identity_limits_and_streams_and_returns_its_status() -> Result<()> {
    let _queue = Queue::with("")?;
    let probe = r#"id; pwd; umask; ulimit -Sn; ulimit -Hn; nice; grep -e CapEff -e CapAmb /proc/self/status; env --list-signal-handling true 2>&1; ls /proc/self/fd; printf '%q\n' "$WORD" "$@"; cat; echo oops >&2; exit 7"#;
    let run_with = |prefix: &str| {
        let script = format!(
            r#"mkdir -p 'a %i'; cd 'a %i'; umask 027; ulimit -n 99; export WORD=$'$HOME\n\xff'
            echo input | env --default-signal nice -n 3 {prefix} bash -c "$0" - '$PATH' '%h' '' '; rm x' $'\xfe'"#
        );
        shell_of("alice", &script).arg(probe).output()
    };
    let (own, submitted) = (run_with("")?, run_with("giveway submit --")?);
    let text = |bytes: &[u8]| String::from_utf8_lossy(bytes).into_owned();
    assert_contains(&text(&own.stdout), "staffers");
    assert_eq!(text(&submitted.stdout), text(&own.stdout), "{}", text(&submitted.stderr));
    assert!(text(&submitted.stderr).ends_with("oops\n"), "{submitted:?}");
    assert_eq!(submitted.status.code(), Some(7));

    let missing = shell_of("alice", "giveway submit -- no-such-program").output()?;
    assert_contains(&text(&missing.stderr), "cannot run no-such-program");
    assert_eq!(missing.status.code(), Some(127));
    Ok(())
}

#[test]
fn users_see_and_cancel_only_their_own_jobs_and_gain_nothing() -> Result<()> {
    let _queue = Queue::with("")?;
    let hers = submit("alice", r"--name $'secret\e[2J' -- sh -c 'echo up; exec sleep 999'")?;
    let his = submit("bob", "--priority 100 -- sh -c 'echo up; exec sleep 999'")?;
    await_output(hers, "up").and(await_output(his, "up"))?;
    assert!(ids_of("alice")?.contains(&hers) && !ids_of("alice")?.contains(&his));
    assert!(ids_of("bob")?.contains(&his) && !ids_of("bob")?.contains(&hers));
    assert!(ids_of("root")?.ends_with(&[hers, his]));
    let page = sh_as("alice", "giveway jobs")?;
    assert!(page.contains("secret") && !page.contains('\x1b'), "{page}");
    let seen_by_bob = sh_as("bob", "giveway jobs; giveway status --json; giveway explain --all")?
        + &sh("systemctl show 'giveway-job-*'")?;
    assert!(!seen_by_bob.contains("secret"), "{seen_by_bob}");

    let scope = format!("/giveway.slice/giveway-{}.slice/giveway-job-{his}.scope", job(his)?.user);
    let cgroup = status()?.cgroup(&scope).cloned();
    assert_eq!(cgroup.map(|cgroup| cgroup.class), Some(Class::Batch));
    for (script, why) in [
        (format!("giveway jobs {hers}"), format!("you have no job {hers}")),
        (format!("giveway cancel {hers}"), format!("you have no job {hers}")),
        ("giveway submit --priority 101 true".into(), "only root can give a priority above".into()),
        (format!("giveway label {scope} latency"), "root".into()),
        ("giveway submit -- giveway exec --class latency -- true".into(), "root".into()),
        ("giveway submit --output /etc/shadow true".into(), "cannot write the job's output".into()),
        ("setpriv --no-new-privs giveway submit true".into(), "with no_new_privs cannot".into()),
        ("unshare --user -c giveway submit true".into(), "its own user namespace".into()),
        ("cat /var/lib/giveway/jobs/profiles.json".into(), "Permission denied".into()),
    ] {
        assert_contains(&refused("bob", &script), &why);
    }

    let confined = "systemd-run -qP -p DefaultDependencies=no -p User=bob -p IPAddressDeny=any giveway submit true";
    assert_contains(&refused("root", confined), "IPAddressDeny= cannot submit");

    assert_eq!(job(hers)?.state, JobState::Running);
    sh_as("alice", &format!("giveway cancel {hers}"))?;
    let cancelled = await_state(hers, JobState::Cancelled)?;
    assert_eq!((cancelled.exit_signal, job(his)?.state), (Some(15), JobState::Running));
    assert_contains(&refused("alice", &format!("giveway cancel {hers}")), "has already ended");
    Ok(())
}

#[test]
fn a_job_that_saves_its_state_has_the_right_result_after_three_evictions() -> Result<()> {
    let queue = Queue::with("")?;
    // It sums the squares up to 40, and can do only ten of them in each attempt.
    let script = r#"read n sum <state || n=0 sum=0
        trap 'echo $n $sum >state; exit' USR2
        while [ $n -lt $((10 * GIVEWAY_JOB_ATTEMPT)) ]; do n=$((n + 1)) sum=$((sum + n * n)); done
        echo "at $n: $sum"
        while [ $n -lt 40 ]; do sleep 1 || true; done"#;
    std::fs::write("/home/alice/squares", script)?;
    let id = submit("alice", "--requeue --signal usr2 --name squares -- bash squares")?;
    for done in [10, 20, 30] {
        await_output(id, &format!("at {done}:"))?;
        queue.close_window("evict")?;
        await_job(id, "its requeue", |job| {
            job.reason.as_deref() == Some("no time window is open")
        })?;
        queue.open_window()?;
    }
    let job = await_state(id, JobState::Completed)?;
    assert_contains(&await_output(id, "at 40")?, "at 40: 22140");
    assert_eq!((job.attempts, story(&job).matches("requeued: ").count()), (4, 3));
    assert!(job.profile.is_some_and(|profile| profile.peak_memory_bytes > 0));
    let journal = sh(&format!("journalctl --sync; journalctl -u {}", job.unit))?;
    assert_eq!(journal.matches("asked to leave within").count(), 3, "{journal}");
    Ok(())
}

#[test]
#[ignore = "in the long form only"]
fn jobs_their_queue_and_the_reasons_outlast_a_restart_a_crash_and_an_upgrade() -> Result<()> {
    let queue = Queue::with("")?;
    let gate = "sh -c 'echo up; until [ -e go ]; do sleep 1; done; echo done; exit 3'";
    let mut attached = shell_of("bob", &format!("rm -f go; exec giveway submit -- {gate}"));
    let mut attached = Process::start(attached.stdout(std::process::Stdio::piped()))?;
    assert_eq!(attached.line()?.trim(), "up");
    let running = *ids_of("bob")?.last().expect("he has a job");
    queue.close_window("freeze")?;
    await_state(running, JobState::Suspended)?;
    let waiting = submit("alice", "-- echo her turn")?;
    let decisions = Client::default().explain()?.decisions;

    let disturbances: [fn() -> Result<()>; 3] =
        [|| sh("systemctl restart giveway").map(drop), || crash("giveway"), upgrade];
    for disturb in disturbances {
        let before = status()?.agent.pid;
        disturb()?;
        wait_until("another agent", || Ok(status().is_ok_and(|now| now.agent.pid != before)))?;
        await_job(waiting, "its reason", |job| {
            job.reason.as_deref() == Some("no time window is open")
        })?;
        assert_eq!(await_state(running, JobState::Suspended)?.attempts, 1);
        assert!(Client::default().explain()?.decisions.starts_with(&decisions));
    }
    queue.open_window()?;
    await_output(waiting, "her turn")?;
    // It ends while there is no agent.
    sh("systemctl stop giveway; touch /home/bob/go")?;
    assert_eq!(attached.line()?.trim(), "done");
    sh("systemctl start giveway")?;
    assert_eq!(attached.wait()?.code(), Some(3));
    Ok(())
}

#[test]
#[ignore = "in the long form only"]
fn ctrl_c_cancels_and_a_job_that_ignores_its_signal_is_killed_after_its_grace() -> Result<()> {
    let queue = Queue::with("controller.grace = '5s'")?;
    let stubborn = r#"sh -c 'trap "" TERM; setsid sleep 987 & echo up; wait'"#;
    let mut attached =
        shell_of("alice", &format!("exec env --default-signal giveway submit -- {stubborn}"));
    let mut attached = Process::start(attached.stdout(std::process::Stdio::piped()))?;
    attached.line()?;
    attached.signal(Signal::SIGINT)?;
    assert_eq!(attached.wait()?.code(), Some(137));

    let id = submit("alice", &format!("-- {stubborn}"))?;
    await_output(id, "up")?;
    queue.close_window("evict")?;
    let evicted = await_state(id, JobState::Evicted)?;
    let at =
        |part| evicted.events.iter().find(|it| it.detail.contains(part)).map(|it| it.at_unix_ms);
    let lasted = at("evicted: ").zip(at("asked to leave")).map_or(0, |(end, start)| end - start);
    assert_within("its grace, in ms", lasted as f64, 4000.0..);
    assert_eq!((evicted.exit_signal, sh("pgrep -fx 'sleep 987' || true")?), (Some(9), "".into()));
    Ok(())
}

#[test]
#[ignore = "in the long form only"]
fn a_users_own_limits_hold_and_one_user_cannot_fill_the_queue() -> Result<()> {
    let queue = Queue::with("")?;
    sh("systemctl set-property --runtime user-$(id -u bob).slice MemoryMax=64M MemorySwapMax=0")?;
    let id = submit("bob", "-- perl -e '$x = q(x) x 2e8'")?;
    let ended = await_job(id, "its end", |job| job.state.is_final())?;
    sh("systemctl set-property --runtime user-$(id -u bob).slice MemoryMax= MemorySwapMax=")?;
    assert_contains(&story(&ended), "it needed more memory than it could have");

    queue.close_window("freeze")?;
    let flood = "seq 201 | xargs -P 8 -I{} giveway submit --detach --output /dev/null true 2>&1 | grep error";
    assert_eq!(sh_as("bob", flood)?, "error: a user may have 200 jobs that have not ended\n");
    submit("alice", "true")?;
    let waiting = Client::default().jobs()?.jobs.into_iter().filter(|job| !job.state.is_final());
    sh(&format!("giveway cancel{}", String::from_iter(waiting.map(|job| format!(" {}", job.id)))))
        .map(drop)
}
