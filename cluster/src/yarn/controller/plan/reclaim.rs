//! Which container must leave a NodeManager, and how.
//!
//! YARN counts a container as preempted only if it was killed for not fitting in its node. YARN
//! picks the container itself: the newest, and a master only when no other is left. A node is
//! therefore first shrunk until nothing new fits, and then set 1 MiB under its usage, once for each
//! container that must go.

use super::{NodeManagerEntry, Preemption, Resize, Step};
use crate::scheduler::{Context, Urgency};
use crate::yarn::YarnAmount;
use crate::yarn::api::{OvercommitTimeout, SchedulerSettings};
use crate::yarn::container::ContainerId;

/// Why a container must leave.
pub enum Reclaim<'a> {
    /// The node has asked for this one, for this reason.
    Request(ContainerId, &'a str),
    Drain,
    Excess,
}

impl Reclaim<'_> {
    pub fn urgency(&self) -> Urgency {
        if let Reclaim::Request(..) = self { Urgency::Request } else { Urgency::Drain }
    }

    fn why(&self) -> String {
        match self {
            Reclaim::Request(_, why) => why,
            Reclaim::Drain => "all batch work is being drained",
            Reclaim::Excess => "YARN holds more than the node lends",
        }
        .to_owned()
    }
}

impl NodeManagerEntry {
    pub(super) fn removal_requests(&self) -> impl Iterator<Item = (ContainerId, &str)> {
        let removals = self.desired.iter().flat_map(|desired| &desired.removals);
        removals.filter_map(|removal| {
            Some((ContainerId::in_path(&removal.cgroup)?, removal.why.as_str()))
        })
    }

    pub(super) fn reason_to_reclaim(
        &self,
        settings: &SchedulerSettings,
        ctx: &Context,
    ) -> Option<Reclaim<'_>> {
        // Never go under the minimum: a heartbeat could pass that size to the NodeManager, which
        // would then shut down.
        if self.manager.used.mib <= self.least_size(settings).mib + 1 {
            return None;
        }
        let is_due =
            |id: &ContainerId| !self.exempt.contains(id) && !self.executors.is_leaving(id, ctx.now);
        // An executor can be asked at once, while another container may have to wait its turn.
        let due = self.removal_requests().filter(|(id, _)| is_due(id));
        if let Some((victim, why)) =
            due.min_by_key(|(id, _)| !self.executors.unasked().any(|it| it == id))
        {
            Some(Reclaim::Request(victim, why))
        } else if self.used_by_masters == Some(self.manager.used) {
            None
        } else if self.desired.as_ref()?.drain {
            Some(Reclaim::Drain)
        } else {
            let grace_period = ctx.config.yarn.reclaim_after.duration();
            self.excess_since
                .filter(|&time| ctx.now >= time + grace_period)
                .map(|_| Reclaim::Excess)
        }
    }

    /// The node has been closed, at `size`.
    pub(super) fn reclaim(
        &self,
        reason: &Reclaim,
        size: YarnAmount,
        settings: &SchedulerSettings,
        ctx: &Context,
    ) -> Option<Step> {
        let (executors, why) = (&self.executors, reason.why());
        let (next, victim) = match reason {
            // The room of one that is leaving may be enough.
            Reclaim::Excess if executors.leaving(ctx.now).next().is_some() => return None,
            Reclaim::Request(victim, _) => (executors.next_preempted(), Some(victim)),
            _ => (executors.next_preempted(), None),
        };
        // In a drain all go together, so that none hands its data to another that must go.
        let unasked = |wanted| executors.unasked().find(|&id| Some(id) == wanted);
        let any = || {
            executors.unasked().next().filter(|_| self.desired.as_ref().is_some_and(|it| it.drain))
        };
        if let Some(executor) = unasked(victim).or(unasked(next)).or_else(any) {
            return Some(Step::Decommission { executor: executor.clone(), why });
        } else if executors.is_any_at_risk(ctx.now) {
            return None;
        }
        self.masters.as_ref().filter(|masters| masters.len() < self.manager.containers)?;
        let used = self.manager.used;
        let (size, overcommit, shrunk) = if settings.must_not_overfill() {
            let shrunk = YarnAmount { mib: used.mib - 1, ..size };
            (shrunk, OvercommitTimeout::Immediate, shrunk)
        } else {
            let shrunk = YarnAmount { mib: used.mib - 1, vcores: used.vcores.max(size.vcores) };
            (size, OvercommitTimeout::Distant, shrunk)
        };
        let preemption = Some(Preemption { size: shrunk, victim: victim.cloned(), why });
        Some(Step::Resize(Resize {
            size,
            overcommit,
            preemption,
            reopen_vcores: self.reopen_vcores,
        }))
    }
}
