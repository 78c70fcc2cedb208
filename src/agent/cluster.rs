//! The agent's side of its talk with `giveway-cluster link`.

use std::sync::mpsc::Sender;

use giveway_api::{Mode, NodeReport, Policy, Removal, Response, Signal, VERSION};

use super::control::Control;
use super::format;
use crate::model::Tree;
use crate::wire;

/// Keeps a report small. The rest follow as these go.
const REMOVALS_MAX: usize = 64;

#[derive(Default)]
pub struct Cluster {
    pub policy: Policy,
    /// Those who are waiting for the next round.
    pub waiting: Vec<Sender<Response>>,
}

impl Cluster {
    pub fn report(&mut self, control: &Control, tree: &Tree, mode: Mode, dry_run: bool) {
        let (plan, vitals) = (&control.plan, control.controller.vitals());
        let worst_ns = |signal| {
            let readings = vitals.iter().flat_map(|service| &service.signals);
            readings.filter(|e| e.signal == signal).map(|e| (e.measured * 1e9) as u64).max()
        };
        let removals = plan.evictions.iter().take(REMOVALS_MAX).map(|eviction| {
            let service = eviction.evidence.service.as_deref();
            let node =
                service.and_then(|path| tree.iter().find(|node| node.path.as_os_str() == path));
            wire!(Removal {
                cgroup: eviction.cgroup.clone(),
                id: eviction.id,
                is_harmful: service.is_some(),
                why: format::cause(
                    &eviction.evidence,
                    node.and_then(|node| node.name.as_deref()).or(service)
                ),
            })
        });
        let report = wire!(NodeReport {
            version: VERSION,
            mode: mode,
            dry_run: dry_run,
            reclaimable: plan.reclaimable(),
            not_admitting_because: plan.not_admitting_because.clone(),
            suffering: plan.is_suffering,
            runq_p99_ns: worst_ns(Signal::RunqP99),
            io_p99_ns: worst_ns(Signal::IoP99),
            removals: removals.collect(),
            policy_id: self.policy.id.clone(),
        });
        for reply in self.waiting.drain(..) {
            let _ = reply.send(Response::Report(Box::new(report.clone())));
        }
    }
}
