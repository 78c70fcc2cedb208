//! The queue of submitted jobs. All its work may wait for a disk or for systemd, so a worker does it, in
//! the order in which the loop's rounds and the users' requests came.

mod attempt;
mod requests;
mod round;

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::{Arc, Mutex, mpsc};
use std::time::Duration;

use anyhow::{Context, Result};
use giveway_api::{Job, JobEvent, Jobs, Response, VERSION};
use giveway_common::fault::FaultLatch;
use giveway_common::lock;
use tracing::warn;

use crate::config::Config;
use crate::engine::Controller;
use crate::engine::profile::Profiles;
use crate::jobs::scope;
use crate::jobs::spool::{Record, Spool};
use crate::kernel::worker::{DISK_TIMEOUT, Worker};
use crate::kernel::{files, systemd};
use crate::model::{Plan, Snapshot};
use crate::wire;
pub use requests::Request;
use round::Round;

const BACKLOG: usize = 256;
const EVENTS_KEPT: usize = 32;
const PROFILES_VERSION: u32 = 1;
const STOP_TIMEOUT: Duration = Duration::from_secs(10);

/// What the loop may read at any time.
#[derive(Default)]
struct Summary {
    has_unfinished: bool,
    config: Option<Config>,
    /// By the id of each job that runs.
    prospects: BTreeMap<u64, Prospect>,
}

#[derive(Clone, Copy)]
struct Prospect {
    can_checkpoint: bool,
    cannot_finish: bool,
    earlier_work_ms: u64,
}

/// The handle that the loop and the socket's threads share.
pub struct Queue {
    worker: Worker,
    state: Arc<Mutex<State>>,
    summary: Arc<Mutex<Summary>>,
    saving: FaultLatch,
}

struct State {
    spool: Spool,
    profiles_path: PathBuf,
    /// This program, as it was when the agent started. An upgrade puts its successor there.
    program: PathBuf,
    only_observes: bool,
    jobs: BTreeMap<u64, Entry>,
    last_id: u64,
    profiles: Profiles,
    summary: Arc<Mutex<Summary>>,
    saving: FaultLatch,
}

struct Entry {
    record: Record,
    is_saved: bool,
    /// When it was queued, or its attempt began.
    since_unix_ms: i64,
}

fn now_unix_ms() -> i64 {
    jiff::Timestamp::now().as_millisecond()
}

impl Queue {
    pub fn open(config: &Config, only_observes: bool) -> Result<Queue> {
        let (dir, saving) =
            (std::path::absolute(&config.controller.state_dir)?, FaultLatch::new("save the jobs"));
        let summary =
            Arc::new(Mutex::new(Summary { config: Some(config.clone()), ..Summary::default() }));
        let state = State {
            spool: Spool(dir.join("jobs")),
            profiles_path: dir.join("jobs/profiles.json"),
            program: std::env::current_exe()?,
            only_observes,
            jobs: BTreeMap::new(),
            last_id: 0,
            profiles: Profiles::default(),
            summary: Arc::clone(&summary),
            saving: saving.clone(),
        };
        let worker = Worker::start("giveway-queue", BACKLOG, DISK_TIMEOUT)?;
        let queue = Queue { worker, state: Arc::new(state.into()), summary, saving };
        queue.submit(State::load);
        Ok(queue)
    }

    fn submit(&self, task: impl FnOnce(&mut State) + Send + 'static) -> bool {
        let state = Arc::clone(&self.state);
        self.worker.try_submit(move || {
            let mut state = lock(&state);
            task(&mut state);
            state.save_changes();
        })
    }

    pub fn configure(&self, config: &Config) {
        lock(&self.summary).config = Some(config.clone());
    }

    /// Blocks until there is an answer.
    pub fn ask(&self, request: Request) -> Response {
        let (reply, answer) = mpsc::channel();
        self.submit(move |state| _ = reply.send(state.answer(request)));
        match answer.recv().context("the queue is waiting for its disk; try again").flatten() {
            Ok(jobs) => Response::Jobs(wire!(Jobs { version: VERSION, jobs: jobs })),
            Err(error) => Response::Error(format!("{error:#}")),
        }
    }

