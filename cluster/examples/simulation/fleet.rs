//! The fleet, a minute at a time. The offers, the quota and the choice of victims are giveway's own
//! code. Kueue, kube-scheduler and the kernel are models.

use std::cmp::Reverse;

use fastrand::Rng;
use giveway_cluster::policies::victims::{self, Candidate, Excess};
use giveway_cluster::policies::{Amount, quota, with_hysteresis};
use giveway_common::lending::LendingConfig;

use crate::jobs::Job;
use crate::lender::{self, Lender, Rule};
use crate::services::{self, HOSTS, Load, SIZE, WARM_UP};

/// The queue is topped up to this many gangs, so there is always work.
const BACKLOG: usize = 200;
/// Kueue's `waitForPodsReady`, as in deploy/kueue/config.yaml.
const START_TIMEOUT_MINUTES: usize = 2;
const SAMPLE_MINUTES: usize = 5;
const LONG_MINUTES: f64 = 60.0;

#[derive(Clone, Copy)]
pub struct Setup {
    pub rule: Rule,
    /// The part of its request for CPU that a job uses.
    pub jobs_use: f64,
    /// The part of the quota for which there is work.
    pub demand: f64,
    pub pairs_peaks: bool,
    pub steers_long_jobs: bool,
}

/// The first three are parts of the fleet's CPU time.
#[derive(Default)]
pub struct Outcome {
    pub services: f64,
    pub finished: f64,
    pub lost: f64,
    /// The part of the hosts' samples in which services and batch together ever want more than there is.
    pub unmet: f64,
    /// The part of the runs that ended in the queue.
    pub requeued: f64,
}

struct Node<'a> {
    lender: Lender<'a>,
    advertised: Amount,
    /// The part of that which the host still offers.
    lent: Amount,
    allocated: Amount,
    pods: usize,
    last_unmet_sample: usize,
}

struct Run {
    job: Job,
    /// That of each pod that has one. The gang makes no progress until all have.
    nodes: Vec<usize>,
    admitted_at: usize,
    minutes_done: f64,
}

impl Run {
    fn is_whole(&self) -> bool {
        self.nodes.len() == self.job.pods
    }
}

struct Fleet<'a> {
    setup: Setup,
    now: usize,
    random: Rng,
    nodes: Vec<Node<'a>>,
    quota: Amount,
    queue: Vec<Job>,
    runs: Vec<Run>,
    runs_ended: usize,
    sums: Outcome,
}

pub fn run(series: &[Load], setup: Setup, seed: u64) -> Outcome {
    let loads = services::place(series, setup.pairs_peaks, seed);
    let (night_start, minutes, none) =
        (lender::night_start(&loads), loads[0].len(), Amount::default());
    let node = |load| {
        let lender = Lender::new(setup.rule, load, night_start);
        Node {
            lender,
            advertised: none,
            lent: none,
            allocated: none,
            pods: 0,
            last_unmet_sample: 0,
        }
    };
    let (queue, runs, runs_ended, sums) = Default::default();
    let (random, nodes) = (Rng::with_seed(seed), loads.iter().map(node).collect());
    let mut fleet =
        Fleet { setup, now: 0, random, nodes, quota: none, queue, runs, runs_ended, sums };
    let mut jobs = Rng::with_seed(!seed);
    for now in 0..minutes {
        fleet.now = now;
        if now >= WARM_UP {
            fleet.work();
            fleet.relieve_memory();
        }
        fleet.lend();
        if now + 1 >= WARM_UP {
            fleet.requeue_excess();
            let missing = BACKLOG.saturating_sub(fleet.queue.len());
            fleet.queue.extend((0..missing).map(|_| Job::generate(&mut jobs)));
            fleet.admit();
        }
    }
    let (samples, sums) = (((minutes - WARM_UP) * HOSTS) as f64, fleet.sums);
    let part = |millis: f64| millis / samples / SIZE.cpu_millis as f64;
    Outcome {
        services: part(sums.services),
        finished: part(sums.finished),
        lost: part(sums.lost),
        unmet: sums.unmet * SAMPLE_MINUTES as f64 / samples,
        requeued: sums.requeued / fleet.runs_ended.max(1) as f64,
    }
}

