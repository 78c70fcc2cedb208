//! The two ways in which the agent ends: it undoes everything, or leaves it in force for a successor.

use std::sync::mpsc;
use std::time::Duration;

use anyhow::{Result, ensure};
use sd_notify::NotifyState;
use tracing::{info, warn};

use super::store::handover::Handover;
use super::{Agent, tell_systemd, view};
use crate::engine::EnforcementLevel;
use crate::kernel::systemd::{Systemd, unit_at};
use crate::model::Plan;
use crate::workloads::CommandRule;

/// How long a stop waits for each slow write.
const STOP_TIMEOUT: Duration = Duration::from_secs(10);

/// A bus that hangs must not keep a stop from undoing.
const ASK_TIMEOUT: Duration = Duration::from_secs(5);

#[derive(Clone, Copy)]
pub enum Ending {
    Stop,
    HandOver,
}

impl Agent {
    pub(super) fn end(mut self, ending: Ending) -> Result<()> {
        self.update_totals();
        self.write_history();
        if matches!(ending, Ending::HandOver) || self.is_being_restarted() {
            match self.leave_handover() {
                Ok(()) => {
                    tell_systemd(NotifyState::Stopping);
                    let view = view(&self.watcher, &self.classes);
                    self.enforcer.switch_scheduler(
                        view,
                        &mut self.guard,
                        |scheduler, before_switch| {
                            scheduler.unload("it is stopping", before_switch)
                        },
                    );
                    self.control.stop();
                    info!("stopped, with everything left in force for the next agent");
                    return Ok(());
                }
                Err(error) => warn!("cannot hand over: {error:#}"),
            }
        }
        self.stop()
    }

    /// systemd sends the same signal for a stop and for a restart.
    fn is_being_restarted(&self) -> bool {
        let (mount, (sender, answer)) = (self.watcher.mount().clone(), mpsc::channel());
        let ask = move || {
            std::env::var_os("NOTIFY_SOCKET")?;
            let own = mount.path_of(&mount.own_cgroup()?);
            let unit = Systemd::connect().ok()?.units(Some(&[unit_at(&own)?])).ok()?.pop()?;
            sender.send(unit.is_restarting()).ok()
        };
        std::thread::Builder::new().spawn(ask).is_ok()
            && answer.recv_timeout(ASK_TIMEOUT) == Ok(true)
    }

    fn leave_handover(&mut self) -> Result<()> {
        let rules = self.scanner.iter().flat_map(|scanner| &scanner.rules);
        let mut handover = Handover {
            command_rules: rules.map(CommandRule::to_string).collect(),
            ..Handover::default()
        };
        if !self.enforcer.is_dry_run() {
            let Plan { limits, jobs, .. } = self.control.plan.clone();
            (handover.limits, handover.jobs) = (limits, jobs);
            handover.warned = self.enforcer.units.surely_warned();
            handover.controller = Some(self.control.controller.save()?);
        }
        handover.leave()
    }

    pub(super) fn take_over(&mut self, handover: Handover) {
        let Handover { controller, limits, jobs, warned, command_rules } = handover;
        let afresh = controller.map(|state| self.control.controller.resume(&state));
        info!(?afresh, "took over from the last agent");
        self.enforcer.units.count_as_warned(&warned);
        self.control.plan = Plan { limits, jobs, ..Plan::default() };
        self.inherited_rules = Some(command_rules);
    }

    pub(super) fn stop(mut self) -> Result<()> {
        tell_systemd(NotifyState::Stopping);
        let mut clean = self.remove_match_cgroups();
        (self.enforcer.level, self.enforcer.timeout) = (EnforcementLevel::Observe, STOP_TIMEOUT);
        self.watcher.sync();
        clean &=
            self.enforcer.reconcile_classes(view(&self.watcher, &self.classes), &Plan::default());
        // Last, or the fair class would give batch a debt at the idle weight, seconds long.
        drop(self.enforcer.resources.cpu);
        self.enforcer.units.stop();
        self.guard.stop();
        self.control.stop();
        ensure!(clean, "some changes could not be undone; the next start will try again");
        info!("stopped, with every change undone");
        Ok(())
    }
}
