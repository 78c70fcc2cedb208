//! Requests across a link that batch floods.

use std::collections::BTreeMap;
use std::fs;
use std::thread::sleep;
use std::time::Duration;

use anyhow::Result;
use giveway_api::Client;

use super::arm::{Arm, Fixture};
use super::workload::{Figure, Measurement};
use crate::rig::link::{Link, Route};

/// Longer than giveway waits before it counts a link as quiet.
const QUIET: Duration = Duration::from_secs(6);

/// The flood comes first, so the link has been quiet when the requests begin.
pub fn measure(
    fixture: &Fixture,
    route: Route,
    is_paced: bool,
    seconds: f64,
    seed: u32,
) -> Result<Measurement> {
    let link = Link::lay()?;
    if fixture.arm == Arm::Giveway {
        fs::create_dir_all("/etc/giveway")?;
        fs::write("/etc/giveway/config.toml", format!("{}pace = {is_paced}", Link::config()))?;
        Client::default().reload()?;
        link.await_shaper()?;
    }
    let flood = fixture.arm.has_batch().then(|| route.flood(&fixture.batch)).transpose()?;
    sleep(Duration::from_secs(1));
    let onset = route.ask(&fixture.online, 0.8, seed)?;
    let (beside, latencies) = route.share_during(|| route.ask(&fixture.online, seconds, seed))?;
    let mut quiet = 0.0;
    if flood.is_some() {
        sleep(QUIET);
        quiet = route.share_over(Duration::from_secs(1))?;
    }
    let figures = BTreeMap::from([
        (Figure::P50Us, latencies.p50_us()),
        (Figure::P99Us, latencies.p99_us()),
        (Figure::OnsetP99Us, onset.p99_us()),
        (Figure::BatchLinkPercent, 100.0 * beside),
        (Figure::QuietBatchLinkPercent, 100.0 * quiet),
    ]);
    Ok(Measurement { figures, latencies: Some(latencies) })
}
