//! Limits in cgroup files that others may write too.
//!
//! Whatever giveway finds in a file and did not put there is the operator's wish. It is never
//! loosened, and it is what the file goes back to.

use std::collections::BTreeMap;

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};

use super::controllers::{CgroupController, Controllers};
use super::knob::{Knob, Value};
use super::{Dir, View, round_robin, undo};
use crate::model::{Failure, Id};

pub type Key = (Id, Knob);

#[derive(Clone, Copy, Serialize, Deserialize)]
struct UndoRecord {
    original: Value,
    /// After a crash, the file may hold what giveway was about to write, or what it wrote before.
    written: [Value; 2],
}

#[derive(Default)]
struct KnobState {
    wanted: Option<Value>,
    change: Option<UndoRecord>,
    problem: Option<String>,
}

#[derive(Default)]
pub struct KnobStates {
    all: BTreeMap<Key, KnobState>,
    cursor: Option<Key>,
    /// How many have been undone for good.
    pub ended: u64,
}

impl KnobStates {
    pub fn recover(&mut self, id: Id, dir: &Dir, record: &str) -> Result<()> {
        if let Some(knob) = Knob::of_record(record) {
            // A cgroup must never stay frozen, even if the record of that has been damaged.
            let thawed = UndoRecord { original: [0; 4], written: [[1, 0, 0, 0]; 2] };
            let change = if knob == Knob::Freeze { Some(thawed) } else { undo::load(dir, record)? };
            self.all.insert((id, knob), KnobState { change, ..KnobState::default() });
        }
        Ok(())
    }

    /// Puts these in force, and undoes all others of the caller's own knobs.
    pub fn reconcile(
        &mut self,
        view: View,
        is_own: fn(&Knob) -> bool,
        mut wanted: BTreeMap<Key, Value>,
        controllers: &mut Controllers,
    ) -> Vec<Failure> {
        self.all.retain(|key, setting| {
            if !is_own(&key.1) {
                return true;
            }
            let now = wanted.remove(key);
            if std::mem::replace(&mut setting.wanted, now) != now || now.is_none() {
                setting.reconcile(view, key, controllers);
            }
            self.ended += u64::from(setting.is_undone());
            !setting.is_undone()
        });
        for (key, value) in wanted {
            let mut setting = KnobState { wanted: Some(value), ..KnobState::default() };
            setting.reconcile(view, &key, controllers);
            self.all.insert(key, setting);
        }
        let failure = |((id, knob), setting): (&Key, &KnobState)| {
            let cause = setting.problem.clone().filter(|_| is_own(knob))?;
            Some(Failure { step: knob.step(), cgroup: Some(*id), disk: None, cause })
        };
        self.all.iter().filter_map(failure).collect()
    }

    pub fn is_changed(&self, key: &Key) -> bool {
        self.all.get(key).is_some_and(|setting| setting.change.is_some())
    }

    /// Restores what another manager has overwritten in a cgroup.
    pub fn resync(&mut self, view: View, id: Id, controllers: &mut Controllers) {
        let of_cgroup = self.all.range_mut((id, Knob::Freeze)..(id + 1, Knob::Freeze));
        of_cgroup.for_each(|(key, setting)| setting.reconcile(view, key, controllers));
    }

    pub fn resync_some(&mut self, view: View, count: usize, controllers: &mut Controllers) {
        for key in round_robin(&self.all, &mut self.cursor, count) {
            self.all
                .entry(key.clone())
                .and_modify(|setting| setting.reconcile(view, &key, controllers));
        }
    }

    /// A `memory.low` counts only once it is written. Left out, it would pass for an operator's, and
    /// keep its controller on for good.
    pub fn controllers_used(&self) -> impl Iterator<Item = (Id, CgroupController)> {
        let in_use = self
            .all
            .iter()
            .filter(|((_, knob), setting)| *knob != Knob::MemoryLow || setting.change.is_some());
        in_use.filter_map(|((id, knob), _)| Some((*id, knob.controller()?)))
    }
}

impl KnobState {
    fn is_undone(&self) -> bool {
        self.wanted.is_none() && self.change.is_none()
    }

    fn reconcile(&mut self, view: View, (id, knob): &Key, controllers: &mut Controllers) {
        let mut provide = |controller| controllers.provide(view, *id, controller);
        let error = view.live_dir(*id).map(|dir| {
            self.write(&dir, knob, &mut provide)
                .with_context(|| format!("cannot set {} of {dir}", knob.file()))
                .err()
        });
        let Some(error) = error.filter(|error| error.is_none() || view.live_dir(*id).is_some())
        else {
            (self.change, self.problem) = (None, None);
            return;
        };
        self.problem = error.map(|error| format!("{error:#}"));
    }

    fn write(
        &mut self,
        dir: &Dir,
        knob: &Knob,
        provide: &mut dyn FnMut(CgroupController) -> Result<()>,
    ) -> Result<()> {
        let mut text = dir.read(knob.file())?;
        // No controller is turned on for a service's sake.
        if let Some(controller) = knob
            .controller()
            .filter(|_| text.is_none() && self.wanted.is_some() && *knob != Knob::MemoryLow)
        {
            provide(controller)?;
            text = Some(dir.read(knob.file())?.context("the kernel has no such file")?);
        }
        // Turning its controller off has erased the setting.
        let Some(text) = text else { return self.forget(dir, knob) };
        let actual = knob.parse(&text)?;
        let original = std::array::from_fn(|field| match self.change {
            Some(change) if change.written.iter().any(|ours| ours[field] == actual[field]) => {
                change.original[field]
            }
            _ => actual[field],
        });
        let mut wanted = self.wanted;
        // A cap below present use kills. Before Linux 6.16, it also makes this thread reclaim.
        if let Some([cap, ..]) =
            wanted.as_mut().filter(|[cap, ..]| *knob == Knob::MemoryMax && *cap < actual[0])
        {
            let current: u64 =
                dir.read("memory.current")?.and_then(|text| text.parse().ok()).unwrap_or(0);
            *cap = (current + (1 << 20)).next_multiple_of(1 << 20).clamp(*cap, actual[0]);
        }
        let target = wanted.map_or(original, |wanted| knob.stricter(original, wanted));
        let is_recorded =
            self.change.is_some_and(|c| c.original == original && c.written[0] == target);
        if target != original && !is_recorded {
            let change = UndoRecord { original, written: [target, actual] };
            undo::save(dir, &knob.record(), &change)?;
            self.change = Some(change);
        }
        if target != actual {
            dir.write(knob.file(), &knob.format(target))?;
        }
        if target == original {
            return self.forget(dir, knob);
        }
        self.change = Some(UndoRecord { original, written: [target; 2] });
        Ok(())
    }

    fn forget(&mut self, dir: &Dir, knob: &Knob) -> Result<()> {
        if self.change.is_some() {
            undo::forget(dir, &knob.record())?;
        }
        self.change = None;
        Ok(())
    }
}
