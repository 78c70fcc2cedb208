//! Each link's bounds for batch. Between them the kernel follows online traffic, within milliseconds.

use std::collections::BTreeMap;

use giveway_api::{ALL_BATCH, Action, Evidence, LinkUse, Signal};

use crate::engine::{Context, Harm, Policy, Proposal, rank};
use crate::model::{Cap, LinkLimit, Shaping};
use crate::text::rate;
use crate::{config, wire};

/// Batch is said to yield from when it uses half its allowance, until it has not for this long.
const LINGER_MS: u64 = 10_000;
/// Of what the ceiling leaves, a quiet link keeps one part in this free.
const QUIET_PARTS: u64 = 4;
const WAYS: [(&str, &str); 2] = [("sent", "sending"), ("received", "receiving")];

/// Until when each link yields, in each direction.
#[derive(Default)]
pub struct NetworkPolicy(BTreeMap<(String, usize), u64>);

impl Policy for NetworkPolicy {
    fn plan(&mut self, context: &Context, _: &[Harm]) -> Proposal {
        let mut proposal = Proposal::default();
        self.share(&context.config.network, context, &mut proposal);
        proposal
    }
}

impl NetworkPolicy {
    fn share(
        &mut self,
        config: &config::NetworkConfig,
        context: &Context,
        proposal: &mut Proposal,
    ) {
        let (snapshot, mut yielding) = (context.snapshot, BTreeMap::new());
        let per_second = |bytes: u64| (bytes as f64 / snapshot.seconds()) as u64;
        for (link, way) in snapshot.links.iter().flat_map(|link| [(link, 0), (link, 1)]) {
            let (lane, key, (past, doing)) =
                (&link.lanes[way], (link.name.clone(), way), WAYS[way]);
            let (online, before) = (per_second(lane.online_bytes), self.0.remove(&key));
            let is_held = lane
                .allowance_bytes
                .is_some_and(|allowance| 2 * per_second(lane.batch_bytes) >= allowance);
            let until = if is_held {
                Some(context.now + LINGER_MS)
            } else {
                before.filter(|&until| context.now < until)
            };
            if is_held && before.is_none() {
                let culprits = rank(snapshot, |job| job.network_bytes[way] as f64).1;
                let evidence = wire!(Evidence {
                    signal: Signal::OnlineTraffic,
                    device: Some(link.name.clone()),
                    measured: online as f64,
                    culprits: culprits
                });
                proposal.reasons.add_decision(
                    Action::YieldLink,
                    None,
                    format!("batch yields {} for {doing}", link.name),
                    Some(&evidence),
                );
            } else if until.is_none() && before.is_some() {
                proposal.reasons.add_decision(
                    Action::ReleaseLink,
                    None,
                    format!("batch is no longer held back on {} for {doing}", link.name),
                    None,
                );
            }
            if let Some(allowance) = lane.allowance_bytes.filter(|_| until.is_some()) {
                proposal.reasons.add_restraint(
                    Action::YieldLink,
                    ALL_BATCH,
                    format!("{doing} on {} held to {}", link.name, rate(allowance)),
                );
            }
            yielding.extend(until.map(|until| (key, until)));
            proposal.resources.links.push(wire!(LinkUse {
                name: link.name.clone(),
                direction: past.to_owned(),
                rate_bytes: link.rate_bytes,
                online_bytes: online,
                batch_bytes: per_second(lane.batch_bytes),
                allowance_bytes: lane.allowance_bytes,
            }));
        }
        self.0 = yielding;
        let limit = |link: &crate::model::snapshot::Link| {
            let [ceiling, floor] =
                [config.ceiling, config.floor].map(|part| (link.rate_bytes as f64 * part.0) as u64);
            // A service's first request must not meet a queue that batch has built meanwhile.
            let quiet = link.rate_bytes - link.rate_bytes.saturating_sub(ceiling) / QUIET_PARTS;
            let quiet = (!snapshot.services.is_empty()).then_some(quiet);
            (link.name.clone(), LinkLimit { ceiling, floor, quiet, is_paced: link.is_paced })
        };
        let cap = |cap: &config::CapConfig| Cap {
            prefixes: cap.prefixes.iter().map(|prefix| prefix.0).collect(),
            rate: cap.rate.0,
        };
        let is_needed = config.enabled && !snapshot.links.is_empty() && !snapshot.pools.is_empty();
        proposal.limits.network = is_needed.then(|| Shaping {
            links: snapshot.links.iter().map(limit).collect(),
            caps: config.caps.iter().map(cap).collect(),
        });
    }
}
