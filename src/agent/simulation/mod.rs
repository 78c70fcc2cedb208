//! The whole controller, against hosts that answer to its plans.

mod disk;
mod escalation;
mod isolation;
mod jobs;
mod memory;
mod noise;
mod properties;
mod space;

use giveway_api::Action;

use crate::config::Config;
use crate::engine::{Controller, Settings};
use crate::model::snapshot::{Cpu, Job, Memory, MemoryUsage, Pool, Service, Usage};
use crate::model::{Id, Plan, Snapshot};

const SERVICE: Id = 2;
/// Each is a job and its own pool.
const BIG: Id = 10;
const SMALL: Id = 11;
const GIB: u64 = 1 << 30;
const WITH_SIGNAL: &str =
    "[[service]]\npath = '/web'\nsignal = { url = 'http://localhost/', series = 'x', target = 1 }";

fn millis_of(host: &Snapshot, job: Id) -> u64 {
    host.jobs.iter().find(|known| known.id == job).and_then(|job| job.usage.cpu_millis).unwrap_or(0)
}

fn memory_usage(bytes: u64) -> Option<MemoryUsage> {
    Some(MemoryUsage { current: bytes, ..MemoryUsage::default() })
}

/// 8 CPUs and 100 GiB, with one service that is well and two jobs.
fn quiet_host() -> Snapshot {
    let usage = |millis, gib| Usage {
        cpu_millis: Some(millis),
        memory: memory_usage(gib * GIB),
        reclaim_stall_ns: Some(0),
        ..Usage::default()
    };
    let job = |id, path: &str, usage| Job {
        id,
        pool: id,
        path: path.into(),
        work_ms: 1000,
        usage,
        ..Job::default()
    };
    let jobs = vec![job(BIG, "/big", usage(4000, 30)), job(SMALL, "/small", usage(200, 2))];
    let pool = |job: &Job| Pool {
        id: job.id,
        path: job.path.clone(),
        memory: job.usage.memory.clone(),
        oom_kills: 0,
    };
    Snapshot {
        interval_ms: 1000,
        cpu: Some(Cpu { capacity: 8000, online: 1000 }),
        memory: Some(Memory { total: 100 * GIB, available: 48 * GIB }),
        services: vec![Service {
            id: SERVICE,
            path: "/web".into(),
            usage: usage(1000, 20),
            ..Service::default()
        }],
        pools: jobs.iter().map(pool).collect(),
        jobs,
        ..Snapshot::default()
    }
}

struct Trial {
    config: Settings,
    controller: Controller,
    plan: Plan,
    second: i64,
    killed: Vec<Id>,
    /// Each step, with its second and its cgroup.
    steps: Vec<(i64, Action, String)>,
}

impl Trial {
    fn new(config: &str) -> Trial {
        let (config, controller) =
            (Config::of(config).settings(), crate::resources::controller(Default::default()));
        Trial {
            config,
            controller,
            plan: Plan::default(),
            second: 0,
            killed: Vec::new(),
            steps: Vec::new(),
        }
    }

    /// A new agent takes over.
    fn restart(&mut self) {
        let mut next = crate::resources::controller(self.controller.history().clone());
        assert_eq!(next.resume(&self.controller.save().unwrap()), [""; 0]);
        self.controller = next;
    }

    /// Jobs obey the last plan. Then `change` makes the second what the test needs.
    fn run(&mut self, seconds: u32, mut change: impl FnMut(&mut Snapshot, &Plan)) -> &Plan {
        for _ in 0..seconds {
            self.second += 1;
            let (mut snapshot, limits) =
                (Snapshot { at_unix_ms: self.second * 1000, ..quiet_host() }, &self.plan.jobs);
            snapshot.jobs.retain(|job| !self.killed.contains(&job.id));
            for job in &mut snapshot.jobs {
                let limit = if limits.freeze.contains_key(&job.id) {
                    Some(0)
                } else {
                    limits.cpu_max.get(&job.id).copied()
                };
                job.usage.cpu_millis = job.usage.cpu_millis.min(limit.or(Some(u64::MAX)));
            }
            change(&mut snapshot, &self.plan);
            self.plan = self.controller.decide(&snapshot, &self.config);
            self.killed.extend(&self.plan.jobs.kill);
            let steps = self.plan.reasons.decisions.iter();
            self.steps.extend(
                steps.map(|step| {
                    (self.second, step.action, step.cgroup.clone().unwrap_or_default())
                }),
            );
        }
        &self.plan
    }

    fn story(&self) -> Vec<String> {
        self.steps
            .iter()
            .map(|(second, action, cgroup)| {
                format!("{second} {} {cgroup}", action.name()).trim().to_owned()
            })
            .collect()
    }

    /// The same, without the seconds.
    fn plot(&self) -> Vec<String> {
        let steps =
            self.steps.iter().map(|(_, action, cgroup)| format!("{} {cgroup}", action.name()));
        steps.map(|step| step.trim().to_owned()).collect()
    }

    fn took(&self, action: Action) -> bool {
        self.steps.iter().any(|step| step.1 == action)
    }
}

#[test]
fn the_offer_starts_small_grows_slowly_and_falls_at_once() {
    let mut trial = Trial::new("");
    let mut offer = |seconds, online| {
        trial
            .run(seconds, |host, _| host.cpu = Some(Cpu { capacity: 8000, online }))
            .reclaimable()
            .cpu_millis
    };
    assert!((790..=800).contains(&offer(30, 1000)));
    // With no history, it is about half of what is spare.
    assert!((3250..3350).contains(&offer(200, 1000)));
    assert_eq!([offer(1, 7000), offer(1, 7600)], [300, 0]);
    assert!((790..=800).contains(&offer(30, 1000)));
}

#[test]
fn nothing_is_lent_of_what_is_not_measured() {
    let mut trial = Trial::new("");
    trial.run(60, |_, _| ());
    let plan = trial.run(1, |host, _| host.cpu = None);
    assert_eq!((plan.reclaimable().cpu_millis, plan.not_admitting_because.is_some()), (0, true));
}

#[test]
fn a_window_stops_admission_ahead_of_time_and_then_freezes_or_evicts() {
    let windows =
        "[windows]\ntime_zone = 'UTC'\nlead = '20s'\nopen = ['00:00-00:01', '00:02-01:00']\n";
    let mut freezing = Trial::new(windows);
    assert_eq!(Vec::from_iter(freezing.run(70, |_, _| ()).jobs.freeze.keys()), [&BIG, &SMALL]);
    assert!(freezing.run(60, |_, _| ()).jobs.freeze.is_empty());
    assert_eq!(
        freezing.story(),
        ["40 stop_admitting", "60 freeze", "60 stop_admitting", "120 release", "120 admit"]
    );

    let mut evicting = Trial::new(&format!("{windows}when_closed = 'evict'"));
    assert_eq!(evicting.run(89, |_, _| ()).evictions.len(), 2);
    assert_eq!(evicting.run(1, |_, _| ()).jobs.kill, [BIG, SMALL].into());
}
