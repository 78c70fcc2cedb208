//! Who is believed, and who may look.

use giveway_lab::cluster::{Authority, Daemon};

use super::*;

impl Fixture {
    fn ask(&self, route: &str, credentials: &str, body: Option<&str>) -> Result<(u16, String)> {
        let arguments = format!("--cacert {} {credentials}", self.file("ca.crt"));
        giveway_lab::cluster::curl(&format!("{}{route}", self.reporters[0].url), &arguments, body)
    }

    fn certificate(&self, authority: &Authority, file: &str, names: &str) -> Result<String> {
        authority.issue(file, names)?;
        Ok(format!("--cert {0}.crt --key {0}.key", self.file(file)))
    }
}

#[test]
fn a_forged_replayed_oversized_or_malformed_report_is_refused_and_changes_nothing() -> Result<()> {
    let fixture = Fixture::new(json!({ "fleet": { "stale_after": "10m" } }))?;
    fixture.add_node("victim", json!({}))?;
    fixture.add_node("rogue", json!({}))?;
    let job = fixture.run_pod("job", "victim", batch_resources(100, 100))?;
    fixture.report("victim", lending(9000))?;
    fixture.links.silence("victim");
    let [own, rogue] = ["victim", "rogue"].map(|node| fixture.links.credentials(node));
    let send = |credentials: &str, body: &str| fixture.ask("/v1/report", credentials, Some(body));
    let captured =
        report_request("victim", &fixture.links.reply("victim")["ticket"], &lending(5000));
    let reply: Value = serde_json::from_str(&send(&own, &captured)?.1)?;
    let reply: Value = serde_json::from_str(
        &send(&own, &report_request("victim", &reply["ticket"], &lending(1000)))?.1,
    )?;
    fixture.until_advertised("victim", 950)?;

    // Each of these has the right ticket, and would evict the job if it were believed.
    let harmful =
        report_request("victim", &reply["ticket"], &json!({ "version": 1, "removals": [job] }));
    let bound = "--bound-object-kind Node --bound-object-name victim";
    let [head, claims, _] = own.split('.').collect::<Vec<_>>()[..] else { panic!("{own}") };
    let spliced = format!("{head}.{claims}.{}", rogue.rsplit('.').next().unwrap_or_default());
    let (trusted, foreign) =
        (&fixture.plane().authority, Authority::new(fixture.plane().dir(), "foreign")?);
    for (what, credentials, status) in [
        ("no credentials", String::new(), 401),
        ("another node's token", rogue.clone(), 403),
        ("another token's signature", spliced, 401),
        ("no signature", format!("-H 'Authorization: Bearer eyJhbGciOiJub25lIn0.{claims}.'"), 401),
        ("another audience", fixture.plane().token(&format!("giveway-link {bound}"))?, 401),
        (
            "another account",
            fixture.plane().token(&format!("giveway-reporter --audience giveway {bound}"))?,
            401,
        ),
        (
            "a token bound to nothing",
            fixture.plane().token("giveway-link --audience giveway")?,
            401,
        ),
        ("another node's certificate", fixture.certificate(trusted, "rogue", "DNS:rogue")?, 403),
        ("another authority", fixture.certificate(&foreign, "fake", "DNS:victim")?, 0),
    ] {
        assert_eq!(send(&credentials, &harmful)?.0, status, "{what}");
    }
    let padded = format!("{harmful}{}", " ".repeat(256 << 10));
    let chunked = format!("{own} -H 'Transfer-Encoding: chunked' -H 'Expect: 100-continue'");
    for (body, status, complaint) in [
        (captured, 409, "ticket"),
        (harmful[..harmful.len() - 1].to_owned(), 400, "EOF"),
        (harmful.replace(r#""version":1"#, r#""version":2"#), 400, "version 1, not 2"),
        (harmful.replace("it harms web", &"x".repeat(9000)), 400, "768 bytes"),
        (report_request("victim", &reply["ticket"], &lending(u64::MAX)), 400, "100,000 CPUs"),
        ("[".repeat(100_000), 400, ""),
    ] {
        let answer = send(&own, &body)?;
        assert!(answer.0 == status && answer.1.contains(complaint), "{answer:?}");
    }
    assert_eq!(send(&format!("{own} -H 'Expect: 100-continue'"), &padded)?.0, 413);
    // The reporter hangs up in the midst of this one, so its answer may be lost.
    assert!([413, 100, 0].contains(&send(&chunked, &padded)?.0));
    let metrics = fixture.reporters[0].metrics()?;
    assert_contains(&metrics, r#"reports_total{outcome="oversized"} 2"#);
    let status = fixture.reporters[0].status()?;
    assert_eq!(
        (
            status["nodes"].as_array().map(Vec::len),
            &status["nodes"][0]["reclaimable"]["cpu_millis"]
        ),
        (Some(1), &json!(1000))
    );
    assert_eq!(
        (fixture.offer("victim")?, fixture.is_leaving("job")?),
        ((950, "Lending".into()), false)
    );

    // The ticket was good all along, and a certificate serves as well as a token.
    assert_eq!(send(&fixture.certificate(trusted, "victim", "DNS:victim")?, &harmful)?.0, 200);
    fixture.event("job", "GivewayEvicted").map(drop)
}

#[test]
fn a_flood_is_refused_and_holds_up_no_other_node() -> Result<()> {
    let fixture = Fixture::new(json!({}))?;
    fixture.add_node("loud", json!({}))?;
    fixture.add_node("quiet", json!({}))?;
    let loud = fixture.links.credentials("loud");
    let flood = || {
        fixture.ask(
            "/v1/report?[1-60]",
            &loud,
            Some(&report_request("loud", &Value::Null, &lending(1))),
        )
    };
    wait_until("a refusal", || Ok(flood()?.1.contains("too many requests")))?;
    fixture.report("quiet", lending(1000))?;
    assert_eq!(fixture.offer_when("quiet", "Lending")?, 950);
    Ok(())
}

#[test]
fn the_status_and_metrics_follow_rbac_and_the_charts_accounts_can_do_little() -> Result<()> {
    let fixture = Fixture::new(json!({}))?;
    fixture.plane().kubectl(&format!("create serviceaccount -n {NAMESPACE} watcher"))?;
    let watcher = fixture.plane().token("watcher")?;
    let statuses = |credentials| {
        ["/v1/status", "/metrics"]
            .map(|route| fixture.ask(route, credentials, None).map(|a| a.0).ok())
    };
    assert_eq!(
        ["", "-H 'Authorization: Bearer x'", &watcher].map(statuses),
        [401, 401, 403].map(|code| [Some(code); 2])
    );
    fixture.plane().kubectl(&format!("create clusterrolebinding watcher --clusterrole giveway-viewer --serviceaccount {NAMESPACE}:watcher"))?;
    wait_until("the watcher to be let in", || Ok(statuses(&watcher) == [Some(200); 2]))?;

    for (account, action) in [
        ("link", "patch nodes --subresource status"),
        ("link", "create pods --subresource eviction"),
        ("reporter", "patch nodes"),
        ("reporter", "delete pods"),
        ("reporter", "get secrets -n giveway"),
    ] {
        let mut ask = fixture.plane().admin(&format!(
            "kubectl auth can-i {action} --as system:serviceaccount:{NAMESPACE}:giveway-{account}"
        ));
        assert_eq!(ask.output()?.stdout, b"no\n", "{account} may {action}");
    }
    Ok(())
}

#[test]
fn without_kubernetes_a_link_proves_itself_by_certificate() -> Result<()> {
    let fixture = Fixture::new(json!({}))?;
    let (dir, authority) = (fixture.plane().dir(), &fixture.plane().authority);
    authority.issue("alone", "IP:127.0.0.1")?;
    authority.issue("host-1", "DNS:Host-1.example.org")?;
    let reporter =
        "giveway-cluster reporter --cert alone.crt --key alone.key --listen 127.0.0.1:9724";
    let refusal = |flags| {
        format!(
            "{:#}",
            output_of(&mut fixture.plane().admin(&format!("{reporter} {flags}"))).unwrap_err()
        )
    };
    assert_contains(&refusal(""), "no node could prove who it is");
    assert_contains(
        &refusal("--client-ca ca.crt --local-listen 0.0.0.0:9725"),
        "must be on loopback",
    );

    let _reporter = Daemon::start(dir, "alone", &format!("{reporter} --client-ca ca.crt"))?;
    let link = "giveway-cluster link --reporter https://127.0.0.1:9724 --ca ca.crt --cert host-1.crt --key host-1.key --socket no-agent";
    let _link = Daemon::start(dir, "link", &format!("{link} --node HOST-1.example.org"))?;
    let page = wait_for("the node to be listed", || {
        Ok(output_of(&mut fixture.plane().admin("giveway-cluster status"))
            .ok()
            .filter(|page| page.contains("host-1")))
    })?;
    assert_contains(&page, "NotAdmitting");
    assert_contains(&page, "the agent is not running");
    Ok(())
}

#[test]
fn where_the_signing_keys_cannot_be_read_the_api_server_judges_each_token() -> Result<()> {
    let mut fixture = Fixture::new(json!({}))?;
    fixture.add_node("reviewed", json!({}))?;
    fixture.plane().kubectl(
        "delete --ignore-not-found clusterrolebinding system:service-account-issuer-discovery",
    )?;
    let rules = &mut fixture.plane().get("clusterrole giveway-reporter")?["rules"];
    rules.as_array_mut().context("no rules")?.retain(|rule| !rule.to_string().contains("jwks"));
    let patch = json!({ "rules": rules });
    fixture.plane().kubectl(&format!(
        "patch clusterrole giveway-reporter --field-manager helm -p '{patch}'"
    ))?;
    fixture.reporters[0].daemon.process.stop()?;
    fixture.reporters[0] = Reporter::of_chart(fixture.plane(), 0, "")?;

    fixture.report("reviewed", lending(1000))?;
    assert_eq!(fixture.offer_when("reviewed", "Lending")?, 950);
    assert_contains(&fixture.reporters[0].daemon.log(), "cannot fetch the keys");
    let bound = "--bound-object-kind Node --bound-object-name reviewed";
    for token in [
        format!("giveway-link {bound}"),
        format!("giveway-reporter --audience giveway {bound}"),
        "giveway-link --audience giveway".into(),
    ] {
        let body = report_request("reviewed", &Value::Null, &lending(1));
        assert_eq!(
            fixture.ask("/v1/report", &fixture.plane().token(&token)?, Some(&body))?.0,
            401,
            "{token}"
        );
    }
    fixture.plane().kubectl("delete clusterrole giveway-reporter").map(drop)
}

#[test]
fn a_client_that_also_has_the_slow_key_exchange_gets_a_quick_one() -> Result<()> {
    let fixture = Fixture::new(json!({}))?;
    let address = fixture.reporters[0].url.trim_start_matches("https://");
    let client = format!("openssl s_client -connect {address} -groups X25519:P-256:P-384");
    assert_contains(&output_of(&mut fixture.plane().admin(&client))?, "Temp Key: X25519");
    Ok(())
}
