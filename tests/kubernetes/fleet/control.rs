//! What the reporter writes, and whom it evicts.

use super::*;

fn asking(removals: &[&Value]) -> Value {
    json!({ "version": 1, "not_admitting_because": "batch has harmed a service", "removals": removals })
}

#[test]
fn a_silent_node_falls_to_what_its_pods_hold_and_a_steady_one_is_not_written() -> Result<()> {
    let fixture = Fixture::new(json!({ "fleet": { "stale_after": "10s" } }))?;
    for node in ["steady", "silent", "stranger"] {
        fixture.add_node(node, json!({}))?;
    }
    for node in ["steady", "silent"] {
        fixture.report(node, lending(4000))?;
        assert_eq!(fixture.offer_when(node, "Lending")?, 3800);
    }
    fixture.run_pod("job", "silent", batch_resources(700, 700))?;
    fixture.links.silence("silent");
    fixture.report("steady", lending(3900))?;
    assert_eq!(fixture.offer_when("silent", "Stale")?, 700);
    assert_eq!(fixture.event("silent", "GivewayStale")?, "the node has stopped reporting");
    assert_eq!(fixture.offer("stranger")?, (0, String::new()));
    let metrics = fixture.reporters[0].metrics()?;
    for line in [
        r#"node_writes_total{outcome="done"} 3"#,
        r#"nodes{pool="",state="Stale"} 1"#,
        r#"reclaimable_cpus{pool=""} 3.9"#,
    ] {
        assert_contains(&metrics, line);
    }
    fixture.plane().kubectl("delete pod job --force")?;
    fixture.until_advertised("silent", 0)
}

