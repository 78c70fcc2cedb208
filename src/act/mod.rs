//! The only code of the agent that changes cgroups, links, quotas and resctrl. Each setting can be undone.

mod cache;
mod cpusets;
mod enforcer;
mod fences;
mod labels;
mod migrate;
mod nests;
mod net;
mod shaper;
mod units;

use anyhow::Result;

pub use enforcer::{Enforcer, Reach};
pub use labels::Labels;
pub use net::Net;
pub use units::UnitLabels;

use crate::kernel::{View, settings, undo};

/// Undoes all that an agent has left to hold batch back, but for what only protects services.
pub fn free_jobs(view: View) -> Result<()> {
    settings::free_jobs(view);
    let mut fences = fences::Fences::new()?;
    fences.adopt(view, &[]);
    for node in view.tree.iter() {
        fences.cpusets.adopt(node.id, &undo::names(&view.mount.dir(&node.path)));
    }
    fences.hold(view, &Default::default(), &mut Default::default());
    Ok(())
}
