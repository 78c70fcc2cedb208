//! Disk time.

mod limit;
mod moment;
pub mod policy;
