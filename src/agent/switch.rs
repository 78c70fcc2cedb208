//! Freezes batch for the moment in which the kernel changes schedulers.
//!
//! In that moment the kernel runs all tasks in turn, for up to 20 ms each, and takes no notice of
//! `cpu.idle`. A service would wait behind every batch thread on its CPU.

use std::collections::BTreeSet;

use anyhow::{Context, Result};
use giveway_api::{Class, Client, Mode};
use nix::sys::signal::kill;

use super::enforcer::Enforcer;
use super::guard::Guard;
use super::lock::InstanceLock;
use crate::jobs::Jobs;
use crate::kernel::{Journal, Mount, View, privilege, sched_ext, signals};
use crate::model::Classes;
use crate::resources::cpu::{IDLE_RECORD, Supervisor};
use crate::workloads::walk;

impl Enforcer {
    /// Batch is frozen from when `work` calls its second argument until `work` returns.
    pub fn switch_scheduler(
        &mut self,
        view: View,
        guard: &mut Guard,
        work: impl FnOnce(&mut Supervisor, &mut dyn FnMut()),
    ) {
        let is_needed = !self.is_dry_run() && !view.classes.above_all_services.is_empty();
        let mut is_frozen = false;
        work(&mut self.resources.cpu.scheduler, &mut || {
            if is_needed && !std::mem::replace(&mut is_frozen, true) {
                guard.heartbeat(true);
                self.jobs.freeze_also(view, &mut self.journal, &view.classes.all_batch_roots);
            }
        });
        if is_frozen {
            self.jobs.write(view, &mut self.journal);
        }
    }
}

/// Ends the running agent, of any release, without undoing what protects services. If this process is
/// killed meanwhile, the next agent finds the records of its freezes and thaws them.
pub fn hand_over() -> Result<()> {
    privilege::require("ending the agent")?;
    let (mount, agent) = (Mount::find()?, InstanceLock::holder()?);
    let view = View { mount: &mount, tree: &walk(&mount)?, classes: &Classes::default() };
    let mut found = Journal::default();
    found.recover(view);
    let is_needed = Client::default().status().is_ok_and(|status| {
        status.scheduler.mode == Mode::SchedExt
            && !status.controller.dry_run
            && status.cgroups.iter().any(|cgroup| cgroup.class == Class::Latency)
    });
    let batch =
        BTreeSet::from_iter(found.take_leftovers(IDLE_RECORD).into_iter().filter(|_| is_needed));
    // A signal that comes now waits until the jobs are thawed.
    let _signals = signals::take_over()?;
    let (mut jobs, mut journal) = (Jobs::default(), Journal::default());
    jobs.freeze_also(view, &mut journal, &batch);
    let outcome = kill(agent, signals::HAND_OVER).context("cannot signal the agent");
    let outcome = outcome.and_then(|()| sched_ext::wait_until_free());
    jobs.write(view, &mut journal);
    outcome
}