impl Fleet<'_> {
    /// The new minute's load meets the pods that were placed before it was known. Batch gets the CPU
    /// that is left, and a gang goes at the pace of its slowest pod.
    fn work(&mut self) {
        let paces = Vec::from_iter(self.nodes.iter_mut().map(|node| {
            let used = node.lender.load[self.now];
            let wanted = Amount {
                cpu_millis: node.allocated.times(self.setup.jobs_use).cpu_millis,
                ..node.allocated
            };
            self.sums.services += used.cpu_millis as f64;
            if !SIZE.minus(used).covers(wanted) {
                let sample = self.now / SAMPLE_MINUTES;
                self.sums.unmet +=
                    f64::from(std::mem::replace(&mut node.last_unmet_sample, sample) != sample);
            }
            (SIZE.minus(used).cpu_millis as f64 / wanted.cpu_millis as f64).min(1.0)
        }));
        for run in self.runs.iter_mut().filter(|run| run.is_whole()) {
            run.minutes_done +=
                run.nodes.iter().map(|&node| paces[node]).reduce(f64::min).unwrap_or(0.0);
        }
        let is_over = |run: &Run| match !run.is_whole() {
            true => self.now >= run.admitted_at + START_TIMEOUT_MINUTES,
            false => run.minutes_done >= run.job.minutes,
        };
        self.end((0..self.runs.len()).filter(|&index| is_over(&self.runs[index])).collect());
    }

    fn end(&mut self, mut runs: Vec<usize>) {
        runs.sort_unstable_by_key(|&index| Reverse(index));
        for index in runs {
            let Run { mut job, nodes, minutes_done, .. } = self.runs.swap_remove(index);
            for &node in &nodes {
                let node = &mut self.nodes[node];
                (node.allocated, node.pods) = (node.allocated.minus(job.pod), node.pods - 1);
            }
            let work =
                job.usage().cpu_millis as f64 * self.setup.jobs_use * minutes_done.min(job.minutes);
            let was_whole = nodes.len() == job.pods;
            self.runs_ended += usize::from(was_whole);
            if minutes_done >= job.minutes {
                self.sums.finished += work;
                continue;
            } else if !was_whole {
                job.due_at = self.now + (1 << job.false_starts.min(7)) / 2;
                job.false_starts += 1;
            } else {
                (self.sums.lost, self.sums.requeued) =
                    (self.sums.lost + work, self.sums.requeued + 1.0);
            }
            self.queue.push(job);
        }
    }

    /// As the agent does, a host asks for evictions once its reserve of memory is touched.
    fn relieve_memory(&mut self) {
        let reserve = match self.setup.rule {
            Rule::Oracle => 0,
            _ => LendingConfig::default().memory_reserve(SIZE.memory_bytes),
        };
        let short = |node: &Node| {
            let held = node.allocated.memory_bytes + node.lender.load[self.now].memory_bytes;
            Amount {
                cpu_millis: 0,
                memory_bytes: (held + reserve).saturating_sub(SIZE.memory_bytes),
            }
        };
        let fleet = Amount { cpu_millis: 0, memory_bytes: u64::MAX };
        self.requeue(fleet, self.nodes.iter().map(short).collect(), false);
    }

    fn lend(&mut self) {
        for node in &mut self.nodes {
            let offer = node.lender.offer(self.now);
            let advertise = |of: fn(Amount) -> u64| match self.setup.rule {
                Rule::Giveway | Rule::LastHour => {
                    with_hysteresis(of(node.advertised), of(node.allocated), of(offer), Some(0))
                }
                _ => of(offer),
            };
            node.advertised = Amount {
                cpu_millis: advertise(|it| it.cpu_millis),
                memory_bytes: advertise(|it| it.memory_bytes),
            };
            node.lent = node.advertised.min(offer);
        }
        self.quota = match self.setup.rule {
            Rule::Giveway | Rule::LastHour => quota::next_quota(self.quota, self.lent()),
            _ => self.lent(),
        };
    }

    fn lent(&self) -> Amount {
        self.nodes.iter().map(|node| node.lent).sum()
    }

    fn held(&self) -> Amount {
        self.runs.iter().map(|run| run.job.usage()).sum()
    }

    /// Koordinator evicts nothing by default when its offer falls.
    fn requeue_excess(&mut self) {
        if self.setup.rule != Rule::Koordinator {
            let shortfalls =
                self.nodes.iter().map(|node| node.allocated.minus(node.lent)).collect();
            self.requeue(self.held().minus(self.lent()), shortfalls, true);
        }
    }

    fn requeue(&mut self, fleet: Amount, nodes: Vec<Amount>, counts_waiting: bool) {
        let candidate = |run: &Run| Candidate {
            tenant: 0,
            priority: run.job.priority,
            work: run.job.usage().cpu_millis * (self.now - run.admitted_at) as u64,
            usage: run.job.usage(),
            is_waiting: counts_waiting && run.nodes.is_empty(),
            pods: run.nodes.iter().map(|&node| (node, run.job.pod)).collect(),
        };
        if !fleet.is_zero() && (counts_waiting || nodes.iter().any(|it| !it.is_zero())) {
            let candidates = Vec::from_iter(self.runs.iter().map(candidate));
            self.end(victims::choose(&candidates, Excess { fleet, tenants: vec![fleet], nodes }));
        }
    }

    /// As Kueue's `BestEffortFIFO` does: by priority and age, and past any gang that does not fit.
    fn admit(&mut self) {
        let (mut room, now) = (self.quota.times(self.setup.demand).minus(self.held()), self.now);
        self.queue.sort_by_key(|job| Reverse(job.priority));
        let fits = |job: &mut Job| {
            let fits = now >= job.due_at && room.covers(job.usage());
            room = if fits { room.minus(job.usage()) } else { room };
            fits
        };
        let run = |job| Run { job, nodes: Vec::new(), admitted_at: now, minutes_done: 0.0 };
        self.runs.extend(self.queue.extract_if(.., fits).map(run));
        for index in 0..self.runs.len() {
            self.place(index);
        }
    }

    /// kube-scheduler does not score the batch resources, so it spreads such pods by their number.
    fn place(&mut self, index: usize) {
        let Run { job, nodes: placed, .. } = &mut self.runs[index];
        let fits = |node: &Node| node.advertised.minus(node.allocated).covers(job.pod);
        let is_steered = self.setup.steers_long_jobs && job.minutes >= LONG_MINUTES;
        for _ in placed.len()..job.pods {
            let rank = |(_, node): &(usize, &mut Node)| {
                let needed = node.allocated.cpu_millis + job.pod.cpu_millis;
                let will_fall_short = is_steered && node.lender.lasting_cpu(job.minutes) < needed;
                (will_fall_short, node.pods, self.random.u32(..))
            };
            let fitting = self.nodes.iter_mut().enumerate().filter(|(_, node)| fits(node));
            let Some((index, node)) = fitting.min_by_key(rank) else { return };
            (node.allocated, node.pods) =
                ([node.allocated, job.pod].into_iter().sum(), node.pods + 1);
            placed.push(index);
        }
    }
}
