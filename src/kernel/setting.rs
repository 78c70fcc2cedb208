//! One knob of one cgroup, which other managers may write too.
//!
//! Whatever giveway finds in the file and did not put there is the operator's value. It is never
//! loosened, and it is what the file goes back to.

use anyhow::{Context, Result};

use super::controllers::{CgroupController, Controllers};
use super::knob::{Knob, Target, Value};
use super::undo::{self, Overwrite};
use super::{Dir, View};
use crate::model::{Failure, Id, Step};

const MIB: u64 = 1 << 20;

pub struct Setting {
    id: Id,
    pub knob: Knob,
    /// `None` if the operator's value is to be restored.
    pub target: Option<Target>,
    record: Option<Overwrite<Value>>,
    error: Option<String>,
}

impl Setting {
    pub fn new(id: Id, knob: Knob, target: Option<Target>) -> Setting {
        Setting { id, knob, target, record: None, error: None }
    }

    /// Takes over the undo record of an agent that crashed.
    pub fn recover(id: Id, knob: Knob, dir: &Dir) -> Result<Setting> {
        // A cgroup must never stay frozen, even if the record of that has been damaged.
        let frozen = Value { amount: 1, period_us: 0 };
        let thaw = Overwrite { original: Value::default(), written: [frozen; 2] };
        let record =
            if knob.step == Step::Freeze { Some(thaw) } else { undo::load(dir, knob.file)? };
        Ok(Setting { record, ..Setting::new(id, knob, None) })
    }

    /// Whether giveway's value is in force, and not a stricter one of the operator's.
    pub fn is_changed(&self) -> bool {
        self.record.is_some()
    }

    pub fn is_undone(&self) -> bool {
        self.target.is_none() && self.record.is_none()
    }

    /// A protection turns no controller on, but once written it needs the one that is there. Left out, it
    /// would pass for an operator's setting, and keep that controller on for good.
    pub fn controller(&self) -> Option<CgroupController> {
        let is_protection = matches!(self.target, Some(Target::Protection { .. }));
        self.knob.controller.filter(|_| !is_protection || self.is_changed())
    }

    pub fn has_failed(&self) -> bool {
        self.error.is_some()
    }

    pub fn failure(&self) -> Option<Failure> {
        let cause = self.error.clone()?;
        Some(Failure { step: self.knob.step, cgroup: Some(self.id), disk: None, cause })
    }

    /// Reads the file, and writes it if it does not hold what it should.
    pub fn reconcile(&mut self, view: View, controllers: &mut Controllers) {
        let (id, file) = (self.id, self.knob.file);
        let outcome = view.live_dir(id).map(|dir| {
            let written = self.write(&dir, |controller| controllers.provide(view, id, controller));
            written.with_context(|| format!("cannot set {file} of {dir}"))
        });
        match outcome.filter(|outcome| outcome.is_ok() || view.live_dir(id).is_some()) {
            Some(outcome) => self.error = outcome.err().map(|error| format!("{error:#}")),
            // The cgroup has gone, and its record with it.
            None => (self.record, self.error) = (None, None),
        }
    }

    fn write(
        &mut self,
        dir: &Dir,
        enable: impl FnOnce(CgroupController) -> Result<()>,
    ) -> Result<()> {
        let knob = self.knob;
        let mut text = dir.read(knob.file)?;
        let may_enable = !matches!(self.target, None | Some(Target::Protection { .. }));
        if let Some(controller) = knob.controller.filter(|_| text.is_none() && may_enable) {
            enable(controller)?;
            text = Some(dir.read(knob.file)?.context("the kernel has no such file")?);
        }
        // Turning its controller off has erased the setting.
        let Some(text) = text else { return self.forget(dir) };
        let actual = knob.parse(&text)?;
        let original = self.record.map_or(actual, |record| Value {
            amount: record.original_of(actual, |value| value.amount),
            period_us: record.original_of(actual, |value| value.period_us),
        });
        let mut target = self.target;
        // Before Linux 6.16, a cap below present use also makes this thread reclaim.
        if let Some(Target::MemoryCap(cap)) = &mut target
            && *cap < actual.amount
        {
            let used: u64 =
                dir.read("memory.current")?.and_then(|text| text.parse().ok()).unwrap_or(0);
            *cap = (used + MIB).next_multiple_of(MIB).clamp(*cap, actual.amount);
        }
        let wanted = target.map_or(original, |target| target.applied_to(original));
        if wanted != original && !self.record.is_some_and(|record| record.covers(original, wanted))
        {
            let record = Overwrite { original, written: [wanted, actual] };
            undo::save(dir, knob.file, &record)?;
            self.record = Some(record);
        }
        if wanted != actual {
            dir.write(knob.file, &knob.format(wanted))?;
        }
        if wanted == original {
            return self.forget(dir);
        }
        self.record = Some(Overwrite { original, written: [wanted; 2] });
        Ok(())
    }

    fn forget(&mut self, dir: &Dir) -> Result<()> {
        if self.record.is_some() {
            undo::forget(dir, self.knob.file)?;
        }
        self.record = None;
        Ok(())
    }
}
