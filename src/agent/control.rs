//! The controller's round each second, and what is kept of it.

use std::collections::{BTreeMap, VecDeque};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use anyhow::Result;
use giveway_api::{Decision, Explanation, Mode, Pressure, Protection, Scheduler, VERSION};
use giveway_common::fault::FaultLatch;
use giveway_common::lock;
use tracing::{info, warn};

use super::format;
use crate::act::{EnforcementLevel, Enforcer};
use crate::agent::store::history;
use crate::agent::store::recording::Recorder;
use crate::config::Config;
use crate::engine::Controller;
use crate::host::protections::{PROJECT_QUOTAS, protection};
use crate::kernel::Mount;
use crate::kernel::worker::{self, DISK_TIMEOUT, Worker};
use crate::model::{Plan, Snapshot, Step};
use crate::sense::{Sensor, Sources};
use crate::wire;

const DECISIONS_KEPT: usize = 256;
const SAVE_PERIOD: Duration = Duration::from_secs(60);
/// Snapshots that may wait for a slow disk.
const BACKLOG: usize = 30;
const STOP_TIMEOUT: Duration = Duration::from_secs(10);

pub struct Control {
    pub sensor: Sensor,
    controller: Controller,
    pub plan: Plan,
    missing: BTreeMap<String, String>,
    pressure: Option<Pressure>,
    decisions: VecDeque<Decision>,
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
    pub fn new(config: &Config, mount: &Mount, record: Option<&Path>) -> Result<Control> {
        let state_dir = config.controller.state_dir.clone();
        Ok(Control {
            recorder: record
                .map(Recorder::open)
                .transpose()?
                .map(|recorder| Arc::new(recorder.into())),
            sensor: Sensor::new(config, mount)?,
            controller: crate::resources::controller(history::load(&state_dir)),
            plan: Plan::default(),
            missing: BTreeMap::new(),
            pressure: None,
            decisions: VecDeque::new(),
            actions: BTreeMap::new(),
            state_dir,
            saved_at: Instant::now(),
            writer: Worker::start("giveway-files", BACKLOG, DISK_TIMEOUT)?,
            workers: Vec::new(),
            saving: FaultLatch::new("save the history"),
            recording: FaultLatch::new("record"),
        })
    }

    /// Senses and decides.
    pub fn think(&mut self, sources: &Sources, enforcer: &mut Enforcer) -> Plan {
        let mut snapshot = self.sensor.snapshot(sources, &mut enforcer.resources);
        snapshot.failures.clone_from(&enforcer.failures);
        enforcer.jobs.collect(&mut snapshot);
        self.record(&snapshot, sources.config);
        let plan = self.controller.decide(&snapshot, sources.config);
        for (source, why) in
            snapshot.missing.iter().filter(|(source, _)| !self.missing.contains_key(*source))
        {
            info!("{}", format::missing(source, why));
        }
        (self.missing, self.pressure) = (std::mem::take(&mut snapshot.missing), snapshot.pressure);
        for decision in &plan.reasons.decisions {
            info!(
                "{}{}",
                if enforcer.level == EnforcementLevel::Full { "" } else { "dry run: " },
                format::decision(decision).join("; ")
            );
            *self.actions.entry(decision.action.name().to_owned()).or_default() += 1;
            self.decisions.push_back(decision.clone());
        }
        self.decisions.drain(..self.decisions.len().saturating_sub(DECISIONS_KEPT));
        self.state_dir.clone_from(&sources.config.controller.state_dir);
        if self.saved_at.elapsed() >= SAVE_PERIOD {
            self.save();
        }
        plan
    }

    pub fn supervise_workers(&mut self) {
        let before = std::mem::replace(&mut self.workers, worker::supervise());
        self.workers.iter().filter(|new| !before.contains(new)).for_each(|new| warn!("{new}"));
    }

    fn record(&self, snapshot: &Snapshot, config: &Config) {
        let Some(recorder) = self.recorder.clone() else { return };
        let (snapshot, history, trouble) =
            (snapshot.clone(), self.controller.history().clone(), self.recording.clone());
        let config = config.to_record();
        let write = move || {
            let mut recorder = lock(&recorder);
            trouble.check(recorder.write(&snapshot, &history, config));
        };
        if !self.writer.try_submit(write) {
            self.recording.check(Err::<(), _>(anyhow::anyhow!(
                "its disk is too slow, so the recording has gaps"
            )));
        }
    }

    fn save(&mut self) {
        self.saved_at = Instant::now();
        let (dir, history, trouble) =
            (self.state_dir.clone(), self.controller.history().clone(), self.saving.clone());
        self.writer.try_submit(move || _ = trouble.check(history::save(&dir, &history)));
    }

    pub fn stop(mut self) {
        self.save();
        if !self.writer.wait_idle(STOP_TIMEOUT) {
            warn!("the disk is too slow to save the last of the history and the recording");
        }
    }

    pub fn status(&self, enforcer: &Enforcer) -> giveway_api::Controller {
        use giveway_api::Controller;
        let own_problems = [&self.saving, &self.recording].into_iter().filter_map(FaultLatch::text);
        wire!(Controller {
            dry_run: enforcer.level != EnforcementLevel::Full,
            admitting: self.plan.not_admitting_because.is_none(),
            not_admitting_because: self.plan.not_admitting_because.clone(),
            restraints: self.plan.reasons.restraints.clone(),
            evictions: self.plan.evictions.clone(),
            missing: self.missing.clone(),
            problems: own_problems.chain(self.workers.clone()).chain(enforcer.problems()).collect(),
            actions: self.actions.clone(),
        })
    }

    /// What the host allows, less what has failed or is only being tried.
    pub fn protections(&self, scheduler: &Scheduler, enforcer: &Enforcer) -> Vec<Protection> {
        let mut all =
            Vec::from_iter(enforcer.resources.iter().flat_map(|resource| resource.probe()));
        all.extend(self.sensor.surroundings.protections());
        let mut failures = BTreeMap::from_iter(enforcer.fences.problems());
        let quota = enforcer.failures.iter().find(|failure| failure.step == Step::Quota);
        failures.extend(quota.map(|failure| (PROJECT_QUOTAS, failure.cause.clone())));
        failures.extend(self.missing.get("disk").map(|why| ("disk_latency", why.clone())));
        for known in all.iter_mut().filter(|known| known.active) {
            let failure =
                self.missing.get(&known.name).or(failures.get(known.name.as_str())).cloned();
            if let Some(why) = failure
                .or((enforcer.level != EnforcementLevel::Full).then(|| "this is a dry run".into()))
            {
                *known = protection(&known.name, Err(why));
            }
        }
        let cpu = match scheduler.mode {
            Mode::SchedExt => Ok("giveway's scheduler".into()),
            Mode::Fallback => Ok("cpu.idle alone".into()),
            _ => Err("the agent only observes".into()),
        };
        all.insert(0, protection("cpu", cpu));
        all
    }

    pub fn explain(&self, enforcer: &Enforcer) -> Explanation {
        wire!(Explanation {
            version: VERSION,
            controller: self.status(enforcer),
            cpu: self.plan.cpu.clone(),
            memory: self.plan.memory.clone(),
            pressure: self.pressure.clone(),
            resources: self.plan.resources.clone(),
            services: self.plan.services.clone(),
            decisions: self.decisions.iter().cloned().collect(),
        })
    }
}
