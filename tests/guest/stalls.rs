//! Nothing outside the agent can stall its loop, or slip out of its sight.

use std::fs::{self, File};
use std::io::Write;
use std::os::fd::AsRawFd;
use std::os::unix::fs::OpenOptionsExt;

use crate::support::*;

#[test]
fn a_command_line_that_cannot_be_read_stops_no_rule_and_is_reported() -> Result<()> {
    no_agent();
    let (unit, _mounted) =
        (Cgroup::root().child("unit")?, Scratch::mount("mkfs.ext4 -qF", "noatime")?);
    fs::write("/mnt/page", [0; 4096])?;
    run("fsfreeze -f /mnt")?;
    let wedged = unit.load("wedge /mnt/page")?;
    let read = format!("timeout -s KILL 1 cat /proc/{}/cmdline", wedged.pid());
    wait_until("its command line to block", || Ok(run(&read).is_err()))?;

    let (_file, arguments) = config("[[rule]]\ncommand = 'sleep 601'\nclass = 'batch'")?;
    let mut agent = Agent::start(&arguments)?;
    let is_reported = || {
        Ok(agent
            .status()?
            .controller
            .problems
            .iter()
            .any(|text| text.contains("giveway-scan is stuck")))
    };
    wait_until("the report", is_reported)?;
    let job = unit.start("sleep 601")?;
    wait_until("a match", || Ok(oom_score_adj(&job)? == 1000))?;
    run("fsfreeze -u /mnt")?;
    wait_until("the report to go", || is_reported().map(|is| !is))?;
    stop_cleanly(&mut agent)
}

#[test]
fn a_log_that_nobody_reads_holds_up_neither_the_loop_nor_metrics_nor_a_stop() -> Result<()> {
    no_agent();
    let batch = labelled("batch", Class::Batch)?;
    let _job = batch.load("hold 1")?;
    run("mkfifo /run/stalled-log")?;
    let mut pipe = File::options()
        .read(true)
        .write(true)
        .custom_flags(libc::O_NONBLOCK)
        .open("/run/stalled-log")?;
    while pipe.write(&[0; 4096]).is_ok() {}
    let (file, arguments) = config("")?;
    let mut agent = Agent::start_with(command(&format!(
        "sh -c 'exec giveway run {arguments} 2>/run/stalled-log'"
    )))?;
    fs::write(&file, closed_window()?)?;
    agent.reload()?;
    wait_until("the freeze", || is_frozen(&batch))?;
    assert_contains(&run("curl -sf --noproxy '*' http://127.0.0.1:9723/metrics")?, "giveway_");
    stop_cleanly(&mut agent)?;
    assert!(!is_frozen(&batch)?);
    Ok(())
}

#[test]
fn a_job_too_deep_for_a_path_is_controlled_like_any_other() -> Result<()> {
    no_agent();
    let (batch, name) = (labelled("batch", Class::Batch)?, "d".repeat(250));
    let within = |dir: &File, name: &str| format!("/proc/self/fd/{}/{name}", dir.as_raw_fd());
    let (_file, arguments) = config(&closed_window()?)?;
    let (mut agent, mut dirs) = (Agent::start(&arguments)?, vec![File::open(batch.dir())?]);
    for level in 0..20 {
        fs::create_dir(within(&dirs[level], &name))?;
        dirs.push(File::open(within(&dirs[level], &name))?);
    }
    let mut job = Cgroup::root().load("hold 1")?;
    fs::write(within(&dirs[20], "cgroup.procs"), job.pid().to_string())?;
    let state = || {
        let freeze = fs::read_to_string(within(&dirs[20], "cgroup.freeze"))?;
        anyhow::Ok((
            freeze == "1\n",
            oom_score_adj(&job)? == 1000,
            io_priority(job.pid())? == "idle",
        ))
    };
    wait_until("it to be held back", || Ok(state()? == (true, true, true)))?;
    assert!(agent.process.stop()?.success(), "{}", agent.log());
    assert_eq!(state()?, (false, false, false));
    job.stop()?;
    dirs[..20].iter().rev().try_for_each(|dir| Ok(fs::remove_dir(within(dir, &name))?))
}
