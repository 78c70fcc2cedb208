//! Each mistake gets one clear message and a non-zero exit, and changes nothing.

use crate::support::*;

#[test]
fn a_bad_class_or_path_is_named() -> Result<()> {
    let _agent = agent()?;
    let job = Cgroup::root().child("job")?;
    for (line, message) in [
        ("giveway label job urgent", "latency, normal or batch"),
        ("giveway exec --class urgent -- true", "latency, normal or batch"),
        ("giveway label /no/such batch", "there is no cgroup /no/such"),
        ("giveway unlabel /no/such", "there is no cgroup /no/such"),
        ("giveway label /etc batch", "there is no cgroup /etc"),
        ("giveway label /job/cgroup.procs batch", "there is no cgroup"),
        ("giveway label '' batch", "path is empty"),
        ("giveway label / batch", "the whole host"),
    ] {
        assert_contains(&refusal(line), message);
    }
    assert_eq!(xattr::list(job.dir())?.count(), 0);
    Ok(())
}

#[test]
fn a_bad_config_is_named_with_its_line() -> Result<()> {
    let _agent = agent()?;
    let (_file, arguments) = config("[[rule]]\npath = \"/jobs\"\nclas = \"batch\"\n")?;
    let message = refusal(&format!("giveway run {arguments}"));
    assert_contains(&message, "line 3");
    assert_contains(&message, "`clas`");
    assert_contains(&refusal("giveway run --config /no/such.toml"), "/no/such.toml: No such file");
    Ok(())
}

#[test]
fn a_missing_privilege_is_named() -> Result<()> {
    let _agent = agent()?;
    let _job = Cgroup::root().child("job")?;
    for wrapper in [AS_NOBODY, "setpriv --bounding-set -sys_admin"] {
        for arguments in ["run", "label job batch", "unlabel job", "exec --class batch -- true"] {
            assert_contains(&refusal(&format!("{wrapper} giveway {arguments}")), "needs root");
        }
    }
    Ok(())
}

#[test]
fn a_second_copy_is_refused() -> Result<()> {
    let agent = agent()?;
    for line in ["giveway run", "giveway run --observe"] {
        assert_contains(
            &refusal(line),
            &format!("already running, as process {}", agent.process.pid()),
        );
    }
    assert_eq!(agent.status()?.agent.pid, agent.process.pid());
    Ok(())
}

#[test]
fn a_missing_cgroup_mount_is_named() -> Result<()> {
    let _agent = agent()?;
    let line = "unshare --mount sh -c 'umount -l /sys/fs/cgroup && exec giveway run'";
    assert_contains(&refusal(line), "cgroup v2 is not mounted");
    Ok(())
}
