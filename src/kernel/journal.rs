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
    settings: BTreeMap<Key, Setting>,
    /// The names that their keys may have.
    files: BTreeSet<&'static str>,
    /// The undo records of an agent that crashed, by name, until their owners take them.
    leftovers: BTreeMap<String, Vec<Id>>,
    cursor: Option<Key>,
    has_ended_any: bool,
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
        self.files.insert(knob.file);
        let (mut targets, mut failures) = (IdMap::from_iter(targets), Vec::new());
        let of_knob = (knob.file, Id::MIN)..=(knob.file, Id::MAX);
        let undone = self.settings.extract_if(of_knob, |(_, id), setting| {
            let target = targets.remove(id);
            if std::mem::replace(&mut setting.target, target) != target || target.is_none() {
                setting.reconcile(view, &mut self.controllers);
            }
            failures.extend(setting.failure().filter(|_| !setting.is_undone()));
            setting.is_undone()
        });
        self.has_ended_any |= undone.count() > 0 && knob.controller.is_some();
        for (id, target) in BTreeMap::from_iter(targets) {
            let mut setting = Setting::new(id, knob, Some(target));
            setting.reconcile(view, &mut self.controllers);
            failures.extend(setting.failure());
            self.settings.insert((knob.file, id), setting);
        }
        failures
    }

    fn recover_knob(&mut self, view: View, knob: Knob) {
        knob.controller.into_iter().for_each(|controller| self.recover_controller(controller));
        let recover = |id, dir: &Dir| Setting::recover(id, knob, dir).map(Some);
        let found = self.load_leftovers(view, knob.file, recover);
        self.settings.extend(found.into_iter().map(|(id, setting)| ((knob.file, id), setting)));
    }

    /// Whether giveway's value is in force, and not a stricter one of the operator's.
    pub fn is_changed(&self, id: Id, knob: Knob) -> bool {
        self.settings.get(&(knob.file, id)).is_some_and(Setting::is_changed)
    }

    /// Restores what another manager has overwritten in a cgroup.
    pub fn resync(&mut self, view: View, id: Id) {
        for &file in &self.files {
            self.settings
                .entry((file, id))
                .and_modify(|it| it.reconcile(view, &mut self.controllers));
        }
    }

    /// The same for a few settings, in turn.
    pub fn resync_some(&mut self, view: View, count: usize) {
        for key in round_robin(&self.settings, &mut self.cursor, count) {
            self.settings.entry(key).and_modify(|it| it.reconcile(view, &mut self.controllers));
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
        let own = self.settings.iter().filter_map(|(&(_, id), it)| Some((id, it.controller()?)));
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
