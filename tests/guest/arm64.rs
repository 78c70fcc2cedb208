//! The packages and the image, made on an arm64 host from the programs that `tools/lib/build-arm64` has built.

use crate::support::*;

const BUILT: &str = "/usr/local/bin";

#[test]
fn the_packages_are_for_arm64_and_the_packaged_agent_loads_its_scheduler() -> Result<()> {
    no_agent();
    run(&format!("deploy/pack-deb /tmp/debs {BUILT}"))?;
    let version = env!("CARGO_PKG_VERSION");
    for name in ["giveway", "giveway-cluster"] {
        let deb = format!("/tmp/debs/{name}_{version}_arm64.deb");
        assert_contains(&run(&format!("dpkg-deb --field {deb} Depends"))?, "libc6 (>= ");
        run(&format!("dpkg-deb --extract {deb} /tmp/installed"))?;
        assert_contains(&run(&format!("/tmp/installed/usr/bin/{name} --version"))?, version);
    }
    let mut agent = Process::start(&mut command("/tmp/installed/usr/bin/giveway run"))?;
    wait_until("the scheduler", || Ok(loaded_scheduler().is_some()))?;
    assert!(agent.stop()?.success());
    Ok(())
}

#[test]
fn the_image_is_for_arm64_and_has_all_that_its_programs_load() -> Result<()> {
    no_agent();
    run(&format!(
        "deploy/pack-image giveway:1 /tmp/image.tar {BUILT}/giveway {BUILT}/giveway-cluster"
    ))?;
    assert_contains(&run("tar -xOf /tmp/image.tar config.json")?, r#""architecture":"arm64""#);
    run("sh -c 'mkdir /tmp/image && tar -xOf /tmp/image.tar layer.tar | tar -xC /tmp/image'")?;
    for name in ["giveway", "giveway-cluster"] {
        let printed = run(&format!("chroot /tmp/image /usr/bin/{name} --version"))?;
        assert_contains(&printed, env!("CARGO_PKG_VERSION"));
    }
    Ok(())
}
