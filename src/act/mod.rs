//! Puts classes and plans in force: through the resources, and on links, cpusets and resctrl.

mod cache;
mod cpusets;
mod enforcer;
mod fences;
mod migrate;
mod net;
mod shaper;

use anyhow::Result;

pub use enforcer::{EnforcementLevel, Enforcer};
pub use net::IdleFallback;

use crate::kernel::knob::Knob;
use crate::kernel::worker::DISK_TIMEOUT;
use crate::kernel::{Journal, View, undo};
use crate::resources::disk_io;
use crate::resources::disk_space::Quotas;

/// Undoes all that an agent has left to hold batch back, but for what only protects services.
pub fn free_jobs(view: View) -> Result<()> {
    let (mut journal, mut fences) = (Journal::default(), fences::Fences::new()?);
    for node in view.tree.iter() {
        let dir = view.mount.dir(&node.path);
        let records = undo::names(&dir);
        let _ = journal.recover(node.id, &dir, &records);
        fences.cpusets.recover(node.id, &records);
    }
    journal.reconcile(view, |knob| *knob != Knob::MemoryLow, Default::default());
    let disks = disk_io::lift_limits(view.mount.root());
    fences.recover(view);
    fences.reconcile(view, &Default::default(), &mut journal.controllers);
    let mut quotas = Quotas::new()?;
    quotas.recover(view.mount.root(), &[])?;
    quotas.reconcile(view.mount.root(), &Default::default(), DISK_TIMEOUT).and(disks)
}
