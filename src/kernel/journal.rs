//! Every setting in a cgroup's files, and the controllers that they need. Each is recorded before it
//! is written, so that a stop or the next start can undo it.

use std::collections::BTreeMap;

use anyhow::Result;

use super::controllers::{CgroupController, Controllers};
use super::knob::{Knob, Value};
use super::settings::{Key, KnobStates};
use super::{Dir, View};
use crate::model::{Failure, Id};

#[derive(Default)]
pub struct Journal {
    pub controllers: Controllers,
    settings: KnobStates,
}

impl Journal {
    /// Takes over the records that an agent which crashed has left on a cgroup.
    pub fn recover(&mut self, id: Id, dir: &Dir, records: &[String]) -> Result<()> {
        self.controllers.recover(id, records);
        let outcomes = records.iter().map(|record| self.settings.recover(id, dir, record));
        Vec::from_iter(outcomes).into_iter().collect()
    }

    /// Puts these in force, and undoes all others of the caller's own knobs.
    pub fn reconcile(
        &mut self,
        view: View,
        is_own: fn(&Knob) -> bool,
        wanted: BTreeMap<Key, Value>,
    ) -> Vec<Failure> {
        self.settings.reconcile(view, is_own, wanted, &mut self.controllers)
    }

    /// Whether giveway's value is in force, and not a stricter one of the operator's.
    pub fn is_changed(&self, id: Id, knob: Knob) -> bool {
        self.settings.is_changed(&(id, knob))
    }

    /// Restores what another manager has overwritten in a cgroup.
    pub fn resync(&mut self, view: View, id: Id) {
        self.settings.resync(view, id, &mut self.controllers);
    }

    /// The same for a few settings, in turn.
    pub fn resync_some(&mut self, view: View, count: usize) {
        self.settings.resync_some(view, count, &mut self.controllers);
    }

    /// Rises when a setting ends, after which a controller may be spare.
    pub fn changes(&self) -> u64 {
        self.settings.ended
    }

    /// Turns off the controllers that neither a setting nor one of `others` needs. Returns whether
    /// all of that could be done.
    pub fn release(
        &mut self,
        view: View,
        others: impl Iterator<Item = (Id, CgroupController)>,
    ) -> bool {
        self.controllers.release(view, others.chain(self.settings.controllers_used()))
    }
}

#[cfg(test)]
mod tests {
    use super::super::fake::FakeKernel;
    use super::super::knob::single;
    use super::super::undo;
    use super::*;
    use crate::model::Step;

    fn throttle(journal: &mut Journal, kernel: &FakeKernel, millis: Option<u64>) -> Vec<Failure> {
        let wanted = millis.map(|millis| ((kernel.id("/job"), Knob::CpuMax), single(millis)));
        journal.reconcile(kernel.view(), |knob| *knob == Knob::CpuMax, wanted.into_iter().collect())
    }

    #[test]
    fn the_next_agent_gives_the_operators_value_back() -> Result<()> {
        let kernel = FakeKernel::with(&["/job"]);
        let (dir, mut next) = (kernel.dir("/job"), Journal::default());
        dir.write("cpu.max", "40000 50000")?;
        assert_eq!(throttle(&mut Journal::default(), &kernel, Some(100)), []);
        assert_eq!(kernel.read("/job", "cpu.max"), "5000 50000");

        next.recover(kernel.id("/job"), &dir, &undo::names(&dir))?;
        next.reconcile(kernel.view(), |knob| *knob == Knob::Freeze, BTreeMap::new());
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