    /// Adds what an eviction would cost each submitted job.
    pub fn collect(&self, snapshot: &mut Snapshot) {
        let summary = lock(&self.summary);
        for job in snapshot.jobs.iter_mut().filter(|_| !summary.prospects.is_empty()) {
            if let Some(it) = scope::job_at(&*job.path).and_then(|id| summary.prospects.get(&id)) {
                (job.can_checkpoint, job.cannot_finish) = (it.can_checkpoint, it.cannot_finish);
                job.earlier_work_ms = it.earlier_work_ms;
            }
        }
    }

    /// Call it before the plan is put in force, so that a kill is known of before its job ends.
    pub fn follow(
        &self,
        controller: &Controller,
        snapshot: &Snapshot,
        plan: &Plan,
        enforcer: &super::Enforcer,
    ) {
        if lock(&self.summary).has_unfinished {
            let room = controller
                .room(snapshot, plan, &enforcer.config, |job| scope::job_at(&*job.path).is_some());
            let round = Round::new(room, snapshot, (!enforcer.is_dry_run()).then_some(plan));
            self.submit(move |state| state.follow(&round));
        }
    }

    pub fn problem(&self) -> Option<String> {
        self.saving.text()
    }

    pub fn stop(&self) {
        if !self.worker.wait_idle(STOP_TIMEOUT) {
            warn!("the disk is too slow to save the last changes to the jobs");
        }
    }
}

impl State {
    /// A record that cannot be read stays where it is, and keeps its id.
    fn load(&mut self) {
        self.profiles = files::load_or_default(&self.profiles_path, PROFILES_VERSION);
        for id in self.saving.check(self.spool.ids()).unwrap_or_default() {
            self.last_id = self.last_id.max(id);
            match self.spool.load(id) {
                Ok(record) => _ = self.jobs.insert(id, Entry::loaded(record)),
                Err(error) => warn!("{error:#}"),
            }
        }
    }

    fn config(&self) -> Config {
        lock(&self.summary).config.clone().unwrap_or_default()
    }

    /// What fails is tried again after the next task.
    fn save_changes(&mut self) {
        for (&id, entry) in self.jobs.iter_mut().filter(|(_, entry)| !entry.is_saved) {
            entry.is_saved = self.saving.check(self.spool.save(&entry.record)).is_some();
            if entry.is_saved && entry.record.attempt.is_none() {
                self.spool.remove_outcome(id);
            }
        }
        let is_unfinished = |entry: &Entry| !(entry.is_saved && entry.record.job.state.is_final());
        lock(&self.summary).has_unfinished = self.jobs.values().any(is_unfinished);
    }
}

impl Entry {
    fn loaded(record: Record) -> Entry {
        let since_unix_ms =
            record.job.events.last().map_or(record.job.submitted_unix_ms, |it| it.at_unix_ms);
        Entry { record, is_saved: true, since_unix_ms }
    }

    /// Adds to the job's story, without the journal.
    fn add_event(&mut self, detail: String) {
        let events = &mut self.record.job.events;
        events.push(wire!(JobEvent { at_unix_ms: now_unix_ms(), detail: detail }));
        events.drain(..events.len().saturating_sub(EVENTS_KEPT));
        self.is_saved = false;
    }

    /// The same, and to the journals of both its units.
    fn log(&mut self, detail: String) {
        let id = self.record.job.id;
        systemd::log(&[scope::service_of(id), scope::scope_of(id)], &detail);
        self.add_event(detail);
    }

    fn shown(&self, profiles: &Profiles) -> Job {
        let mut job = self.record.job.clone();
        job.used = crate::engine::profile::total(
            job.used,
            self.record.attempt.as_ref().map(|it| it.used).unwrap_or_default(),
        );
        job.profile = profiles.expect(job.user, &job.name);
        job
    }
}
