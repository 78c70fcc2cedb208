//! Which cgroup is which service or job: the walk over the hierarchy, labels and rules.

mod classify;
mod index;
mod watch;

pub use classify::classify;
pub use index::{Contents, Roster};
pub use watch::{Watcher, Writes};
