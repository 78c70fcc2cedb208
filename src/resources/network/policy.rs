//! Each link's bounds for batch. Between them the kernel follows online traffic, within milliseconds.

use std::collections::BTreeMap;

use giveway_api::{ALL_BATCH, Action, Evidence, LinkUse, Signal};
use serde::{Deserialize, Serialize};

use super::config::{CapConfig, NetworkConfig};
use crate::engine::{Context, Harm, Policy, Proposal, rank};
use crate::model::snapshot::Link;
use crate::model::{Cap, LinkLimit, Shaping, Snapshot, TrafficDirection};
use crate::text::rate;
use crate::wire;

/// Batch is said to yield from when it uses half its allowance, until it has not for this long.
const LINGER_MS: u64 = 10_000;
/// Of what the ceiling leaves, a quiet link keeps one part in this free.
const QUIET_PARTS: u64 = 4;

#[derive(Default, Serialize, Deserialize)]
pub struct NetworkPolicy {
    /// Until when batch is said to yield, by link and direction.
    yielding: BTreeMap<(String, TrafficDirection), u64>,
}

impl Policy for NetworkPolicy {
    fn plan(&mut self, context: &Context, _: &[Harm]) -> Proposal {
        let (mut before, mut out) = (std::mem::take(&mut self.yielding), Proposal::default());
        for link in &context.snapshot.links {
            for direction in TrafficDirection::ALL {
                let key = (link.name.clone(), direction);
                let until = report(link, direction, before.remove(&key), context, &mut out);
                self.yielding.extend(until.map(|until| (key, until)));
            }
        }
        out.limits.network = shaping(context.config.section(), context.snapshot);
        out
    }
}

/// Says what one direction of a link carries. Takes and returns until when batch is said to yield it.
fn report(
    link: &Link,
    direction: TrafficDirection,
    before: Option<u64>,
    context: &Context,
    out: &mut Proposal,
) -> Option<u64> {
    let (Context { now, snapshot, .. }, name, traffic) =
        (*context, &link.name, &link.lanes[direction]);
    let (past, doing) = match direction {
        TrafficDirection::Sent => ("sent", "sending"),
        TrafficDirection::Received => ("received", "receiving"),
    };
    let per_second = |bytes: u64| (bytes as f64 / snapshot.seconds()) as u64;
    let (online, batch) = (per_second(traffic.online_bytes), per_second(traffic.batch_bytes));
    let is_limited = traffic.allowance_bytes.is_some_and(|allowance| 2 * batch >= allowance);
    let until =
        if is_limited { Some(now + LINGER_MS) } else { before.filter(|&until| now < until) };
    if is_limited && before.is_none() {
        let evidence = wire!(Evidence {
            signal: Signal::OnlineTraffic,
            device: Some(name.clone()),
            measured: online as f64,
            culprits: rank(snapshot, |job| job.network_bytes[direction] as f64).1,
        });
        let detail = format!("batch yields {name} for {doing}");
        out.reasons.add_decision(Action::YieldLink, None, detail, Some(&evidence));
    } else if until.is_none() && before.is_some() {
        let detail = format!("batch is no longer held back on {name} for {doing}");
        out.reasons.add_decision(Action::ReleaseLink, None, detail, None);
    }
    if let Some(allowance) = traffic.allowance_bytes.filter(|_| until.is_some()) {
        let detail = format!("{doing} on {name} held to {}", rate(allowance));
        out.reasons.add_restraint(Action::YieldLink, ALL_BATCH, detail);
    }
    out.resources.links.push(wire!(LinkUse {
        name: name.clone(),
        direction: past.to_owned(),
        rate_bytes: link.rate_bytes,
        online_bytes: online,
        batch_bytes: batch,
        allowance_bytes: traffic.allowance_bytes,
    }));
    until
}

fn shaping(config: &NetworkConfig, snapshot: &Snapshot) -> Option<Shaping> {
    let limit = |link: &Link| {
        let [ceiling, floor] =
            [config.ceiling, config.floor].map(|part| (link.rate_bytes as f64 * part.0) as u64);
        // A service's first request must not meet a queue that batch has built meanwhile.
        let quiet = link.rate_bytes - link.rate_bytes.saturating_sub(ceiling) / QUIET_PARTS;
        let quiet = (!snapshot.services.is_empty()).then_some(quiet);
        (link.name.clone(), LinkLimit { ceiling, floor, quiet, is_paced: link.is_paced })
    };
    let cap = |cap: &CapConfig| Cap {
        prefixes: cap.prefixes.iter().map(|prefix| prefix.0).collect(),
        rate: cap.rate.0,
    };
    let is_needed =
        config.enabled && !snapshot.links.is_empty() && snapshot.io_pools().next().is_some();
    is_needed.then(|| Shaping {
        links: snapshot.links.iter().map(limit).collect(),
        caps: config.caps.iter().map(cap).collect(),
    })
}
