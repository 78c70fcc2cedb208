//! Keeps the BPF scheduler loaded, and says why when it is not.

use std::collections::{BTreeMap, HashMap};
use std::time::{Duration, Instant};

use anyhow::{Result, bail};
use giveway_api::{Mode, Scheduler, Throttling};
use giveway_common::backoff::Backoff;
use tracing::{error, info, warn};

use super::config::SchedulerConfig;
use super::scheduler::{Exit, Loaded};
use crate::kernel::Mount;
use crate::kernel::bpf::intf;
use crate::kernel::labels::LabelMap;
use crate::kernel::sched_ext;
use crate::model::{Id, IdSet, Tree};
use crate::text::printable;
use crate::wire;

const MAX_CGROUPS: usize = intf::limits_MAX_CGROUPS as usize;
/// How often to look again at an obstacle that costs nothing to check.
const RECHECK: Duration = Duration::from_secs(1);
const BACKOFF_MIN: Duration = Duration::from_secs(1);
const BACKOFF_MAX: Duration = Duration::from_secs(300);
/// A scheduler that has lasted this long starts the back-off afresh.
const STABLE: Duration = Duration::from_secs(600);

enum State {
    Observing,
    Running { loaded: Box<Loaded>, since: Instant, config: SchedulerConfig },
    Fallback { reason: String, retry_at: Instant },
}

pub struct Supervisor {
    config: SchedulerConfig,
    state: State,
    backoff: Backoff,
    ejections: u64,
    last_ejection: Option<String>,
    /// The counts of schedulers that are no longer loaded.
    past_decisions: BTreeMap<String, u64>,
    past_throttles: HashMap<Id, Throttling>,
}

impl Supervisor {
    /// Loads nothing until the first `supervise`.
    pub fn new(observe: bool) -> Supervisor {
        Supervisor {
            config: SchedulerConfig::default(),
            state: if observe { State::Observing } else { due_now("it is starting") },
            backoff: Backoff::new(BACKOFF_MIN, BACKOFF_MAX),
            ejections: 0,
            last_ejection: None,
            past_decisions: BTreeMap::new(),
            past_throttles: HashMap::new(),
        }
    }

    /// Notices that the scheduler has gone, and loads it when that is due. It calls `before_switch`
    /// each time it is about to make the kernel change schedulers.
    pub fn supervise(&mut self, labels: &LabelMap, mount: &Mount, before_switch: &mut dyn FnMut()) {
        if let State::Running { loaded, since, .. } = &self.state
            && let Some(exit) = loaded.exit()
        {
            let lasted = since.elapsed();
            self.note_exit(exit, lasted);
        }
        if matches!(self.state, State::Running { config, .. } if config.smt_exclusive != self.config.smt_exclusive)
        {
            self.unload("its config changed", before_switch);
        }
        if matches!(self.state, State::Fallback { retry_at, .. } if retry_at <= Instant::now()) {
            self.try_to_load(labels, mount, before_switch);
        }
    }

    /// The next `supervise` loads it again.
    pub fn unload(&mut self, reason: &str, before_switch: &mut dyn FnMut()) {
        if self.loaded().is_some() {
            before_switch();
            self.replace_state(due_now(reason));
        }
    }

    fn note_exit(&mut self, exit: Exit, lasted: Duration) {
        match exit {
            Exit::Hotplug => {
                info!("a CPU came or went; loading the scheduler for the new topology");
                self.replace_state(due_now("the CPU topology has changed"));
            }
            Exit::Ejected(why) => {
                let pause = pause_after(lasted, &mut self.backoff);
                let reason = format!("the kernel unloaded the scheduler: {why}");
                error!("{}; cpu.idle holds batch back; reloading in {pause:?}", printable(&reason));
                self.ejections += 1;
                self.last_ejection = Some(why);
                self.replace_state(State::Fallback { reason, retry_at: Instant::now() + pause });
            }
        }
    }

    fn try_to_load(&mut self, labels: &LabelMap, mount: &Mount, before_switch: &mut dyn FnMut()) {
        let (error, pause) = match check_obstacles(mount) {
            Err(error) => (error, RECHECK),
            Ok(()) => match Loaded::attach(self.config, labels, before_switch) {
                Ok(loaded) => {
                    info!("the scheduler is loaded");
                    self.state = State::Running {
                        loaded: Box::new(loaded),
                        since: Instant::now(),
                        config: self.config,
                    };
                    return;
                }
                Err(error) => {
                    (error.context("cannot load the scheduler"), self.backoff.next_delay())
                }
            },
        };
        let reason = format!("{error:#}");
        if self.reason() != Some(&reason) {
            warn!("running in fallback mode (cpu.idle and the probes): {}", printable(&reason));
        }
        self.state = State::Fallback { reason, retry_at: Instant::now() + pause };
    }