#[test]
fn only_the_askers_own_batch_pods_are_evicted_within_their_budgets_and_the_cap() -> Result<()> {
    let fixture = Fixture::new(json!({ "fleet": { "evictions_per_minute": 2 } }))?;
    fixture.add_node("asker", json!({}))?;
    fixture.add_node("other", json!({}))?;
    let batch = |name, node| fixture.run_pod(name, node, batch_resources(100, 100));
    let [first, guarded, third] =
        [batch("first", "asker")?, batch("guarded", "asker")?, batch("third", "asker")?];
    let (service, elsewhere) =
        (fixture.run_pod("service", "asker", json!({}))?, batch("elsewhere", "other")?);
    fixture.protect("guarded")?;

    fixture.report("asker", asking(&[&service, &elsewhere, &guarded, &first]))?;
    assert_eq!(fixture.event("first", "GivewayEvicted")?, "Evicted from asker: it harms web");
    assert_contains(&fixture.event("guarded", "GivewayEvictionRefused")?, "disruption budget");
    assert!(!fixture.is_leaving("guarded")?);
    fixture.plane().kubectl("delete pdb guarded")?;
    fixture.event("guarded", "GivewayEvicted")?;

    fixture.report("asker", asking(&[&service, &elsewhere, &third]))?;
    assert_contains(
        &fixture.reporters[0].status_page("")?,
        "Evictions in the last minute: 2 of at most 2",
    );
    sleep(2.0);
    let leaving = ["first", "guarded", "third", "service", "elsewhere"]
        .map(|pod| fixture.is_leaving(pod).ok());
    assert_eq!(leaving, [true, true, false, false, false].map(Some));

    let (page, queries) =
        (fixture.reporters[0].metrics()?, giveway_lab::checkout()?.join("deploy/monitoring"));
    let queries = std::fs::read_to_string(queries.join("dashboard.json"))?
        + &std::fs::read_to_string(queries.join("alerts.yml"))?;
    assert_eq!(
        giveway_common::metrics::missing_metrics(&queries, "giveway_cluster_", &page),
        [""; 0]
    );
    let mut promtool = std::process::Command::new("sh");
    promtool
        .args(["-c", r#"printf '%s\n' "$1" | "$0"/promtool check metrics"#])
        .arg(giveway_lab::cluster::fetched("observers")?);
    giveway_lab::command::output_of(promtool.arg(page))?;
    Ok(())
}

#[test]
fn pools_get_their_policy_a_bad_edit_changes_nothing_and_one_switch_drains() -> Result<()> {
    let pools = json!([{ "name": "web", "labels": "tier=web", "cpu_watermark": "60%", "policy": { "controller": { "grace": "1m" } } }]);
    let fixture = Fixture::new(json!({ "pool": pools }))?;
    fixture.add_node("web-1", json!({ "tier": "web" }))?;
    let policy = wait_for("a policy", || {
        Ok(fixture.report("web-1", lending(2000))?.get("policy").cloned())
    })?;
    assert_eq!(
        (&policy["cpu_watermark"], &policy["settings"]),
        (&json!(0.6), &json!("[controller]\ngrace = \"1m\"\n"))
    );
    assert_eq!(fixture.offer_when("web-1", "PolicyPending")?, 0);
    let mut report = lending(2000);
    report["policy_id"] = policy["id"].clone();
    fixture.report("web-1", report)?;
    assert_eq!(fixture.offer_when("web-1", "Lending")?, 1900);
    fixture.run_pod("job", "web-1", batch_resources(300, 300))?;
    fixture.run_pod("service", "web-1", json!({}))?;

    fixture.configure(json!({ "drain": true, "drian": true }))?;
    wait_until("a complaint", || {
        Ok(fixture.reporters[0].status_page("")?.contains("unknown field `drian`"))
    })?;
    assert_eq!(
        (fixture.offer("web-1")?.1.as_str(), fixture.is_leaving("job")?),
        ("Lending", false)
    );
    fixture.configure(json!({ "pool": pools, "drain": true }))?;
    assert_contains(&fixture.event("job", "GivewayEvicted")?, "drained");
    assert_eq!(
        (fixture.offer_when("web-1", "Draining")?, fixture.is_leaving("service")?),
        (300, false)
    );
    Ok(())
}

#[test]
fn when_many_nodes_suffer_none_takes_new_work() -> Result<()> {
    let fixture =
        Fixture::new(json!({ "fleet": { "degrade_nodes_min": 2, "degrade_for": "2s" } }))?;
    let mut suffering = lending(1000);
    (suffering["suffering"], suffering["runq_p99_ns"]) = (true.into(), 8_000_000.into());
    for (node, report) in
        [("well", lending(1000)), ("ill-1", suffering.clone()), ("ill-2", suffering)]
    {
        fixture.add_node(node, json!({}))?;
        fixture.report(node, report)?;
    }
    assert_eq!(fixture.offer_when("well", "FleetDegraded")?, 0);
    let page = fixture.reporters[0].status_page("")?;
    println!("{page}");
    assert_contains(&page, "Degraded: 2 of 3 nodes suffered at once");
    assert_contains(
        &fixture.reporters[0].metrics()?,
        r#"runq_p99_seconds{pool="",rank="worst"} 0.008"#,
    );
    fixture.report("ill-2", lending(1000))?;
    assert_eq!(fixture.offer_when("well", "Lending")?, 950);
    Ok(())
}

#[test]
fn another_system_that_writes_the_same_resources_is_not_fought() -> Result<()> {
    let fixture = Fixture::new(json!({}))?;
    // A Node that is created with nothing in it gets no managedFields, so its writers have no names.
    for (node, labels) in [("named", json!({ "a": "b" })), ("nameless", json!({}))] {
        fixture.add_node(node, labels)?;
        fixture.report(node, lending(1000))?;
        fixture.offer_when(node, "Lending")?;
    }
    let write = |node, amount: Value| {
        let patch = json!({ "status": { "capacity": { BATCH_CPU: amount }, "allocatable": { BATCH_CPU: amount } } });
        fixture.plane().kubectl(&format!(
            "patch node {node} --subresource status --field-manager koord-manager -p '{patch}'"
        ))
    };
    write("named", "7777".into())?;
    assert_eq!(fixture.offer_when("named", "OtherWriter")?, 7777);
    assert_contains(&fixture.event("named", "GivewayOtherWriter")?, "koord-manager");
    write("named", Value::Null)?;
    assert_eq!(fixture.offer_when("named", "Lending")?, 950);

    wait_until("giveway to stand back", || {
        write("nameless", "7777".into())?;
        Ok(fixture.offer("nameless")? == (7777, "OtherWriter".into()))
    })
}

#[test]
fn a_standby_takes_over_and_rebuilds_its_state_without_touching_a_node() -> Result<()> {
    let mut fixture = Fixture::new(json!({}))?;
    fixture.add_node("kept", json!({}))?;
    fixture.report("kept", lending(1000))?;
    fixture.offer_when("kept", "Lending")?;
    fixture.run_pod("job", "kept", batch_resources(400, 400))?;
    fixture.add_replica()?;
    wait_until("the standby to see the leader", || {
        Ok(format!("{:#}", fixture.reporters[1].status().unwrap_err()).contains("not the leader"))
    })?;

    // A leader that dies must first be waited out.
    if is_long() {
        fixture.reporters[0].daemon.kill()?
    } else {
        assert!(fixture.reporters[0].daemon.process.stop()?.success())
    }
    wait_until("the standby to hear the node", || {
        Ok(fixture.reporters[1]
            .status()
            .is_ok_and(|status| status["nodes"][0]["state"] == "Lending"))
    })?;
    assert!(!fixture.reporters[1].metrics()?.contains("node_writes"));
    fixture.report("kept", lending(0))?;
    assert_eq!(fixture.offer_when("kept", "NoSpareCapacity")?, 400);
    Ok(())
}

#[test]
fn a_running_pod_becomes_batch_when_its_qos_is_mapped() -> Result<()> {
    let fixture = Fixture::new(json!({}))?;
    fixture.add_node("asker", json!({}))?;
    fixture.report("asker", asking(&[&fixture.run_pod("plain", "asker", json!({}))?]))?;
    fixture.offer_when("asker", "NotAdmitting")?;
    assert!(!fixture.is_leaving("plain")?);
    fixture.configure(json!({ "kubernetes": { "qos": { "best_effort": "batch" } } }))?;
    fixture.event("plain", "GivewayEvicted").map(drop)
}
