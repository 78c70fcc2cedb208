//! Loads and attaches the BPF scheduler.

use std::collections::BTreeMap;
use std::os::fd::AsFd;

use anyhow::{Context, Result};
use libbpf_rs::{Link, MapCore};
use scx_utils::{compat, scx_ops_attach, scx_ops_load, scx_ops_open, uei_exited, uei_read};

use super::config::SchedulerConfig;
use super::topology::Layout;
use crate::kernel::bpf::sched::{SchedSkel, SchedSkelBuilder};
use crate::kernel::bpf::{self, KnownKeys, intf};
use crate::kernel::labels::LabelMap;
use crate::kernel::sched_ext;
use crate::model::{Id, IdMap, IdSet, Tree};
use crate::text;

const DECISIONS: [(intf::decision, &str); intf::decision_NR_DECISIONS as usize] = [
    (intf::decision_DECISION_IDLE_CPU, "idle_cpu"),
    (intf::decision_DECISION_PREEMPT_BATCH, "preempt_batch"),
    (intf::decision_DECISION_PREEMPT_HOG, "preempt_hog"),
    (intf::decision_DECISION_KICK_BATCH, "kick_batch"),
    (intf::decision_DECISION_QUEUE, "queue"),
    (intf::decision_DECISION_STEAL, "steal"),
    (intf::decision_DECISION_THROTTLE, "throttle"),
    (intf::decision_DECISION_FLOOR_TURN, "floor_turn"),
    (intf::decision_DECISION_OVERDUE_TURN, "overdue_turn"),
    (intf::decision_DECISION_LOCK_HOLDER_TURN, "lock_holder_turn"),
];

/// Why the kernel unloaded the scheduler.
pub enum Exit {
    Hotplug,
    Ejected(String),
}

/// The scheduler is attached for as long as this lives, or until the kernel unloads it.
pub struct Loaded {
    _link: Link,
    skel: SchedSkel<'static>,
    /// As of the last `newly_throttled`.
    throttling_until: u64,
    throttled_periods: IdMap<u64>,
    limited: KnownKeys<Id>,
}

impl Loaded {
    /// Calls `before_switch` once the slow part, which is the kernel's check of the programs, is over.
    pub fn attach(
        config: SchedulerConfig,
        labels: &LabelMap,
        before_switch: &mut dyn FnMut(),
    ) -> Result<Loaded> {
        // Opening notes the hotplug count, so the topology must be read after it.
        let mut open =
            scx_ops_open!(SchedSkelBuilder::default(), bpf::object_slot(), giveway, None)?;
        let layout = Layout::of_this_host()?;

        let constants = open.maps.rodata_data.as_mut().context("the scheduler has no constants")?;
        let machine = open.maps.data_data.as_mut().context("the scheduler has no settings")?;
        machine.nr_cpu_ids = layout.cpu_ids.try_into()?;
        machine.nr_online_cpus = layout.online().try_into()?;
        machine.nr_domains = layout.domains.len().try_into()?;
        machine.threads_per_core = layout.threads_per_core.try_into()?;
        machine.smt_exclusive = config.smt_exclusive;
        let tickless = sched_ext::tickless_cpus();
        machine.has_nohz_full = !tickless.is_empty();
        for (cpu, domain, index, core) in layout.places() {
            let place = &mut constants.cpu_locations[cpu];
            (place.bit, place.core, place.domain) = (1 << index, core, domain.try_into()?);
            place.tickless = tickless.contains(&cpu).into();
            let shape = &mut constants.domain_layouts[domain];
            shape.present |= place.bit;
            shape.little |= if layout.little.contains(&cpu) { place.bit } else { 0 };
            shape.cpus[index] = cpu.try_into()?;
            shape.same_node = layout.same_node(domain);
        }
        open.maps.sched_cpu_timer.set_max_entries(layout.cpu_ids.try_into()?)?;
        open.maps.sched_dom_timer.set_max_entries(layout.domains.len().try_into()?)?;
        open.maps.labels.reuse_fd(labels.map().as_fd())?;
        open.progs.scx_lib_init_probe.set_autoload(false);
        open.struct_ops.giveway_mut().flags |= *compat::SCX_OPS_ENQ_LAST
            | *compat::SCX_OPS_ENQ_EXITING
            | *compat::SCX_OPS_ENQ_MIGRATION_DISABLED
            | *compat::SCX_OPS_ALLOW_QUEUED_WAKEUP;

        let mut skel = scx_ops_load!(open, giveway, uei)?;
        set_label_generation(&mut skel, labels.generation());
        before_switch();
        let link = scx_ops_attach!(skel, giveway)?;
        let (throttling_until, throttled_periods, limited) = Default::default();
        Ok(Loaded { _link: link, skel, throttling_until, throttled_periods, limited })
    }

    pub fn set_label_generation(&mut self, generation: u64) {
        set_label_generation(&mut self.skel, generation);
    }

    pub fn has_smt(&self) -> bool {
        self.skel.maps.data_data.as_ref().is_some_and(|machine| machine.threads_per_core > 1)
    }

    pub fn exit(&self) -> Option<Exit> {
        if !uei_exited!(&self.skel, uei) {
            return None;
        }
        if uei_read!(&self.skel, uei).should_restart() {
            return Some(Exit::Hotplug);
        }
        let info = &self.skel.maps.data_data.as_ref()?.uei;
        let (reason, detail) = (text::from_c(&info.reason), text::from_c(&info.msg));
        Some(Exit::Ejected(if detail.is_empty() { reason } else { format!("{reason}: {detail}") }))
    }

    pub fn add_decisions_to(&self, counts: &mut BTreeMap<String, u64>) {
        let Some(globals) = &self.skel.maps.bss_data else { return };
        for (decision, name) in DECISIONS {
            let on_each_cpu = globals.cpus.iter().map(|cpu| cpu.decisions[decision as usize]);
            *counts.entry(name.to_owned()).or_default() += on_each_cpu.sum::<u64>();
        }
    }

    /// The counters of each limited cgroup.
    pub fn throttles(&self) -> Vec<(Id, intf::throttle_stats)> {
        let mut all = Vec::new();
        let maps = &self.skel.maps;
        let added = maps.bss_data.as_ref().map_or(0, |globals| globals.entries_added);
        let _ = self
            .limited
            .for_each(&maps.sched_throttles, added, |&id, &stats| all.push((id, stats)));
        all
    }

    /// The cgroups that have run out of quota since this was last asked.
    pub fn newly_throttled(&mut self) -> IdSet {
        let until = self.skel.maps.bss_data.as_ref().map_or(0, |globals| globals.throttling_until);
        if std::mem::replace(&mut self.throttling_until, until) == until {
            return IdSet::default();
        }
        let now =
            self.throttles().into_iter().map(|(id, stats)| (id, stats.throttled_periods)).collect();
        let before = std::mem::replace(&mut self.throttled_periods, now);
        let risen = self
            .throttled_periods
            .iter()
            .filter(|(id, periods)| *periods > before.get(id).unwrap_or(&0));
        risen.map(|(&id, _)| id).collect()
    }

    pub fn forget_removed(&self, tree: &Tree) {
        let map = &self.skel.maps.sched_throttles;
        for (id, _) in self.throttles().into_iter().filter(|&(id, _)| !tree.contains(id)) {
            let _ = map.delete(bytemuck::bytes_of(&id));
        }
    }
}

fn set_label_generation(skel: &mut SchedSkel, generation: u64) {
    if let Some(globals) = &mut skel.maps.bss_data {
        globals.label_generation = generation;
    }
}
