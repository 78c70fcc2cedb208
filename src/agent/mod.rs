//! The loop of `giveway run`.

pub mod checks;
mod cluster;
mod commands;
mod configure;
mod control;
mod enforcer;
pub mod format;
pub mod guard;
mod historian;
mod lock;
mod queue;
mod server;
#[cfg(test)]
mod simulation;
mod snapshot;
mod start;
mod stop;
pub mod store;
pub mod switch;
mod totals;

use std::collections::BTreeSet;
use std::os::fd::AsFd;
use std::path::PathBuf;
use std::sync::mpsc::Sender;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow};
use giveway_api::{Class, Response};
use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::signal::Signal;
use nix::sys::signalfd::SignalFd;
use sd_notify::NotifyState;
use tracing::{info, warn};

use crate::config::Config;
use crate::engine::EnforcementLevel;
use crate::kernel::labels::{Label, LabelMap};
use crate::kernel::worker::{DISK_TIMEOUT, Worker};
use crate::kernel::{Alarm, Mount, Probes, View, sched_ext, signals};
use crate::model::{Classes, Id, IdMap};
use crate::resources::Resources;
use crate::workloads::{ContainerLabels, Scanner, UnitLabels, Watcher, classify};
use cluster::Cluster;
use control::Control;
use enforcer::Enforcer;
use guard::Guard;
use server::{Command, CommandReceiver, CommandSender, Detail, Listing, MetricsServer};
pub use start::run;
use stop::Ending;
use totals::CgroupTotals;

const SAMPLE_PERIOD: Duration = Duration::from_secs(1);
/// Percentiles cover the present window and the one before it.
const WINDOW: Duration = Duration::from_secs(10);
/// Changes to cgroups are applied at once, but no more often than this, nor for over half the time.
const APPLY_SPACING: Duration = Duration::from_millis(20);

const RELOADS_WAITING_MAX: usize = 8;

#[derive(Clone)]
pub struct Options {
    pub config: Option<PathBuf>,
    pub observe: bool,
    pub dry_run: bool,
    pub record: Option<PathBuf>,
    /// It runs only for a selftest.
    pub temporary: bool,
}

impl Options {
    fn read_config(&self) -> Result<Config> {
        if self.temporary { Config::temporary() } else { Config::load(self.config.as_deref()) }
    }

    fn level(&self, config: &Config) -> EnforcementLevel {
        match (self.observe, self.dry_run || config.controller.dry_run) {
            (true, _) => EnforcementLevel::Observe,
            (false, true) => EnforcementLevel::DryRun,
            (false, false) => EnforcementLevel::Full,
        }
    }
}

fn view<'a>(watcher: &'a Watcher, classes: &'a Classes) -> View<'a> {
    View { mount: watcher.mount(), tree: watcher.tree(), classes }
}

/// It does nothing unless systemd has asked to be told.
fn tell_systemd(state: NotifyState) {
    let _ = sd_notify::notify(&[state]);
}

fn warn_if_unread(outcome: Result<()>) {
    outcome.unwrap_or_else(|error| warn!("cannot read the probes: {error:#}"));
}

struct Agent {
    options: Options,
    /// The file, and the file under the cluster's policy.
    own_config: Config,
    config: Config,
    cluster: Cluster,
    config_error: Option<String>,
    config_reader: Worker,
    /// What it has read, until the loop takes it.
    read_config: Arc<Mutex<Option<Result<Config>>>>,
    reloading_until: Option<Instant>,
    /// The commands that wait for that reload.
    deferred: Vec<(Command, Sender<Response>)>,
    started: Instant,
    window_started: Instant,
    watcher: Watcher,
    probes: Probes,
    totals: CgroupTotals,
    classes: Classes,
    labels: LabelMap,
    /// The jobs that the labels say are boosted.
    boosted: BTreeSet<Id>,
    unit_labels: UnitLabels,
    containers: ContainerLabels,
    enforcer: Enforcer,
    control: Control,
    guard: Guard,
    alarm: Alarm,
    scanner: Option<Scanner>,
    /// The `command` rules of the agent before this one, until they have been compared with its own.
    inherited_rules: Option<Vec<String>>,
    commands: Arc<CommandSender>,
    metrics: Option<MetricsServer>,
}

