//! The controller's round each second, and what is kept of it.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow};
use giveway_api::{Decision, Explanation, Pressure, VERSION};
use giveway_common::fault::FaultLatch;
use giveway_common::try_lock;
use tracing::{info, warn};

use super::enforcer::Enforcer;
use super::historian::Historian;
use super::queue::Queue;
use super::snapshot::Sampler;
use super::store::decisions::Decisions;
use super::store::demand;
use super::store::recording::Recorder;
use super::{Options, format};
use crate::config::Config;
use crate::engine::{Controller, DemandHistory};
use crate::jobs::units;
use crate::kernel::worker::{self, DISK_TIMEOUT, Worker};
use crate::kernel::{Mount, Probes, View};
use crate::model::{Plan, Snapshot};
use crate::wire;

const SAVE_PERIOD: Duration = Duration::from_secs(60);
/// Snapshots that may wait for a slow disk.
const BACKLOG: usize = 30;
const STOP_TIMEOUT: Duration = Duration::from_secs(10);
const TOO_SLOW: &str = "its disk is too slow, so the recording has gaps";

pub struct Control {
    pub sampler: Sampler,
    pub historian: Historian,
    pub controller: Controller,
    pub plan: Plan,
    /// A trial keeps putting this off, so batch goes on soon after the trial has died.
    pub paused_until: Option<Instant>,
    pub missing: BTreeMap<String, String>,
    pressure: Option<Pressure>,
    pub queue: Arc<Queue>,
    decisions: Decisions,
    /// The same, less those of dry runs.
    real_decisions: Decisions,
    has_unsaved_decisions: bool,
    actions: BTreeMap<String, u64>,
    state_dir: PathBuf,
    saved_at: Instant,
    recorder: Option<Arc<Mutex<Recorder>>>,
    writer: Worker,
    saving: FaultLatch,
    recording: FaultLatch,
    /// What is wrong with any worker thread.
    workers: Vec<String>,
}

impl Control {
    pub fn new(config: &Config, mount: &Mount, options: &Options) -> Result<Control> {
        let state_dir = config.controller.state_dir.clone();
        let decisions = Decisions::load(&state_dir);
        Ok(Control {
            recorder: options
                .record
                .as_deref()
                .map(Recorder::open)
                .transpose()?
                .map(|recorder| Arc::new(recorder.into())),
            sampler: Sampler::new(mount),
            historian: Historian::new()?,
            controller: crate::resources::controller(demand::load(&state_dir)),
            plan: Plan::default(),
            paused_until: None,
            missing: BTreeMap::new(),
            pressure: None,
            queue: Queue::open(config, options.observe || options.temporary)?.into(),
            real_decisions: decisions.clone(),
            decisions,
            has_unsaved_decisions: false,
            actions: BTreeMap::new(),
            state_dir,
            saved_at: Instant::now(),
            writer: Worker::start("giveway-files", BACKLOG, DISK_TIMEOUT)?,
            workers: Vec::new(),
            saving: FaultLatch::new("save what has been learned"),
            recording: FaultLatch::new("record"),
        })
    }

    /// Takes a snapshot, and returns the plan that follows from it.
    pub fn decide(
        &mut self,
        config: &Config,
        view: View,
        probes: &Probes,
        enforcer: &mut Enforcer,
    ) -> Plan {
        let mut snapshot =
            self.sampler.take(&enforcer.config, view, probes, &mut enforcer.resources);
        snapshot.failures.clone_from(&enforcer.failures);
        enforcer.collect(&mut snapshot);
        self.queue.collect(&mut snapshot);
        snapshot.is_paused = self.paused_until.is_some_and(|until| Instant::now() < until);
        let learned = self.recorder.as_ref().map(|_| self.controller.history().clone());
        let plan = self.controller.decide(&snapshot, &enforcer.config);
        let taken = format::as_taken(&plan.reasons.decisions, enforcer.is_dry_run());
        if let Some(learned) = learned {
            self.record(snapshot.clone(), learned, config, taken.clone());
        }
        self.queue.follow(&self.controller, &snapshot, &plan, enforcer);
        for (source, why) in
            snapshot.missing.iter().filter(|(source, _)| !self.missing.contains_key(*source))
        {
            info!("{}", format::missing(source, why));
        }
        (self.missing, self.pressure) =
            (std::mem::take(&mut snapshot.missing), snapshot.pressure.take());
        self.historian.add_round(snapshot, taken);
        self.state_dir.clone_from(&config.controller.state_dir);
        self.keep(&plan.reasons.decisions, enforcer.is_dry_run());
        if self.saved_at.elapsed() >= SAVE_PERIOD {
            self.save();
        }
        plan
    }