    /// Takes effect at the next `supervise`. A reload of the config also cuts a back-off short.
    pub fn configure(&mut self, config: SchedulerConfig) {
        self.config = config;
        if let State::Fallback { retry_at, .. } = &mut self.state {
            *retry_at = Instant::now();
        }
    }

    pub fn set_label_generation(&mut self, generation: u64) {
        if let State::Running { loaded, .. } = &mut self.state {
            loaded.set_label_generation(generation);
        }
    }

    fn replace_state(&mut self, state: State) {
        self.past_throttles = self.throttles();
        self.past_decisions = self.decisions();
        self.state = state;
    }

    fn loaded(&self) -> Option<&Loaded> {
        match &self.state {
            State::Running { loaded, .. } => Some(loaded),
            _ => None,
        }
    }

    fn reason(&self) -> Option<&String> {
        match &self.state {
            State::Fallback { reason, .. } => Some(reason),
            _ => None,
        }
    }

    fn decisions(&self) -> BTreeMap<String, u64> {
        let mut decisions = self.past_decisions.clone();
        self.loaded().inspect(|loaded| loaded.add_decisions_to(&mut decisions));
        decisions
    }

    pub fn throttles(&self) -> HashMap<Id, Throttling> {
        let mut all = self.past_throttles.clone();
        for (id, stats) in self.loaded().into_iter().flat_map(Loaded::throttles) {
            let sum = all.entry(id).or_default();
            sum.periods += stats.periods;
            sum.throttled_periods += stats.throttled_periods;
            sum.throttled_ns += stats.throttled_ns;
        }
        all
    }

    pub fn newly_throttled(&mut self) -> IdSet {
        match &mut self.state {
            State::Running { loaded, .. } => loaded.newly_throttled(),
            _ => IdSet::default(),
        }
    }

    pub fn forget_removed(&mut self, tree: &Tree) {
        self.past_throttles.retain(|&id, _| tree.contains(id));
        self.loaded().inspect(|loaded| loaded.forget_removed(tree));
    }

    pub fn has_smt(&self) -> bool {
        self.loaded().is_some_and(Loaded::has_smt)
    }

    pub fn mode(&self) -> Mode {
        match self.state {
            State::Observing => Mode::Observe,
            State::Running { .. } => Mode::SchedExt,
            State::Fallback { .. } => Mode::Fallback,
        }
    }

    pub fn status(&self) -> Scheduler {
        wire!(Scheduler {
            mode: self.mode(),
            reason: self.reason().cloned(),
            ejections: self.ejections,
            last_ejection: self.last_ejection.clone(),
            decisions: self.decisions(),
        })
    }
}

/// How long to leave the scheduler unloaded, after one that lasted this long.
fn pause_after(lasted: Duration, backoff: &mut Backoff) -> Duration {
    if lasted >= STABLE {
        backoff.reset();
    }
    backoff.next_delay()
}

fn due_now(reason: &str) -> State {
    State::Fallback { reason: reason.to_owned(), retry_at: Instant::now() }
}

fn check_obstacles(mount: &Mount) -> Result<()> {
    sched_ext::require_usable()?;
    let stat = mount.root().read("cgroup.stat")?.unwrap_or_default();
    let with_controller =
        stat.lines().find_map(|line| line.strip_prefix("nr_subsys_cpu ")?.parse().ok());
    if with_controller.is_some_and(|count: usize| count > MAX_CGROUPS) {
        bail!(
            "more cgroups use the CPU controller than the {MAX_CGROUPS} that the scheduler takes"
        );
    }
    sched_ext::require_free()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_pause_doubles_up_to_a_limit_and_a_stable_run_resets_it() {
        let mut backoff = Backoff::new(BACKOFF_MIN, BACKOFF_MAX);
        let pauses: Vec<_> =
            (0..11).map(|_| pause_after(STABLE / 2, &mut backoff).as_secs()).collect();
        assert_eq!(pauses, [1, 2, 4, 8, 16, 32, 64, 128, 256, 300, 300]);
        assert_eq!(pause_after(STABLE, &mut backoff), BACKOFF_MIN);
    }
}
