//! `status`, the socket, `/metrics`, `doctor`, and what bpftool shows.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::os::unix::net::UnixStream;

use giveway_api::{SOCKET_PATH, Status};
use serde_json::Value;

use crate::support::*;

fn http(request: &[u8]) -> Result<String> {
    let mut stream = TcpStream::connect("127.0.0.1:9723")?;
    let mut answer = Vec::new();
    // A server that refuses may close the connection before all is sent.
    let _ = stream.write_all(request);
    let _ = stream.read_to_end(&mut answer);
    Ok(String::from_utf8(answer)?)
}

#[test]
fn anyone_may_read_the_status_and_only_root_may_change_anything() -> Result<()> {
    let _agent = scheduler()?;
    let _job = labelled("job", Class::Batch)?;
    assert_contains(&run("giveway status")?, "Mode: sched_ext");
    let status: Status =
        serde_json::from_str(&run(&format!("{AS_NOBODY} giveway status --json"))?)?;
    assert_eq!(
        (status.version, status.cgroup("/job").map(|job| job.class)),
        (1, Some(Class::Batch))
    );

    // The socket goes by the effective user, which only this thread changes.
    let as_nobody = std::thread::spawn(|| {
        // SAFETY: the call takes only integers.
        assert_eq!(unsafe { libc::syscall(libc::SYS_setresuid, -1, 65534, -1) }, 0);
        giveway_api::Client::default().reload()
    });
    assert_contains(
        &as_nobody.join().expect("it does not panic").unwrap_err().to_string(),
        "only root",
    );
    Ok(())
}

#[test]
fn silent_and_garbled_clients_hold_nobody_up() -> Result<()> {
    let agent = agent()?;
    let _silent = (UnixStream::connect(SOCKET_PATH)?, TcpStream::connect("127.0.0.1:9723")?);
    let mut garbled = UnixStream::connect(SOCKET_PATH)?;
    garbled.write_all(b"\xff{{{\n")?;
    assert_contains(&std::io::read_to_string(garbled)?, r#"{"error":"bad request"#);
    let endless = [&b"GET /metrics HTTP/1.1\r\nX: "[..], &[b'x'; 20_000]].concat();
    assert_contains(&http(&endless)?, "HTTP/1.1 431");
    assert_contains(&http(b"GET /other HTTP/1.1\r\n\r\n")?, "HTTP/1.1 404");
    assert_eq!(agent.status()?.agent.pid, agent.process.pid());
    Ok(())
}

#[test]
fn metrics_cover_labelled_cgroups_on_loopback() -> Result<()> {
    let _agent = scheduler()?;
    let job = labelled("job", Class::Batch)?;
    output_of(&mut job.command("dd if=/dev/vda of=/dev/null iflag=direct bs=4k count=7")?)?;
    let page = http(b"GET /metrics HTTP/1.1\r\n\r\n")?;
    for line in [
        r#"giveway_mode{mode="sched_ext"} 1.0"#,
        r#"giveway_cgroup_info{cgroup="/job",class="batch"} 1.0"#,
        r#"giveway_runq_delay_seconds_bucket{le="+Inf",cgroup="/job",after="wakeup"}"#,
        r#"giveway_io_latency_seconds_count{cgroup="/job",device="vda",direction="read"} 7"#,
        "giveway_scheduler_ejections_total 0.0",
    ] {
        assert_contains(&page, &format!("\n{line}"));
    }
    assert_contains(
        &std::fs::read_to_string("/proc/net/tcp")?,
        &format!("0100007F:{:04X} 00000000:0000 0A", 9723),
    );
    Ok(())
}

#[test]
fn a_second_copy_with_its_own_run_directory_is_refused() -> Result<()> {
    let _agent = scheduler()?;
    let job = labelled("job", Class::Batch)?;
    let line = "unshare --mount sh -c 'mount -t tmpfs none /run/giveway && exec giveway run'";
    assert_contains(&refusal(line), "another copy of giveway");
    assert_eq!(job.get("cpu.idle")?, "1");
    Ok(())
}

#[test]
fn bpftool_shows_names_and_types() -> Result<()> {
    let _agent = scheduler()?;
    let _job = labelled("job", Class::Batch)?;
    let programs = run("bpftool prog")?;
    for name in ["gw_enqueue", "gw_dispatch", "runq_switch", "disk_complete"] {
        assert_contains(&programs, name);
    }
    assert_contains(&run("bpftool struct_ops")?, "giveway");
    assert_contains(&run("bpftool map dump name labels")?, r#""class": "CLASS_BATCH""#);
    Ok(())
}

#[test]
fn the_kernels_build_options_need_not_be_readable() -> Result<()> {
    no_agent();
    let hide = "mount -t tmpfs none /boot; mount --bind /dev/null /proc/config.gz";
    let giveway = |verb| command(&format!("unshare --mount sh -c '{hide}; exec giveway {verb}'"));
    assert_contains(&output_of(&mut giveway("doctor"))?, "and so were not checked");
    let mut agent = Agent::start_with(giveway("run"))?;
    assert_eq!(agent.status()?.scheduler.mode, Mode::SchedExt);
    stop_cleanly(&mut agent)
}

#[test]
fn doctor_passes_a_good_host_and_names_a_missing_privilege() -> Result<()> {
    let _agent = scheduler()?;
    let report: Value = serde_json::from_str(&run("giveway doctor --json")?)?;
    let verdicts: Vec<_> =
        report["checks"].as_array().into_iter().flatten().map(|check| &check["verdict"]).collect();
    assert_eq!(verdicts[..7], ["ok"; 7]);
    assert_contains(&run("giveway doctor")?, "off     it is off (cache.enabled)");

    let unprivileged = command(&format!("{AS_NOBODY} giveway doctor")).output()?;
    assert!(!unprivileged.status.success());
    assert_contains(&String::from_utf8(unprivileged.stdout)?, "Remedy: use sudo");
    Ok(())
}
