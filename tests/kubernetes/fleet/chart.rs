//! What the chart renders on each platform, and what is left after it.

use super::*;

#[test]
fn each_platform_gets_what_it_demands_and_a_trial_gets_no_webhook() -> Result<()> {
    let fixture = Fixture::new(json!({}))?;
    let render = |flags: &str| {
        let chart = giveway_lab::checkout()?.join("deploy/chart");
        let text = output_of(
            fixture
                .plane()
                .admin(&format!("helm template other -n default --kube-version 1.34 {flags}"))
                .arg(chart),
        )?;
        std::fs::write(fixture.file("rendered.yaml"), &text)?;
        fixture.plane().kubectl("create --dry-run=server -f rendered.yaml").map(|_| text)
    };
    let parts = ["MutatingWebhook", "ResourceQuota", "scc:privileged", "runAsUser"];
    for (flags, expected) in [
        ("", [true, false, false, true]),
        ("--set agent.args={--observe}", [false, false, false, true]),
        ("--api-versions networking.gke.io/v1", [true, true, false, true]),
        ("--api-versions security.openshift.io/v1", [true, false, true, false]),
    ] {
        let text = render(flags)?;
        assert_eq!(parts.map(|part| text.contains(part)), expected, "{flags}");
    }
    Ok(())
}

#[test]
fn allocatable_that_has_lost_its_capacity_is_withdrawn_too() -> Result<()> {
    let fixture = Fixture::new(json!({}))?;
    fixture.add_node("left", json!({}))?;
    let patch =
        json!({ "status": { "capacity": { "cpu": "1" }, "allocatable": { BATCH_CPU: "7777" } } });
    fixture.plane().kubectl(&format!("patch node left --subresource status -p '{patch}'"))?;
    fixture.report("left", lending(0))?;
    assert_eq!(fixture.offer_when("left", "NoSpareCapacity")?, 0);
    Ok(())
}

#[test]
#[ignore = "in the long form only"]
fn an_uninstall_waits_for_budgets_and_leaves_another_systems_nodes_alone() -> Result<()> {
    let mut fixture = Fixture::new(json!({}))?;
    for node in ["own", "theirs"] {
        fixture.add_node(node, json!({ "a": "b" }))?;
        fixture.report(node, lending(1000))?;
        fixture.offer_when(node, "Lending")?;
        fixture.run_pod(&format!("on-{node}"), node, batch_resources(100, 100))?;
    }
    let patch = json!({ "status": { "capacity": { BATCH_CPU: "7777" }, "allocatable": { BATCH_CPU: "7777" } } });
    fixture.plane().kubectl(&format!(
        "patch node theirs --subresource status --field-manager koord-manager -p '{patch}'"
    ))?;
    fixture.run_pod("service", "own", json!({}))?;
    fixture.protect("on-own")?;
    // It is no pod, so the uninstall cannot stop it.
    fixture.reporters[0].daemon.process.stop()?;

    let plane = fixture.plane();
    let uninstall = |seconds| {
        output_of(&mut plane.admin(&format!(
            "env KUBECONFIG=giveway-reporter.conf giveway-cluster uninstall --timeout {seconds}"
        )))
    };
    let replicas = || {
        plane.kubectl(&format!(
            "get deployment -n {NAMESPACE} giveway-reporter -o jsonpath={{.spec.replicas}}"
        ))
    };
    let refusal = format!("{:#}", uninstall(8).unwrap_err());
    assert_contains(
        &refusal,
        "giveway stays installed: 1 batch pods still run, such as default/on-own",
    );
    assert_contains(&refusal, "disruption budget");
    assert_eq!(replicas()?, "2");

    plane.kubectl("delete pdb on-own")?;
    std::thread::scope(|scope| {
        let running = scope.spawn(|| uninstall(200));
        wait_until("the eviction", || plane.is_leaving("on-own"))?;
        // As its kubelet would.
        plane.kubectl("delete pod on-own --force")?;
        running.join().expect("it does not panic")
    })?;
    assert_eq!(replicas()?, "0");
    assert!(!plane.get("node own")?["status"].to_string().to_lowercase().contains("batch"));
    assert_eq!(fixture.offer("theirs")?, (7777, String::new()));
    assert!(!fixture.is_leaving("on-theirs")? && !fixture.is_leaving("service")?);
    Ok(())
}
