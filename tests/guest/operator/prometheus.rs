//! The metrics, the rules and the dashboard, under a real Prometheus.

use serde_json::Value;

use super::*;

fn query(expression: &str) -> Result<Vec<Value>> {
    let expression = expression.replace("$instance", ".*").replace("$__rate_interval", "1m");
    let mut curl = command(
        "curl -sS --noproxy * --fail-with-body http://127.0.0.1:9090/api/v1/query --data-urlencode",
    );
    let answer: Value = serde_json::from_str(&output_of(curl.arg(format!("query={expression}")))?)?;
    Ok(serde_json::from_value(answer["data"]["result"].clone())?)
}

#[test]
fn promtool_accepts_the_metrics() -> Result<()> {
    installed()?;
    let (service, _process) = hostile_service()?;
    service.set("cpu.max", "50000")?;
    output_of(&mut service.command("dd if=/dev/vda of=/dev/null iflag=direct bs=4k count=7")?)?;
    let page = sh("curl -sS --noproxy '*' http://127.0.0.1:9723/metrics | tee page")?;
    assert_contains(&page, "giveway_io_bytes_total{cgroup=\"/a\\\"'<b>");
    assert_eq!(sh("promtool check metrics <page 2>&1 || echo refused")?, "");
    Ok(())
}

#[test]
#[ignore = "in the long form only"]
fn prometheus_scrapes_them_and_answers_the_dashboard() -> Result<()> {
    installed()?;
    let (service, _process) = hostile_service()?;
    service.set("cpu.max", "90000")?;
    let batch = labelled("batch", Class::Batch)?;
    let _loads = (
        batch.load("scribble 1 /dev/shm/scratch")?,
        service.load("read /dev/vda --threads 10 --rate 5 --seconds 600")?,
    );
    let serve = "exec prometheus --config.file /usr/share/giveway/prometheus.yml --web.listen-address 127.0.0.1:9090 2>prometheus.log";
    let _prometheus = Process::start(&mut shell(serve)?)?;
    wait_until("three scrapes", || {
        Ok(query("sum_over_time(up[5m]) >= 3").is_ok_and(|found| found.len() == 1))
    })?;
    let named = query(r#"giveway_cgroup_info{class="latency",cgroup=~"/a.*"}"#)?;
    assert_eq!(named[0]["metric"]["cgroup"], "/a\"'<b>\u{fffd}1b[2J\u{fffd}ff\\");
    let dashboard: Value = serde_json::from_str(&sh("cat /usr/share/giveway/dashboard.json")?)?;
    let panels = dashboard["panels"].as_array().into_iter().flatten();
    for target in panels.filter_map(|panel| panel["targets"].as_array()).flatten() {
        let expression = target["expr"].as_str().unwrap_or_default();
        // This guest has no link and no reporter. Their own tests hold that those names are served.
        // Only giveway's scheduler counts periods.
        let may_be_empty =
            ["giveway_link_", "giveway_cluster_"].iter().any(|name| expression.contains(name))
                || expression.contains("giveway_cpu_periods_total") && loaded_scheduler().is_none();
        assert!(!query(expression)?.is_empty() || may_be_empty, "{expression} has no answer");
    }
    Ok(())
}
