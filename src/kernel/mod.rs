//! Typed access to the kernel: cgroup files, BPF maps, and the journal that can undo each setting.
//! Nothing here knows any policy.

pub mod bpf;
mod cgroup;
pub mod controllers;
#[cfg(test)]
pub mod fake;
pub mod histogram;
mod journal;
pub mod knob;
mod mount;
mod settings;
pub mod undo;
mod view;
pub mod worker;

pub use cgroup::{Dir, is_gone};
pub use journal::Journal;
pub use mount::Mount;
pub use view::{View, next_few};