impl Agent {
    /// Changes nothing on the host.
    fn new(
        options: Options,
        config: Config,
        mount: Mount,
        commands: Arc<CommandSender>,
    ) -> Result<Agent> {
        let probes = Probes::attach(mount.clone())
            .map_err(|error| anyhow!("{error:#}; `giveway doctor` may know why"))?;
        let watcher = Watcher::start(mount.clone())?;
        let control = Control::new(&config, &mount, &options)?;
        let alarm = Alarm::new()?;
        let settings = config.settings();
        let resources = Resources::new(&settings, options.observe, &mount, &alarm)?;
        let mut enforcer = Enforcer::new(options.level(&config), settings, resources)?;
        if !options.observe {
            enforcer.jobs.watch_locks();
        }
        // What a copy in another container has in force is no crashed agent's.
        if sched_ext::state() != sched_ext::SchedExtState::Giveway {
            enforcer.recover(view(&watcher, &Classes::default()));
        }
        let mut agent = Agent {
            own_config: config.clone(),
            cluster: Cluster::default(),
            config_error: None,
            config_reader: Worker::start("giveway-config", RELOADS_WAITING_MAX, DISK_TIMEOUT)?,
            read_config: Arc::default(),
            reloading_until: None,
            deferred: Vec::new(),
            started: Instant::now(),
            window_started: Instant::now(),
            totals: CgroupTotals::default(),
            classes: Classes::default(),
            labels: LabelMap::new(probes.labels()?),
            boosted: BTreeSet::new(),
            unit_labels: UnitLabels::new()?,
            containers: ContainerLabels::new()?,
            enforcer,
            control,
            guard: Guard::new(),
            alarm,
            scanner: None,
            inherited_rules: None,
            metrics: None,
            options,
            config,
            watcher,
            probes,
            commands,
        };
        agent.listen(agent.config.metrics.listen)?;
        Ok(agent)
    }

    fn start(&mut self) {
        self.configure_resources();
        self.apply();
        self.apply_command_rules();
        self.control();
        self.supervise_scheduler();
        self.warn_if_batch();
        let mode = self.enforcer.resources.cpu.scheduler.mode().name();
        info!(mode, cgroups = self.watcher.tree().len(), "giveway is running");
        tell_systemd(NotifyState::Ready);
    }

    fn serve(&mut self, signals: &SignalFd, receiver: &CommandReceiver) -> Result<Ending> {
        let (mut sample_at, mut may_apply_at) = (Instant::now() + SAMPLE_PERIOD, Instant::now());
        loop {
            // While changes must wait, their events wait too, in the kernel.
            let spacing = Instant::now() < may_apply_at;
            let sources =
                [signals.as_fd(), receiver.as_fd(), self.alarm.as_fd(), self.watcher.as_fd()];
            let mut sources = sources.map(|fd| PollFd::new(fd, PollFlags::POLLIN));
            let (sources, until) = match spacing {
                true => (&mut sources[..3], may_apply_at.min(sample_at)),
                false => (&mut sources[..], sample_at),
            };
            let until = self.enforcer.jobs.due_at().map_or(until, |due| due.min(until));
            let timeout =
                until.saturating_duration_since(Instant::now()) + Duration::from_micros(999);
            match poll(sources, PollTimeout::try_from(timeout)?) {
                Ok(_) | Err(Errno::EINTR) => {}
                Err(error) => return Err(error).context("cannot wait for events"),
            }

            let [is_alarmed, has_events] =
                [2, 3].map(|index| sources.get(index).and_then(PollFd::any).unwrap_or(false));

            self.enforcer.tick(view(&self.watcher, &self.classes));
            while let Some(signal) = signals.read_signal()? {
                match Signal::try_from(signal.ssi_signo as i32) {
                    Ok(Signal::SIGHUP) => self.start_reload(None),
                    Ok(signals::HAND_OVER) => return Ok(Ending::HandOver),
                    _ => return Ok(Ending::Stop),
                }
            }
            self.supervise_scheduler();
            for (command, reply) in receiver.take() {
                self.answer(command, reply);
            }
            for (command, reply) in std::mem::take(&mut self.deferred) {
                self.answer(command, reply);
            }
            if is_alarmed && self.alarm.take() || Instant::now() >= sample_at {
                sample_at = Instant::now() + SAMPLE_PERIOD;
                self.each_second();
            }
            let start = Instant::now();
            if !spacing {
                self.watcher.process_events();
            }
            if self.apply_changes() || has_events {
                may_apply_at = Instant::now() + APPLY_SPACING.max(start.elapsed());
            }
        }
    }

