//! One host of 64 CPUs. The controller and the queue are the agent's own, and the kernel is a model.

use std::collections::BTreeMap;

use giveway_api::JobUsage;
use giveway_lab::traces::{Trace, WARM_UP};

use super::super::memory_usage;
use super::mix::{self, Recurring, Run};
use super::{Arm, Start};
use crate::config::Config;
use crate::engine::profile::{Profiles, with_attempts};
use crate::engine::queue::{Entry, Room};
use crate::engine::{Controller, Settings};
use crate::model::snapshot::{self, Cpu, Memory, Pool, Usage};
use crate::model::{Id, Plan, Snapshot};

const STEP_MS: u64 = 10_000;
const CPU_MILLIS: u64 = 64_000;
const POOL: Id = 1;

/// What has happened since the warm-up, in CPU time.
#[derive(Clone, Copy, Default)]
pub struct Tally {
    pub finished_ms: u64,
    pub finished_long_ms: u64,
    pub lost_ms: u64,
    pub evictions: u64,
    pub jobs: u64,
}

impl Tally {
    pub fn plus(self, other: Tally) -> Tally {
        Tally {
            finished_ms: self.finished_ms + other.finished_ms,
            finished_long_ms: self.finished_long_ms + other.finished_long_ms,
            lost_ms: self.lost_ms + other.lost_ms,
            evictions: self.evictions + other.evictions,
            jobs: self.jobs + other.jobs,
        }
    }
}

struct Job {
    /// Its index in the mix.
    name: usize,
    run: Run,
    /// Since it last started from its beginning.
    done: JobUsage,
    /// Of all its attempts that have ended.
    peak_bytes: u64,
    was_oom_killed: bool,
    since_ms: u64,
    attempt: Option<Attempt>,
}

#[derive(Default)]
struct Attempt {
    cgroup: Id,
    cpu_millis: u64,
    /// It does no work until then.
    restored_at: u64,
    /// When it will have become a checkpoint. It does no work meanwhile.
    dumped_at: Option<u64>,
}

impl Job {
    fn held_bytes(&self) -> u64 {
        self.attempt.as_ref().map_or(0, |_| self.run.held_bytes(self.done.cpu_ms))
    }
}

pub struct Host {
    arm: Arm,
    total_bytes: u64,
    config: Config,
    settings: Settings,
    controller: Controller,
    profiles: Profiles,
    mix: Vec<Recurring>,
    jobs: BTreeMap<u64, Job>,
    last_id: u64,
    now_ms: u64,
    /// One dump runs at a time.
    dumps_end_ms: u64,
    room: Room,
    tally: Tally,
}

impl Host {
    pub fn new(arm: Arm, gib: u64, windows: &str, seed: u64) -> Host {
        let config = Config::of(&format!("{}\n{windows}", arm.config));
        let (profiles, jobs, last_id, now_ms, dumps_end_ms, room, tally) = Default::default();
        Host {
            arm,
            total_bytes: gib << 30,
            settings: config.settings(),
            config,
            controller: crate::resources::controller(Default::default()),
            profiles,
            mix: mix::generate(seed),
            jobs,
            last_id,
            now_ms,
            dumps_end_ms,
            room,
            tally,
        }
    }

    pub fn run(mut self, trace: &Trace) -> Tally {
        let mut plan = Plan::default();
        for (minute, (cpu, memory)) in
            trace.cpu.iter().zip(trace.memory.iter().flatten()).enumerate()
        {
            if minute == WARM_UP {
                self.tally = Tally::default();
            }
            let online_millis = (cpu * CPU_MILLIS as f64) as u64;
            let online_bytes = (memory * self.total_bytes as f64) as u64;
            for _ in 0..60_000 / STEP_MS {
                self.now_ms += STEP_MS;
                self.submit();
                self.work(CPU_MILLIS - online_millis);
                self.kill_for_memory(&plan, online_bytes);
                let snapshot = self.snapshot(online_millis, online_bytes);
                plan = self.controller.decide(&snapshot, &self.settings);
                self.room = Room {
                    checkpoint_bytes: self.config.checkpoint_bytes(),
                    ..self.controller.room(&snapshot, &plan, &self.settings, |_| true)
                };
                self.evict(&plan);
                self.start(&plan);
            }
        }
        self.tally
    }