    /// Logs, counts and stores a round's decisions.
    fn keep(&mut self, decisions: &[Decision], is_dry_run: bool) {
        for decision in decisions {
            info!(
                "{}{}",
                if is_dry_run { "dry run: " } else { "" },
                format::decision(decision).join("; ")
            );
            *self.actions.entry(decision.action.name().to_owned()).or_default() += 1;
            if let Some(cgroup) = decision.cgroup.as_ref().filter(|_| !is_dry_run) {
                units::log(cgroup.as_ref(), &format::without_cgroup(decision));
            }
        }
        self.decisions.add(decisions);
        if !is_dry_run && !decisions.is_empty() {
            self.real_decisions.add(decisions);
            self.has_unsaved_decisions = true;
        }
        if self.has_unsaved_decisions {
            let (dir, all, fault) =
                (self.state_dir.clone(), self.real_decisions.clone(), self.saving.clone());
            self.has_unsaved_decisions =
                !self.writer.try_submit(move || _ = fault.check(all.save(&dir)));
        }
    }

    pub fn supervise_workers(&mut self) {
        let before = std::mem::replace(&mut self.workers, worker::supervise());
        self.workers.iter().filter(|new| !before.contains(new)).for_each(|new| warn!("{new}"));
    }

    fn record(
        &self,
        snapshot: Snapshot,
        learned: DemandHistory,
        config: &Config,
        decisions: Vec<Decision>,
    ) {
        let Some(recorder) = self.recorder.clone() else { return };
        let (config, fault) = (config.to_record(), self.recording.clone());
        let write = move || {
            // A thread that is stuck on the file still has the recorder.
            let recorder = try_lock(&recorder).context(TOO_SLOW);
            fault.check(
                recorder.and_then(|mut it| it.write(&snapshot, &learned, config, &decisions)),
            );
        };
        if !self.writer.try_submit(write) {
            self.recording.check(Err::<(), _>(anyhow!(TOO_SLOW)));
        }
    }

    fn save(&mut self) {
        self.saved_at = Instant::now();
        let (dir, history, fault) =
            (self.state_dir.clone(), self.controller.history().clone(), self.saving.clone());
        self.writer.try_submit(move || _ = fault.check(demand::save(&dir, &history)));
    }

    pub fn stop(mut self) {
        self.save();
        self.queue.stop();
        self.historian.stop();
        if !self.writer.wait_idle(STOP_TIMEOUT) {
            warn!("the disk is too slow to save the last of what has been learned and recorded");
        }
    }

    pub fn status(&self, enforcer: &Enforcer) -> giveway_api::Controller {
        use giveway_api::Controller;
        let own_problems = [&self.saving, &self.recording, &self.historian.fault]
            .into_iter()
            .filter_map(FaultLatch::text)
            .chain(self.queue.problem());
        wire!(Controller {
            dry_run: enforcer.is_dry_run(),
            admitting: self.plan.not_admitting_because.is_none(),
            not_admitting_because: self.plan.not_admitting_because.clone(),
            restraints: self.plan.reasons.restraints.clone(),
            evictions: self.plan.evictions.clone(),
            missing: self.missing.clone(),
            problems: own_problems.chain(self.workers.clone()).chain(enforcer.problems()).collect(),
            actions: self.actions.clone(),
        })
    }

    pub fn explain(&self, enforcer: &Enforcer) -> Explanation {
        let mut explanation = self.explain_round(enforcer);
        explanation.services = self.controller.vitals().to_vec();
        explanation.decisions.extend(self.decisions.0.iter().cloned());
        explanation
    }

    /// The same, with no decisions and no services.
    pub fn explain_round(&self, enforcer: &Enforcer) -> Explanation {
        wire!(Explanation {
            version: VERSION,
            controller: self.status(enforcer),
            cpu: self.plan.cpu.clone(),
            memory: self.plan.memory.clone(),
            pressure: self.pressure.clone(),
            resources: self.plan.resources.clone(),
        })
    }
}
