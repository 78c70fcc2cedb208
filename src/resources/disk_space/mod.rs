//! Disk space and inodes.

pub mod collect;
pub mod enforce;
pub mod policy;