    fn each_second(&mut self) {
        tell_systemd(NotifyState::Watchdog);
        self.control.supervise_workers();
        self.control();
        if !self.cluster.waiting.is_empty() {
            let (mode, dry_run) =
                (self.enforcer.resources.cpu.scheduler.mode(), self.enforcer.is_dry_run());
            self.cluster.report(&self.control, self.watcher.tree(), mode, dry_run);
        }
        let view = view(&self.watcher, &self.classes);
        self.enforcer.resync_some(view);
        self.unit_labels.sync();
        if let Some(scanner) = &self.scanner {
            self.enforcer.match_cgroups.reconcile(view, scanner.matches());
        }

        // Histograms are costly to read, and the kernel keeps them until someone asks.
        if self.window_started.elapsed() >= WINDOW {
            self.update_totals();
            self.write_history();
            self.containers.retry(self.watcher.mount(), self.watcher.tree());
            self.window_started = Instant::now();
            self.totals.start_window();
            self.enforcer.resources.cpu.scheduler.forget_removed(self.watcher.tree());
            self.write_labels();
        } else if self.probes.has_removed() {
            warn_if_unread(self.totals.add_removed(&mut self.probes, &mut self.watcher));
        }
    }

    /// Takes a snapshot, decides, and puts the plan in force.
    fn control(&mut self) {
        self.watcher.sync();
        self.apply_changes();
        let cgroups = view(&self.watcher, &self.classes);
        let mut plan = self.control.decide(&self.config, cgroups, &self.probes, &mut self.enforcer);
        // A job may have stopped being batch meanwhile.
        self.watcher.process_events();
        self.apply_changes();
        if !self.options.observe || plan.is_paused || self.control.plan.is_paused {
            self.guard.heartbeat(!plan.jobs.freeze.is_empty());
        }
        self.enforcer.enforce(view(&self.watcher, &self.classes), &plan);
        plan.clear_actions();
        self.control.plan = plan;
    }

    fn write_history(&mut self) {
        let mut explanation = self.control.explain_round(&self.enforcer);
        explanation.services = historian::services_to_keep(self.control.controller.vitals());
        let cgroups = view(&self.watcher, &self.classes);
        let (cpu, sampler) = (&self.enforcer.resources.cpu, &self.control.sampler);
        let listing = Listing::new(cgroups, cpu, &self.totals, sampler, Detail::Totals);
        self.control.historian.write(&self.config, &listing, explanation);
    }

    fn update_totals(&mut self) {
        warn_if_unread(self.totals.update(&mut self.probes, &mut self.watcher));
    }

    fn supervise_scheduler(&mut self) {
        let view = view(&self.watcher, &self.classes);
        self.enforcer.switch_scheduler(view, &mut self.guard, |scheduler, before_switch| {
            scheduler.supervise(&self.labels, view.mount, before_switch)
        });
    }

    fn apply_changes(&mut self) -> bool {
        let changed = self.watcher.take_changed();
        if changed {
            self.apply();
        }
        let writes = self.watcher.take_writes();
        self.enforcer.resync(view(&self.watcher, &self.classes), writes);
        let boosted = self.enforcer.jobs.boosted(view(&self.watcher, &self.classes));
        if self.enforcer.resources.cpu.take_has_new_labels() || boosted != self.boosted {
            self.write_labels();
        }
        changed
    }

    /// Classes go to the kernel first, because they are what must take effect at once.
    fn apply(&mut self) {
        if self.unit_labels.reconcile(self.watcher.mount(), self.watcher.tree()) {
            self.watcher.sync();
        }
        self.containers.reconcile(self.watcher.mount(), self.watcher.tree());
        self.classes = classify(self.watcher.tree(), &self.config.rules);
        self.control.sampler.forget_workloads();
        self.write_labels();
        self.enforcer.reconcile_classes(view(&self.watcher, &self.classes), &self.control.plan);
        self.write_labels();
    }

    fn write_labels(&mut self) {
        self.boosted = self.enforcer.jobs.boosted(view(&self.watcher, &self.classes));
        let cpu = &mut self.enforcer.resources.cpu;
        let own = self.classes.sources().map(|(id, class)| {
            (id, Label { has_batch_io: self.classes.has_batch_io(id), ..cpu.label(id, class) })
        });
        let boost = |&id| (id, Label { is_boosted: true, ..cpu.label(id, Class::Batch) });
        if let Err(error) =
            self.labels.write(&IdMap::from_iter(own.chain(self.boosted.iter().map(boost))))
        {
            warn!("{error:#}");
        }
        self.probes.set_label_generation(self.labels.generation());
        cpu.scheduler.set_label_generation(self.labels.generation());
    }

    fn warn_if_batch(&self) {
        let own = self.watcher.mount().own_cgroup().and_then(|dir| dir.id().ok());
        if own.is_some_and(|id| self.classes.of(id).class == Class::Batch) {
            warn!("giveway's own cgroup is batch, so on a busy host it will be slow to answer");
        }
    }
}
