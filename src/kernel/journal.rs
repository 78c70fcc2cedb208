//! Every setting in a cgroup's files, and the controllers that they need. Each is recorded before it
//! is written, so that a stop or the next start can undo it.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::Result;
use tracing::warn;

use super::controllers::{CgroupController, Controllers};
use super::knob::{Knob, Target};
use super::setting::Setting;
use super::{Dir, View, round_robin, undo};
use crate::model::{Failure, Id, IdMap};

/// The name of a file, and a cgroup.
type Key = (&'static str, Id);

#[derive(Default)]
pub struct Journal {
    pub controllers: Controllers,
    /// By the name of their file.
    settings: BTreeMap<&'static str, IdMap<Entry>>,
    /// The same, in the order in which they are read back.
    turns: BTreeMap<Key, ()>,
    /// How often `reconcile` has been called.
    passes: u64,
    /// The undo records of an agent that crashed, by name, until their owners take them.
    leftovers: BTreeMap<String, Vec<Id>>,
    cursor: Option<Key>,
    has_ended_any: bool,
}

struct Entry {
    setting: Setting,
    /// The last pass that had a target for it.
    wanted_in: u64,
}

impl Journal {
    /// Finds the records that an agent which crashed has left. Returns how many cgroups have any.
    pub fn recover(&mut self, view: View) -> usize {
        let mut cgroups = 0;
        for node in view.tree.iter() {
            let names = undo::names(&view.mount.dir(&node.path));
            cgroups += usize::from(!names.is_empty());
            names
                .into_iter()
                .for_each(|name| self.leftovers.entry(name).or_default().push(node.id));
        }
        cgroups
    }

    /// The cgroups on which `recover` found a record of this name. The caller now answers for them.
    pub fn take_leftovers(&mut self, name: &str) -> Vec<Id> {
        self.leftovers.remove(name).unwrap_or_default()
    }

    /// The same, with what `load` makes of each record. One that cannot be read is left, with a warning.
    pub fn load_leftovers<T>(
        &mut self,
        view: View,
        name: &str,
        load: impl Fn(Id, &Dir) -> Result<Option<T>>,
    ) -> Vec<(Id, T)> {
        let read = |id| {
            let record = load(id, &view.live_dir(id)?).inspect_err(|error| warn!("{error:#}"));
            Some((id, record.ok()??))
        };
        self.take_leftovers(name).into_iter().filter_map(read).collect()
    }

    /// As `take_leftovers`, for all names with a prefix, by name.
    pub fn take_leftovers_with(&mut self, prefix: &str) -> BTreeMap<String, Vec<Id>> {
        self.leftovers.extract_if(.., |name, _| name.starts_with(prefix)).collect()
    }

    /// Takes over a controller wherever an agent that crashed had turned it on.
    pub fn recover_controller(&mut self, controller: CgroupController) {
        let cgroups = self.take_leftovers(&controller.record());
        self.controllers.recover(controller, cgroups);
    }

    /// Puts these targets in force for one knob, and restores that knob in all other cgroups.
    pub fn reconcile(
        &mut self,
        view: View,
        knob: Knob,
        targets: impl IntoIterator<Item = (Id, Target)>,
    ) -> Vec<Failure> {
        if !self.leftovers.is_empty() {
            self.recover_knob(view, knob);
        }
        self.passes += 1;
        let (settings, mut due) = (self.settings.entry(knob.file).or_default(), Vec::new());
        for (id, target) in targets {
            let entry = settings.entry(id).or_insert_with(|| {
                self.turns.insert((knob.file, id), ());
                Entry { setting: Setting::new(id, knob, None), wanted_in: 0 }
            });
            entry.wanted_in = self.passes;
            if entry.setting.target.replace(target) != Some(target) {
                due.push((true, id));
            }
        }
        let mut failing = Vec::new();
        for (&id, entry) in settings.iter_mut() {
            if entry.wanted_in != self.passes {
                entry.setting.target = None;
                due.push((false, id));
            }
            failing.extend(entry.setting.has_failed().then_some(id));
        }
        // What is to be undone comes first, and parents before their children.
        due.sort_unstable();
        for &(_, id) in &due {
            let Some(Entry { setting, .. }) = settings.get_mut(&id) else { continue };
            setting.reconcile(view, &mut self.controllers);
            if setting.is_undone() {
                settings.remove(&id);
                self.turns.remove(&(knob.file, id));
                self.has_ended_any |= knob.controller.is_some();
            }
        }
        let suspects = BTreeSet::from_iter(due.into_iter().map(|(_, id)| id).chain(failing));
        suspects.iter().filter_map(|id| settings.get(id)?.setting.failure()).collect()
    }

    fn recover_knob(&mut self, view: View, knob: Knob) {
        knob.controller.into_iter().for_each(|controller| self.recover_controller(controller));
        let recover = |id, dir: &Dir| Setting::recover(id, knob, dir).map(Some);
        for (id, setting) in self.load_leftovers(view, knob.file, recover) {
            self.settings.entry(knob.file).or_default().insert(id, Entry { setting, wanted_in: 0 });
            self.turns.insert((knob.file, id), ());
        }
    }

    /// Tests whether giveway's value is in force in a cgroup, and not a stricter one of the operator's.
    pub fn is_changed(&self, knob: Knob) -> impl Fn(&Id) -> bool {
        let settings = self.settings.get(knob.file);
        move |id| settings.and_then(|all| all.get(id)).is_some_and(|it| it.setting.is_changed())
    }

    /// Restores what another manager has overwritten in a cgroup.
    pub fn resync(&mut self, view: View, id: Id) {
        for entry in self.settings.values_mut().filter_map(|settings| settings.get_mut(&id)) {
            entry.setting.reconcile(view, &mut self.controllers);
        }
    }

    /// The same for a few settings, in turn.
    pub fn resync_some(&mut self, view: View, count: usize) {
        for (file, id) in round_robin(&self.turns, &mut self.cursor, count) {
            if let Some(entry) = self.settings.get_mut(file).and_then(|all| all.get_mut(&id)) {
                entry.setting.reconcile(view, &mut self.controllers);
            }
        }
    }

    /// Whether a setting has ended since this was last asked. Its controller may then be spare.
    pub fn take_has_ended_any(&mut self) -> bool {
        std::mem::take(&mut self.has_ended_any)
    }

    /// Turns off the controllers that neither a setting nor one of `others` needs. Returns whether
    /// all of that could be done.
    pub fn release(
        &mut self,
        view: View,
        others: impl Iterator<Item = (Id, CgroupController)>,
    ) -> bool {
        let own = self
            .settings
            .values()
            .flatten()
            .filter_map(|(&id, it)| Some((id, it.setting.controller()?)));
        self.controllers.release(view, others.chain(own))
    }
}

#[cfg(test)]
mod tests {
    use super::super::fake::FakeKernel;
    use super::*;
    use crate::model::Step;

    const CPU_MAX: Knob = Knob::new("cpu.max", CgroupController::CPU, Step::CpuMax);

    fn throttle(journal: &mut Journal, kernel: &FakeKernel, millis: Option<u64>) -> Vec<Failure> {
        let target = millis.map(|millis| (kernel.id("/job"), Target::CpuMillis(millis)));
        journal.reconcile(kernel.view(), CPU_MAX, target)
    }

    #[test]
    fn the_next_agent_gives_the_operators_value_back() -> Result<()> {
        let kernel = FakeKernel::with(&["/job"]);
        let (dir, mut next) = (kernel.dir("/job"), Journal::default());
        dir.write("cpu.max", "40000 50000")?;
        assert_eq!(throttle(&mut Journal::default(), &kernel, Some(100)), []);
        assert_eq!(kernel.read("/job", "cpu.max"), "5000 50000");

        next.recover(kernel.view());
        next.reconcile(kernel.view(), Knob { file: "cpu.weight", ..CPU_MAX }, []);
        assert_eq!(kernel.read("/job", "cpu.max"), "5000 50000", "it is another owner's knob");
        throttle(&mut next, &kernel, None);
        assert_eq!((&*kernel.read("/job", "cpu.max"), undo::names(&dir)), ("40000 50000", vec![]));
        Ok(())
    }

    #[test]
    fn a_write_that_is_refused_is_a_failure_for_as_long_as_it_is_wanted() {
        let (kernel, mut journal) = (FakeKernel::with(&["/job"]), Journal::default());
        kernel.break_file("/job", "cpu.max");
        for _ in 0..2 {
            let failure = throttle(&mut journal, &kernel, Some(100)).remove(0);
            assert_eq!((failure.step, failure.cgroup), (Step::CpuMax, Some(kernel.id("/job"))));
        }
        assert_eq!(throttle(&mut journal, &kernel, None), []);
    }
}
