//! Memory: batch is capped, reclaimed and killed first.

mod caps;
mod collect;
mod enforce;
mod oom_order;
pub mod policy;
mod stalls;
#[cfg(test)]
mod tests;

use anyhow::Result;
use giveway_api::Protection;

use crate::engine::protection::protection;
use crate::engine::{Change, Host, Resource, Sources};
use crate::kernel::worker::{DISK_TIMEOUT, Worker};
use crate::kernel::{Journal, View};
use crate::model::{Failure, Plan, Snapshot, Step};
use oom_order::{OomOrder, Scan};

pub struct Memory {
    oom_kills: collect::OomKills,
    oom_order: OomOrder,
    is_order_undone: bool,
    /// Reclaiming takes as long as writing pages out does.
    reclaimer: Worker,
}

impl Memory {
    pub fn new() -> Result<Memory> {
        // A pool that is still over its cap is asked again, so a backlog would take too much.
        let reclaimer = Worker::start("giveway-reclaim", 0, DISK_TIMEOUT)?;
        let (oom_kills, oom_order) = Default::default();
        Ok(Memory { oom_kills, oom_order, is_order_undone: true, reclaimer })
    }
}

impl Resource for Memory {
    fn probe(&self) -> Vec<Protection> {
        vec![protection("memory", Ok("batch is capped, reclaimed and killed first".into()))]
    }

    fn collect(&mut self, sources: &Sources, snapshot: &mut Snapshot) {
        collect::resident_memory(sources, snapshot);
        self.oom_kills.collect(sources.view, sources.workloads, snapshot);
    }

    fn recover(&mut self, host: &mut Host) {
        self.oom_order.recover(host.view, host.journal);
    }

    fn reconcile(&mut self, host: &mut Host, plan: &Plan) -> Vec<Failure> {
        let mut failures = enforce::reconcile(host, plan, &self.reclaimer);
        let unrestored = (!self.is_order_undone).then(|| "cannot restore oom_score_adj".to_owned());
        let cause = unrestored.or(self.oom_order.problem.clone().filter(|_| host.is_enforcing()));
        failures.extend(cause.map(|cause| Failure::new(Step::Memory, &anyhow::anyhow!(cause))));
        failures
    }

    fn resync(&mut self, host: &mut Host, change: Change) {
        match change {
            Change::Classes => {
                self.is_order_undone =
                    self.oom_order.reconcile_classes(host.view, host.is_enforcing())
            }
            Change::Arrivals(cgroups) => {
                cgroups.iter().for_each(|&id| self.oom_order.visit(host.view, id, Scan::Newcomers))
            }
            Change::Writes(_) => {}
            Change::Periodic => self.oom_order.resync_some(host.view),
        }
    }

    fn free_jobs(view: View, journal: &mut Journal) -> Result<()> {
        enforce::lift_caps(view, journal);
        Ok(())
    }
}