    fn submit(&mut self) {
        for (name, recurring) in self.mix.iter_mut().enumerate() {
            let Some(run) = recurring.due(self.now_ms) else { continue };
            if self.jobs.values().all(|job| job.name != name) {
                self.last_id += 1;
                let (done, peak_bytes, was_oom_killed, attempt) = Default::default();
                let job = Job {
                    name,
                    run,
                    done,
                    peak_bytes,
                    was_oom_killed,
                    since_ms: self.now_ms,
                    attempt,
                };
                self.jobs.insert(self.last_id, job);
            }
        }
    }

    /// Jobs share what is spare by what they want.
    fn work(&mut self, spare_millis: u64) {
        let now_ms = self.now_ms;
        let wants = |job: &Job| {
            let works = |it: &Attempt| it.dumped_at.is_none() && now_ms > it.restored_at;
            if job.attempt.as_ref().is_some_and(works) { job.run.cpu_millis } else { 0 }
        };
        let wanted = self.jobs.values().map(wants).sum::<u64>().max(spare_millis).max(1);
        self.jobs.retain(|_, job| {
            let cpu_millis = wants(job) * spare_millis / wanted;
            let Some(attempt) = &mut job.attempt else { return true };
            attempt.cpu_millis = cpu_millis;
            job.done.cpu_ms = job.run.cpu_ms.min(job.done.cpu_ms + cpu_millis * STEP_MS / 1000);
            job.done.run_ms += STEP_MS;
            if job.done.cpu_ms < job.run.cpu_ms {
                return true;
            }
            job.done.peak_memory_bytes = job.run.peak_bytes;
            self.profiles.learn(0, &job.name.to_string(), job.done, now_ms as i64);
            self.tally.finished_ms += job.done.cpu_ms;
            self.tally.finished_long_ms += job.done.cpu_ms * u64::from(self.mix[job.name].is_long);
            self.tally.jobs += 1;
            false
        });
    }

    fn held_bytes(&self) -> u64 {
        self.jobs.values().map(Job::held_bytes).sum()
    }

    /// The kernel kills a job at its own cap, and the largest at the pool's or when the host has no more.
    fn kill_for_memory(&mut self, plan: &Plan, online_bytes: u64) {
        let cap = |cgroup| plan.limits.memory_max.get(&cgroup).copied().unwrap_or(u64::MAX);
        loop {
            let is_full = self.held_bytes() > cap(POOL).min(self.total_bytes - online_bytes);
            let is_over = |job: &Job| {
                job.attempt.as_ref().is_some_and(|it| job.held_bytes() > cap(it.cgroup))
            };
            let victims = self.jobs.iter().filter(|(_, job)| is_full || is_over(job));
            let Some((&id, _)) = victims.max_by_key(|(_, job)| (is_over(job), job.held_bytes()))
            else {
                return;
            };
            self.requeue(id, false).was_oom_killed = true;
        }
    }

    fn requeue(&mut self, id: u64, is_checkpointed: bool) -> &mut Job {
        let job = self.jobs.get_mut(&id).expect("it is a job");
        job.peak_bytes = job.peak_bytes.max(job.held_bytes());
        (job.attempt, job.since_ms) = (None, self.now_ms);
        self.tally.evictions += 1;
        if !is_checkpointed {
            self.tally.lost_ms += std::mem::take(&mut job.done).cpu_ms;
        }
        job
    }

    fn entry(&self, id: u64, job: &Job) -> Entry {
        let profile = self.profiles.expect(0, &job.name.to_string());
        Entry {
            id,
            expected: with_attempts(profile, job.peak_bytes, job.was_oom_killed),
            done: job.done,
            wants_checkpoint: self.arm.checkpoints,
            age_ms: self.now_ms - job.since_ms,
            cpu_millis: job.attempt.as_ref().map_or(0, |it| it.cpu_millis),
            held_bytes: job.held_bytes(),
            ..Entry::default()
        }
    }

