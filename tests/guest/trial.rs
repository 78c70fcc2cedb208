//! `giveway trial`: how it stops, and what it restores. Its verdicts on a real server are in `proofs`.

use crate::support::*;

const PAGE: &str = "/run/trial.html";

#[test]
fn it_stops_at_the_harm_limit_of_a_services_own_series_and_lets_batch_go_on() -> Result<()> {
    let _agent = agent()?;
    let (service, job) = (labelled("<b>service", Class::Latency)?, labelled("job", Class::Batch)?);
    let _work = (service.load("hold 1")?, job.load("hold 1")?);
    let url = serve_lag(&job, |runs| if runs { 9 } else { 1 })?;
    let trial = format!("giveway trial /<b>service --period 6s --out {PAGE} --url {url} --series");
    let result = json_of(&format!("{trial} lag --json"))?;
    assert_eq!(result["verdict"], "harm", "{result}");
    assert_contains(&result["stopped_because"].to_string(), "past the harm limit of 2.00");
    assert_within("its seconds", result["seconds"].as_f64().unwrap_or_default(), 19.0..22.0);
    assert!(!is_frozen(&job)? && !std::path::Path::new(crate::selftest::SANDBOX).exists());
    let page = std::fs::read_to_string(PAGE)?;
    assert!(
        page.contains("Harm: batch slows /&lt;b&gt;service") && page.contains("<svg"),
        "{page}"
    );

    assert_contains(&refusal(&format!("{trial} other")), "no series other");
    assert_contains(&refusal("giveway trial /job"), "batch itself");
    assert_contains(&refusal("giveway trial /job --out /etc/passwd"), "is not a trial");
    Ok(())
}

#[test]
#[ignore = "in the long form only"]
fn batch_goes_on_after_ctrl_c_and_after_sigkill_even_if_the_agent_only_observes() -> Result<()> {
    no_agent();
    let (service, job) = (labelled("service", Class::Latency)?, labelled("job", Class::Batch)?);
    let (_work, mut agent) =
        ((service.load("hold 1")?, job.load("hold 1")?), Agent::start("--observe")?);
    for signal in [Signal::SIGINT, Signal::SIGKILL] {
        let mut trial = command(&format!("giveway trial /service --out {PAGE}"));
        let mut trial = Process::start(trial.stdout(std::process::Stdio::piped()))?;
        wait_until("the pause", || is_frozen(&job))?;
        trial.signal(signal)?;
        if signal == Signal::SIGINT {
            assert_eq!(
                trial.line()?.trim(),
                "Not enough data on /service: too few periods were completed."
            );
            assert!(trial.wait()?.success() && !is_frozen(&job)?);
        }
        wait_until("batch to go on", || Ok(!is_frozen(&job)?))?;
    }
    run(&format!("rmdir {0}/batch {0}", crate::selftest::SANDBOX))?;
    stop_cleanly(&mut agent)
}
