//! Memory.

pub mod oom_order;
pub mod policy;
