//! What the loop does for the socket's clients.

use std::sync::Arc;
use std::sync::mpsc::Sender;
use std::time::{Duration, Instant};

use giveway_api::{Response, Status, VERSION};

use super::{Agent, view};
use crate::agent::server::{Command, Detail, Listing};
use crate::wire;

/// A trial asks again each second.
const PAUSE_LEASE: Duration = Duration::from_secs(10);

/// An answer that waits for each worker that holds it.
struct DoneWhenDropped(Sender<Response>);

impl Drop for DoneWhenDropped {
    fn drop(&mut self) {
        let _ = self.0.send(Response::Done);
    }
}

impl Agent {
    pub(super) fn answer(&mut self, command: Command, reply: Sender<Response>) {
        let is_reloading = self.reloading_until.is_some_and(|until| Instant::now() < until);
        if is_reloading && matches!(command, Command::Status(_) | Command::Explain | Command::Sync)
        {
            return self.deferred.push((command, reply));
        }
        let _ = reply.send(match command {
            Command::Report => return self.cluster.waiting.push(reply),
            Command::Policy(policy) => self.apply_policy(policy),
            Command::Status(detail) => {
                self.update_totals();
                self.apply_changes();
                Response::Status(Box::new(self.status(detail)))
            }
            Command::Trial { service, is_paused } => {
                self.enforcer.jobs.watch_locks();
                self.control.paused_until = is_paused.then(|| Instant::now() + PAUSE_LEASE);
                if is_paused != self.control.plan.is_paused {
                    self.control();
                }
                self.update_totals();
                Response::Status(Box::new(self.status(Detail::Trial(service))))
            }
            Command::Explain => {
                Response::Explanation(Box::new(self.control.explain(&self.enforcer)))
            }
            Command::Sync => {
                self.watcher.sync();
                self.apply_changes();
                let done = Arc::new(DoneWhenDropped(reply));
                self.enforcer.resources.cpu.hold_until_switched(Arc::clone(&done));
                // A unit's label may have been written for a cgroup that is yet to come.
                return self.unit_labels.sync_then(move || drop(done));
            }
            Command::Reload => return self.start_reload(Some(reply)),
            Command::Configure => {
                self.reload();
                self.config_error.clone().map_or(Response::Done, Response::Error)
            }
        });
    }

    fn status(&self, detail: Detail) -> Status {
        use giveway_api::{Agent, Probes};
        let cpu = &self.enforcer.resources.cpu;
        let cgroups = view(&self.watcher, &self.classes);
        let listing = Listing::new(cgroups, cpu, &self.totals, &self.control.sampler, detail);
        wire!(Status {
            version: VERSION,
            agent: wire!(Agent {
                version: env!("CARGO_PKG_VERSION").to_owned(),
                pid: std::process::id(),
                uptime_ns: self.started.elapsed().as_nanos() as u64,
                config_error: self.config_error.clone(),
            }),
            scheduler: cpu.scheduler.status(),
            probes: wire!(Probes {
                disk_missing: self.probes.disk_missing().map(str::to_owned),
                dropped_samples: self.probes.dropped_samples(),
            }),
            reclaimable: self.control.plan.reclaimable(),
            controller: self.control.status(&self.enforcer),
            protections: self.enforcer.protections(&self.control.missing),
            resources: self.control.plan.resources.clone(),
            cgroups: listing.cgroups(),
        })
    }
}