    fn snapshot(&self, online_millis: u64, online_bytes: u64) -> Snapshot {
        let sample = |(&id, job): (&u64, &Job)| {
            let (attempt, entry) = (job.attempt.as_ref()?, self.entry(id, job));
            Some(snapshot::Job {
                id: attempt.cgroup,
                pool: POOL,
                work_ms: job.done.cpu_ms,
                can_checkpoint: self.room.can_checkpoint(&entry),
                cannot_finish: self.arm.start == Start::ByProfile
                    && self.room.cannot_finish(&entry),
                usage: Usage {
                    cpu_millis: Some(attempt.cpu_millis),
                    memory: memory_usage(entry.held_bytes),
                    ..Usage::default()
                },
                ..snapshot::Job::default()
            })
        };
        let (total, held) = (self.total_bytes, self.held_bytes());
        Snapshot {
            at_unix_ms: self.now_ms as i64,
            interval_ms: STEP_MS,
            cpu: Some(Cpu { capacity: CPU_MILLIS, online: online_millis }),
            memory: Some(Memory { total, available: total - online_bytes - held }),
            pools: vec![Pool { id: POOL, memory: memory_usage(held), ..Pool::default() }],
            jobs: self.jobs.iter().filter_map(sample).collect(),
            ..Snapshot::default()
        }
    }

    fn time_for(&self, bytes: u64) -> u64 {
        bytes * 1000 / self.config.jobs.checkpoint_rate()
    }

    /// A job that gets a signal ends at once, and saves nothing. One that gets none runs until its kill.
    fn evict(&mut self, plan: &Plan) {
        let running = |(&id, job): (&u64, &Job)| {
            job.attempt.as_ref().map(|it| (id, it.cgroup, it.dumped_at, job.held_bytes()))
        };
        for (id, cgroup, dumped_at, bytes) in Vec::from_iter(self.jobs.iter().filter_map(running)) {
            let is_signalled =
                self.arm.start == Start::ByProfile && plan.jobs.warn.contains(&cgroup);
            let would_end = self.dumps_end_ms.max(self.now_ms) + self.time_for(bytes);
            let is_in_time = would_end <= self.now_ms + self.config.controller.grace.ms() / 2;
            match dumped_at {
                Some(at) if at <= self.now_ms => _ = self.requeue(id, true),
                _ if plan.jobs.kill.contains(&cgroup) => _ = self.requeue(id, false),
                None if is_signalled && self.arm.checkpoints && is_in_time => {
                    self.dumps_end_ms = would_end;
                    let attempt = self.jobs.get_mut(&id).and_then(|job| job.attempt.as_mut());
                    attempt.expect("it runs").dumped_at = Some(would_end);
                }
                None if is_signalled => _ = self.requeue(id, false),
                _ => {}
            }
        }
    }

    fn start(&mut self, plan: &Plan) {
        let ids = match self.arm.start {
            Start::ByProfile => self.chosen_by_profile(),
            _ if plan.not_admitting_because.is_some() => Vec::new(),
            start => self.chosen_in_order(plan, start == Start::WhenDeclaredFits),
        };
        for id in ids {
            let job = &self.jobs[&id];
            let images = if job.done.cpu_ms > 0 { job.run.held_bytes(job.done.cpu_ms) } else { 0 };
            self.last_id += 1;
            let (cgroup, restored_at) = (POOL + self.last_id, self.now_ms + self.time_for(images));
            let job = self.jobs.get_mut(&id).expect("it is a job");
            job.attempt = Some(Attempt { cgroup, restored_at, ..Attempt::default() });
            job.since_ms = self.now_ms;
        }
    }

    fn chosen_by_profile(&self) -> Vec<u64> {
        let entries = |is_running| {
            let jobs = self.jobs.iter().filter(|(_, job)| job.attempt.is_some() == is_running);
            Vec::from_iter(jobs.map(|(&id, job)| self.entry(id, job)))
        };
        let verdicts = self.room.schedule(&entries(false), &entries(true));
        verdicts.into_iter().filter(|(_, reason)| reason.is_none()).map(|(id, _)| id).collect()
    }

    fn chosen_in_order(&self, plan: &Plan, heeds_memory: bool) -> Vec<u64> {
        let (running, waiting): (Vec<_>, Vec<_>) =
            self.jobs.iter().partition(|(_, job)| job.attempt.is_some());
        let declared = |job: &Job| self.mix[job.name].usual.peak_bytes;
        let mut cpu_millis: u64 = running.iter().map(|(_, job)| job.run.cpu_millis).sum();
        let mut bytes: u64 = running.iter().map(|(_, job)| declared(job)).sum();
        let mut ids = Vec::new();
        for (&id, job) in waiting {
            let fits = !heeds_memory || bytes + declared(job) <= plan.reclaimable().memory_bytes;
            if fits && cpu_millis < self.room.cpu_millis[0] {
                (cpu_millis, bytes) = (cpu_millis + job.run.cpu_millis, bytes + declared(job));
                ids.push(id);
            }
        }
        ids
    }
}
