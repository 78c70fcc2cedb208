//! The mechanisms that act on a whole job: a CPU limit, a freeze and a kill. The engine says when.

use crate::kernel::knob::{Knob, single};
use crate::kernel::{Journal, View};
use crate::model::{Failure, JobPlan, Step};

/// Kills come first, because they may be urgent and other writes may wait.
pub fn reconcile(view: View, journal: &mut Journal, plan: &JobPlan) -> Vec<Failure> {
    let kill = |&id| {
        let dir = view.may_restrain(id).then(|| view.living(id))??;
        Some(Failure::new(Step::Kill, &dir.write("cgroup.kill", "1").err()?).in_cgroup(id))
    };
    let mut failures = Vec::from_iter(plan.kill.iter().filter_map(kill));
    let frozen = plan.freeze.iter().map(|&id| ((id, Knob::Freeze), single(1)));
    let throttled = plan.cpu_max.iter().map(|(&id, &millis)| ((id, Knob::CpuMax), single(millis)));
    let wanted = frozen.chain(throttled).filter(|((id, _), _)| view.may_restrain(*id));
    let is_own = |knob: &Knob| matches!(knob, Knob::Freeze | Knob::CpuMax);
    failures.extend(journal.reconcile(view, is_own, wanted.collect()));
    failures
}
